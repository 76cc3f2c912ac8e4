"""Socket addresses, and when two of them meet. Pure.

An address is a packed host and a port. An IPv4 host has 4 bytes, also where an IPv6 socket named it.
"""

import _socket
import errno
import struct

from agent_run._sandbox.landlock.broker.call import failure

Address = tuple[bytes, int]

MAX_BYTES = 28
ANY_4, ANY_6 = bytes(4), bytes(16)
LOOPBACK_4, LOOPBACK_6 = b"\x7f\0\0\1", bytes(15) + b"\1"
_IPV4_IN_IPV6 = bytes(10) + b"\xff\xff"
_LEAST_BYTES = {_socket.AF_INET: 16, _socket.AF_INET6: 24}


def family_in(data: bytes) -> int:
    if len(data) < 2:
        raise failure(errno.EINVAL)
    return int(struct.unpack_from("H", data)[0])


def parse(data: bytes, family: int) -> Address:
    """From a `sockaddr`, with the kernel's errors for a socket of this family."""
    if len(data) < _LEAST_BYTES.get(family, 0):
        raise failure(errno.EINVAL)
    if family_in(data) != family or family not in _LEAST_BYTES:
        raise failure(errno.EAFNOSUPPORT)
    host = data[4:8] if family == _socket.AF_INET else data[8:24].removeprefix(_IPV4_IN_IPV6)
    return host, int.from_bytes(data[2:4], "big")


def pack(address: Address, family: int) -> bytes:
    start = struct.pack("H", family) + address[1].to_bytes(2, "big")
    if family == _socket.AF_INET:
        return start + address[0] + bytes(8)
    return start + bytes(4) + _widened(address[0]) + bytes(4)


def for_python(address: Address, family: int) -> tuple[str, int]:
    host, port = address
    return text(host if family == _socket.AF_INET else _widened(host)), port


def _widened(host: bytes) -> bytes:
    return _IPV4_IN_IPV6 + host if len(host) == 4 else host


def text(host: bytes) -> str:
    return _socket.inet_ntop(family_of(host), host)


def family_of(host: bytes) -> int:
    return _socket.AF_INET if len(host) == 4 else _socket.AF_INET6


def wildcard(family: int) -> bytes:
    return ANY_4 if family == _socket.AF_INET else ANY_6


def loopback_like(host: bytes) -> bytes:
    return LOOPBACK_4 if len(host) == 4 else LOOPBACK_6


def is_loopback(host: bytes) -> bool:
    return host[0] == 127 if len(host) == 4 else host == LOOPBACK_6


def as_destination(address: Address) -> Address:
    """To connect to "any address" is to connect to the loopback."""
    host, port = address
    return (host if any(host) else loopback_like(host)), port


def covers(bound: bytes, is_v6_only: bool, host: bytes) -> bool:
    """Whether a socket that is bound to the first gets what is sent to this host."""
    if bound == ANY_6:
        return len(host) == 16 or not is_v6_only
    return bound == host or (bound == ANY_4 and len(host) == 4)
