"""Keeps a worker that someone has stopped from holding up its caller.

A stopped worker enforces no timeout and sends no answer, and no descriptor says that it has stopped. So a
caller that waits for one looks at it now and then.
"""

import functools
import signal
import time
from collections.abc import Callable
from typing import Any

from agent_run._sandbox.posix import wire
from agent_run._sandbox.system import processes
from agent_run._state.store import Store
from agent_run.errors import Error

_SOONEST_LOOK_SECONDS, _LATEST_LOOK_SECONDS = 0.1, 1.0
_LONGEST_HOLD_SECONDS = 2.0


def continue_if_stopped(process: processes.ProcessId) -> bool:
    """False if it stays stopped, as when a debugger holds it."""
    if not processes.is_stopped(process):
        return True
    processes.send_signal(process, signal.SIGCONT)
    return not processes.is_stopped(process)


class Watchdog:
    """For one wait. A worker that cannot be continued is killed, and its run then ends as `lost`."""

    def __init__(self, find_worker: Callable[[], processes.ProcessId | None]) -> None:
        self._find_worker = find_worker
        self._worker: processes.ProcessId | None = None
        self._began = time.monotonic()
        self._next_look = self._began + _SOONEST_LOOK_SECONDS
        self._held_since: float | None = None

    def look_if_due(self) -> float:
        """Returns the seconds until the next look. They grow, so that a long run costs its caller little."""
        if (now := time.monotonic()) >= self._next_look:
            self.look()
            interval = _SOONEST_LOOK_SECONDS if self._held_since else (now - self._began) / 4
            self._next_look = now + min(max(interval, _SOONEST_LOOK_SECONDS), _LATEST_LOOK_SECONDS)
        return self._next_look - now

    def look(self) -> None:
        try:
            self._worker = self._worker or self._find_worker()
            if self._worker is None or continue_if_stopped(self._worker):
                self._held_since = None
            elif self._held_since is None:
                self._held_since = time.monotonic()
            elif time.monotonic() - self._held_since > _LONGEST_HOLD_SECONDS:
                processes.send_signal(self._worker, signal.SIGKILL)
        except (OSError, Error):  # a look that fails must not fail a healthy call
            return


def watchdog_for_run(address: dict[str, Any]) -> Watchdog:
    return Watchdog(functools.partial(_supervisor_of, address["state"], address["run_id"]))


def _supervisor_of(root: str, run_id: str) -> processes.ProcessId | None:
    """Inside a run there is no state directory, and no supervisor is within reach."""
    record = Store(root).runs[run_id].read() if root else None
    return record.identity.supervisor if record else None


class WatchedChannel(wire.Channel):
    """A channel to a worker. Whoever waits on it runs its watchdog."""

    def __init__(self, descriptor: int, watchdog: Watchdog) -> None:
        super().__init__(descriptor)
        self.watchdog = watchdog
