"""Has the kernel kill the run if init dies, as it does in a PID namespace.

A socket can signal a process group when its peer closes, and its user picks the signal. So init holds both
ends of such a pair for each group of the run, with SIGKILL as the signal. A process can leave its group only
through setsid or setpgid. Those wait until init has covered the new group, and fail once init has gone.
"""

from __future__ import annotations

import _socket
import errno
import fcntl
import os
import signal

from agent_run._sandbox.linux import threads
from agent_run._sandbox.linux.marker import Marked
from agent_run._sandbox.linux.seccomp import Notification

_F_SETSIG = 10
_FEWEST_TO_SWEEP = 16


class DeadManSwitch:
    def __init__(self, marked: Marked) -> None:
        self._marked = marked
        self._pairs: dict[int, tuple[_socket.socket, _socket.socket]] = {}  # by group
        self._sweep_at = _FEWEST_TO_SWEEP
        self.cover(os.getpid())  # a process can join init's group too

    def answer(self, name: str, call: Notification) -> None:
        """A new group takes its id from a process. To join an old one is to join one that is covered."""
        try:
            leader, group = (0, 0) if name == "setsid" else (call.integer(0), call.integer(1))
            leader = leader or int(*threads.fields(call.thread, "status", b"Tgid"))
            if group in (0, leader):
                self._cover_for(leader)
        except ProcessLookupError:
            call.fail(errno.ESRCH)
        except (OSError, ValueError):
            call.fail(errno.EPERM)  # init has no descriptor left
        else:
            call.let_through()

    def _cover_for(self, leader: int) -> None:
        if not self._marked.includes(leader):
            raise ProcessLookupError
        self.cover(leader)
        if not self._marked.includes(leader):  # its id may have passed to an outsider meanwhile
            self._release(leader)
            raise ProcessLookupError

    def cover(self, group: int) -> None:
        """The group need not exist yet. The kernel holds on to its identity, so no later one can be hit."""
        if group not in self._pairs:
            if len(self._pairs) >= self._sweep_at:
                self._sweep()
            self._pairs[group] = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_STREAM)
        for end in self._pairs[group]:  # whichever closes first sets off the other
            fcntl.fcntl(end, fcntl.F_SETOWN, -group)
            fcntl.fcntl(end, _F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)

    def _sweep(self) -> None:
        for group in [group for group in self._pairs if not self._may_have_members(group)]:
            self._release(group)
        self._sweep_at = max(_FEWEST_TO_SWEEP, 2 * len(self._pairs))

    def _may_have_members(self, group: int) -> bool:
        """Only a process with that id can begin the group, so it is looked for first."""
        return os.path.exists(f"/proc/{group}") or _exists(group)

    def _release(self, group: int) -> None:
        pair = self._pairs.pop(group)
        for end in pair:
            fcntl.fcntl(end, fcntl.F_SETFL, 0)
        for end in pair:
            end.close()


def _exists(group: int) -> bool:
    try:
        os.killpg(group, 0)
    except (ProcessLookupError, PermissionError):  # the latter: its id has passed to an outsider
        return False
    return True
