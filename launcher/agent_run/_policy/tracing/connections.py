"""Connections that a traced run tried past its proxy, or without one. No other event names their address."""

from collections.abc import Callable, Iterable

from agent_run._policy import hosts
from agent_run._policy.lifecycle.model import Log
from agent_run._policy.plan import Plan
from agent_run._policy.suggested_flags import grant_flag
from agent_run._policy.tracing.access import Access
from agent_run._text import storable

_DNS_PORT = 53
_MAX_REPORTED = 100


class Connections:
    def __init__(
        self, plan: Plan, proxy_ports: Iterable[int], host_listens_on: Callable[[int], bool]
    ) -> None:
        self._plan, self._host_listens_on = plan, host_listens_on
        self._own_ports = set(proxy_ports)
        self._reported: set[str] = set()

    def judge(self, access: Access) -> list[Log]:
        """Its `path` is an address, and its `detail` a port."""
        host, port = hosts.normalise(access.path), int(access.detail)
        program = storable(access.program)
        if access.action == "serve":
            self._own_ports.add(port)
            return []
        if self._plan.network or host is None or not port or len(self._reported) >= _MAX_REPORTED:
            return []
        if port == _DNS_PORT:
            fix = "Add: --grant network:HOST. With one such grant, each host that is denied is named"
            reason = f"{program} tried to look up a host, but this run has no network. {fix}"
            fields = {"program": program, "syscall": "connect", "grant": None}
            return [] if self._plan.proxy else self._once("", Log("denied", "network", reason, fields))
        if access.action != "dial" or not self._is_denied(host, port):
            return []
        grant, where = hosts.grant_for(host, port), hosts.authority(host, port)
        reason = f"{program} may not connect to {where}. Add: {grant_flag(grant)}"
        details = {"host": host, "port": port, "grant": grant, "count": 1, "repeat": False}
        return self._once(where, Log("denied", "host", reason, details))

    def _is_denied(self, host: str, port: int) -> bool:
        if host == hosts.LOCALHOST:
            return port not in self._own_ports and self._host_listens_on(port)
        return not self._plan.proxy  # which has addresses of its own in the run

    def _once(self, key: str, log: Log) -> list[Log]:
        is_new = key not in self._reported
        self._reported.add(key)
        return [log] if is_new else []
