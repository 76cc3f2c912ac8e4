"""The supervisor's loop: tell the lifecycle what happened, and carry out what it answers."""

from __future__ import annotations

import contextlib
import os
import time
from collections import deque
from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from agent_run.control import slots
from agent_run.control.entries import entries_for
from agent_run.control.record import Identity, Record, Status
from agent_run.control.registry import Registration
from agent_run.control.state_directory import StateDirectory
from agent_run.control.switch import Switch
from agent_run.errors import LAUNCHER_FAILED, Error, describe
from agent_run.history.journal import Journal
from agent_run.lifecycle import machine
from agent_run.lifecycle import model as m
from agent_run.policy import protections
from agent_run.policy.plan import Plan
from agent_run.policy.policy import Policy
from agent_run.policy.syscalls import Denial
from agent_run.posix import scratch
from agent_run.posix.reactor import Reactor
from agent_run.supervisor import reports
from agent_run.supervisor.attempt import Attempt
from agent_run.supervisor.frontend import Frontend
from agent_run.supervisor.gate import MAX_EXPLAINED, launch_failure
from agent_run.supervisor.preparation import Prepared, prepare
from agent_run.system.processes import Tree
from agent_run.system.site import Site
from agent_run.text import storable


class Launch(Struct, frozen=True):
    """What stays the same for every attempt of a run."""

    identity: Identity
    policy: Policy
    caller: Mapping[str, str]  # the caller's environment
    site: Site


