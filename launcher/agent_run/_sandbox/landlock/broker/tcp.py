"""TCP for a run whose only way out is its proxy. It may make sockets, but only init connects one."""

from __future__ import annotations

import _socket
import errno
import os
import struct

from agent_run._sandbox.landlock.broker.call import Call, Denied, failure, name_of
from agent_run._sandbox.posix import portable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from agent_run._sandbox.posix.direct import DirectSpec

_TIMEOUT_SECONDS = 2.0
_DNS_PORT = 53
_IPV4_IN_IPV6 = bytes(10) + b"\xff\xff"


def protocol_of(call: Call) -> bytes:
    """Of the socket in its first argument."""
    try:
        return portable.getxattr(name_of(call.file(call.integer(0))), "system.sockprotoname")
    except OSError as error:
        raise failure(errno.EBADF if error.errno == errno.EBADF else errno.ENOTSOCK) from None


def connect(call: Call, ports: dict[int, int], direct: DirectSpec) -> None:
    """`ports` says which of the proxy's listeners stands for each port of the loopback."""
    packed, port = _destination(call)
    address = _socket.inet_ntop(_socket.AF_INET if len(packed) == 4 else _socket.AF_INET6, packed)
    is_listed = address in ("127.0.0.1", "::1") and port in ports
    is_alias = len(packed) == 4 and packed.startswith(direct["aliases"])
    is_lookup = port == _DNS_PORT and address in direct["name_servers"]
    is_asked = direct["asks"] and port and any(packed) and not address.startswith("127.") and address != "::1"
    is_allowed = is_listed or is_alias or is_lookup or is_asked or (address, port) in direct["addresses"]
    if not is_allowed or not protocol_of(call).startswith(b"TCP"):
        raise Denied
    listener = ports[port] if is_listed else direct["port"]
    flags = int(call.field(f"fdinfo/{call.integer(0)}", b"flags"), 8)
    connected = _socket.socket(_socket.AF_INET)
    try:
        connected.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_NODELAY, 1)
        connected.settimeout(_TIMEOUT_SECONDS)
        connected.connect(("127.0.0.1", listener))
        if listener == direct["port"]:  # see _supervisor/proxy/greeting.py
            host = f"[{address}]" if ":" in address else address
            connected.sendall(f"\0{direct['password']} {host}:{port}\n".encode())
        connected.setblocking(not flags & os.O_NONBLOCK)
        call.notification.replace(call.integer(0), connected.fileno(), flags)
    finally:
        connected.close()
    call.notification.succeed()


def _destination(call: Call) -> tuple[bytes, int]:
    address = call.read(1, min(max(call.integer(2), 0), 28)).ljust(28, b"\0")
    (family,), (port,) = struct.unpack_from("H", address), struct.unpack_from("!H", address, 2)
    if family == _socket.AF_INET:
        return address[4:8], port
    if family == _socket.AF_INET6:
        return address[8:24].removeprefix(_IPV4_IN_IPV6), port
    raise Denied


def listen(call: Call) -> None:
    """A Unix socket has listened since init bound it. An unbound TCP one would be open to the world."""
    if not protocol_of(call).startswith(b"UNIX"):
        raise failure(errno.EPERM)
    call.notification.succeed()
