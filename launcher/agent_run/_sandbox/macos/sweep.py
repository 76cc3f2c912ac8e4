"""Finding and signalling the processes whose profile allows a marker: a Mach name that nothing serves.

A profile is handed on through fork and exec, and cannot be shed, so no daemon gets away.
"""

import os
import signal
import time

from agent_run._sandbox.macos import libsystem
from agent_run._sandbox.macos.member_scan import DEAD, MEMBER, OUTSIDER, UNKNOWN, MemberScan, judge

_MAX_PASSES = 200
_NAP_SECONDS = 0.001


def new_marker() -> str:
    return f"agent-run.{os.urandom(16).hex()}"


def command_marker(run_marker: str, number: int) -> str:
    return f"{run_marker}.{number}"


def _listing() -> list[int]:
    """Only root's processes can change their account."""
    uid = os.geteuid()
    return libsystem.proc_listpids(libsystem.PROC_UID_ONLY if uid else libsystem.PROC_ALL_PIDS, uid)


class Sweep:
    """For one job, and not to be kept: it remembers pids."""

    def __init__(self, marker: str) -> None:
        self._marker = marker
        self.scan = MemberScan()
        self.members: dict[int, libsystem.Status] = {}

    def examine(self, pid: int) -> str:
        # The control first: a stranger that entered its own sandbox between the two would otherwise match.
        has_control = libsystem.may_look_up(pid, f"{self._marker}.control")
        has_marker = has_control or libsystem.may_look_up(pid, self._marker)
        try:
            found = libsystem.proc_pidinfo(pid)  # last, as the answers about a dead process mean nothing
        except OSError:
            verdict = judge(has_control=has_control, has_marker=has_marker, is_alive=True)
            return OUTSIDER if verdict == OUTSIDER else UNKNOWN
        # In exit() a process keeps its last state, but runs no more code, and its sandbox has no answers.
        is_zombie = found is not None and found.state == libsystem.SZOMB
        is_alive = found is not None and not (is_zombie or found.is_exiting)
        if not (is_alive or is_zombie) and pid in self.members:
            self.members[pid] = found or self.members[pid]
            return MEMBER  # worth waiting for, as it may still hold files and locks
        verdict = judge(has_control=has_control, has_marker=has_marker, is_alive=is_alive)
        if found and verdict == MEMBER:
            self.members[pid] = found
        return verdict

    def _pass(self, number: int = 0) -> None:
        """Each is signalled as soon as it is found, before it can move to a new pid."""
        verdicts = {}
        for pid in _listing():
            verdicts[pid] = OUTSIDER if self.scan.is_cleared(pid) else self.examine(pid)
            if number and verdicts[pid] == MEMBER and not _send(pid, number):
                verdicts[pid] = DEAD
        self.scan.add_pass(verdicts)
        self.members = {pid: self.members[pid] for pid in self.scan.having(MEMBER)}

    def count(self) -> bool:
        """False if processes come and go too fast to be sure of `members`."""
        for _ in range(_MAX_PASSES):
            self._pass()
            if self.scan.is_complete:
                return True
        return False

    def is_empty(self) -> bool:
        for _ in range(_MAX_PASSES):
            self._pass()
            if self.members or self.scan.is_empty:
                break
        return self.scan.is_empty

    def signal(self, number: int) -> None:
        """Once to each. Newest first, so that a shell wakes after its jobs."""
        self._pass(number)

    def hold(self) -> bool:
        """Whether all have come to rest. Oldest first at the start, or a shell would see its jobs stop."""
        self._pass()
        for pid in sorted(self.members, key=lambda pid: self.members[pid].started):
            if self.examine(pid) == MEMBER:
                _send(pid, signal.SIGSTOP)
        for _ in range(_MAX_PASSES):
            self._pass(signal.SIGSTOP)
            if self.scan.is_complete:
                return all(one.state == libsystem.SSTOP or one.is_exiting for one in self.members.values())
        return False

    def kill(self, deadline: float = 0.0) -> bool:
        """Whether they are gone. Past the deadline it no longer waits for those that it has hit."""
        passes = 0
        while not self.scan.is_empty:
            self._pass(signal.SIGKILL)
            passes += 1
            if self.scan.is_empty:
                break
            if self.scan.is_complete or passes >= _MAX_PASSES:
                if time.monotonic() >= deadline:
                    return False
                passes = 0
                time.sleep(_NAP_SECONDS)
        return True


def _send(pid: int, number: int) -> bool:
    """False if there is no such process. One that may not be signalled stays a member, and is reported."""
    try:
        os.kill(pid, number)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return True
