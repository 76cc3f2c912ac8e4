"""Killing all that a command has started, such as a server that made itself a daemon."""

import time
from collections.abc import Callable

from agent_run._sandbox.posix.reactor import Reactor
from agent_run._supervisor.attempt import Attempt

_RECHECK_SECONDS = 0.001
_ASK_AGAIN_SECONDS = 1.0  # a busy init misses messages


class Sweep:
    """It empties the cgroup, and then init does its part, which is all of it where there is no cgroup.

    Init comes last because it reaps the dead. Until then their pids still answer `kill -0`.
    """

    def __init__(
        self, reactor: Reactor, attempt: Attempt, number: int, on_done: Callable[[], object]
    ) -> None:
        self.number = number
        self._reactor, self._attempt, self._on_done = reactor, attempt, on_done
        self._tree = attempt.tree.of_command(number)
        self._awaits_init = False
        self._advance()

    def on_init_done(self) -> None:
        if self._awaits_init:
            self.cancel()
            self._on_done()

    def cancel(self) -> None:
        self._awaits_init = False
        self._reactor.call_at(None, self._advance)

    def _advance(self) -> None:
        self._awaits_init = self._tree.is_gone()
        if self._awaits_init:
            self._attempt.tell_init(f"sweep {self.number}")
        else:
            self._tree.kill_held()
        seconds = _ASK_AGAIN_SECONDS if self._awaits_init else _RECHECK_SECONDS
        self._reactor.call_at(time.monotonic() + seconds, self._advance)
