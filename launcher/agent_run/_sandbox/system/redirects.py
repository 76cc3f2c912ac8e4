"""Listening for one address and port in a run, while the run's own servers may still have that port.

A listener on the port itself would make their `bind` to 0.0.0.0 fail. So ours takes a spare port, and a rule
of nftables in the run's network namespace leads connections there. The numbers are from linux/nf_tables.h.
"""

from __future__ import annotations

import _socket
import contextlib
import struct
from collections.abc import Callable, Iterator

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import TypeVar

    _Socket = TypeVar("_Socket", bound=_socket.socket)
    _Maker = Callable[[int, int, int], _Socket]  # makes one in the run, from a family, a type and a protocol
    # Netlink attributes, by their numbers.
    _Attributes = dict[int, "int | str | bytes | _Attributes | list[_Attributes]"]

FIRST_OPEN_PORT = 1024  # a run cannot bind a lower one

_AF_NETLINK = 16
_NETLINK_NETFILTER, _NFNL_SUBSYS_NFTABLES, _NFNL_MSG_BATCH_BEGIN, _NFNL_MSG_BATCH_END = 12, 10, 16, 17
_NFT_MSG_NEWTABLE, _NFT_MSG_NEWCHAIN, _NFT_MSG_NEWRULE = 0, 3, 6
_NLM_F_REQUEST, _NLM_F_ACK, _NLM_F_CREATE, _NLA_F_NESTED = 0x1, 0x4, 0x400, 0x8000
_NF_INET_LOCAL_OUT, _NFT_REG_1, _NFT_META_L4PROTO, _NFT_CMP_EQ, _NFT_NAT_DNAT = 3, 1, 16, 0, 1
_NETWORK_HEADER, _TRANSPORT_HEADER, _NFT_CMP_NEQ, _NFT_REG_2 = 1, 2, 1, 2
# Each family's loopback address, and how many of its bytes all such addresses share.
_LOOPBACKS = {_socket.AF_INET: ("127.0.0.1", 1), _socket.AF_INET6: ("::1", 16)}
_DESTINATION_OFFSET = {_socket.AF_INET: 16, _socket.AF_INET6: 24}
_DESTINATION_PORT_OFFSET, _SO_ORIGINAL_DST = 2, 80
_TABLE, _CHAIN = "agent-run", "output"
_HEADER = struct.Struct("I2H2I")
_NETLINK_ROUTE, _RTM_NEWROUTE, _IP_FREEBIND = 0, 24, 15
_RT_TABLE_LOCAL, _RTPROT_STATIC, _RT_SCOPE_HOST, _RTN_LOCAL = 255, 4, 254, 2
_RT_TABLE_MAIN, _RT_SCOPE_LINK, _RTN_UNICAST = 254, 253, 1
_RTA_DST, _RTA_OIF, _RTA_PREFSRC, _LOOPBACK_INDEX = 1, 4, 7, 1
_VIA_LOOPBACK: _Attributes = {_RTA_OIF: struct.pack("I", _LOOPBACK_INDEX)}
_RTM_NEWRULE, _FR_ACT_TO_TBL, _FRA_IP_PROTO = 32, 1, 22
_TCP_TABLE = 100  # any free number will do
# Where a message names this address, only its sender needs the right, and not the socket's maker too.
_KERNEL = (0, 0)
_LISTENING, _ANY_OR_LOOPBACK = "0A", (0, 0x0100007F, 0x01000000)  # as /proc/net/tcp and tcp6 write them


def open_netfilter(make: _Maker[_Socket]) -> _Socket | None:
    """None where the kernel has no netfilter."""
    try:
        return make(_AF_NETLINK, _socket.SOCK_RAW, _NETLINK_NETFILTER)
    except OSError:
        return None


def socket_for(make: _Maker[_Socket], address: str, kind: int = _socket.SOCK_STREAM) -> _Socket:
    """One that can be bound to the address, which from now on is the run's own."""
    family = _socket.AF_INET6 if ":" in address else _socket.AF_INET
    if not address.startswith("127.") and address != "::1":
        route_to_loopback(make, family, _socket.inet_pton(family, address))
    made = make(family, kind, 0)
    made.setsockopt(_socket.IPPROTO_IP, _IP_FREEBIND, 1)
    return made


