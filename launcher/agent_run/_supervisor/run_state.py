"""The state of one run, which the supervisor's parts share: its lifecycle, its record and its log."""

from __future__ import annotations

import contextlib
import signal
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from msgspec.structs import replace

from agent_run._policy.lifecycle import model as m
from agent_run._policy.lifecycle import state_machine
from agent_run._policy.policy import Policy
from agent_run._policy.syscalls import Denial
from agent_run._sandbox.backend import Backend, SandboxFactory
from agent_run._sandbox.posix.reactor import Reactor
from agent_run._state.actions.entries import entries_for
from agent_run._state.actions.registration import Registration
from agent_run._state.live.record import Identity, Record, Status
from agent_run._state.store import Store
from agent_run._supervisor.request import LaunchRequest, Relaunch
from agent_run.errors import LAUNCHER_FAILED

if TYPE_CHECKING:
    from socket import socket

    from agent_run._state.homes import KeptHome
    from agent_run._state.live.spending import Quota
    from agent_run._supervisor.budget_watch import BudgetWatch
    from agent_run._supervisor.subagent_policy import Parent

_RECHECK_SECONDS = 1.0


class Launch(Struct, frozen=True, kw_only=True):
    """What stays the same for every attempt of a run."""

    request: LaunchRequest
    policy: Policy
    identity: Identity
    store: Store
    backend: Backend
    factory: SandboxFactory
    published: dict[int, socket]
    home: KeptHome | None
    parent: Parent | None
    stored_policy: str | None

    @property
    def relaunch(self) -> Relaunch:
        """What it carries over from an earlier run. For a new run that is nothing."""
        return self.request.relaunch or Relaunch(self.policy, "", "")


