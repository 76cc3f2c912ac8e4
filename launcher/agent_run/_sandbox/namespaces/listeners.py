"""The proxy's sockets inside a run's own namespaces, for clients that do not use its port."""

from __future__ import annotations

import _socket
import array
import contextlib
import functools
import struct

from agent_run._sandbox.posix import wire
from agent_run._sandbox.system import redirects

TYPE_CHECKING = False
if TYPE_CHECKING:
    from agent_run._sandbox.posix.direct import DirectSpec

_DNS_PORT = 53
_RTM_NEWROUTE, _REQUEST_CREATE_ACK = 24, 0x1 | 0x400 | 0x4
_RT_TABLE_LOCAL, _RTPROT_STATIC, _RT_SCOPE_HOST, _RTN_LOCAL = 255, 4, 254, 2
_RTA_DST, _RTA_OIF, _LOOPBACK_INDEX = 1, 4, 1
_IP_FREEBIND, _SO_ATTACH_FILTER = 15, 26
# Classic BPF, which passes only the kernel's "nobody listens on that port", and not that of 127.0.0.1.
_ONLY_REFUSALS = (
    (0x20, 0, 0, 12),  # load the source address
    (0x15, 6, 0, 0x7F000001),
    (0xB1, 0, 0, 0),  # find the TCP header
    (0x50, 0, 0, 13),  # load its flags
    (0x15, 0, 3, 0x14),  # RST and ACK
    (0x40, 0, 0, 4),  # load its sequence number
    (0x15, 0, 1, 0),
    (0x06, 0, 0, 64),  # pass
    (0x06, 0, 0, 0),  # drop
)


def hand_out_addresses(direct: DirectSpec, proxy: wire.Channel) -> None:
    """One that this host cannot have, as with IPv6 turned off, is still reached through the proxy's port."""
    if not direct["name_servers"]:
        return  # the run has the host's network
    with contextlib.suppress(OSError):
        _route_to_loopback(_socket.AF_INET, direct["aliases"])
        _hand_out_refusals(proxy)
    netfilter = redirects.open_netfilter() if direct["highest_port"] >= redirects.FIRST_OPEN_PORT else None
    for address, port in direct["addresses"]:
        with contextlib.suppress(OSError):
            listener = redirects.listen(functools.partial(_socket_for, address), netfilter, address, port)
            _hand_out(listener, f"direct {port}", proxy)
    if netfilter:
        _hand_out(netfilter, "netfilter 0", proxy)  # for the names that the run will look up
    for address in direct["name_servers"]:
        with (
            contextlib.suppress(OSError),
            contextlib.closing(_socket_for(address, _socket.SOCK_DGRAM)) as server,
        ):
            server.bind((address, _DNS_PORT))
            proxy.send(f"names {_DNS_PORT}", [server.fileno()])


def _socket_for(address: str, kind: int = _socket.SOCK_STREAM) -> _socket.socket:
    """One that can be bound to the address, which from now on is the run's own."""
    family = _socket.AF_INET6 if ":" in address else _socket.AF_INET
    if not address.startswith("127."):
        _route_to_loopback(family, _socket.inet_pton(family, address))
    made = _socket.socket(family, kind)
    made.setsockopt(_socket.IPPROTO_IP, _IP_FREEBIND, 1)
    return made


def _hand_out(made: _socket.socket, message: str, proxy: wire.Channel) -> None:
    with contextlib.closing(made):
        proxy.send(message, [made.fileno()])


def _hand_out_refusals(proxy: wire.Channel) -> None:
    """From this socket the proxy learns that a client tried a port which is not granted."""
    program = array.array("B", b"".join(struct.pack("HBBI", *step) for step in _ONLY_REFUSALS))
    described = struct.pack("HP", len(_ONLY_REFUSALS), program.buffer_info()[0])
    with contextlib.closing(
        _socket.socket(_socket.AF_INET, _socket.SOCK_RAW, _socket.IPPROTO_TCP)
    ) as watcher:
        watcher.setsockopt(_socket.SOL_SOCKET, _SO_ATTACH_FILTER, described)
        proxy.send("refusals 0", [watcher.fileno()])


def hand_out_gh_socket(direct: DirectSpec, proxy: wire.Channel) -> list[wire.MountSpec]:
    """For once init is in the run's root. Returns what Landlock must then allow."""
    if not direct["gh_socket"]:
        return []
    with contextlib.closing(_socket.socket(_socket.AF_UNIX)) as server:
        server.bind(direct["gh_socket"])
        server.listen(_socket.SOMAXCONN)
        proxy.send("gh 0", [server.fileno()])
    return [{"path": direct["gh_socket"], "kind": "socket"}]


def _route_to_loopback(family: int, prefix: bytes) -> None:
    """Not an address on the interface, which would change the families that getaddrinfo answers in."""
    packed = prefix.ljust(4 if family == _socket.AF_INET else 16, b"\0")
    kind = (_RT_TABLE_LOCAL, _RTPROT_STATIC, _RT_SCOPE_HOST, _RTN_LOCAL)
    body = struct.pack("8BI", family, 8 * len(prefix), 0, 0, *kind, 0)
    body += struct.pack("2H", 4 + len(packed), _RTA_DST) + packed
    body += struct.pack("2HI", 8, _RTA_OIF, _LOOPBACK_INDEX)
    header = struct.pack("I2H2I", 16 + len(body), _RTM_NEWROUTE, _REQUEST_CREATE_ACK, 0, 0)
    with contextlib.closing(_socket.socket(_socket.AF_NETLINK, _socket.SOCK_RAW)) as kernel:
        kernel.send(header + body)
        kernel.recv(4096)
