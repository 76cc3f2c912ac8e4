"""Cgroup v2 lends controllers only from a cgroup with no processes, so ours step into a leaf."""

import contextlib
import os
from collections.abc import Iterator

from agent_run._sandbox.linux.cgroups import files
from agent_run._sandbox.linux.cgroups.hierarchy import CONTROLLERS, enabled_controllers, offered_controllers


def enable_controllers(directory: str, leaf: str) -> None:
    """For a cgroup in which every process is ours."""
    if offered := [name for name in offered_controllers(directory) if name in CONTROLLERS.values()]:
        os.mkdir(leaf)
        _move_all(directory, leaf)
        files.write(f"{directory}/cgroup.subtree_control", " ".join(f"+{name}" for name in offered))


@contextlib.contextmanager
def controllers_enabled(directory: str) -> Iterator[None]:
    """Lends from the supervisor's own cgroup, and leaves it as it was."""
    leaf, before = f"{directory}/agent-run-supervisor-{os.getpid()}", enabled_controllers(directory)
    try:
        enable_controllers(directory, leaf)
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
