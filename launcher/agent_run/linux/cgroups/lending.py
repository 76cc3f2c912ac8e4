"""Cgroup v2 lends controllers only from a cgroup with no processes, so ours step into a leaf."""

from __future__ import annotations

import contextlib
import errno
import os
import time
from collections.abc import Iterator

from agent_run.linux.cgroups import files
from agent_run.linux.cgroups.hierarchy import CONTROLLERS, enabled_controllers, offered_controllers

_PATIENCE_SECONDS = 2.0


def is_delegated(directory: str) -> bool:
    """Whether systemd is known to leave its inside alone. It marks such a cgroup, or gives it away."""
    for mark in ("user.delegate", "trusted.delegate"):
        with contextlib.suppress(OSError):
            return os.getxattr(directory, mark) == b"1"
    return os.stat(directory).st_uid == os.geteuid() != os.stat(f"{directory}/..").st_uid


def lend(directory: str, leaf: str) -> None:
    """For a cgroup in which every process is ours."""
    os.mkdir(leaf)
    change = " ".join(f"+{name}" for name in offered_controllers(directory) if name in CONTROLLERS.values())
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while change:
        _move_all(directory, leaf)
        try:
            files.write(f"{directory}/cgroup.subtree_control", change)
            return
        except OSError as error:
            # The spawner's try at namespaces is a child that may have been born, or be dying, just now.
            if error.errno != errno.EBUSY or time.monotonic() >= deadline:
                raise
            time.sleep(0.001)


@contextlib.contextmanager
def lent(directory: str) -> Iterator[None]:
    """Lends from the supervisor's own cgroup, and leaves it as it was."""
    leaf, before = f"{directory}/agent-run-supervisor-{os.getpid()}", enabled_controllers(directory)
    try:
        lend(directory, leaf)
        yield
    finally:
        # If this fails, the leaf goes when its owner removes the cgroup that we were given.
        with contextlib.suppress(OSError):
            added = [name for name in enabled_controllers(directory) if name not in before]
            files.write(f"{directory}/cgroup.subtree_control", " ".join(f"-{name}" for name in added))
            _move_all(leaf, directory)
            os.rmdir(leaf)


def _move_all(source: str, target: str) -> None:
    for pid in files.members(source):
        with contextlib.suppress(ProcessLookupError):
            files.write(f"{target}/cgroup.procs", pid)
