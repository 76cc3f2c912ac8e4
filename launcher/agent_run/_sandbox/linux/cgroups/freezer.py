"""Killing in the v1 freezer. It has no cgroup.kill, and what is killed stays until it is thawed."""

import contextlib
import errno
import os
import signal
import time

from agent_run._sandbox.linux.cgroups import files
from agent_run._sandbox.posix import portable
from agent_run._sandbox.posix.polling import wait_until

_FREEZE_TIMEOUT_SECONDS = 0.05
_RECHECK_SECONDS = 0.0005
_MAX_PASSES = 10
_DESCRIPTORS_AT_ONCE = 64
_GONE = (errno.ESRCH, errno.ENOENT, errno.EINVAL)  # the last two if the pid now belongs to a thread


def _freeze(directory: str, frozen: bool) -> None:
    files.write_if_there(f"{directory}/freezer.state", "FROZEN" if frozen else "THAWED")


def kill(directory: str, outlet: str | None = None) -> None:
    """Under a frozen parent no thaw takes effect, so the killed are moved to `outlet` to die."""
    try:
        _freeze(directory, True)
        state, deadline = f"{directory}/freezer.state", time.monotonic() + _FREEZE_TIMEOUT_SECONDS
        wait_until(lambda: files.read(state).strip() != "FREEZING", deadline, _RECHECK_SECONDS)
        killed = kill_members(directory)
        if outlet and files.read_number(f"{directory}/freezer.parent_freezing"):
            for pid in killed.intersection(files.members(directory)):
                with contextlib.suppress(ProcessLookupError):
                    files.write_if_there(f"{outlet}/cgroup.procs", pid)
    finally:
        for descendant in files.deepest_first(directory):
            _freeze(descendant, False)


def kill_members(directory: str) -> set[int]:
    """Those of its descendants too. Another pass finds the child of a fork that was under way."""
    killed: set[int] = set()
    for _ in range(_MAX_PASSES):
        count = len(killed)
        for cgroup in files.deepest_first(directory):
            pids = [pid for pid in files.members(cgroup) if pid not in killed]
            for start in range(0, len(pids), _DESCRIPTORS_AT_ONCE):
                killed.update(_kill_if_members(cgroup, pids[start : start + _DESCRIPTORS_AT_ONCE]))
        if len(killed) == count:
            break
    return killed


def _kill_if_members(cgroup: str, pids: list[int]) -> set[int]:
    """Listed again after the opening, so that no descriptor is for a stranger who has taken over a pid."""
    descriptors: dict[int, int] = {}
    try:
        for pid in pids:
            try:
                descriptors[pid] = portable.pidfd_open(pid)
            except OSError as error:
                if error.errno not in _GONE:
                    raise
        confirmed = descriptors.keys() & files.members(cgroup)
        for pid in confirmed:
            with contextlib.suppress(ProcessLookupError):
                portable.pidfd_send_signal(descriptors[pid], signal.SIGKILL)
        return confirmed
    finally:
        for descriptor in descriptors.values():
            os.close(descriptor)
