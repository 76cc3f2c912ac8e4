"""Denials that a profile has marked as expected. They are refused and logged, but nobody is told of them."""

from agent_run._policy import hosts
from agent_run._policy.policy import Policy


def is_expected(policy: Policy, host: str | None, port: int | None) -> bool:
    """`host` is normalised, as in the event."""
    if not (host and port):
        return False
    return hosts.matching(map(hosts.parse_rule, policy.expected_denials), host, port) is not None