def route_to_loopback(make: _Maker[_Socket], family: int, prefix: bytes) -> None:
    """Not an address on the interface, which would change the families that getaddrinfo answers in."""
    packed = prefix.ljust(4 if family == _socket.AF_INET else 16, b"\0")
    kind = (_RT_TABLE_LOCAL, _RTPROT_STATIC, _RT_SCOPE_HOST, _RTN_LOCAL)
    _add_routing(
        make, _RTM_NEWROUTE, (family, 8 * len(prefix), 0, 0, *kind), {_RTA_DST: packed, **_VIA_LOOPBACK}
    )


def _route_all_tcp(make: _Maker[_Socket], family: int) -> None:
    """UDP is left with no route, so that it fails at once, unless the kernel has no routing rules."""
    rule = (family, 0, 0, 0, _TCP_TABLE, 0, 0, _FR_ACT_TO_TBL)
    has_rule = _add_routing(make, _RTM_NEWRULE, rule, {_FRA_IP_PROTO: bytes([_socket.IPPROTO_TCP])})
    table = _TCP_TABLE if has_rule else _RT_TABLE_MAIN
    kind, attributes = (_RT_SCOPE_HOST, _RTN_LOCAL), _VIA_LOOPBACK
    if family == _socket.AF_INET:  # a local route would let a program take every address for its own
        kind = (_RT_SCOPE_LINK, _RTN_UNICAST)
        attributes = attributes | {_RTA_PREFSRC: _socket.inet_aton("127.0.0.1")}
    if not _add_routing(make, _RTM_NEWROUTE, (family, 0, 0, 0, table, _RTPROT_STATIC, *kind), attributes):
        raise OSError("the kernel did not take the route")


def _add_routing(make: _Maker[_Socket], kind: int, fields: tuple[int, ...], attributes: _Attributes) -> bool:
    """`fields` are those of struct rtmsg for a route, and of struct fib_rule_hdr for a rule."""
    body = struct.pack("8BI", *fields, 0) + _encoded(attributes)
    flags = _NLM_F_REQUEST | _NLM_F_CREATE | _NLM_F_ACK
    with contextlib.closing(make(_AF_NETLINK, _socket.SOCK_RAW, _NETLINK_ROUTE)) as kernel:
        kernel.sendto(_HEADER.pack(_HEADER.size + len(body), kind, flags, 0, 0) + body, _KERNEL)
        return set(_answers(kernel)) == {0}


def listen(
    new_socket: Callable[[], _Socket], netfilter: _socket.socket | None, address: str, port: int
) -> _Socket:
    """Where the kernel has no nftables, it listens on the port itself."""
    if netfilter is not None and port >= FIRST_OPEN_PORT:
        listener = _listen_on(new_socket(), address, 0)
        packed = _socket.inet_pton(listener.family, address)
        matches = _header_has(_NETWORK_HEADER, _DESTINATION_OFFSET[listener.family], packed)
        matches += _header_has(_TRANSPORT_HEADER, _DESTINATION_PORT_OFFSET, port.to_bytes(2))
        try:
            _redirect(netfilter, matches, listener)
            return listener
        except OSError:
            listener.close()
    return _listen_on(new_socket(), address, port)


def listen_everywhere(make: _Maker[_Socket], netfilter: _socket.socket) -> Iterator[_Socket]:
    """For every address but the loopback's: a listener for each family in which the kernel can do that."""
    for family, (loopback, length) in _LOOPBACKS.items():
        start = _socket.inet_pton(family, loopback)[:length]
        is_elsewhere = _header_has(_NETWORK_HEADER, _DESTINATION_OFFSET[family], start, _NFT_CMP_NEQ)
        with contextlib.suppress(OSError), contextlib.ExitStack() as on_failure:
            listener = _listen_on(make(family, _socket.SOCK_STREAM, 0), loopback, 0)
            on_failure.callback(listener.close)
            _redirect(netfilter, is_elsewhere, listener)
            _route_all_tcp(make, family)
            on_failure.pop_all()
            yield listener


def destination_of(client: _socket.socket) -> tuple[str, int]:
    """The address and port that a client of such a listener asked for."""
    is_ipv4 = client.family == _socket.AF_INET
    found = client.getsockopt(_socket.IPPROTO_IP if is_ipv4 else _socket.IPPROTO_IPV6, _SO_ORIGINAL_DST, 28)
    packed = found[4:8] if is_ipv4 else found[8:24]
    return _socket.inet_ntop(client.family, packed), int.from_bytes(found[2:4])


