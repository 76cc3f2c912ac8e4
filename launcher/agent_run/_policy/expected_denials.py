"""Denials that a profile has marked as expected. They are refused and logged, but nobody is told of them."""

from collections.abc import Iterable

from agent_run._policy import hosts


def is_expected(patterns: Iterable[str], host: str | None, port: int | None) -> bool:
    """`host` is normalised, as in the event. The denial of a name's lookup has no port."""
    if not host:
        return False
    return any(rule.covers(hosts.Rule(host, port or rule.port)) for rule in map(hosts.parse_rule, patterns))
