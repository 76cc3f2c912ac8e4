"""--health-cmd: a check that runs inside the attempt, again and again."""

import itertools
import os
import signal
import time

from agent_run._policy.lifecycle.model import Cause, Stop
from agent_run._sandbox.posix import wire
from agent_run._supervisor.attempt import Attempt
from agent_run._supervisor.gate import Gate
from agent_run._supervisor.run_state import RunState
from agent_run.errors import LIMIT_EXCEEDED

FAILURES_IN_A_ROW = 3
_FIRST_NUMBER = 1 << 29  # beyond a sandbox's own commands
_LEAST_TIMEOUT_SECONDS = 5.0


class HealthChecks:
    def __init__(self, run: RunState, attempt: Attempt) -> None:
        self._run, self._attempt, self._policy = run, attempt, run.policy
        self._numbers = itertools.count(_FIRST_NUMBER)
        self._current: tuple[int, Gate] | None = None
        self._earlier: list[int] = []  # whose cgroups are still to be removed
        self._failures = 0
        self._released_at = 0.0
        self._is_closed = False
        self._due_in(self._policy.health_interval)

    def _due_in(self, seconds: float) -> None:
        self._run.reactor.call_at(time.monotonic() + seconds, self._on_due)

    def _on_due(self) -> None:
        self._run.refresh()
        lifecycle = self._run.lifecycle
        if lifecycle.cause or self._is_closed:
            return
        if lifecycle.paused_at is not None:
            self._due_in(self._policy.health_interval)
        elif self._current is None:
            self._start()
        else:  # a pause moves `released_at`, and is no fault of the check's
            self._finish("it hung" if lifecycle.released_at == self._released_at else None)

    def _start(self) -> None:
        attempt, number = self._attempt, next(self._numbers)
        self._earlier = [one for one in self._earlier if not attempt.tree.of_command(one).remove_if_empty()]
        self._released_at = self._run.lifecycle.released_at
        self._due_in(max(self._policy.health_interval, _LEAST_TIMEOUT_SECONDS))
        try:
            gate = attempt.fork(number)
        except OSError:
            return  # the supervisor is short of something, which says nothing about the run
        self._current = number, gate
        gate.on_ready = lambda: self._release(gate)
        gate.on_done = lambda status, _: self.on_exit(number, status)

    def _release(self, gate: Gate) -> None:
        spec = self._attempt.command_spec()
        spec["words"] = ["/bin/sh", "-c", self._policy.health_cmd or ""]
        with wire.closing([os.open(os.devnull, os.O_RDWR)]) as nowhere:
            gate.release(spec, nowhere * 3)

    def on_exit(self, number: int, status: int) -> bool:
        """Whether it was one of ours."""
        if self._current and self._current[0] == number and not self._is_closed:
            code = status if status > 0 else 128 - status
            self._finish(f"it exited with status {code}" if status else None)
        return number >= _FIRST_NUMBER

    def _finish(self, problem: str | None) -> None:
        assert self._current is not None
        (number, gate), self._current = self._current, None
        gate.dismiss()
        self._attempt.tree.of_command(number).kill_held()
        self._attempt.tell_init(f"kill {number}")
        self._earlier.append(number)
        self._failures = self._failures + 1 if problem else 0
        self._due_in(self._policy.health_interval)
        if self._failures >= FAILURES_IN_A_ROW and not self._attempt.has_exited:
            reason = f"the health check failed {FAILURES_IN_A_ROW} times in a row: {problem}"
            cause = Cause("limit-exceeded", "health", reason, LIMIT_EXCEEDED)
            self._run.feed(Stop(cause, time.monotonic() + self._policy.grace, signal.SIGTERM))

    def close(self) -> None:
        self._is_closed = True
        self._run.reactor.call_at(None, self._on_due)
