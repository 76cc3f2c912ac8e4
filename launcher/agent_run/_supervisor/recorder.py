"""The supervisor's part in --snapshot: it records the trees before the run, and sees to it at the end."""

import contextlib
import os
import time
from collections.abc import Callable

from agent_run._policy.snapshot_scope import going_on_from, repositories_outside, scope_of
from agent_run._policy.snapshots.model import Scope
from agent_run._sandbox.posix.polling import readable
from agent_run._state import slots
from agent_run._state.actions.recording import Life, lives_of
from agent_run._state.snapshots.failures import TooLarge
from agent_run._state.snapshots.records import Snapshot
from agent_run._state.snapshots.snapshots import DEFAULT_CAP
from agent_run._supervisor.frontends.base import Frontend
from agent_run._supervisor.preparation import Prepared
from agent_run._supervisor.run_state import RunState
from agent_run._supervisor.standby import Standby
from agent_run._supervisor.stop_lookout import StopLookout
from agent_run.errors import Error

# The end of a small tree is recorded before anyone can change it. Any other is left to the standby.
_SMALL_TREE_ENTRIES = 5000
_SECONDS_AFTER_AN_EXIT, _SECONDS_AFTER_A_STOP = 0.5, 0.03
_SECONDS_OF_SILENCE = 3.0


class Recorder:
    def __init__(self, run: RunState, frontend: Frontend, standby: Standby) -> None:
        self._run, self._frontend, self._standby = run, frontend, standby
        self._life = Life(run.store, run.identity.id, run.identity.life)
        self._before: Snapshot | None = None
        self.warnings: list[str] = []

    def record_start(self, prepared: Prepared) -> None:
        """For while the first attempt waits at the gate. A stop cuts it short, with an exception."""
        run, life, facts = self._run, self._life, prepared.facts
        lookout, caller = StopLookout(run), self._frontend.caller_watches()
        explain_at = [time.monotonic() + _SECONDS_OF_SILENCE] if os.isatty(2) else []

        def is_unwanted() -> bool:
            if explain_at and time.monotonic() > explain_at[0]:
                explain_at.clear()
                self._frontend.say(
                    "taking a snapshot. The next will be quicker. To go without: --no-snapshot"
                )
            return lookout.sees_a_stop() or bool(caller and readable(caller, 0))

        scope = scope_of(run.policy, prepared.plan, facts)
        for earlier in lives_of(run.store, life.run_id) if run.identity.life else ():
            if before := earlier.before():
                earlier.after(before, is_unwanted)
                scope = going_on_from(before.scope, scope)
        before = self._take(scope, is_unwanted)
        secrets = [guarded.path for guarded in (*facts.secrets, *facts.hidden)]
        outside = repositories_outside(scope, run.policy, facts)
        try:
            life.marks.create(secrets, outside, was_too_large=before is None)
            if before:
                with slots.opened(life.marks.path, os.O_WRONLY) as lock:
                    slots.try_lock(lock, 0)
                    self._standby.watch_for_end(run.identity.life, lock)
        except OSError as error:
            raise run.store.unwritable(error) from None
        self._before = before

    def _take(self, scope: Scope, is_unwanted: Callable[[], bool]) -> Snapshot | None:
        """None if the run is to go on without one."""
        run, life = self._run, self._life
        try:
            return run.store.snapshots.take(life.run_id, life.before_label, scope, is_unwanted=is_unwanted)
        except TooLarge as error:
            if run.policy.snapshot == "auto":
                self.warnings.append(f"this run has no snapshot, and cannot be undone: {error}")
                self._frontend.say(self.warnings[-1])
                return None
            if run.identity.life:
                fix = "Those are options of a new launch. To resume, move the largest parts away"
                raise TooLarge(f"{error}. {fix}") from None
            raise

    def on_release(self) -> None:
        self._life.marks.set("alive", time.time())
        self._life.marks.set("finished", None)

    def on_attempt_over(self) -> None:
        self._life.marks.mark("finished")

    def record_end(self, finish_run: Callable[[], None]) -> None:
        """Calls `finish_run` too. Whoever stopped the run waits for that, so then it goes first."""
        run = self._run
        assert run.lifecycle.cause is not None
        if run.lifecycle.cause.outcome in ("exited", "crashed"):
            self._record_within(_SECONDS_AFTER_AN_EXIT)
            finish_run()
        elif run.identity.hook:  # which may take long, and change files
            self._record_within(0)
            finish_run()
        else:
            finish_run()
            self._record_within(_SECONDS_AFTER_A_STOP)

    def _record_within(self, seconds: float) -> None:
        if self._before is None:
            return
        lookout, deadline = StopLookout(self._run), time.monotonic() + seconds
        with contextlib.suppress(Error, OSError):
            is_quick = seconds and self._before.count <= _SMALL_TREE_ENTRIES
            if is_quick:
                self._life.after(self._before, lambda: time.monotonic() > deadline or lookout.sees_a_stop())
            if is_quick and self._run.store.snapshots.size() <= DEFAULT_CAP:
                return
        self._standby.record_end()
