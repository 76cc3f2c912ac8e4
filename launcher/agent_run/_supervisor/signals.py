"""Signals to the wrapper. They arrive as bytes in a pipe, so that the loop handles them in its own time."""

import os
import signal
import time

from agent_run._policy.lifecycle.model import Cause, Stop
from agent_run._sandbox.host.account import actor
from agent_run._supervisor.frontends.base import Frontend
from agent_run._supervisor.run_state import RunState

STOPPING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_PASSED_ON = (signal.SIGUSR1, signal.SIGUSR2)
_FOR_THE_FRONTEND = (signal.SIGTSTP, signal.SIGCONT, signal.SIGWINCH)
# timeout(1) and closing terminals deliver one signal twice, to the process and to its group.
_ECHO_SECONDS = 0.25


class WrapperSignals:
    def __init__(self) -> None:
        """To be made before the run is registered, so that no signal finds it unprepared."""
        self._reader, self._writer = os.pipe()
        os.set_blocking(self._reader, False)
        os.set_blocking(self._writer, False)
        self._first_at: float | None = None
        self._run: RunState | None = None
        signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)
        for number in (*STOPPING, *_PASSED_ON, *_FOR_THE_FRONTEND):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, self._note)
        # A supervisor that the terminal stopped could not enforce a timeout.
        for number in (signal.SIGTTIN, signal.SIGTTOU):
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())

    def _note(self, number: int, _frame: object) -> None:
        if self._run and number in STOPPING:
            self._run.has_stop_signal = True

    def connect(self, run: RunState, frontend: Frontend) -> None:
        def on_signals() -> None:
            run.has_stop_signal = False
            try:
                numbers = os.read(self._reader, 256)
            except BlockingIOError:  # they were taken ahead of the loop
                return
            for number in numbers:
                if number in STOPPING:
                    self._stop(run, number)
                elif number in _FOR_THE_FRONTEND:
                    frontend.on_signal(number)
                elif number in _PASSED_ON and frontend.attempt:
                    frontend.attempt.tell_init(f"signal {number}")

        self._run, run.take_signals = run, on_signals
        run.reactor.watch(self._reader, lambda _: on_signals())

    def _stop(self, run: RunState, number: int) -> None:
        """The first asks every process to stop, with the same signal. A second one kills."""
        now = time.monotonic()
        if self._first_at is not None and now - self._first_at < _ECHO_SECONDS:
            return
        is_first, self._first_at = self._first_at is None, self._first_at or now
        reason = f"the wrapper got {signal.Signals(number).name}"
        mode = "clean" if is_first else "emergency"
        cause = Cause("user-killed", "wrapper-signal", reason, 128 + number, actor(), mode)
        kill_at = now + run.lifecycle.rules.grace if is_first else None
        run.feed(Stop(cause, kill_at, number))

    def release(self) -> None:
        """Once the run is over, a wrapper that is stuck on its output can be ended like any program."""
        for number in STOPPING:
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, signal.SIG_DFL)
        signal.set_wakeup_fd(-1)
        os.close(self._reader)
        os.close(self._writer)

    def pass_interrupt_to_shell(self) -> None:
        """An interactive shell leaves a loop only if its job dies of SIGINT. It reports that as 130 too."""
        is_a_job = os.getpgrp() == os.getpid() != os.getsid(0)
        if is_a_job and any(map(os.isatty, (0, 1, 2))):
            signal.raise_signal(signal.SIGINT)
