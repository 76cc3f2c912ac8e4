"""TCP for a run whose only way out is its proxy. It may make sockets, but only init connects one."""

import _socket
import errno
import os
import struct

from agent_run._sandbox.landlock.broker.call import Call, Denied, failure, name_of

_TIMEOUT_SECONDS = 2.0
_LOOPBACK = {
    _socket.AF_INET: (slice(4, 8), [b"\x7f\0\0\1"]),
    _socket.AF_INET6: (slice(8, 24), [bytes(15) + b"\1", bytes(10) + b"\xff\xff\x7f\0\0\1"]),
}


def protocol_of(call: Call) -> bytes:
    """Of the socket in its first argument."""
    try:
        return os.getxattr(name_of(call.file(call.integer(0))), "system.sockprotoname")
    except OSError as error:
        raise failure(errno.EBADF if error.errno == errno.EBADF else errno.ENOTSOCK) from None


def connect(call: Call, ports: dict[int, int]) -> None:
    """`ports` says which of the proxy's listeners stands for each port of the loopback."""
    address = call.read(1, min(max(call.integer(2), 0), 28)).ljust(28, b"\0")
    (family,), (port,) = struct.unpack_from("H", address), struct.unpack_from("!H", address, 2)
    where, allowed = _LOOPBACK.get(family, (slice(0), []))
    if address[where] not in allowed or port not in ports or not protocol_of(call).startswith(b"TCP"):
        raise Denied
    flags = int(call.field(f"fdinfo/{call.integer(0)}", b"flags"), 8)
    connected = _socket.socket(_socket.AF_INET)
    try:
        connected.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_NODELAY, 1)
        connected.settimeout(_TIMEOUT_SECONDS)
        connected.connect(("127.0.0.1", ports[port]))
        connected.setblocking(not flags & os.O_NONBLOCK)
        call.notification.replace(call.integer(0), connected.fileno(), flags)
    finally:
        connected.close()
    call.notification.succeed()


def listen(call: Call) -> None:
    """A Unix socket has listened since init bound it. An unbound TCP one would be open to the world."""
    if not protocol_of(call).startswith(b"UNIX"):
        raise failure(errno.EPERM)
    call.notification.succeed()
