"""All the processes of one attempt, reached through the kernel alone: no supervisor takes part."""

from __future__ import annotations

import contextlib
import signal
import time

from agent_run._policy.lifecycle.model import Usage
from agent_run._sandbox.linux import process_table, processes, threads
from agent_run._sandbox.linux.cgroups.cgroup import Cgroup
from agent_run._sandbox.linux.marker import Marked
from agent_run._sandbox.linux.processes import ProcessId
from agent_run._sandbox.posix.tree import BaseTree
from agent_run._sandbox.posix.wire import BROADCASTS

_NOT_RUNNING = "TtZX"
_WAITS_IN_VFORK = (b"kernel_clone", b"wait_for_vfork_done")


class Tree(BaseTree, frozen=True):
    """Any part may be missing: before a launch has got that far, or on a host that gives no cgroup."""

    cgroup: Cgroup | None = None
    init: ProcessId | None = None
    marker: int | None = None  # where init is not PID 1

    @property
    def cgroup_path(self) -> str | None:
        return self.cgroup.path if self.cgroup else None

    @property
    def is_out_of_sight(self) -> bool:
        return self.init is not None and processes.is_out_of_sight(self.init)

    @property
    def _marked(self) -> Marked | None:
        """The way to its processes, if neither a cgroup nor a PID namespace holds them."""
        return Marked(self.marker) if self.marker and not self.cgroup else None

    def of_command(self, number: int) -> Tree:
        """Empty if it has no cgroup: init then does the killing, before it reports the command's exit."""
        return Tree(self.cgroup and self.cgroup.of_command(number))

    def hold(self) -> None:
        if self.cgroup:
            with contextlib.suppress(OSError):
                self.cgroup.freeze(True)

    def kill_held(self) -> None:
        """Any one way is enough: the kernel empties a PID namespace when its init dies."""
        with contextlib.suppress(OSError):
            if self.cgroup and self.cgroup.kill():
                return
        if self.marker is None:
            self._signal_init(signal.SIGKILL)
            return
        # Init must live, since only it can be sure that the last process has gone.
        self._broadcast(signal.SIGKILL)
        self._signal_init(signal.SIGCONT)
        Marked(self.marker).signal(signal.SIGKILL)

    def ask_to_stop(self, number: int) -> None:
        """Send every process the signal, and wake those that are paused so that they can act on it."""
        self._broadcast(number)
        if self.cgroup:
            self.cgroup.freeze(False)

    def is_gone(self, wait: float = 0.0) -> bool:
        # Init can be seen to exit only after every other process in its namespace has.
        if self.is_out_of_sight or (self.init and not processes.wait_for_exit(self.init, wait)):
            return False
        if (marked := self._marked) and not marked.is_empty():  # in case init was killed
            return False
        return not (self.cgroup and self.cgroup.is_populated())

    def _needs_init(self) -> bool:
        return self._marked is not None

    def pause(self) -> None:
        if self.cgroup:
            self.cgroup.freeze(True)
        else:
            self._broadcast(signal.SIGSTOP)

    def wait_until_paused(self, deadline: float) -> bool:
        if self.cgroup:
            return self.cgroup.wait_frozen(deadline)
        while not self._are_members_at_rest():
            if time.monotonic() >= deadline:
                return False
            self.pause()
            time.sleep(0.005)
        return True

    def _are_members_at_rest(self) -> bool:
        """It looks twice, since one that forks and exits during a look leaves a child that the look lacks."""
        looks = []
        for _ in range(2):
            looks.append(self._members())
            if not all(_is_at_rest(pid, found.state) for pid, found in looks[-1].items()):
                return False
        return looks[0].keys() == looks[1].keys()

    def unpause(self) -> None:
        if self.cgroup:
            self.cgroup.freeze(False)
        else:
            self._broadcast(signal.SIGCONT)

    def survivors(self) -> list[str]:
        if self.is_out_of_sight:
            return ["processes in another PID namespace, which cannot be seen from here"]
        members = self._members()
        if holder := self.cgroup or self._marked:
            members |= {pid: found for pid in holder.pids() if (found := process_table.status(pid))}
        return [f"{pid} {found.name} (state {found.state})" for pid, found in sorted(members.items())]

    def usage(self) -> Usage | None:
        return self.cgroup.usage() if self.cgroup else None

    def memory_kills(self) -> int:
        return self.cgroup.memory_kills() if self.cgroup else 0

    def was_refused_pids(self) -> bool:
        return self.cgroup is not None and self.cgroup.refused_pids()

    def remove(self) -> None:
        if self.cgroup:
            self.cgroup.remove()

    def remove_if_empty(self) -> bool:
        return self.cgroup is None or self.cgroup.remove_if_empty()

    def _members(self) -> dict[int, process_table.Status]:
        if self.init is None or processes.wait_for_exit(self.init, 0):
            return {}
        return process_table.descendants(self.init.pid)

    def _broadcast(self, number: int) -> None:
        self._signal_init(BROADCASTS[number])

    def _signal_init(self, number: int) -> None:
        if self.init:
            processes.send_signal(self.init, number)


def _is_at_rest(pid: int, state: str) -> bool:
    """A parent in vfork waits for its stopped child, and will take its own SIGSTOP before it runs again."""
    if state != "D":
        return state in _NOT_RUNNING
    try:
        pending, count = threads.fields(pid, "status", b"ShdPnd", b"Threads")
        will_stop = int(count) == 1 and int(pending, 16) >> signal.SIGSTOP - 1 & 1
        return bool(will_stop) and threads.read(pid, "wchan", 100).startswith(_WAITS_IN_VFORK)
    except (OSError, ValueError):
        return False
