"""Messages with descriptors, on a stream: macOS has no sequenced packets. Each begins with its length."""

import _socket
import errno
import fcntl
import os
import select
import struct

KIND = _socket.SOCK_STREAM
MAX_INLINE_VALUE = 2**32 - 1
# Its collector takes a socket that only a message refers to for garbage, and shuts it for reading.
KEEPS_SOCKETS_IN_FLIGHT = False

Rights = list[tuple[int, int, bytes]]

_LENGTH = struct.Struct("I")
_F_SETNOSIGPIPE = 73
# Room for the longest command line, so that no sender waits for a receiver that is paused.
_BUFFER_BYTES = 2 << 20
_GONE = (errno.EPIPE, errno.ECONNRESET, errno.ENOTCONN)
_NO_ROOM_FOR_RIGHTS = (errno.EMSGSIZE, errno.ENOBUFS)
_TRIES_FOR_ROOM = 1000


def prepare(socket: _socket.socket) -> None:
    """For a new socket: one whose other side has gone takes no options. Those accepted inherit them."""
    fcntl.fcntl(socket.fileno(), _F_SETNOSIGPIPE, 1)
    for option in (_socket.SO_SNDBUF, _socket.SO_RCVBUF):
        socket.setsockopt(_socket.SOL_SOCKET, option, _BUFFER_BYTES)


def send(socket: _socket.socket, data: bytes, rights: Rights, wait: bool) -> bool:
    """Only short messages may go without waiting: half of one cannot be taken back."""
    frame = _LENGTH.pack(len(data)) + data
    if not (wait or _has_room(socket)):
        return False
    try:
        if rest := frame[_begin(socket, frame, rights) :]:
            socket.sendall(rest)
    except OSError as error:
        if error.errno not in _GONE:
            raise
        return False
    return True


def _has_room(socket: _socket.socket) -> bool:
    poller = select.poll()
    poller.register(socket, select.POLLOUT)
    return bool(poller.poll(0))


def _begin(socket: _socket.socket, frame: bytes, rights: Rights) -> int:
    """With descriptors to pass, a full buffer is an error, and not a reason to wait."""
    for _ in range(_TRIES_FOR_ROOM):
        try:
            return socket.sendmsg([frame], rights)
        except OSError as error:
            if error.errno not in _NO_ROOM_FOR_RIGHTS:
                raise
        select.select([], [], [], 0.005)
    return socket.sendmsg([frame], rights)


def receive(socket: _socket.socket, size: int, space: int) -> tuple[bytes, Rights]:
    """Reads no byte of the next message, so a poll still tells whether there is one.

    One that is cut short, or longer than `size`, counts as the end.
    """
    received: list[int] = []
    try:
        head, rights, _, _ = socket.recvmsg(_LENGTH.size, space)
        received = [number for _, _, packed in rights for (number,) in struct.iter_unpack("i", packed)]
        for descriptor in received:
            os.set_inheritable(descriptor, False)
        (length,) = _LENGTH.unpack(head + _read(socket, _LENGTH.size - len(head)))
        if length <= size:
            return _read(socket, length), rights
    except OSError as error:
        if error.errno not in _GONE:
            raise
    for descriptor in received:
        os.close(descriptor)
    return b"", []


def _read(socket: _socket.socket, count: int) -> bytes:
    chunks = []
    while count:
        if not (chunk := socket.recv(min(count, _BUFFER_BYTES))):
            raise OSError(errno.ECONNRESET, "")
        chunks.append(chunk)
        count -= len(chunk)
    return b"".join(chunks)


def memory_file(content: bytes) -> int:
    """A file that loses its name before it gets its content. Whoever gets it can only read it."""
    import tempfile

    writer, path = tempfile.mkstemp(prefix="agent-run-unnamed-")  # as in terminals.sbpl
    with open(writer, "wb") as file:
        try:
            reader = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        finally:
            os.unlink(path)
        try:
            if not os.path.sameopenfile(reader, writer):
                raise OSError(errno.EBUSY, "another process replaced it. Set a private TMPDIR", path)
            file.write(content)
            file.flush()
        except BaseException:
            os.close(reader)
            raise
    return reader
