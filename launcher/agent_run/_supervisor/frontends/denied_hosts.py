"""The hosts that a run was denied, for the last lines of a run in the foreground."""

from agent_run._policy import hosts
from agent_run._policy.lifecycle.model import Log
from agent_run._policy.policy import Policy
from agent_run._policy.suggested_flags import grant_flags
from agent_run._text import plural, shorten

_MAX_LISTED = 10
_MAX_HELD = 1000


class DeniedHosts:
    def __init__(self) -> None:
        self._grants: dict[tuple[str, int | None], str | None] = {}
        self._has_more = False

    def note(self, log: Log) -> None:
        host, port, grant = (log.fields.get(name) for name in ("host", "port", "grant"))
        if host and len(self._grants) < _MAX_HELD:
            self._grants[host, port] = grant
        else:
            self._has_more = True

    def summary(self, policy: Policy, run_id: str) -> list[str]:
        """`policy` includes the hosts that an operator has allowed meanwhile."""
        rules = [hosts.parse_rule(target) for target in policy.targets("host")]
        held = set(map(str, policy.grants))
        with_port = {host for host, port in self._grants if port}
        denied = {}
        for (host, port), grant in self._grants.items():
            # A name that is granted can still be refused for its address, and the grant then names that.
            is_by_name = grant == hosts.grant_for(host, port or 443)
            is_allowed = grant in held or (is_by_name and hosts.matching(rules, host, port or 443))
            if not is_allowed and (port or host not in with_port):
                denied[hosts.authority(host, port)] = grant
        if not denied:
            return []
        listed = list(denied)[:_MAX_LISTED]
        names = ", ".join(shorten(name, 100) for name in listed)
        if self._has_more or len(denied) > len(listed):
            lines = [
                f"the run was denied {names} and more. See: agent-ctl events --run {run_id} --type denied"
            ]
        else:
            lines = [f"the run was denied {plural(len(denied), 'host')}: {names}"]
        if grants := list(dict.fromkeys(filter(None, map(denied.get, listed)))):
            lines.append(
                f"to allow {'it' if len(denied) == 1 else 'them'}, add: {' '.join(grant_flags(grants))}"
            )
        return lines
