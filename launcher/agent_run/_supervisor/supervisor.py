"""The supervisor's loop: tell the lifecycle what happened, and carry out what it answers."""

from __future__ import annotations

import contextlib
import os
import time
from collections import deque
from collections.abc import Mapping
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import asdict, replace

from agent_run._policy import protections
from agent_run._policy.lifecycle import model as m
from agent_run._policy.lifecycle import state_machine
from agent_run._policy.plan import Plan
from agent_run._policy.policy import Policy
from agent_run._policy.syscalls import Denial
from agent_run._sandbox.posix import scratch
from agent_run._sandbox.posix.reactor import Reactor
from agent_run._sandbox.system.factory import SandboxFactory
from agent_run._sandbox.system.processes import Tree
from agent_run._state import slots
from agent_run._state.actions.entries import entries_for
from agent_run._state.actions.finishing import finish_run
from agent_run._state.history import stored_policy
from agent_run._state.history.history import History
from agent_run._state.live.record import Identity, Record, Status
from agent_run._state.live.run import LiveRun, Registration, descendants
from agent_run._state.store import Store
from agent_run._state.switch import Switch
from agent_run._supervisor import reports
from agent_run._supervisor.attempt import Attempt
from agent_run._supervisor.frontends.base import Frontend
from agent_run._supervisor.gate import MAX_EXPLAINED, launch_failure
from agent_run._supervisor.preparation import Prepared, prepare
from agent_run._supervisor.request import Relaunch
from agent_run._text import storable
from agent_run.errors import LAUNCHER_FAILED, Error, describe

if TYPE_CHECKING:
    from socket import socket

    from agent_run._state.live.spending import Quota
    from agent_run._supervisor.guest_socket.service import GuestService
    from agent_run._supervisor.standby import Standby
    from agent_run._supervisor.subagent_policy import Parent


class Launch(Struct, frozen=True):
    """What stays the same for every attempt of a run."""

    identity: Identity
    policy: Policy
    caller: Mapping[str, str]  # the caller's environment
    factory: SandboxFactory
    published: dict[int, socket]
    parent: Parent | None
    relaunch: Relaunch | None


