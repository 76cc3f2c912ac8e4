"""All the processes of one attempt, reached through the kernel alone: no supervisor takes part."""

from __future__ import annotations

import contextlib
import signal
from typing import ClassVar

from agent_run._policy.lifecycle.model import Usage
from agent_run._sandbox.macos import libsystem, processes
from agent_run._sandbox.macos.member_scan import UNKNOWN
from agent_run._sandbox.macos.processes import ProcessId
from agent_run._sandbox.macos.sweep import Sweep
from agent_run._sandbox.posix.polling import wait_until
from agent_run._sandbox.posix.tree import BaseTree
from agent_run._sandbox.posix.wire import BROADCASTS


class Tree(BaseTree, frozen=True):
    """Either part may be missing, before a launch has got that far.

    A sweep that the system refuses proves nothing, and must not keep a stop from the next run.
    """

    init: ProcessId | None = None
    marker: str | None = None

    cgroup_path: ClassVar[str | None] = None
    is_out_of_sight: ClassVar[bool] = False

    def of_command(self, number: int) -> Tree:
        """Empty: init does the killing, before it reports the command's exit."""
        return Tree()

    def hold(self) -> None:
        self._hold()

    def _hold(self) -> bool:
        """So that nothing sees its neighbours die and acts on that. Init is told that this is no Ctrl-Z."""
        self._tell_init(signal.SIGSTOP)
        with contextlib.suppress(OSError):
            return self.marker is None or Sweep(self.marker).hold()
        return False

    def kill_held(self) -> None:
        """Init sweeps too, and alone knows the processes that have yet to enter the profile."""
        self._tell_init(signal.SIGKILL)
        self._signal_init(signal.SIGCONT)
        if self.marker:
            with contextlib.suppress(OSError):
                Sweep(self.marker).kill()

    def ask_to_stop(self, number: int) -> None:
        """Through init, which must know that the command's children are to get their grace."""
        self._tell_init(number)

    def is_gone(self, wait: float = 0.0) -> bool:
        with contextlib.suppress(OSError):
            if self.init is None or processes.wait_for_exit(self.init, wait):
                return self.marker is None or Sweep(self.marker).is_empty()
        return False

    def pause(self) -> None:
        self.hold()

    def wait_until_paused(self, deadline: float) -> bool:
        return wait_until(self._hold, deadline, 0.005)

    def unpause(self) -> None:
        if self.marker:
            Sweep(self.marker).signal(signal.SIGCONT)
        self._tell_init(signal.SIGCONT)

    def survivors(self) -> list[str]:
        if self.marker is None:
            return []
        sweep = Sweep(self.marker)
        try:
            is_complete = sweep.count()
        except OSError as error:
            return [f"unknown, as processes cannot be listed from here ({error.strerror})"]
        states = {pid: "T" if one.state == libsystem.SSTOP else "R" for pid, one in sweep.members.items()}
        found = [f"{pid} {one.name} (state {states[pid]})" for pid, one in sorted(sweep.members.items())]
        found += [f"perhaps {pid}, whose sandbox cannot be asked" for pid in sweep.scan.having(UNKNOWN)]
        return found if is_complete else [*found, "perhaps others, which come and go too fast"]

    def usage(self) -> Usage | None:
        return None

    def memory_kills(self) -> int:
        return 0

    def was_refused_pids(self) -> bool:
        return False

    def remove(self) -> None:
        """A marker takes up nothing."""

    def remove_if_empty(self) -> bool:
        return True

    def _tell_init(self, number: int) -> None:
        self._signal_init(BROADCASTS[number])

    def _signal_init(self, number: int) -> None:
        if self.init:
            with contextlib.suppress(PermissionError):
                processes.send_signal(self.init, number)
