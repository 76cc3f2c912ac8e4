"""Which hosts a run may reach. A name is validated, then matched, and only then may anyone look it up."""

from __future__ import annotations

import functools
import ipaddress
import re
from collections.abc import Iterable

from msgspec import Struct

from agent_run._text import quoted
from agent_run.errors import PolicyError

PUBLIC, LOCALHOST = "@public", "localhost"
LOOPBACK = ("127.0.0.1", "::1")
_USUAL_PORTS = (80, 443)
_MAX_NAME_LENGTH = 253
_NAME = re.compile(r"(?:[a-z0-9_][a-z0-9_-]{0,62}\.)*[a-z0-9_][a-z0-9_-]{0,62}")
_NUMERIC_END = re.compile(r"(?:^|\.)(?:[0-9]+|0x[0-9a-f]*)$")
# Listed here, as Python's own idea of "global" differs between its versions.
_NOT_PUBLIC = (
    "0.0.0.0/8", "10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "169.254.0.0/16", "172.16.0.0/12",
    "192.0.0.0/24", "192.0.2.0/24", "192.88.99.0/24", "192.168.0.0/16", "198.18.0.0/15", "198.51.100.0/24",
    "203.0.113.0/24", "224.0.0.0/3",
    "168.63.129.16/32",  # Azure's host agent
    "2001::/23", "2001:db8::/32", "2002::/16", "3fff::/20",
)  # fmt: skip
# Where clouds hand out a machine's credentials: link-local addresses, and those of AWS, Azure and Alibaba.
_METADATA = ("169.254.0.0/16", "fe80::/10", "fd00:ec2::/32", "168.63.129.16/32", "100.100.100.200/32")
_GLOBAL_UNICAST, _NAT64 = "2000::/3", "64:ff9b::/96"
_network = functools.cache(ipaddress.ip_network)  # a launch needs none of these, so each is parsed on use


class Rule(Struct, frozen=True):
    pattern: str  # a host, *.NAME or @public
    port: int | None = None

    def __str__(self) -> str:
        return authority(self.pattern, self.port)

    def covers(self, other: Rule) -> bool:
        """Whether it allows all that the other does. A name leads only to public addresses."""
        if self.pattern == PUBLIC:
            return other.pattern != LOCALHOST and (not is_address(other.pattern) or is_public(other.pattern))
        ports, wanted = ({rule.port} if rule.port else set(_USUAL_PORTS) for rule in (self, other))
        is_beneath = self.pattern.startswith("*.") and other.pattern.endswith(self.pattern[1:])
        return wanted <= ports and (is_beneath or self.pattern == other.pattern)


def authority(host: str, port: int | None) -> str:
    return (f"[{host}]" if ":" in host else host) + (f":{port}" if port else "")


def grant_for(host: str, port: int) -> str:
    return f"network:{authority(host, None if port in _USUAL_PORTS and host != LOCALHOST else port)}"


def is_address(host: str) -> bool:
    return ":" in host or _NUMERIC_END.search(host) is not None


def is_public(address: str) -> bool:
    found = ipaddress.ip_address(address)
    if found in _network(_NAT64):
        found = ipaddress.IPv4Address(int(found) & 0xFFFFFFFF)
    is_routed = found.version == 4 or found in _network(_GLOBAL_UNICAST)
    return is_routed and not any(found in _network(one) for one in _NOT_PUBLIC)


def is_metadata(host: str) -> bool:
    """`host` is normalised."""
    networks = map(_network, _METADATA)
    return is_address(host) and any(ipaddress.ip_address(host) in network for network in networks)


def normalise(host: str) -> str | None:
    """Its one spelling. None for odd bytes, and for numbers that resolvers read in more than one way."""
    if not host.isascii() or "%" in host:
        return None
    host = host.lower().removesuffix(".")
    if not is_address(host):
        return host if len(host) <= _MAX_NAME_LENGTH and _NAME.fullmatch(host) else None
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    address = getattr(address, "ipv4_mapped", None) or address
    if address.is_unspecified:
        return None
    return LOCALHOST if str(address) in LOOPBACK else str(address)


def split_authority(text: str) -> tuple[str, int | None] | None:
    match = re.fullmatch(r"(?:\[([^\[\]:]*+:[^\[\]]*+)\]|([^\[\]:]+))(?::([0-9]{1,5}))?", text)
    if not match or (match[3] and not 0 < int(match[3]) < 65536):
        return None
    return match[1] or match[2], int(match[3]) if match[3] else None


def parse_rule(text: str) -> Rule:
    text = text.strip()
    if text.lower() == PUBLIC:
        return Rule(PUBLIC)
    if not text:
        raise PolicyError("the grant network: names no host. Remove it, or write network for every host")
    written, port = split_authority(text) or ("", None)
    wildcard = "*." if written.startswith("*.") else ""
    host = normalise(_in_ascii(written.removeprefix(wildcard)))
    if host is None or (wildcard and (is_address(host) or host == LOCALHOST)):
        raise PolicyError(
            f"{quoted(text)} is not a host. Write it like network:example.com, network:*.example.com:8443, "
            "network:[2001:db8::1]:443 or network:@public, with no scheme or path"
        )
    if host == LOCALHOST and port is None:
        raise PolicyError("the host's loopback is granted port by port. Write: network:localhost:PORT")
    return Rule(wildcard + host, port)


def _in_ascii(name: str) -> str:
    if len(name) > _MAX_NAME_LENGTH + 1:  # it may end in a dot. Encoding takes quadratic time
        return ""
    try:
        return name if name.isascii() else name.encode("idna").decode()
    except UnicodeError:
        return ""


def matching(rules: Iterable[Rule], host: str, port: int) -> Rule | None:
    """`host` is normalised. A rule that names it goes before @public."""
    covering = (rule for rule in rules if rule.covers(Rule(host, port)))
    return min(covering, key=lambda rule: rule.pattern == PUBLIC, default=None)


def may_dial(rules: Iterable[Rule], address: str, port: int) -> bool:
    """For what a granted name has resolved to. Whoever owns the name chooses that."""
    host = normalise(address)
    if host is None:
        return False
    return (host != LOCALHOST and is_public(host)) or matching(rules, host, port) is not None
