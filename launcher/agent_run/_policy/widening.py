"""Giving a run more than it was launched with: what an operator's words mean, and what they answer."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from agent_run._policy import direct, hosts, narrowing, routes
from agent_run._policy.expected_denials import is_expected
from agent_run._policy.grants import ASK, GRANTS, Grant, parse_grants
from agent_run._policy.hosts import Rule
from agent_run._policy.policy import Ceiling, Policy
from agent_run._text import quoted
from agent_run.errors import PolicyError

LIVE_KINDS = ("host", "ask")  # the proxy enforces these. The kernel's rules are fixed when an attempt starts
_PREFIX = "network:"
_GRANT_NAMES = {form.partition(":")[0] for form in GRANTS}


def parse_typed(text: str) -> list[Grant]:
    """A grant as `--grant` takes it, or a host or URL as it is pasted from an error."""
    text = text.lstrip()
    name = text.partition(":")[0].partition(",")[0].strip().lower().replace("-", "_")
    has_port = text.partition(":")[2].strip().isdigit()
    is_host = has_port or name == hosts.LOCALHOST or any(sign in name for sign in ".@[")
    if name not in _GRANT_NAMES and (is_host or "://" in text):
        text, name = _PREFIX + text, "network"
    if name == "network" and (url := routes.parse_url(text.partition(":")[2].strip().partition("#")[0])):
        text = hosts.grant_for(url.host, url.port)
    return parse_grants(text)


def parse_host(text: str) -> Rule:
    """One host or pattern, with or without `network:`."""
    grants = parse_typed(text if text.strip().lower().startswith(_PREFIX) else _PREFIX + text)
    if len(grants) != 1 or grants[0].target is None:
        raise PolicyError(f"{quoted(text)} is not one host. Write it like example.com or example.com:8443")
    return hosts.parse_rule(grants[0].target)


def network_grants(texts: Iterable[str]) -> tuple[Grant, ...]:
    """Those of a record's grants that say which hosts a run may reach, or ask for."""
    return tuple(parse_grants(text)[0] for text in texts if text.partition(":")[0] == "network")


def host_rules(texts: Iterable[str]) -> list[Rule]:
    named = (text.removeprefix(_PREFIX) for text in texts if text.startswith(_PREFIX) and text != ASK)
    return list(map(hosts.parse_rule, named))


def widened(policy: Policy, texts: Iterable[str]) -> Policy:
    """With the hosts among these grants, which are all that can be added to a live run."""
    added = (grant for grant in network_grants(texts) if grant.kind in LIVE_KINDS)
    return replace(policy, grants=tuple(dict.fromkeys([*policy.grants, *added])))


def is_held(held: tuple[Grant, ...], grant: Grant) -> bool:
    """Whether it would add nothing. Naming a path or a host opens more than a wider grant does."""
    return grant in held or (grant.kind in LIVE_KINDS and Grant("network") in held)


def beyond(ceilings: Iterable[Ceiling], workspace: str, grants: tuple[Grant, ...]) -> str | None:
    """The first thing that one of the ceilings does not allow."""
    return next(filter(None, (narrowing.excess(ceiling, workspace, grants) for ceiling in ceilings)), None)


def may_ask(host: str, port: int, expected_denials: tuple[str, ...], ceiling: Sequence[str] | None) -> bool:
    """Under network:@ask. `ceiling` is the grants of the run's parent or token. Port 0 means any port."""
    if is_expected(expected_denials, host, port):
        return False
    # A hasty yes to the first would cost too much, and the second leads nowhere.
    if hosts.is_metadata(host) or (hosts.is_address(host) and direct.is_alias(host)):
        return False
    if ceiling is None or "network" in ceiling:
        return True
    return any(rule.covers(Rule(host, port or rule.port)) for rule in host_rules(ceiling))


def refuses(rule: Rule, host: str, port: int) -> bool:
    """A refusal that names no port is of every port."""
    return Rule(rule.pattern, rule.port or port).covers(Rule(host, port))


def is_answered(grants: Iterable[str], refused: Iterable[str], host: str, port: int) -> bool:
    is_refused = any(refuses(hosts.parse_rule(text), host, port) for text in refused)
    return is_refused or hosts.matching(host_rules(grants), host, port) is not None


def shown(host: str, port: int) -> str:
    """A host as a person is asked about it. One who allows an address should know if it is a private one."""
    is_private = hosts.is_address(host) and not hosts.is_public(host)
    return hosts.grant_for(host, port).removeprefix(_PREFIX) + " (not a public address)" * is_private


def answers(run_id: str, host: str, port: int) -> tuple[str, str]:
    """The commands that allow and refuse a host. It is normalised, so only IPv6's brackets need quotes."""
    grant = hosts.grant_for(host, port)
    quote = "'" * ("[" in grant)
    return (
        f"agent-ctl allow {run_id} {quote}{grant}{quote}",
        f"agent-ctl refuse {run_id} {quote}{grant.removeprefix(_PREFIX)}{quote}",
    )
