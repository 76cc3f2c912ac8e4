"""Telling a run's processes from all others, with no cgroup and no PID namespace.

Linux ignores RLIMIT_LOCKS, but hands it on through fork and exec, and the seccomp filter keeps a run from
changing it. The hard limit names the attempt, and the soft limit the command.
"""

import errno
import os
import resource
import signal

from agent_run._sandbox.posix import portable
from agent_run._sandbox.posix.polling import is_readable

_RLIMIT_LOCKS = 10
_MAX_PASSES = 50
_CHASE_STEPS = 200
_LIMITS_ROW = b"Max file locks"


def is_available() -> bool:
    return resource.getrlimit(_RLIMIT_LOCKS)[1] == resource.RLIM_INFINITY


def new() -> int:
    return 1 << 62 | int.from_bytes(os.urandom(7))


def is_marked(pid: int) -> bool:
    """Whether it belongs to any run that has no PID namespace."""
    return _limits_of(pid)[1] >= 1 << 62


def take(marker: int | None, command: int) -> None:
    """Inside a PID namespace, only the command needs naming."""
    resource.setrlimit(_RLIMIT_LOCKS, (command, marker or resource.getrlimit(_RLIMIT_LOCKS)[1]))


def _limits_of(pid: int) -> tuple[int, ...]:
    try:
        return resource.prlimit(pid, _RLIMIT_LOCKS)
    except PermissionError:  # it has another group id, or is not the account's
        os.kill(pid, 0)
    with open(f"/proc/{pid}/limits", "rb") as file:
        words = file.read().partition(_LIMITS_ROW)[2].split()[:2]
    return tuple(int(word) if word.isdigit() else -1 for word in words)


class Marked:
    """The processes of an attempt, or of one of its commands."""

    def __init__(self, marker: int | None, command: int | None = None) -> None:
        assert marker is not None or (command is not None and os.getpid() == 1)
        self._marker, self._command = marker, command

    def includes(self, pid: int) -> bool:
        """A thread's id will do too."""
        try:
            command, marker = _limits_of(pid) if pid > 0 else ()
        except (OSError, ValueError):
            return False
        return self._marker in (None, marker) and self._command in (None, command)

    def pids(self) -> list[int]:
        """Zombies too."""
        return [int(name) for name in os.listdir("/proc") if name.isdigit() and self.includes(int(name))]

    def signal(self, number: int, *, sparing: int = 0) -> dict[int, bool]:
        """Returns whether each was still alive. Signal 0 only asks that.

        Newest first, for a process that keeps moving to a new pid, and so that a shell wakes after its jobs.
        """
        return {pid: self._signal(pid, number) for pid in reversed(self.pids()) if pid != sparing}

    def is_empty(self) -> bool:
        """A process that dies during a pass may have left a child that the listing lacks.

        Each is examined once. Otherwise, on a busy host, some stranger would exit during every pass. A pid's
        next holder has another inode in /proc, and so is examined in its turn.
        """
        examined, quiet_passes = set[tuple[int, int]](), 0
        for _ in range(_MAX_PASSES):
            quiet_passes += 1
            listed = {(int(one.name), one.inode()) for one in os.scandir("/proc") if one.name.isdigit()}
            for pid, _ in sorted(listed - examined, reverse=True):
                is_marked = self.includes(pid)
                if is_marked and self._signal(pid, 0):
                    return False
                if is_marked or not os.path.exists(f"/proc/{pid}"):
                    quiet_passes = 0
            if quiet_passes == 2:
                return True
            examined = listed
        return False

    def hold(self) -> None:
        """SIGSTOP, until no new process shows. For init: while it does not reap, none can hop unseen."""
        held: set[int] = set()
        for _ in range(_MAX_PASSES):
            if not (new := [pid for pid in self.pids() if pid not in held]):
                return
            for pid in new[::-1] if held else new:  # a shell first, or it would see its jobs stop
                self._signal(pid, signal.SIGSTOP)
            if held:
                self.chase(signal.SIGSTOP)
            held.update(new)

    def chase(self, number: int) -> None:
        """A process can hop to a new pid faster than /proc can be listed, so aim at the newest there is."""
        with open("/proc/loadavg", "rb", buffering=0) as file:
            for _ in range(_CHASE_STEPS):
                if self.includes(newest := int(os.pread(file.fileno(), 256, 0).split()[-1])):
                    self._signal(newest, number)

    def _signal(self, pid: int, number: int) -> bool:
        try:
            descriptor = portable.pidfd_open(pid)
        except OSError as error:
            if error.errno not in (errno.ESRCH, errno.ENOENT, errno.EINVAL):  # the last: reaped just now
                raise
            return False
        try:
            # Asked again after opening, so the descriptor cannot be for a later holder of the pid.
            if is_readable(descriptor) or not self.includes(pid):
                return False
            portable.pidfd_send_signal(descriptor, number)
            return True
        except ProcessLookupError:
            return False
        finally:
            os.close(descriptor)