class Supervisor:
    def __init__(self, launch: Launch, state: StateDirectory, journal: Journal, frontend: Frontend) -> None:
        """Registers the run. From here on, `off` can find it."""
        policy, identity = launch.policy, launch.identity
        rules = m.Rules(policy.timeout, policy.grace, policy.restart, policy.max_restarts, policy.backoff)
        self.identity, self.journal, self.reactor = identity, journal, Reactor()
        self.status = Status(m.Lifecycle(rules))
        self.attempt: Attempt | None = None
        self.prepared: Prepared | None = None
        self._launch, self.state, self._frontend = launch, state, frontend
        self._switch = Switch(state.switch)
        self.denials: dict[tuple[str, str], Denial] = {}
        self._inputs: deque[m.Input] = deque()
        self._is_stepping = False
        self.registration = Registration(state, identity, self.status)

    def run(self, guess: Plan | None = None) -> m.Cause:
        """Returns why the run ended, once it is empty and in history."""
        try:
            self.reactor.watch(self.registration.wakeups, self._on_wakeup)
            self._frontend.connect(self)
            # Without mounts, each Plan names a new scratch directory, so no guess can be right.
            self._spawn(1, guess if self.identity.isolation == "namespaces" else None)
            if not self._launch.policy.restart:
                self._launch.site.retire()
            self.journal.warm_up()
            while (lifecycle := self.status.lifecycle).phase != "ended":
                self.reactor.call_at(machine.next_deadline(lifecycle), self._on_deadline)
                self.reactor.turn()
            with contextlib.suppress(OSError):
                self.registration.run.remove()
        finally:
            # After a fault of ours the record stays, and agent-ctl reports the run as lost.
            self.status.tree.kill()
            self.registration.close()
        assert lifecycle.cause is not None
        return lifecycle.cause

    def feed(self, happened: m.Input) -> None:
        """An input that an action gives rise to waits until that step is complete."""
        self._inputs.append(happened)
        if self._is_stepping:
            return
        self._is_stepping = True
        while self._inputs:
            lifecycle, actions = machine.step(self.status.lifecycle, self._inputs.popleft(), time.monotonic())
            if actions or lifecycle != self.status.lifecycle:
                self.status = replace(self.status, lifecycle=lifecycle)
                self._carry_out(actions)
                self._frontend.on_state_changed()
        self._is_stepping = False

    def _carry_out(self, actions: list[m.Action]) -> None:
        logs = [action for action in actions if isinstance(action, m.Log)]
        tree = self.status.tree
        for action in actions:
            match action:
                case m.Kill():
                    tree.kill()
                case m.Signal(number):
                    tree.ask_to_stop(number)
                case m.Spawn(number):
                    self._spawn(number)
        if m.Release() in actions and self.attempt:
            # The command starts only when the record and history both say that it has.
            if self._publish():
                plan = self.attempt.prepared.plan
                extra = {"missing": plan.missing, "warnings": list(map(storable, plan.warnings))}
                self.record([replace(log, fields=log.fields | extra) for log in logs])
                self.attempt.release()
            return
        self.record(logs)
        if self.status.lifecycle.phase != "ended":
            self._publish()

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
            self.journal.append(entries_for(logs, Record(self.identity, self.status), self._switch))
            self._frontend.on_logged(logs)

    def _spawn(self, number: int, guess: Plan | None = None) -> None:
        """With a guess, init builds that while the Plan is worked out. Nothing runs in a wrong guess."""
        launch, run_id = self._launch, self.identity.id
        policy, site, is_sandbox = launch.policy, launch.site, self._frontend.is_sandbox
        variables = {"AGENT_RUN_ID": run_id, "AGENT_RUN_ATTEMPT": str(number)}
        attempt = self.attempt = Attempt(
            site, site.name_tree(run_id, number), variables, self._frontend, self
        )
        try:
            self._point_at(attempt)
            with attempt.creating_init():
                if guess:
                    attempt.build(guess, self.state.cache)
                prepared = prepare(policy, launch.caller, self.state, site.kernel, is_sandbox=is_sandbox)
                if root := prepared.facts.scratch:
                    attempt.scratch = root
                    self._point_at(attempt)
                    scratch.create(root, prepared.plan.mounts)
                if not guess:
                    attempt.build(prepared.plan, self.state.cache)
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
        if number == 1:
            notice = protections.notice(site.isolation, prepared.plan.missing)
            for text in filter(None, (notice, *site.notes, *prepared.plan.warnings)):
                self._frontend.say(text)

    def _point_at(self, attempt: Attempt) -> None:
        """The record names each thing before it exists, so that agent-ctl can clear it away."""
        self.status = replace(self.status, tree=attempt.tree, scratch=attempt.scratch)
        self.registration.publish(self.status)

    def consult(self) -> m.Cause | None:
        """Take in what operators want. Returns what, if anything, forbids a new attempt."""
        flip = self._switch.blocking(self.identity.agent, self.identity.tenant)
        try:
            record = self.registration.read()
        except (OSError, slots.Damaged):
            record = None
        for stop in record.stops if record else ():
            self.feed(stop)
        if flip:
            self.feed(m.Stop(flip.cause()) if flip.state == "off" else m.Drain(flip.cause()))
        if record is None:
            self._abandon("its record is damaged")
        else:
            if record.drain:
                self.feed(record.drain)
            self.feed(m.Pause() if record.pause else m.Unpause())
        return flip.cause() if flip else None

    def _on_deadline(self) -> None:
        self.consult()
        self.feed(m.Tick())

    def _on_wakeup(self, _: int) -> None:
        with contextlib.suppress(BlockingIOError):
            os.read(self.registration.wakeups, 4096)
        self.consult()

    def on_ready(self) -> None:
        if self.attempt:
            self.consult()
            self.feed(m.Ready())

    def on_denial(self, denial: Denial) -> None:
        if denial.kind not in self.denials and len(self.denials) < MAX_EXPLAINED:
            self.denials[denial.kind] = denial
            self.record([reports.denial_report(denial)])

    def on_command_exit(self) -> None:
        """Init ends the rest by itself, unless it was told that this is a clean stop."""
        if self.attempt:
            self.consult()
            if self.status.lifecycle.phase != "grace":
                self.status.tree.kill()

    def on_gone(self) -> None:
        attempt, self.attempt = self.attempt, None
        assert attempt is not None
        self._switch.give_way()
        gone, usage = attempt.finish()
        interrupted = self._frontend.on_attempt_over()
        self.status = replace(self.status, tree=Tree(), scratch=None, usage=self.status.usage.plus(usage))
        blocked = self.consult()
        if attempt.was_refused_pids and (limit := self._launch.policy.limits.pids):
            self.record([reports.pids_report(limit)])
        if self.status.lifecycle.released:
            self.record(reports.protected_path_reports(attempt.prepared))
        jitter = int.from_bytes(os.urandom(2)) / 0xFFFF
        self.feed(replace(gone, interrupted=interrupted, blocked=blocked, jitter=jitter))
