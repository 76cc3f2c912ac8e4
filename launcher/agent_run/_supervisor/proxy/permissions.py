"""The hosts that a run may reach now. Operators add to them in its record, which is read after a miss.

So an `allow` holds from the moment that it is written, even if the supervisor is not awake.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from typing import TYPE_CHECKING

from agent_run._policy import hosts
from agent_run._policy.expected_denials import is_expected
from agent_run._policy.grants import ASK
from agent_run._policy.hosts import Rule
from agent_run._state import slots
from agent_run._supervisor.proxy.config import Config

if TYPE_CHECKING:
    from agent_run._state.live.record import Record


class Permissions:
    def __init__(self, config: Config, record: int | None) -> None:
        """`record` is a descriptor of the run's record."""
        self._config, self._record, self._lock = config, record, threading.Lock()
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
        from agent_run._state.live.record import read_record

        with self._lock, contextlib.suppress(OSError, slots.Damaged):
            if self._record is not None:
                record = read_record(self._record)
                if len(record.amendments) > self.amendments:
                    self._take_in(record)
                return record
        return None

    def _take_in(self, record: Record) -> None:
        from agent_run._policy.widening import host_rules

        added = [rule for rule in host_rules(record.identity.grants) if str(rule) not in self.granted]
        # A name that only the parent's @public allows must be seen to lead to a public address.
        self.trusts_names &= f"network:{hosts.PUBLIC}" not in self._parents_grants()
        self.granted |= set(map(str, added))
        self.rules = [*self.rules, *added]  # a new list, as other threads are reading the old one
        self._refused = list(map(hosts.parse_rule, (*self._config.refused, *record.refused)))
        self.asks, self.amendments = ASK in record.identity.grants, len(record.amendments)

    def is_refused(self, host: str, port: int) -> bool:
        """Port 0 is for a name's lookup, which is refused only if every port is."""
        from agent_run._policy.widening import refuses

        rules = self._refused if port else (rule for rule in self._refused if rule.port is None)
        return any(refuses(rule, host, port or 443) for rule in rules)

    def may_ask(self, host: str, port: int) -> bool:
        """Only about what an operator could allow. Port 0 is for a name's lookup, and means any port."""
        config = self._config
        if not self.asks or is_expected(config.expected_denials, host, port):
            return False
        if hosts.is_metadata(host):  # a hasty yes would cost too much
            return False
        if host == hosts.LOCALHOST and (sys.platform == "darwin" or port in (config.port, *config.published)):
            return False
        from agent_run._policy.widening import host_rules

        ceiling = self._parents_grants() if config.parents_record else config.tokens_grants
        if ceiling is None or "network" in ceiling:
            return True
        return any(rule.covers(Rule(host, port or rule.port)) for rule in host_rules(ceiling))

    def _parents_grants(self) -> tuple[str, ...]:
        """As they are now, since the parent can be widened too."""
        from agent_run._state.live.record import read_record

        if path := self._config.parents_record:
            with contextlib.suppress(OSError, slots.Damaged), slots.opened(path, os.O_RDONLY) as descriptor:
                return read_record(descriptor).identity.grants
        return ()
