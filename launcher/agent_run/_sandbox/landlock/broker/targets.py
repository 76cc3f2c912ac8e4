"""Signals, limits and scheduling: only of the run's own processes. Their ids are in the registers."""

import errno
import os

from agent_run._sandbox.landlock.broker.call import Call, failure
from agent_run._sandbox.linux.marker import Marked

CALLS = (
    "kill", "tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo", "fcntl", "prlimit64", "setpriority",
    "ioprio_set", "sched_setaffinity", "sched_setscheduler", "sched_setparam", "sched_setattr",
)  # fmt: skip
_RLIMIT_LOCKS = 10
_KIND_OF_A_PROCESS = {"setpriority": 0, "ioprio_set": 1}  # one more is a group, and two more a user


class Targets:
    def __init__(self, marked: Marked) -> None:
        self._marked = marked

    def answer(self, call: Call) -> None:
        target = call.integer(0)
        if call.name == "kill" and target in (0, -1):
            self._signal_many(call, call.integer(1), is_own_group=target == 0)
            return
        if call.name == "prlimit64" and call.integer(1) == _RLIMIT_LOCKS:
            raise failure(errno.EPERM)
        if call.name == "fcntl":
            target = call.integer(2)
        elif call.name in _KIND_OF_A_PROCESS:
            kind, target = target - _KIND_OF_A_PROCESS[call.name], call.integer(1)
            if kind not in (0, 1) or target < 0 or (kind and not target):
                raise failure(errno.EPERM)
            target = -target if kind else target
        if target > 0:
            self._check_process(target)
        elif target < 0:
            self._check_group(-target)
        call.notification.let_through()

    def _check_process(self, pid: int) -> None:
        if not self._marked.includes(pid):
            raise failure(errno.EPERM if os.path.exists(f"/proc/{pid}") else errno.ESRCH)

    def _check_group(self, group: int) -> None:
        """A group with one of the run's processes in it holds no others, unless it is init's."""
        if group in (0, 1, os.getpgrp()):
            raise failure(errno.EPERM)
        if self._marked.includes(group) or any(_group_of(pid) == group for pid in self._marked.pids()):
            return
        os.killpg(group, 0)  # fails if there is no such group
        raise failure(errno.EPERM)

    def _signal_many(self, call: Call, number: int, *, is_own_group: bool) -> None:
        """We send it, since who is meant depends on more than the registers."""
        if is_own_group:
            group = os.getpgid(call.notification.thread)
            call.notification.check_waiting()
            self._check_group(group)
            os.killpg(group, number)
        elif not self._marked.signal(number, sparing=int(call.field("status", b"Tgid"))):
            raise failure(errno.ESRCH)
        call.notification.succeed()


def _group_of(pid: int) -> int | None:
    try:
        return os.getpgid(pid)
    except ProcessLookupError:
        return None
