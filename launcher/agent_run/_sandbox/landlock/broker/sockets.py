"""Unix sockets, where Landlock does not govern them: only the run's own, and those that it was granted.

The run never holds one that could still connect. `socket` gets it one end of a dead pair, which `connect` and
`bind` replace with a socket that is connected, or listening, already. So with the `network` grant, any other
call can be let through: swapping its address or its descriptor meanwhile achieves nothing.
"""

from __future__ import annotations

import _blake2
import _socket
import errno
import os
import stat
import struct
import time
from collections.abc import Sequence

from agent_run._sandbox.landlock.broker.call import Call, Denied, Handler, Later, failure, name_of
from agent_run._sandbox.landlock.broker.socket_files import protocol_and_inode
from agent_run._sandbox.linux import libc
from agent_run._sandbox.posix import wire

_UNIX_FAMILY = struct.pack("H", _socket.AF_UNIX)
_MAX_ADDRESS_BYTES = 110
_MAX_REMEMBERED = 512
_BACKLOG_TIMEOUT_SECONDS = 2.0  # a process cannot be frozen while it waits for us
_TYPE_BITS = 0xF


def handlers(spec: wire.SandboxSpec) -> dict[str, Handler]:
    sockets = Sockets([mount["path"] for mount in spec["mounts"] if mount["kind"] == "socket"], spec)
    return {"socket": sockets.create, "bind": sockets.bind, "connect": sockets.connect}


class Sockets:
    def __init__(self, granted: Sequence[str], spec: wire.SandboxSpec) -> None:
        self._has_network = spec["network"]
        # Held open, so that their inode numbers cannot pass to other files.
        self._granted = {_identity(file): file for file in map(libc.open_path, granted)}
        self._own: dict[tuple[int, int], int] = {}
        # Abstract names get a prefix, which keeps them apart from the host's.
        self._prefix = b"\0" + os.urandom(8).hex().encode()

    def create(self, call: Call) -> None:
        if call.integer(0) != _socket.AF_UNIX:
            raise Denied
        kind = call.integer(1)
        if kind & _TYPE_BITS not in (_socket.SOCK_STREAM, _socket.SOCK_SEQPACKET):
            raise failure(errno.EACCES)  # a datagram names its receiver out of our sight
        stand_in, other = _socket.socketpair(_socket.AF_UNIX, kind & _TYPE_BITS, call.integer(2))
        other.close()
        stand_in.setblocking(not kind & _socket.SOCK_NONBLOCK)
        call.notification.give(call.hold(stand_in.detach()), kind)

    def bind(self, call: Call) -> None:
        if (address := _unix_address(call)) is None:
            self._leave_to_kernel(call)
            return
        with _Replacement(call) as server:
            if address[:1] in (b"", b"\0"):
                server.bind(self._abstract(address or b"\0" + os.urandom(3).hex().encode()))
                server.listen(_socket.SOMAXCONN)
            else:
                self._bind_path(call, server, address)

    def _leave_to_kernel(self, call: Call) -> None:
        if not self._has_network:
            raise failure(errno.EPERM)
        call.notification.let_through()

    def _bind_path(self, call: Call, server: _socket.socket, path: bytes) -> None:
        """Init's own Landlock rules decide where. The name stays as it was given, for getsockname."""
        start, rest = call.start_of(libc.AT_FDCWD, path)
        if start != libc.AT_FDCWD:
            os.fchdir(start)
        umask = os.umask(call.umask())
        try:
            server.bind(rest or b".")
        finally:
            os.umask(umask)
        server.listen(_socket.SOMAXCONN)
        file = call.resolve(libc.AT_FDCWD, path, follow=False)
        # The name could have been given to another socket since, so see that it leads back to us.
        probe = _new(server.type)
        try:
            probe.connect(name_of(file))
            call.hold(server._accept()[0])  # type: ignore[attr-defined]
            if _peer_pid(probe) != os.getpid():
                raise failure(errno.EADDRINUSE)
        finally:
            probe.close()
        self._remember(os.dup(file))

    def _remember(self, file: int) -> None:
        if len(self._own) >= _MAX_REMEMBERED:
            removed = [key for key, held in self._own.items() if os.fstat(held).st_nlink == 0]
            for key in removed or list(self._own)[:1]:
                os.close(self._own.pop(key))
        self._own[_identity(file)] = file

    def connect(self, call: Call) -> None:
        if (address := _unix_address(call)) is None:
            self._leave_to_kernel(call)
            return
        with (replacement := _Replacement(call)) as client:
            try:
                client.connect(self._abstract(address) if address[:1] == b"\0" else self._path(call, address))
            except BlockingIOError:
                is_late = time.monotonic() > call.since + _BACKLOG_TIMEOUT_SECONDS
                if is_late or replacement.flags & os.O_NONBLOCK:
                    raise
                raise Later from None

    def _path(self, call: Call, path: bytes) -> str:
        file = call.resolve(libc.AT_FDCWD, path)
        if _identity(file) not in self._own and _identity(file) not in self._granted:
            raise failure(errno.EACCES if stat.S_ISSOCK(os.fstat(file).st_mode) else errno.ECONNREFUSED)
        return name_of(file)

    def _abstract(self, name: bytes) -> bytes:
        if name.startswith(self._prefix):  # from getsockname
            return name
        return self._prefix + _blake2.blake2b(name, digest_size=20).hexdigest().encode()


class _Replacement:
    """A new socket that takes the place of the call's own, if all goes well."""

    def __init__(self, call: Call) -> None:
        self._call, self._number = call, call.integer(0)
        protocol = protocol_and_inode(call)[0]
        if not protocol.startswith(b"UNIX"):
            raise failure(errno.EAFNOSUPPORT)
        self.flags = int(call.field(f"fdinfo/{self._number}", b"flags"), 8)
        self._socket = _new(_socket.SOCK_STREAM if b"STREAM" in protocol else _socket.SOCK_SEQPACKET)

    def __enter__(self) -> _socket.socket:
        return self._socket

    def __exit__(self, error: object, *_: object) -> None:
        self._socket.setblocking(not self.flags & os.O_NONBLOCK)
        descriptor = self._call.hold(self._socket.detach())
        if error is None:
            self._call.notification.replace(self._number, descriptor, self.flags)
            self._call.close()  # or it would outlive a `close` that follows at once
            self._call.notification.succeed()


def _new(kind: int) -> _socket.socket:
    created = _socket.socket(_socket.AF_UNIX, kind)
    created.setblocking(False)
    return created


def _unix_address(call: Call) -> bytes | None:
    """None if it is of another family, or if the caller lets nobody read its memory."""
    size = call.integer(2)
    try:
        address = call.read(1, size) if len(_UNIX_FAMILY) <= size <= _MAX_ADDRESS_BYTES else b""
    except PermissionError:
        return None
    if not address.startswith(_UNIX_FAMILY):
        return None
    name = address[len(_UNIX_FAMILY) :]
    return name if name.startswith(b"\0") else name.partition(b"\0")[0]


def _identity(file: int) -> tuple[int, int]:
    status = os.fstat(file)
    return status.st_dev, status.st_ino


def _peer_pid(connected: _socket.socket) -> int:
    credentials = connected.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
    return int(struct.unpack("3i", credentials)[0])
