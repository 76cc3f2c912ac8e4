"""The proxy's sockets inside a run's own namespaces, for clients that do not use its port."""

from __future__ import annotations

import _socket
import contextlib
import struct

from agent_run._sandbox.posix import wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from agent_run._sandbox.posix.direct import DirectSpec

_DNS_PORT = 53
_RTM_NEWADDR, _REQUEST_CREATE_ACK = 20, 0x1 | 0x400 | 0x4
_IFA_LOCAL, _IFA_F_NODAD, _RT_SCOPE_HOST, _LOOPBACK_INDEX = 2, 0x2, 254, 1


def hand_out_addresses(direct: DirectSpec, proxy: wire.Channel) -> None:
    """One that this host cannot have, as with IPv6 turned off, is still reached through the proxy's port."""
    wanted = [("names", _socket.SOCK_DGRAM, address, _DNS_PORT) for address in direct["name_servers"]]
    wanted += [("direct", _socket.SOCK_STREAM, address, port) for address, port in direct["addresses"]]
    for role, kind, address, port in wanted:
        family = _socket.AF_INET6 if ":" in address else _socket.AF_INET
        with contextlib.suppress(OSError), contextlib.closing(_socket.socket(family, kind)) as server:
            if not address.startswith("127."):
                _add_to_loopback(family, address)
            server.bind((address, port))
            if kind == _socket.SOCK_STREAM:
                server.listen(_socket.SOMAXCONN)
            proxy.send(f"{role} {port}", [server.fileno()])


def hand_out_gh_socket(direct: DirectSpec, proxy: wire.Channel) -> list[wire.MountSpec]:
    """For once init is in the run's root. Returns what Landlock must then allow."""
    if not direct["gh_socket"]:
        return []
    with contextlib.closing(_socket.socket(_socket.AF_UNIX)) as server:
        server.bind(direct["gh_socket"])
        server.listen(_socket.SOMAXCONN)
        proxy.send("gh 0", [server.fileno()])
    return [{"path": direct["gh_socket"], "kind": "socket"}]


def _add_to_loopback(family: int, address: str) -> None:
    """If the kernel refuses, the bind that follows fails."""
    packed = _socket.inet_pton(family, address)
    body = struct.pack("4BI", family, 8 * len(packed), _IFA_F_NODAD, _RT_SCOPE_HOST, _LOOPBACK_INDEX)
    body += struct.pack("2H", 4 + len(packed), _IFA_LOCAL) + packed
    header = struct.pack("I2H2I", 16 + len(body), _RTM_NEWADDR, _REQUEST_CREATE_ACK, 0, 0)
    with contextlib.closing(_socket.socket(_socket.AF_NETLINK, _socket.SOCK_RAW)) as kernel:
        kernel.send(header + body)
        kernel.recv(4096)
