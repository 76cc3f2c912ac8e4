"""The landlock backend's seccomp rules for sockets."""

from agent_run._policy import syscalls as common
from agent_run._policy.syscalls import AF_INET, AF_INET6, AF_NETLINK, AF_UNIX, Condition, Rule, equals

_SOCKET_TYPE, _SOCK_STREAM, _SOCK_DGRAM, _SOCK_RAW = 0xF, 1, 2, 3
_IPPROTO_TCP, _MSG_FASTOPEN = 6, 0x20000000


def to_broker(abi: int, *, is_proxied: bool) -> tuple[str, ...]:
    return (
        *(["sockets"] if abi < common.ABI_WITH_SOCKET_PATHS or is_proxied else []),
        *(["proxy"] if is_proxied else []),
    )


def rules(brokered: tuple[str, ...], network: bool) -> list[Rule]:
    # Of netlink, only the routing protocol: the others can talk to processes.
    found = [Rule("socket", "EAFNOSUPPORT", (equals(0, AF_NETLINK), Condition(2, None, 1)))]
    found.append(Rule("socketpair", "EAFNOSUPPORT", (Condition(0, None, AF_UNIX + 1),)))
    if "proxy" in brokered:
        found += _proxy_rules()
    elif not network:
        # Libraries try IPv6 just to see whether it exists, so that is not worth a line in the log.
        found += [Rule("socket", "explain", (equals(0, AF_INET),))]
        found += [Rule("socket", "EPERM", (equals(0, AF_INET6),))]
    if "sockets" in brokered:
        found += [Rule("socket", "broker", (equals(0, AF_UNIX),))]
        found += [Rule("bind", "broker"), Rule("connect", "broker")]
        for kind in (_SOCK_DGRAM, _SOCK_RAW):  # even one of a pair can send to any address
            is_datagram = Condition(1, _SOCKET_TYPE, kind)
            found.append(Rule("socketpair", "EACCES", (Condition(0, 2**64 - 1, AF_UNIX), is_datagram)))
    return found


def _proxy_rules() -> list[Rule]:
    """Landlock's TCP rules know only ports. So a run gets TCP sockets, and no way to connect one but init."""
    found = [Rule("listen", "broker")]
    for family in (equals(0, AF_INET), equals(0, AF_INET6)):
        found.append(Rule("socket", "EPERM", (family, Condition(2, None, _IPPROTO_TCP + 1))))
        for kind in (kind for kind in range(_SOCKET_TYPE + 1) if kind != _SOCK_STREAM):
            found.append(Rule("socket", "EPERM", (family, Condition(1, _SOCKET_TYPE, kind))))
    for call, flags in (("sendto", 3), ("sendmsg", 2), ("sendmmsg", 3)):  # this flag connects too
        found.append(Rule(call, "EPERM", (Condition(flags, _MSG_FASTOPEN, _MSG_FASTOPEN),)))
    return found