class RunState:
    """A part tells it what happened with `feed`. It knows none of the parts."""

    def __init__(self, launch: Launch) -> None:
        """Registers the run."""
        policy, earlier = launch.policy, launch.relaunch
        self.launch, self.policy, self.identity, self.store = launch, policy, launch.identity, launch.store
        self.reactor = Reactor()
        self.denials: dict[tuple[str, str], Denial] = {}
        # The supervisor sets these.
        self.on_step: Callable[[list[m.Action]], None] = lambda actions: None
        self.on_logged: Callable[[list[m.Log]], None] = lambda logs: None
        self.alert: Callable[[str], None] = lambda text: None  # the frontend sets this
        self.on_amended: Callable[[Record], None] = lambda record: None  # the attempt's proxy sets this
        # WrapperSignals sets these.
        self.has_stop_signal = False  # one has arrived that the loop has yet to take
        self.take_signals: Callable[[], None] = lambda: None
        self._inputs: deque[m.Input] = deque()
        self._is_stepping = False
        self._newly_granted = earlier.granted
        rules = m.Rules(**{name: getattr(policy, name) for name in m.Rules.__struct_fields__})
        lifecycle = m.Lifecycle(rules, "queued" if policy.max_concurrent else "starting", earlier.attempts)
        self.status = Status(lifecycle, usage=earlier.usage, has_ledger=earlier.has_ledger)
        self.registration = Registration(self.store, self.identity, self.status)
        self.quotas: tuple[Quota, ...] = ()  # its own, then its ancestors'
        self._budget_watch: BudgetWatch | None = None
        if policy.routes or policy.budgets or policy.has("delegate") or earlier.spent:
            try:
                self.open_quota()
            except OSError as error:
                self.registration.run.remove()
                self.registration.close()
                raise self.store.unwritable(error) from None

    @property
    def lifecycle(self) -> m.Lifecycle:
        return self.status.lifecycle

    @property
    def record(self) -> Record:
        return Record(self.identity, self.status)

    def open_quota(self) -> tuple[Quota, ...]:
        """Start counting what the run spends, if that has not begun."""
        if not self.quotas:
            from agent_run._state.live import spending

            spending.create(self.store.runs[self.identity.id].tally, self.launch.relaunch.spent)
            self.quotas = (self._own_quota(), *(self.launch.parent.quotas if self.launch.parent else ()))
        return self.quotas

    def _own_quota(self) -> Quota:
        from agent_run._state.live.spending import Quota

        files, identity = self.store.runs[self.identity.id], self.identity
        whose = (identity.agents, identity.tenant, identity.family)
        return Quota(files.tally, files.fifo, self.policy.budgets, self.store.standing, *whose)

    def _check_budgets(self) -> None:
        if self._budget_watch is None:
            from agent_run._supervisor.budget_watch import BudgetWatch

            so_far, is_followup = self.launch.relaunch.spent, bool(self.policy.followup)
            self._budget_watch = BudgetWatch(self._own_quota(), so_far, is_followup=is_followup)
        watch = self._budget_watch
        if cause := watch.look(is_running=self.lifecycle.released):
            self.feed(m.Stop(cause, time.monotonic() + self.lifecycle.rules.grace, signal.SIGTERM))
        elif self.lifecycle.released and not self.lifecycle.cause:
            self.log(*watch.new_warnings())
        if watch.is_under_standing and not self.lifecycle.cause:
            with contextlib.suppress(OSError):  # so that its effects are counted. A report would try again
                self.open_quota()
        self.reactor.call_at(None if self.lifecycle.cause else watch.next_look(), self._check_budgets)

    def publish(self, **changes: Any) -> None:
        """Write the status, with these changes, to the record. Raises OSError."""
        self.status = replace(self.status, **changes)
        self.registration.publish(self.status)

    def log(self, *logs: m.Log) -> None:
        if logs:
            stored_policy = self.launch.stored_policy if logs[0].type in ("launched", "queued") else None
            if stored_policy and (grants := self._newly_granted):  # only now does a later resume have them
                self._newly_granted, fields = (), {"grants": grants, "actor": self.launch.relaunch.actor}
                logs = (m.Log("granted", "resume", f"resumed with {', '.join(grants)}", fields), *logs)
            self.store.history.append(entries_for(logs, self.record, self.store.switch, stored_policy))
            self.on_logged(list(logs))

    def feed(self, happened: m.Input) -> None:
        """Step the state machine. An input that an action gives rise to waits until that step is complete."""
        self._inputs.append(happened)
        if self._is_stepping:
            return
        self._is_stepping = True
        while self._inputs:
            lifecycle, actions = state_machine.step(self.lifecycle, self._inputs.popleft(), time.monotonic())
            if actions or lifecycle != self.lifecycle:
                self.status = replace(self.status, lifecycle=lifecycle)
                self.on_step(actions)
        self._is_stepping = False

    def abandon(self, why: str) -> None:
        """End a run that operators can no longer find or mark."""
        if self.lifecycle.cause is None:
            cause = m.Cause("lost", "record-damaged", f"the run was ended as {why}", LAUNCHER_FAILED)
            self.feed(m.Stop(cause))

    def _take_in_amendments(self, record: Record) -> None:
        """Later attempts, sub-agents and the log get the hosts that an operator has allowed."""
        from agent_run._policy.widening import widened

        if record.identity != self.identity:
            self.identity, self.policy = record.identity, widened(self.policy, record.identity.grants)
            self.launch = replace(self.launch, identity=self.identity, policy=self.policy)
        self.on_amended(record)

    def refresh(self) -> m.Cause | None:
        """Read the switch and the record, and act on them. Returns whatever forbids a new attempt."""
        identity, is_held = self.identity, False
        flip = self.store.switch.blocking(identity.agents, identity.tenant, self.launch.relaunch.despite)
        record = self.registration.read(self.record)
        if record.amendments:
            self._take_in_amendments(record)
        for stop in record.stops:
            self.feed(stop)
        if flip:
            self.feed(m.Stop(flip.cause()) if flip.state == "off" else m.Drain(flip.cause()))
        if identity.held_token or identity.ancestors or identity.for_run:
            from agent_run._supervisor import stop_conditions

            for stop in stop_conditions.stops(self.store, self.record, self.launch.relaunch):
                self.feed(stop)
            self.reactor.call_at(stop_conditions.next_check(identity, self.lifecycle), self.refresh)
            is_held = not self.lifecycle.released and stop_conditions.is_held_from_above(self.store, identity)
        if self.policy.budgets or self.store.has_budgets():
            self._check_budgets()
        if self.registration.backup is None:  # were its files deleted, nothing could wake it
            self.reactor.call_at(time.monotonic() + _RECHECK_SECONDS, self.refresh)
        if record.is_damaged:
            self.abandon("its record is damaged")
        if record.drain:
            self.feed(record.drain)
        self.feed(m.Pause() if record.pause or is_held else m.Unpause())
        return flip.cause() if flip else None