def ports_in_use(pid: int) -> set[int]:
    """Those with a server on the loopback address, or on every address, of this process's network."""
    ports = set()
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/net/{table}") as file:
            servers = (row[1].split(":") for row in map(str.split, file) if row[3] == _LISTENING)
            ports |= {int(port, 16) for address, port in servers if int(address, 16) in _ANY_OR_LOOPBACK}
    return ports


def _listen_on(listener: _Socket, address: str, port: int) -> _Socket:
    try:
        listener.setsockopt(_socket.SOL_SOCKET, _socket.SO_REUSEADDR, 1)
        listener.bind((address, port))
        listener.listen(_socket.SOMAXCONN)
    except OSError:
        listener.close()
        raise
    return listener


def _redirect(netfilter: _socket.socket, matches: list[_Attributes], listener: _socket.socket) -> None:
    """The table and the chain are left as they are if they exist."""
    family, (address, spare_port) = listener.family, listener.getsockname()[:2]
    steps = [
        _step("meta", {1: _NFT_REG_1, 2: _NFT_META_L4PROTO}),
        _compare(bytes([_socket.IPPROTO_TCP]), _NFT_CMP_EQ),
        *matches,
        _step("immediate", {1: _NFT_REG_1, 2: {1: _socket.inet_pton(family, address)}}),
        _step("immediate", {1: _NFT_REG_2, 2: {1: spare_port.to_bytes(2)}}),
        _step("nat", {1: _NFT_NAT_DNAT, 2: family, 3: _NFT_REG_1, 5: _NFT_REG_2}),  # the address, the port
    ]
    hook: _Attributes = {1: _NF_INET_LOCAL_OUT, 2: 0}  # and its priority
    batch = [
        _message(_NFNL_MSG_BATCH_BEGIN, 0, _socket.AF_UNSPEC, {}),
        _create(_NFT_MSG_NEWTABLE, family, {1: _TABLE}),
        _create(_NFT_MSG_NEWCHAIN, family, {1: _TABLE, 3: _CHAIN, 4: hook, 7: "nat"}),
        _create(_NFT_MSG_NEWRULE, family, {1: _TABLE, 2: _CHAIN, 4: steps}, _NLM_F_ACK),
        _message(_NFNL_MSG_BATCH_END, 0, _socket.AF_UNSPEC, {}),
    ]
    netfilter.sendto(b"".join(batch), _KERNEL)
    if set(_answers(netfilter)) != {0}:
        raise OSError("nftables did not take the rule")


def _answers(kernel: _socket.socket) -> Iterator[int]:
    """Each is 0, or an error's number. The kernel has queued them all by the time that `send` returns."""
    with contextlib.suppress(BlockingIOError):
        while answer := kernel.recv(4096, _socket.MSG_DONTWAIT):
            yield -struct.unpack_from("i", answer, _HEADER.size)[0]


def _step(name: str, details: _Attributes) -> _Attributes:
    return {1: name, 2: details}


def _header_has(header: int, offset: int, value: bytes, test: int = _NFT_CMP_EQ) -> list[_Attributes]:
    return [_step("payload", {1: _NFT_REG_1, 2: header, 3: offset, 4: len(value)}), _compare(value, test)]


def _compare(value: bytes, test: int) -> _Attributes:
    return _step("cmp", {1: _NFT_REG_1, 2: test, 3: {1: value}})


def _create(kind: int, family: int, attributes: _Attributes, flags: int = 0) -> bytes:
    return _message(_NFNL_SUBSYS_NFTABLES << 8 | kind, _NLM_F_CREATE | flags, family, attributes)


def _message(kind: int, flags: int, family: int, attributes: _Attributes) -> bytes:
    body = struct.pack("!BxH", family, _NFNL_SUBSYS_NFTABLES) + _encoded(attributes)
    return _HEADER.pack(_HEADER.size + len(body), kind, _NLM_F_REQUEST | flags, 0, 0) + body


def _encoded(attributes: _Attributes) -> bytes:
    encoded = b""
    for number, value in attributes.items():
        if isinstance(value, int):
            data = value.to_bytes(4)
        elif isinstance(value, str):
            data = value.encode() + b"\0"
        elif isinstance(value, bytes):
            data = value
        elif isinstance(value, dict):
            data, number = _encoded(value), number | _NLA_F_NESTED
        else:
            data, number = b"".join(_encoded({1: item}) for item in value), number | _NLA_F_NESTED
        encoded += struct.pack("2H", 4 + len(data), number) + data + bytes(-len(data) % 4)
    return encoded
