"""What a client that ignores the proxy's variables can connect to.

The proxy is the run's name server, and never passes a question on. It gives each granted name an alias: an
address that means something only in the run. A connection to an alias, or to a granted address, is a tunnel.
"""

import ipaddress
from collections.abc import Collection, Iterable, Sequence

from msgspec import Struct

from agent_run._policy import hosts
from agent_run._policy.hosts import Rule

ALIASES = ipaddress.IPv4Network("198.19.0.0/16")  # set aside for tests (RFC 2544), and never routed
MAX_NAMES = 1000
MAX_UNGRANTED_NAMES = 200  # that get an alias under network:@ask, besides those
DNS_PORT = 53
COMMON_PORTS = (22, 80, 443)  # @public has every port, but each needs a listener
_DEFAULT_NAME_SERVER = "127.0.0.1"


class Resolver(Struct, frozen=True):
    """How programs in the run will look names up."""

    servers: tuple[str, ...]
    search: tuple[str, ...]
    own_name: str


def parse_resolver(resolv_conf: str, own_name: str) -> Resolver:
    servers, search = [_DEFAULT_NAME_SERVER], own_name.lower().split(".", 1)[1:]
    for keyword, *values in filter(None, map(str.split, resolv_conf.lower().splitlines())):
        if keyword == "nameserver" and values and hosts.is_address(values[0]) and hosts.normalise(values[0]):
            servers.append(str(ipaddress.ip_address(values[0])))
        elif keyword in ("search", "domain"):
            search += [value.removesuffix(".") for value in values]
    return Resolver(tuple(dict.fromkeys(servers)), tuple(search), own_name.lower())


def is_alias(address: str) -> bool:
    return ipaddress.ip_address(address) in ALIASES


def ports_for(rules: Sequence[Rule], host: str) -> list[int]:
    ports = {*COMMON_PORTS, *(rule.port for rule in rules if rule.port)}
    return [port for port in sorted(ports) if hosts.matching(rules, host, port)]


def granted_addresses(rules: Sequence[Rule]) -> list[tuple[str, int]]:
    addresses = dict.fromkeys(rule.pattern for rule in rules if hosts.is_address(rule.pattern))
    return [(address, port) for address in addresses for port in ports_for(rules, address)]


def every_address(rules: Sequence[Rule]) -> list[tuple[str, int]]:
    """The granted addresses, and the loopback's two for each granted port of the host's."""
    local = (rule.port for rule in rules if rule.pattern == hosts.LOCALHOST and rule.port)
    return granted_addresses(rules) + [(address, port) for port in local for address in hosts.LOOPBACK]


def highest_port(rules: Iterable[Rule]) -> int:
    return max((rule.port or 0 for rule in rules if rule.pattern != hosts.LOCALHOST), default=0)


def is_granted(rules: Iterable[Rule], name: str) -> bool:
    """On any port."""
    return any(rule.covers(Rule(name, rule.port)) for rule in rules)


def is_resolvers_own(name: str, resolver: Resolver, rules: Sequence[Rule], refused: Collection[str]) -> bool:
    """Whether no program asked for this host: it is the machine's name, or one with a search domain added."""
    is_named = is_granted((rule for rule in rules if rule.pattern != hosts.PUBLIC), name)
    stems = [name.removesuffix(f".{domain}") for domain in resolver.search if name.endswith(f".{domain}")]
    if any(stem in refused for stem in stems):
        return True
    is_local = resolver.own_name in (name, *stems) or name.rpartition(".")[2] in (hosts.LOCALHOST, "arpa")
    return not is_named and (is_local or any("." in stem for stem in stems))
