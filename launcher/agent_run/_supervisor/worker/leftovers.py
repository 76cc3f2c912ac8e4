"""Killing what a background command has left running, such as a server that made itself a daemon."""

import time

from agent_run._sandbox.posix.wire import Channel
from agent_run._supervisor.attempt import Attempt
from agent_run._supervisor.run_state import RunState

_RECHECK_SECONDS = 0.001
_ASK_AGAIN_SECONDS = 1.0  # a busy init misses messages


class Sweep:
    """It answers once init has done its part, which is all of it where there is no cgroup."""

    def __init__(self, run: RunState, attempt: Attempt, number: int, channel: Channel) -> None:
        self.number = number
        self._reactor, self._attempt, self._channel = run.reactor, attempt, channel
        self._tree = attempt.tree.of_command(number)
        self._is_init_done = False
        self._advance()

    def on_init_done(self) -> None:
        if not self._is_init_done:
            self._is_init_done = True
            self._advance()

    def cancel(self) -> None:
        self._reactor.call_at(None, self._advance)

    def _advance(self) -> None:
        if self._is_init_done and self._tree.is_gone():
            self.cancel()
            self._channel.send_value({"type": "swept"})
            return
        self._tree.kill_held()
        if not self._is_init_done:
            self._attempt.tell_init(f"sweep {self.number}")
        seconds = _RECHECK_SECONDS if self._is_init_done else _ASK_AGAIN_SECONDS
        self._reactor.call_at(time.monotonic() + seconds, self._advance)
