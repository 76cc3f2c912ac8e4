"""The supervisor's loop: it carries out what the state machine decides, and connects the parts of a run."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec.structs import replace

from agent_run._policy.lifecycle import model as m
from agent_run._policy.lifecycle import state_machine
from agent_run._policy.plan import Plan, notice_of_missing
from agent_run._policy.syscalls import Denial
from agent_run._sandbox.host.files import Budget
from agent_run._sandbox.system.processes import Tree
from agent_run._state.actions.finishing import finish_run
from agent_run._supervisor import reports
from agent_run._supervisor.attempt import Attempt
from agent_run._supervisor.frontends.base import Frontend
from agent_run._supervisor.gate import MAX_EXPLAINED
from agent_run._supervisor.launch_failures import launch_failure
from agent_run._supervisor.preparation import Prepared
from agent_run._supervisor.run_state import RunState
from agent_run._supervisor.stop_lookout import StopLookout
from agent_run._text import storable
from agent_run.errors import Error, describe

if TYPE_CHECKING:
    from agent_run._supervisor.guest_socket.service import GuestService
    from agent_run._supervisor.health import HealthChecks
    from agent_run._supervisor.recorder import Recorder
    from agent_run._supervisor.standby import DormantStandby, Standby
    from agent_run._supervisor.tracing.handle import Trace


class Supervisor:
    """No part of a run holds this. Each gets the `RunState`, and the few callbacks that it needs."""

    def __init__(self, run: RunState, frontend: Frontend) -> None:
        self._run, self._frontend, self.reactor = run, frontend, run.reactor
        run.on_step, run.on_logged = self._on_step, frontend.on_logged
        self._attempt: Attempt | None = None
        self._guest: GuestService | None = None
        self._health: HealthChecks | None = None
        self._standby: Standby | None = None
        self._dormant: DormantStandby | None = None
        self._trace: Trace | None = None
        self._recorder: Recorder | None = None
        self.after_main_exit: Callable[[], object] = lambda: None

    def run(self, guess: Plan | None = None) -> m.Cause:
        """Returns why the run ended, once it is empty and in history."""
        run = self._run
        try:
            self.reactor.watch(run.registration.wakeups, lambda _: self._on_wakeup())
            self._frontend.connect(run)
            self._begin(guess)
            # Both are slow the first time, and init is busy building the sandbox.
            run.registration.read(run.record)
            run.store.history.warm_up()
            while run.lifecycle.phase != "ended":
                self.reactor.call_at(state_machine.next_deadline(run.lifecycle), self._on_deadline)
                self.reactor.turn()
        finally:
            # After a fault of ours the record stays, and agent-ctl reports the run as lost.
            run.status.tree.kill()
            run.registration.close()
        if self._dormant:
            self._dormant.dismiss()
        if run.policy.max_concurrent:
            from agent_run._supervisor import queueing

            queueing.wake_the_next(run)
        assert run.lifecycle.cause is not None
        return run.lifecycle.cause

    @property
    def may_wait_long(self) -> bool:
        return self._standby is not None

    def wait_for_followups(self) -> None:
        """For after `run`. It can take minutes, so signals should have their usual effect by then."""
        if self._standby:
            cause = self._run.lifecycle.cause
            caller = self._frontend.caller_watches() if cause and cause.outcome == "exited" else ()
            self._standby.finish(self._frontend.say, caller, has_ledger=self._run.status.has_ledger)

    def _start_standby(self) -> None:
        if self._standby is None:
            from agent_run._supervisor.standby import Standby

            self._standby = Standby(self._run.launch, errors=2 if self._frontend.is_watched else 1)

    def _stand_by_to_put_back(self, *, is_launcher_exposed: bool) -> None:
        """Should we die, a planted hook must not wait for the next `agent-ctl`."""
        from agent_run._supervisor.standby import DormantStandby

        if is_launcher_exposed or not DormantStandby.is_available():
            self._start_standby()
        if self._standby:
            self._standby.load_repairs()
        elif self._dormant is None:
            self._dormant = DormantStandby(self._run.launch, errors=2 if self._frontend.is_watched else 1)

    def _take_snapshot(self, prepared: Prepared) -> None:
        from agent_run._supervisor.recorder import Recorder

        self._start_standby()
        assert self._standby is not None
        self._recorder = Recorder(self._run, self._frontend, self._standby)
        self._recorder.record_start(prepared)

    def _begin(self, guess: Plan | None) -> None:
        run, policy, earlier = self._run, self._run.policy, self._run.launch.relaunch
        if run.identity.hook or run.status.has_ledger:
            self._start_standby()
        if run.identity.life:
            self._announce(m.Log("resumed", None, "resumed from its checkpoint", {"actor": earlier.actor}))
        if not policy.max_concurrent:
            # Otherwise each Plan names a new scratch directory, so no guess can be right.
            self._spawn(earlier.attempts + 1, guess if run.launch.backend.has_own_root else None)
            return
        self._on_wakeup()
        if run.lifecycle.phase == "queued":
            reason = f"it waits its turn, as {policy.agent} runs {policy.max_concurrent} at a time"
            self._announce(m.Log("queued", None, reason, {}))
            self._frontend.on_queued()

    def _announce(self, log: m.Log) -> None:
        """From here on history knows the run, so it must end there too."""
        self._publish(lifecycle=replace(self._run.lifecycle, is_known=True))
        self._run.log(log)

    def _publish(self, **changes: object) -> bool:
        try:
            self._run.publish(**changes)
        except OSError as error:
            self._run.abandon(f"its record cannot be written ({error.strerror})")
            return False
        return True

    def _on_step(self, actions: list[m.Action]) -> None:
        run, logs = self._run, [action for action in actions if isinstance(action, m.Log)]
        for action in actions:
            self._carry_out(action)
        if m.Release() in actions and self._attempt:
            self._release(self._attempt, logs)
        elif run.lifecycle.phase == "ended" and self._recorder:
            self._recorder.record_end(lambda: self._finish(logs))
        elif run.lifecycle.phase == "ended":
            self._finish(logs)
        else:
            run.log(*logs)
            self._publish()
            if run.lifecycle.phase == "grace":
                for record in run.store.runs.descendants([run.record]):
                    run.store.runs[record.identity.id].wake()
        self._frontend.on_state_changed()

    def _carry_out(self, action: m.Action) -> None:
        tree = self._run.status.tree
        match action:
            case m.Kill():
                tree.hold()
                self._end_subagents()
                tree.kill_held()
            case m.Signal(number):
                tree.ask_to_stop(number)
            case m.NotifyGuest():
                if self._run.lifecycle.paused_at is not None:
                    tree.unpause()
                if self._guest:
                    self._guest.notify_of_stop()
            case m.Spawn(number):
                self._spawn(number)

    def _release(self, attempt: Attempt, logs: list[m.Log]) -> None:
        """The command starts only when the record and history both say that it has."""
        if self._publish():
            plan = attempt.prepared.plan
            warnings = (*plan.warnings, *(self._recorder.warnings if self._recorder else ()))
            extra = {"missing": plan.missing, "warnings": list(map(storable, warnings))}
            self._run.log(*(replace(log, fields=log.fields | extra) for log in logs))
            if not self._run.launch.factory.wait_for_guards():
                return
            if self._recorder:
                self._recorder.on_release()
            attempt.release()
            if self._run.policy.health_cmd:
                from agent_run._supervisor.health import HealthChecks

                self._health = HealthChecks(self._run, attempt)

    def _finish(self, logs: list[m.Log]) -> None:
        run = self._run
        if run.identity.hook:  # should we die during it, the ending is still known
            with contextlib.suppress(OSError):
                run.publish()
        for listener in run.launch.published.values():  # whoever hears of the end may want the port
            listener.close()
        for line in self._trace.summary() if self._trace else ():
            self._frontend.say(line)
        caller = run.launch.request.environment
        logged = finish_run(run.store, run.registration.run, run.record, logs, caller, wait=True)
        self._frontend.on_logged(logged)

    def _end_subagents(self) -> None:
        if self._guest:
            self._guest.end_subagents()

    def _spawn(self, number: int, guess: Plan | None = None) -> None:
        """Nothing runs in a sandbox that was built from a wrong guess."""
        run, launch = self._run, self._run.launch
        attempt = self._attempt = self._frontend.attempt = Attempt(launch, number, self._frontend, self)
        try:
            if run.policy.has_proxy:
                from agent_run._supervisor.proxy.handle import ProxyHandle

                attempt.add_proxy(proxy := ProxyHandle(run, self._on_proxy_denial, self._on_proxy_gone))
                proxy.on_ledger_connection = lambda one: self._guest_service().from_proxy.adopt(one)
            if run.policy.trace:
                from agent_run._supervisor.tracing.handle import JudgeHandle, Trace

                self._trace = self._trace or Trace(run)
                attempt.judge = JudgeHandle(self._trace)
            with Budget.all_spent_when(StopLookout(run).sees_a_stop):
                prepared = attempt.start(guess, run.publish)
            # A sub-agent's changes are in its parent's snapshot, and an agent must not fill the store.
            if run.policy.snapshot and not (self._recorder or launch.parent):
                self._take_snapshot(prepared)
            if attempt.protected:
                self._stand_by_to_put_back(is_launcher_exposed=attempt.protected.is_launcher_exposed)
                attempt.load_exposed_code()
        except Exception as error:
            attempt.fail(launch_failure(getattr(error, "code", Error.code), describe(error)))
            attempt.tree.kill()
            if run.has_stop_signal:  # then that is why the run ends
                run.take_signals()
            self.on_gone()
            return
        if guess and guess != prepared.plan:
            attempt.tree.kill()
            attempt.finish()
            if attempt.protected:
                attempt.protected.forget()
            self._spawn(number)
            return
        attempt.prepared = self._frontend.prepared = prepared
        if not run.policy.restart:
            launch.factory.retire()
        if number == launch.relaunch.attempts + 1 and not run.policy.followup:
            plan = prepared.plan
            notice = notice_of_missing(
                plan.isolation, plan.missing, can_serve_tmp=prepared.backend.planner.can_serve_tmp
            )
            for text in filter(None, (notice, *launch.factory.notes, *prepared.plan.warnings)):
                self._frontend.say(text)

    def _on_deadline(self) -> None:
        self._run.refresh()
        self._run.feed(m.Tick())

    def _on_wakeup(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.read(self._run.registration.wakeups, 4096)
        self._run.refresh()
        if self._guest:
            self._guest.on_wakeup()
        if self._run.lifecycle.phase == "queued":
            from agent_run._supervisor import queueing

            if (seconds := queueing.take_turn(self._run)) is not None:
                self.reactor.call_at(time.monotonic() + seconds, self._on_wakeup)

    def _on_proxy_denial(self, denial: Denial) -> None:
        if len(self._run.denials) < MAX_EXPLAINED:
            self._run.denials[denial.kind] = denial
        self._frontend.on_host_denied(denial)

    def _on_proxy_gone(self) -> None:
        self._run.refresh()
        if self._attempt and not self._attempt.has_exited and self._run.lifecycle.cause is None:
            self._attempt.fail(launch_failure("launcher-failed", "the run's proxy died. Launch it again"))
            self._end_subagents()
            self._run.status.tree.kill()

    # What the attempt reports.

    def on_ready(self) -> None:
        if self._attempt:
            self._run.refresh()
            self._run.feed(m.Ready())

    def on_denial(self, denial: Denial) -> None:
        if denial.kind not in self._run.denials and len(self._run.denials) < MAX_EXPLAINED:
            self._run.denials[denial.kind] = denial
            self._run.log(reports.denial_report(denial))

    def on_guest(self, connection: int, *, is_from_inside: bool = True) -> None:
        self._guest_service().adopt(connection, is_from_inside=is_from_inside)

    def _guest_service(self) -> GuestService:
        from agent_run._supervisor.guest_socket.service import GuestService

        assert self._attempt is not None
        self._guest = self._guest or GuestService(self._run, self._attempt.prepared, self._start_standby)
        return self._guest

    def on_main_exit(self) -> None:
        """Init ends the rest by itself, unless it was told that this is a clean stop."""
        if self._attempt:
            self._run.refresh()
            if self._run.lifecycle.phase != "grace":
                self._end_subagents()
                replace(self._run.status.tree, proxy=None).kill()  # the proxy first passes on what it holds
            self.after_main_exit()

    def on_other_exit(self, number: int, status: int) -> None:
        if not (self._health and self._health.on_exit(number, status)):
            self._frontend.on_command_exit(number, status)

    def on_gone(self) -> None:
        run, attempt = self._run, self._attempt
        assert attempt is not None
        self._attempt = self._frontend.attempt = None
        self._end_subagents()
        run.store.switch.yield_to_off(run.identity.agents, run.identity.tenant)
        if self._health:
            self._health.close()
        gone, usage = attempt.finish()
        if self._recorder:
            self._recorder.on_attempt_over()
        if self._guest:
            self._guest.close()
        self._guest = self._health = None
        interrupted_at = self._frontend.on_attempt_over()
        run.status = replace(run.status, tree=Tree(), scratch=None, usage=run.status.usage.plus(usage))
        blocked = run.refresh()
        if attempt.was_refused_pids and (limit := run.policy.limits.pids):
            run.log(reports.pids_report(limit))
        if run.lifecycle.released:
            run.log(*attempt.reports, *reports.protected_path_reports(attempt.prepared, attempt.protected))
        if attempt.protected:
            attempt.protected.forget()
        jitter = int.from_bytes(os.urandom(2)) / 0xFFFF
        run.feed(replace(gone, interrupted_at=interrupted_at, blocked=blocked, jitter=jitter))
