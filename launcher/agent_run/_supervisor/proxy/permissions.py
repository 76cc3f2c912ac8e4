"""The hosts that a run may reach now. Operators add to them in a file, which is read after a miss.

So an `allow` holds from the moment that it is written, even if the supervisor is not awake.
"""

from __future__ import annotations

import sys
import threading
from typing import TYPE_CHECKING

from agent_run._policy import hosts
from agent_run._policy.grants import ASK
from agent_run._policy.hosts import Rule
from agent_run._supervisor.proxy.config import Config

if TYPE_CHECKING:
    from agent_run._state.live.record import Record
    from agent_run._state.live.run import LiveRun


class Permissions:
    def __init__(self, config: Config) -> None:
        self._config, self._lock = config, threading.Lock()
        self.rules, self.granted = config.rules(), set(config.hosts)  # a secret can add to the rules
        self.asks, self.trusts_names = config.asks, config.trusts_names
        self.amendments = 0  # how many it has read
        self._refused = list(map(hosts.parse_rule, config.refused))

    def matching(self, host: str, port: int) -> Rule | None:
        if rule := hosts.matching(self.rules, host, port):
            return rule
        self.refresh()
        return hosts.matching(self.rules, host, port)

    def refresh(self) -> Record | None:
        """None if the record cannot be read, and then nothing changes."""
        with self._lock:
            record = self.files_of(self._config.run_id).read()
            if record and len(record.amendments) > self.amendments:
                self._take_in(record)
            return record

    def files_of(self, run_id: str) -> LiveRun:
        from agent_run._state.live.run import LiveRun

        return LiveRun(self._config.live_directory, run_id)

    def _take_in(self, record: Record) -> None:
        from agent_run._policy.widening import host_rules

        added = [rule for rule in host_rules(record.identity.grants) if str(rule) not in self.granted]
        # A name that only the parent's @public allows must be seen to lead to a public address.
        self.trusts_names &= f"network:{hosts.PUBLIC}" not in self._parents_grants()
        self.granted |= set(map(str, added))
        self.rules = [*self.rules, *added]  # a new list, as other threads are reading the old one
        self._refused = list(map(hosts.parse_rule, (*self._config.refused, *record.refused)))
        self.asks = ASK in record.identity.grants and not record.identity.for_run
        self.amendments = len(record.amendments)

    def is_refused(self, host: str, port: int) -> bool:
        """Port 0 is for a name's lookup, which is refused only if every port is."""
        from agent_run._policy.widening import refuses

        rules = self._refused if port else (rule for rule in self._refused if rule.port is None)
        return any(refuses(rule, host, port or 443) for rule in rules)

    def may_ask(self, host: str, port: int) -> bool:
        """Only about what an operator could allow. Port 0 is for a name's lookup, and means any port."""
        from agent_run._policy.widening import may_ask

        config = self._config
        is_port_taken = sys.platform == "darwin" or port in (config.port, *config.published)
        if not self.asks or (host == hosts.LOCALHOST and is_port_taken):
            return False
        ceiling = self._parents_grants() if config.parent_id else config.tokens_grants
        return may_ask(host, port, config.expected_denials, ceiling)

    def _parents_grants(self) -> tuple[str, ...]:
        """As they are now, since the parent can be widened too."""
        parent = self.files_of(self._config.parent_id).read() if self._config.parent_id else None
        return parent.identity.grants if parent else ()
