"""Telling a run's processes from all others, with no cgroup and no PID namespace.

Linux ignores RLIMIT_LOCKS, but hands it on through fork and exec, and the seccomp filter keeps a run from
changing it. The hard limit names the attempt, and the soft limit the command.
"""

from __future__ import annotations

import os
import resource
import signal

from agent_run.posix.polling import is_readable

_RLIMIT_LOCKS = 10
_LIMITS_ROW = b"Max file locks"


def is_available() -> bool:
    return resource.getrlimit(_RLIMIT_LOCKS)[1] == resource.RLIM_INFINITY


def new() -> int:
    return 1 << 62 | int.from_bytes(os.urandom(7))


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
        """Zombies too. Newest first, for a process that keeps moving to a new pid."""
        found = [int(name) for name in os.listdir("/proc") if name.isdigit()]
        return [pid for pid in reversed(found) if self.includes(pid)]

    def signal(self, number: int, *, sparing: int = 0) -> dict[int, bool]:
        """Returns whether each was still alive. Signal 0 only asks that."""
        return {pid: self._signal(pid, number) for pid in self.pids() if pid != sparing}

    def _signal(self, pid: int, number: int) -> bool:
        try:
            descriptor = os.pidfd_open(pid)
        except (ProcessLookupError, FileNotFoundError):
            return False
        try:
            # Asked again after opening, so the descriptor cannot be for a later holder of the pid.
            if is_readable(descriptor) or not self.includes(pid):
                return False
            signal.pidfd_send_signal(descriptor, number)
            return True
        except ProcessLookupError:
            return False
        finally:
            os.close(descriptor)
