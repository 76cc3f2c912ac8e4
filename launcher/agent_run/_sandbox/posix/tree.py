"""What it takes to reach all the processes of one attempt through the kernel alone, with no supervisor."""

import signal
import time

from msgspec import Struct

_RECHECK_SECONDS = 0.05
_INIT_TIMEOUT_SECONDS = 3.0


class BaseTree(Struct, frozen=True):
    """Each platform says how to find the processes. Any part may be missing, before a launch has made it."""

    def hold(self) -> None:
        """Freeze without waiting, so that nothing sees its neighbours die and acts on that."""
        raise NotImplementedError

    def kill_held(self) -> None:
        raise NotImplementedError

    def is_gone(self, wait: float = 0.0) -> bool:
        raise NotImplementedError

    def _signal_init(self, number: int) -> None:
        raise NotImplementedError

    def _needs_init(self) -> bool:
        """Whether only init can be sure that the last process has gone."""
        return True

    def kill(self) -> None:
        self.hold()
        self.kill_held()

    def kill_until_gone(self, deadline: float, *, killed_at: float | None = None) -> bool:
        """For after `kill`, which it repeats: cgroup.kill could miss a fork before Linux 6.14.

        Trees that were killed together give `killed_at`, so that their inits are spared for the same seconds.
        """
        spares_init_until = (killed_at or time.monotonic()) + (
            _INIT_TIMEOUT_SECONDS if self._needs_init() else 0
        )
        while not self.is_gone(wait=_RECHECK_SECONDS):
            if time.monotonic() >= deadline:
                return False
            self.kill()
            if time.monotonic() >= spares_init_until:
                self._signal_init(signal.SIGKILL)
            time.sleep(0.001)
        return True
