"""TCP's MD5 signatures, with which the landlock backend keeps a run's loopback to itself."""

import _socket
import errno
import struct

# The kernel was built without them, or is in FIPS mode, where older ones say ENOMEM.
CANNOT_SIGN = (errno.ENOPROTOOPT, errno.EOPNOTSUPP, errno.ENOMEM)

_TCP_MD5SIG_EXT, _FLAG_PREFIX = 32, 1
_ANY_HOSTS: dict[int, tuple[bytes, ...]] = {
    _socket.AF_INET: (bytes(4),),
    _socket.AF_INET6: (bytes(16), bytes(10) + b"\xff\xff" + bytes(4)),
}


def set_key(made: _socket.socket, key: bytes) -> None:
    """For every peer, by a prefix of no length. An empty key removes it."""
    for host in _ANY_HOSTS[made.family]:
        request = struct.pack("H6x120sBBHi80s", made.family, host, _FLAG_PREFIX, 0, len(key), 0, key)
        made.setsockopt(_socket.IPPROTO_TCP, _TCP_MD5SIG_EXT, request)


def are_available() -> bool:
    """It adds no key, as the first one on a host makes the kernel patch its own code."""
    probe = _socket.socket()
    try:
        set_key(probe, b"")
    except OSError as error:
        return error.errno not in CANNOT_SIGN
    finally:
        probe.close()
    return True
