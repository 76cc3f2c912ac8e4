"""Has the kernel kill the run if init dies, as it does in a PID namespace.

A socket can signal a process group when its peer closes, and its user picks the signal. So init holds both
ends of such a pair for each group of the run, with SIGKILL as the signal. A process can leave its group only
through setsid or setpgid. Those wait until init has covered the new group, and fail once init has gone.

The groups are killed one by one, and a call that was let through could meanwhile move a process into one
that has had its turn. So that process gets a pair of its own, which goes off before its new group's.
"""

from __future__ import annotations

import _socket
import errno
import fcntl
import os
import resource
import signal

from agent_run._sandbox.linux import threads
from agent_run._sandbox.linux.marker import Marked
from agent_run._sandbox.linux.seccomp import Notification

_F_SETSIG = 10
_FEWEST_TO_SWEEP = 16


class DeadManSwitch:
    def __init__(self, marked: Marked) -> None:
        self._marked = marked
        self._pairs: dict[int, list[int]] = {}  # by target: a process, or a group as a negative number
        self._sweep_at = _FEWEST_TO_SWEEP
        # This leaves a quarter of init's descriptors for its other work.
        self._most_pairs = resource.getrlimit(resource.RLIMIT_NOFILE)[0] * 3 // 8
        self.cover(os.getpid())  # a process can join init's group too

    def cover(self, group: int) -> None:
        """The group need not exist yet. The kernel holds on to its identity, so no later one can be hit."""
        self._make_room()
        self._aim_at(-group)

    def answer(self, name: str, call: Notification) -> None:
        try:
            mover, group = (0, 0) if name == "setsid" else (call.integer(0), call.integer(1))
            if group < 0:
                call.fail(errno.EINVAL)
                return
            mover = mover or int(*threads.fields(call.thread, "status", b"Tgid"))
            self._cover_move(mover, group or mover)
        except ProcessLookupError:
            call.fail(errno.ESRCH)
        except (OSError, ValueError):
            call.fail(errno.EPERM)  # there is no such group, or init has no descriptor to spare
        else:
            call.let_through()

    def _cover_move(self, mover: int, group: int) -> None:
        """A new group takes its id from a process. To join an old one is to join one that is covered."""
        if not self._marked.includes(mover):
            raise ProcessLookupError
        self._make_room()
        if group != mover and -group not in self._pairs:
            raise PermissionError
        targets = (-group, mover) if group == mover else (mover,)
        try:
            for target in targets:
                self._aim_at(target)
        finally:
            if not self._marked.includes(mover):  # its id may have passed to an outsider meanwhile
                for target in targets:
                    self._release(target)
                raise ProcessLookupError
        self._put_first(mover, before=-group)

    def _aim_at(self, target: int) -> None:
        if target not in self._pairs:
            if len(self._pairs) >= self._most_pairs:
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
            self._pairs[target] = [end.detach() for end in _socket.socketpair()]
        for end in self._pairs[target]:  # whichever closes first sets off the other
            fcntl.fcntl(end, fcntl.F_SETOWN, target)
            fcntl.fcntl(end, _F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)

    def _put_first(self, target: int, *, before: int) -> None:
        """The kernel releases the files of a dying process from the highest descriptor down."""
        pair, lowest = self._pairs[target], max(self._pairs[before]) + 1
        if max(pair) < lowest:
            pair.append(fcntl.fcntl(pair[0], fcntl.F_DUPFD_CLOEXEC, lowest))
            os.close(pair.pop(0))

    def _make_room(self) -> None:
        """For the two pairs that one call can need."""
        if len(self._pairs) >= min(self._sweep_at, self._most_pairs - 1):
            for target in [target for target in self._pairs if not _needs_a_pair(target)]:
                self._release(target)
            self._sweep_at = max(_FEWEST_TO_SWEEP, 2 * len(self._pairs))

    def _release(self, target: int) -> None:
        pair = self._pairs.pop(target, [])
        for end in pair:
            fcntl.fcntl(end, fcntl.F_SETFL, 0)
        for end in pair:
            os.close(end)


def _needs_a_pair(target: int) -> bool:
    try:
        if target > 0:
            return os.getsid(target) != target  # a session's leader can never move again
        # Only a process with that id can begin the group, so it is looked for first.
        if not os.path.exists(f"/proc/{-target}"):
            os.killpg(-target, 0)
    except (ProcessLookupError, PermissionError):  # the latter: its id has passed to an outsider
        return False
    return True
