"""Messages with descriptors, where the kernel keeps them apart: Linux."""

# The C module: `socket` would bring in enum and selectors, a fifth of the spawner's start-up.
import _socket
import fcntl
import os
import sys

from agent_run._sandbox.posix import portable

assert sys.platform == "linux"

KIND = _socket.SOCK_SEQPACKET
MAX_INLINE_VALUE = 32 << 10
KEEPS_SOCKETS_IN_FLIGHT = True

Rights = list[tuple[int, int, bytes]]


def prepare(socket: _socket.socket) -> None:
    """A new socket is fit as it is."""


def send(socket: _socket.socket, data: bytes, rights: Rights, wait: bool) -> bool:
    try:
        socket.sendmsg([data], rights, _socket.MSG_NOSIGNAL | (0 if wait else _socket.MSG_DONTWAIT))
    except (BrokenPipeError, ConnectionResetError, BlockingIOError):
        return False
    return True


def receive(socket: _socket.socket, size: int, space: int) -> tuple[bytes, Rights]:
    try:
        return socket.recvmsg(size, space, _socket.MSG_CMSG_CLOEXEC)[:2]
    except ConnectionResetError:
        # Reported once, ahead of whatever the other side sent before it went.
        return receive(socket, size, space)


def memory_file(content: bytes) -> int:
    """Sealed, so that whoever gets it can only read it."""
    descriptor = portable.memfd_create("agent-run")
    with open(descriptor, "wb", closefd=False) as file:
        file.write(content)
    os.lseek(descriptor, 0, os.SEEK_SET)
    seals = portable.F_SEAL_WRITE | portable.F_SEAL_GROW | portable.F_SEAL_SHRINK
    fcntl.fcntl(descriptor, portable.F_ADD_SEALS, seals)
    return descriptor