class Supervisor:
    def __init__(self, launch: Launch, state: Store, journal: History, frontend: Frontend) -> None:
        """Registers the run. From here on, `off` can find it."""
        policy, identity = launch.policy, launch.identity
        rules = m.Rules(
            policy.timeout, policy.grace, policy.restart, policy.max_restarts, policy.backoff, policy.lease
        )
        self.identity, self.journal, self.reactor = identity, journal, Reactor()
        relaunch = launch.relaunch or Relaunch("", "")
        lifecycle = m.Lifecycle(rules, "queued" if policy.max_concurrent else "starting", relaunch.attempts)
        self.status = Status(lifecycle, usage=relaunch.usage, has_ledger=relaunch.has_ledger)
        self._relaunch = relaunch
        self.attempt: Attempt | None = None
        self.prepared: Prepared | None = None
        self.launch, self.state, self.frontend = launch, state, frontend
        self._switch = Switch(state.switch)
        self.denials: dict[tuple[str, str], Denial] = {}
        self._inputs: deque[m.Input] = deque()
        self._is_stepping = False
        self._guest: GuestService | None = None
        self._standby: Standby | None = None
        self.registration = Registration(state, identity, self.status)
        self.quotas: tuple[Quota, ...] = ()  # its own, then its ancestors'
        if policy.routes or policy.budgets or policy.has("delegate") or relaunch.spent:
            self.open_quota()

    def open_quota(self) -> tuple[Quota, ...]:
        if not self.quotas:
            from agent_run._state.live import spending

            run, parent = self.registration.run, self.launch.parent
            spending.create(run.tally, self._relaunch.spent)
            self.quotas = (
                spending.Quota(run.tally, run.fifo, self.launch.policy.budgets),
                *(parent.quotas if parent else ()),
            )
        return self.quotas

    def start_standby(self) -> None:
        if self._standby is None:
            from agent_run._supervisor.standby import Standby

            self._standby = Standby(
                self.registration.run,
                self.launch.policy,
                self.launch.caller,
                errors=2 if self.frontend.is_watched else 1,
            )

    def note_ledger(self) -> None:
        """Before its first entry, so that whoever closes the run's books looks there."""
        if not self.status.has_ledger:
            self.status = replace(self.status, has_ledger=True)
            self.registration.publish(self.status)

    def see_debts_settled(self) -> None:
        """For after `run`. It can take minutes, so signals should have their usual effect by then."""
        if self._standby:
            self._standby.finish(self.journal, self.frontend.say, may_owe=self.status.has_ledger)

    def run(self, guess: Plan | None = None) -> m.Cause:
        """Returns why the run ended, once it is empty and in history."""
        try:
            self.reactor.watch(self.registration.wakeups, lambda _: self.on_wakeup())
            self.frontend.connect(self)
            self._begin(guess)
            self.journal.warm_up()
            while (lifecycle := self.status.lifecycle).phase != "ended":
                self.reactor.call_at(state_machine.next_deadline(lifecycle), self._on_deadline)
                self.reactor.turn()
        finally:
            # After a fault of ours the record stays, and agent-ctl reports the run as lost.
            self.status.tree.kill()
            self.registration.close()
        if self.launch.policy.max_concurrent:
            from agent_run._supervisor import queueing

            queueing.wake_the_next(self)
        assert lifecycle.cause is not None
        return lifecycle.cause

    def _begin(self, guess: Plan | None) -> None:
        policy = self.launch.policy
        if self.identity.hook or self.status.has_ledger:
            self.start_standby()
        if self.identity.life:
            self._remember(
                m.Log("resumed", None, "resumed from its checkpoint", {"actor": self._relaunch.actor})
            )
        if not policy.max_concurrent:
            # Without mounts, each Plan names a new scratch directory, so no guess can be right.
            self._spawn(
                self._relaunch.attempts + 1, guess if self.identity.isolation == "namespaces" else None
            )
            return
        self.on_wakeup()
        if self.status.lifecycle.phase == "queued":
            self._remember(
                m.Log(
                    "queued",
                    None,
                    f"it waits its turn, as {policy.agent} runs {policy.max_concurrent} at a time",
                    {},
                )
            )
            self.frontend.on_queued()

    def _remember(self, log: m.Log) -> None:
        """From here on history knows the run, so it must end there too."""
        self.status = replace(self.status, lifecycle=replace(self.status.lifecycle, is_known=True))
        self._publish()
        self.record([log])

    def feed(self, happened: m.Input) -> None:
        """An input that an action gives rise to waits until that step is complete."""
        self._inputs.append(happened)
        if self._is_stepping:
            return
        self._is_stepping = True
        while self._inputs:
            lifecycle, actions = state_machine.step(
                self.status.lifecycle, self._inputs.popleft(), time.monotonic()
            )
            if actions or lifecycle != self.status.lifecycle:
                self.status = replace(self.status, lifecycle=lifecycle)
                self._carry_out(actions)
                self.frontend.on_state_changed()
        self._is_stepping = False

    def _carry_out(self, actions: list[m.Action]) -> None:
        logs = [action for action in actions if isinstance(action, m.Log)]
        tree = self.status.tree
        for action in actions:
            match action:
                case m.Kill():
                    tree.hold()
                    self._end_subagents()
                    tree.kill_held()
                case m.Signal(number):
                    tree.ask_to_stop(number)
                case m.NotifyGuest():
                    if self.status.lifecycle.paused_at is not None:
                        tree.unpause()
                    if self._guest:
                        self._guest.notify_of_stop()
                case m.Spawn(number):
                    self._spawn(number)
        if m.Release() in actions and self.attempt:
            # The command starts only when the record and history both say that it has.
            if self._publish():
                plan = self.attempt.prepared.plan
                extra = {"missing": plan.missing, "warnings": list(map(storable, plan.warnings))}
                self.record([replace(log, fields=log.fields | extra) for log in logs])
                self.attempt.release()
                if self.launch.policy.health_cmd:
                    from agent_run._supervisor.health import HealthChecks

                    self.attempt.health = HealthChecks(self, self.attempt)
            return
        if self.status.lifecycle.phase != "ended":
            self.record(logs)
            self._publish()
            if self.status.lifecycle.phase == "grace" and self.launch.policy.has("delegate"):
                for record in descendants(self.state, [Record(self.identity, self.status)]):
                    LiveRun(self.state, record.identity.id).wake()
            return
        if self.identity.hook:  # should we die during it, the ending is still known
            with contextlib.suppress(OSError):
                self.registration.publish(self.status)
        record = Record(self.identity, self.status)
        self.frontend.on_logged(
            finish_run(self.state, self.journal, record, logs, self.launch.caller, wait=True)
        )

    def _end_subagents(self) -> None:
        if self._guest:
            self._guest.end_subagents(self.status.lifecycle)

    def _publish(self) -> bool:
        try:
            self.registration.publish(self.status)
        except OSError as error:
            self._abandon(f"its record cannot be written ({error.strerror})")
            return False
        return True

    def _abandon(self, why: str) -> None:
        """A run that operators can no longer find or mark must not go on."""
        if self.status.lifecycle.cause is None:
            self.feed(
                m.Stop(m.Cause("lost", "record-damaged", f"the run was ended as {why}", LAUNCHER_FAILED))
            )

    def record(self, logs: list[m.Log]) -> None:
        if logs:
            recipe = self._recipe() if logs[0].type in ("launched", "queued") else None
            self.journal.append(entries_for(logs, Record(self.identity, self.status), self._switch, recipe))
            self.frontend.on_logged(logs)

    def _recipe(self) -> str | None:
        policy, parent = self.launch.policy, self.launch.parent
        if policy.followup:
            return None
        if parent:
            from agent_run._supervisor.subagent_policy import for_followups

            policy = for_followups(policy, parent)
        is_resumable = not (parent or self.frontend.is_sandbox)
        return stored_policy.encode(
            policy, self.launch.caller, is_resumable=is_resumable, ancestors=self.identity.ancestors
        )

    def _spawn(self, number: int, guess: Plan | None = None) -> None:
        """With a guess, init builds that while the Plan is worked out. Nothing runs in a wrong guess."""
        launch, run_id = self.launch, self.identity.id
        policy, factory, is_sandbox = launch.policy, launch.factory, self.frontend.is_sandbox
        variables = {"AGENT_RUN_ID": run_id, "AGENT_RUN_ATTEMPT": str(number)}
        tree = Tree(**asdict(factory.name_tree(run_id, number)))
        attempt = self.attempt = Attempt(factory, tree, variables, self.frontend, self)
        try:
            if policy.has_proxy:
                from agent_run._supervisor.proxy.handle import ProxyHandle

                attempt.add_proxy(ProxyHandle(self))
            self._point_at(attempt)
            with attempt.creating_init():
                if guess:
                    attempt.build(guess, self.state.cache, has_checks=bool(policy.health_cmd))
                prepared = prepare(
                    policy,
                    launch.caller,
                    self.state,
                    factory.kernel,
                    is_sandbox=is_sandbox,
                    parent=launch.parent.bound if launch.parent else None,
                )
                if root := prepared.facts.scratch:
                    attempt.scratch = root
                    self._point_at(attempt)
                    scratch.create(root, prepared.plan.mounts)
                if not guess:
                    attempt.build(prepared.plan, self.state.cache, has_checks=bool(policy.health_cmd))
            self._point_at(attempt)
        except Exception as error:
            attempt.fail(launch_failure(getattr(error, "code", Error.code), describe(error)))
            attempt.tree.kill()
            self.on_gone()
            return
        if guess and guess != prepared.plan:
            attempt.tree.kill()
            attempt.finish()
            self._spawn(number)
            return
        attempt.prepared = self.prepared = prepared
        if not policy.restart:
            factory.retire()
        if number == self._relaunch.attempts + 1 and not policy.followup:
            notice = protections.notice(factory.isolation, prepared.plan.missing)
            for text in filter(None, (notice, *factory.notes, *prepared.plan.warnings)):
                self.frontend.say(text)

    def _point_at(self, attempt: Attempt) -> None:
        """The record names each thing before it exists, so that agent-ctl can clear it away."""
        self.status = replace(self.status, tree=attempt.tree, scratch=attempt.scratch)
        self.registration.publish(self.status)

    def refresh(self) -> m.Cause | None:
        """Take in what operators want. Returns what, if anything, forbids a new attempt."""
        flip = self._switch.blocking(self.identity.agents, self.identity.tenant, self._relaunch.despite)
        try:
            record = self.registration.read()
        except (OSError, slots.Damaged):
            record = None
        for stop in record.stops if record else ():
            self.feed(stop)
        if flip:
            self.feed(m.Stop(flip.cause()) if flip.state == "off" else m.Drain(flip.cause()))
        is_held = False
        if self.identity.held_token or self.identity.ancestors or self.launch.policy.budgets:
            from agent_run._supervisor import stop_conditions

            for stop in stop_conditions.stops(self):
                self.feed(stop)
            is_held = not self.status.lifecycle.released and stop_conditions.is_held_by_an_ancestor(self)
        if record is None:
            self._abandon("its record is damaged")
        else:
            if record.drain:
                self.feed(record.drain)
            self.feed(m.Pause() if record.pause or is_held else m.Unpause())
        return flip.cause() if flip else None

    def _on_deadline(self) -> None:
        self.refresh()
        self.feed(m.Tick())

    def on_wakeup(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.read(self.registration.wakeups, 4096)
        self.refresh()
        if self._guest:
            self._guest.on_wakeup()
        if self.status.lifecycle.phase == "queued":
            from agent_run._supervisor import queueing

            queueing.take_turn(self)

    def on_ready(self) -> None:
        if self.attempt:
            self.refresh()
            self.feed(m.Ready())

    def on_denial(self, denial: Denial) -> None:
        if denial.kind not in self.denials and len(self.denials) < MAX_EXPLAINED:
            self.denials[denial.kind] = denial
            self.record([reports.denial_report(denial)])

    def on_host_denied(self, denial: Denial) -> None:
        if len(self.denials) < MAX_EXPLAINED:
            self.denials[denial.kind] = denial
        self.frontend.on_host_denied(denial)

    def on_proxy_gone(self) -> None:
        self.refresh()
        if self.attempt and not self.attempt.has_exited and self.status.lifecycle.cause is None:
            self.attempt.fail(launch_failure("launcher-failed", "the run's proxy died. Launch it again"))
            self._end_subagents()
            self.status.tree.kill()

    def on_guest(self, connection: int) -> None:
        from agent_run._supervisor.guest_socket.service import GuestService

        self._guest = self._guest or GuestService(self)
        self._guest.connections.adopt(connection)

    def on_command_exit(self) -> None:
        """Init ends the rest by itself, unless it was told that this is a clean stop."""
        if self.attempt:
            self.refresh()
            if self.status.lifecycle.phase != "grace":
                self._end_subagents()
                replace(self.status.tree, proxy=None).kill()  # the proxy first passes on what it holds

    def on_gone(self) -> None:
        attempt, self.attempt = self.attempt, None
        assert attempt is not None
        self._switch.yield_to_off()
        self._end_subagents()
        gone, usage = attempt.finish()
        if self._guest:
            self._guest.close()
            self._guest = None
        interrupted = self.frontend.on_attempt_over()
        self.status = replace(self.status, tree=Tree(), scratch=None, usage=self.status.usage.plus(usage))
        blocked = self.refresh()
        if attempt.was_refused_pids and (limit := self.launch.policy.limits.pids):
            self.record([reports.pids_report(limit)])
        if self.status.lifecycle.released:
            self.record(reports.protected_path_reports(attempt.prepared))
        jitter = int.from_bytes(os.urandom(2)) / 0xFFFF
        self.feed(replace(gone, interrupted=interrupted, blocked=blocked, jitter=jitter))
