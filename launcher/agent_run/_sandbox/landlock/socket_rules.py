"""The landlock backend's seccomp rules for sockets."""

from agent_run._policy import syscalls as common
from agent_run._policy.syscalls import AF_INET, AF_INET6, AF_NETLINK, AF_UNIX, Condition, Rule, equals

_SOCKET_TYPE, _SOCK_DGRAM, _SOCK_RAW = 0xF, 2, 3
_MSG_FASTOPEN = 0x20000000
_INET_ADDRESS_BYTES = (16, 28)
_IPPROTO_IP, _IPPROTO_TCP, _IPPROTO_IPV6 = 0, 6, 41
_FORBIDDEN_OPTIONS = {
    # IP_OPTIONS can route a packet elsewhere, and init sets IP_LOCAL_PORT_RANGE. The others join a multicast
    # group, which the network is told.
    _IPPROTO_IP: (4, 51, 35, 39, 42, 46),
    # IPV6_2292PKTOPTIONS and IPV6_RTHDR, and again those that join a group.
    _IPPROTO_IPV6: (6, 57, 20, 42, 46),
    # TCP_MD5SIG, TCP_MD5SIG_EXT and TCP_AO_ADD_KEY say who is let in. TCP_FASTOPEN_CONNECT connects later.
    _IPPROTO_TCP: (14, 32, 38, 30),
}


def to_broker(abi: int, *, has_network: bool, is_proxied: bool) -> tuple[str, ...]:
    return (
        *(["sockets"] if abi < common.ABI_WITH_SOCKET_PATHS else []),
        *([] if has_network else ["loopback"]),
        *(["proxy"] if is_proxied else []),
    )


def rules(brokered: tuple[str, ...]) -> list[Rule]:
    # Of netlink, only the routing protocol: the others can talk to processes.
    found = [Rule("socket", "EAFNOSUPPORT", (equals(0, AF_NETLINK), Condition(2, None, 1)))]
    found.append(Rule("socketpair", "EAFNOSUPPORT", (Condition(0, None, AF_UNIX + 1),)))
    if "sockets" in brokered or "loopback" in brokered:
        found += [Rule("bind", "broker"), Rule("connect", "broker")]
    if "loopback" in brokered:
        found += _loopback_rules()
    if "sockets" in brokered:
        found += [Rule("socket", "broker", (equals(0, AF_UNIX),))]
        for kind in (_SOCK_DGRAM, _SOCK_RAW):  # even one of a pair can send to any address
            is_datagram = Condition(1, _SOCKET_TYPE, kind)
            found.append(Rule("socketpair", "EACCES", (Condition(0, 2**64 - 1, AF_UNIX), is_datagram)))
    if "sockets" in brokered and "loopback" in brokered:
        found.append(Rule("socket", "broker", (equals(0, AF_NETLINK), Condition(2, 2**64 - 1, 0))))
    return found


def _loopback_rules() -> list[Rule]:
    """Landlock's TCP rules know only ports. So a run gets its sockets from init, which alone connects one."""
    found = [Rule("socket", "broker", (equals(0, family),)) for family in (AF_INET, AF_INET6)]
    found += [Rule(name, "broker") for name in ("listen", "getsockname", "getpeername")]
    for call, flags in (("sendto", 3), ("sendmsg", 2), ("sendmmsg", 3)):  # this flag connects too
        found.append(Rule(call, "EPERM", (Condition(flags, _MSG_FASTOPEN, _MSG_FASTOPEN),)))
    for size in _INET_ADDRESS_BYTES:  # `send` names no address, and so does not wait for init
        found.append(Rule("sendto", "broker", (Condition(3, _MSG_FASTOPEN, 0), equals(5, size))))
    for level, options in _FORBIDDEN_OPTIONS.items():
        found += [Rule("setsockopt", "EPERM", (equals(1, level), equals(2, option))) for option in options]
    return found
