"""Sees a stop coming while the supervisor is too busy with a search to act on it."""

import time

from agent_run._supervisor.run_state import RunState

_SECONDS_BETWEEN_LOOKS = 0.1


class StopLookout:
    def __init__(self, run: RunState) -> None:
        self._run, self._has_seen = run, False
        self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS

    def sees_a_stop(self) -> bool:
        """It is cheap, and changes nothing about the run."""
        if not self._has_seen and time.monotonic() > self._next_look:
            self._has_seen = self._look()
            self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
        return self._has_seen

    def _look(self) -> bool:
        run, identity = self._run, self._run.identity
        flip = run.store.switch.blocking(identity.agents, identity.tenant, run.launch.relaunch.despite)
        return bool(flip or run.has_stop_signal or run.registration.read(run.record).stops)
