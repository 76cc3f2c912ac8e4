"""What a proxy is told. It gets this through a channel, never in its arguments or environment."""

import binascii
import contextlib
import ipaddress
from collections.abc import Mapping

from msgspec import Struct

from agent_run._policy import hosts, routes
from agent_run._policy.direct import Resolver
from agent_run._policy.github import Site
from agent_run._policy.hosts import Rule, parse_rule
from agent_run._policy.policy import Price, Route, RuleList
from agent_run._state.live.spending import Quota
from agent_run.errors import Unenforceable

USER = "agent"  # goes with the password
MAX_CONNECTIONS = 256
MAX_HEAD_BYTES = 64 << 10


class Secret(Struct, frozen=True):
    """There is one for each base URL variable of each granted secret."""

    route: Route
    value: str
    placeholder: str
    prefix: str  # the first segment of the path that leads to it
    suffix: str = ""  # what the variable holds after that


class Corporate(Struct, frozen=True):
    """The caller's own proxy."""

    host: str
    port: int
    authorization: bytes | None


class Config(Struct, frozen=True, kw_only=True):
    hosts: tuple[str, ...]
    port: int  # its own, as the run sees it
    password: str | None  # asked of clients, where other programs can reach it
    secrets: tuple[Secret, ...]
    prices: tuple[Price, ...]
    quotas: tuple[Quota, ...]
    corporate: dict[str, Corporate]  # by scheme
    no_proxy: str
    expires: float | None = None  # with the run's token
    trusts_names: bool  # to the corporate proxy, which may know private ones
    trust: tuple[str | None, str | None]  # a file and a directory of certificates
    github: Site | None = None
    resolver: Resolver = Resolver((), (), "")
    has_own_loopback: bool = False  # the run has a network namespace
    has_network: bool = False  # the run has all of it, so no host is denied
    expected_denials: tuple[str, ...] = ()
    corporate_problem: str | None = None  # the caller's proxy is of no use, and no host needed it at launch
    published: tuple[int, ...] = ()
    asks: bool = False  # the run has network:@ask
    ask_timeout: float = 0.0
    refused: tuple[str, ...] = ()  # by an operator, before the run was resumed
    tokens_grants: tuple[str, ...] | None = None  # nobody is asked about a host beyond these
    live_directory: str = ""  # where the records are
    run_id: str = ""
    parent_id: str | None = None  # of a sub-agent. Its grants take the place of the token's
    key_rules: tuple[RuleList, ...] = ()

    def rules(self) -> list[Rule]:
        storage = self.github.storage if self.github else ()
        return [parse_rule(text) for text in (*self.hosts, *storage)]


def basic(credentials: bytes) -> bytes:
    return b"Basic " + binascii.b2a_base64(credentials, newline=False)


def variable(caller: Mapping[str, str], name: str) -> str:
    return caller.get(name) or caller.get(name.upper()) or ""


def corporate_proxies(caller: Mapping[str, str]) -> dict[str, Corporate]:
    found = {}
    for scheme in ("http", "https"):
        name = next((n for n in (f"{scheme}_proxy", "all_proxy") if variable(caller, n)), None)
        if name is None:
            continue
        kind, _, rest = variable(caller, name).strip().rpartition("://")
        credentials, _, address = rest.rpartition("@")
        parts = hosts.split_authority(address.rstrip("/"))
        if kind.lower() not in ("", "http") or parts is None:
            raise Unenforceable(
                f"the run's proxy can chain only to an http:// proxy, and ${name.upper()} is not one. "
                "Set it like http://proxy.example.com:3128, or unset it"
            )
        from urllib.parse import unquote_to_bytes

        authorization = basic(unquote_to_bytes(credentials)) if credentials else None
        found[scheme] = Corporate(parts[0], parts[1] or 80, authorization)
    return found


def bypasses(no_proxy: str, host: str, port: int) -> bool:
    if routes.is_loopback(host):
        return True
    for entry in no_proxy.lower().replace(",", " ").split():
        name, only_port = hosts.split_authority(entry) or (entry, None)
        name = name.lstrip("*.")
        if only_port in (None, port) and (entry == "*" or host == name or host.endswith(f".{name}")):
            return True
        with contextlib.suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(entry, strict=False):
                return True
    return False
