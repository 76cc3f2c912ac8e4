"""Denials that a profile has marked as expected. They are refused and logged, but nobody is told of them."""

from collections.abc import Iterable

from agent_run._policy import hosts


def is_expected(patterns: Iterable[str], host: str | None, port: int | None) -> bool:
    """`host` is normalised, as in the event."""
    if not (host and port):
        return False
    return hosts.matching(map(hosts.parse_rule, patterns), host, port) is not None
