"""All the processes of one attempt, reached through the kernel alone: no supervisor takes part."""

from __future__ import annotations

import contextlib
import signal
import time

from msgspec import Struct

from agent_run.linux import process_table, processes
from agent_run.linux.cgroups.cgroup import Cgroup
from agent_run.linux.processes import ProcessId
from agent_run.linux.wire import BROADCASTS

_RECHECK_SECONDS = 0.05
_NOT_RUNNING = "TtZX"


class Tree(Struct, frozen=True):
    """Either part may be missing: before a launch has got that far, or on a host that gives no cgroup."""

    cgroup: Cgroup | None = None
    init: ProcessId | None = None

    def kill(self) -> None:
        self.hold()
        self.kill_held()

    def hold(self) -> None:
        """Freeze without waiting, so that nothing sees its neighbours die and acts on that."""
        if self.cgroup:
            with contextlib.suppress(OSError):
                self.cgroup.freeze(True)

    def kill_held(self) -> None:
        """Either way is enough: the kernel empties a PID namespace when its init dies."""
        with contextlib.suppress(OSError):
            if self.cgroup and self.cgroup.kill():
                return
        if self.init:
            processes.send_signal(self.init, signal.SIGKILL)

    def ask_to_stop(self, number: int) -> None:
        """Send every process the signal, and wake those that are paused so that they can act on it."""
        self._broadcast(number)
        if self.cgroup:
            self.cgroup.freeze(False)

    def is_gone(self, wait: float = 0.0) -> bool:
        # Init can be seen to exit only after every other process in its namespace has.
        if self.init and (
            processes.is_out_of_sight(self.init) or not processes.wait_for_exit(self.init, wait)
        ):
            return False
        return not (self.cgroup and self.cgroup.is_populated())

    def kill_until_gone(self, deadline: float) -> bool:
        """For after `kill`, which it repeats: cgroup.kill could miss a fork before Linux 6.14."""
        while not self.is_gone(wait=_RECHECK_SECONDS):
            if time.monotonic() >= deadline:
                return False
            self.kill()
            if self.init:
                processes.send_signal(self.init, signal.SIGKILL)
            time.sleep(0.001)
        return True

    def pause(self) -> None:
        if self.cgroup:
            self.cgroup.freeze(True)
        else:
            self._broadcast(signal.SIGSTOP)

    def wait_until_paused(self, deadline: float) -> bool:
        if self.cgroup:
            return self.cgroup.wait_frozen(deadline)
        while any(found.state not in _NOT_RUNNING for found in self._members().values()):
            if time.monotonic() >= deadline:
                return False
            self.pause()
            time.sleep(0.005)
        return True

    def unpause(self) -> None:
        if self.cgroup:
            self.cgroup.freeze(False)
        else:
            self._broadcast(signal.SIGCONT)

    def survivors(self) -> list[str]:
        if self.init and processes.is_out_of_sight(self.init):
            return ["processes in another PID namespace, which cannot be seen from here"]
        members = self._members()
        if self.cgroup:
            members |= {pid: found for pid in self.cgroup.pids() if (found := process_table.status(pid))}
        return [f"{pid} {found.name} (state {found.state})" for pid, found in sorted(members.items())]

    def _members(self) -> dict[int, process_table.Status]:
        if self.init is None or processes.wait_for_exit(self.init, 0):
            return {}
        return process_table.descendants(self.init.pid)

    def _broadcast(self, number: int) -> None:
        if self.init:
            processes.send_signal(self.init, BROADCASTS[number])
