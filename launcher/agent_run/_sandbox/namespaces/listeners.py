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
_SO_ATTACH_FILTER = 26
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
        redirects.route_to_loopback(_socket.socket, _socket.AF_INET, direct["aliases"])
        _hand_out_refusals(proxy)
    has_high_port = direct["highest_port"] >= redirects.FIRST_OPEN_PORT
    netfilter = redirects.open_netfilter(_socket.socket) if has_high_port or direct["asks"] else None
    for address, port in direct["addresses"]:
        with contextlib.suppress(OSError):
            new_socket = functools.partial(redirects.socket_for, _socket.socket, address)
            _hand_out(redirects.listen(new_socket, netfilter, address, port), f"direct {port}", proxy)
    if netfilter:
        for listener in redirects.listen_everywhere(_socket.socket, netfilter) if direct["asks"] else ():
            _hand_out(listener, "anywhere 0", proxy)
        _hand_out(netfilter, "netfilter 0", proxy)  # for the names that the run will look up
    for address in direct["name_servers"]:
        with (
            contextlib.suppress(OSError),
            contextlib.closing(redirects.socket_for(_socket.socket, address, _socket.SOCK_DGRAM)) as server,
        ):
            server.bind((address, _DNS_PORT))
            proxy.send(f"names {_DNS_PORT}", [server.fileno()])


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
