"""One attempt's cgroup: `init`, and `work` with each command beneath it.

Only `work` is limited or frozen. Init must stay awake to end the run if its supervisor dies in a pause.
"""

from __future__ import annotations

import errno
import os
import time

from msgspec import Struct

from agent_run.lifecycle.usage import Usage
from agent_run.linux.cgroups import files

_RECHECK_SECONDS = 0.001


class Cgroup(Struct, frozen=True):
    """Every method takes a cgroup that is already gone in its stride."""

    path: str
    legacy: dict[str, str]  # v1 directories on a hybrid host, by controller

    @property
    def init(self) -> str:
        return f"{self.path}/init"

    @property
    def work(self) -> str:
        return f"{self.path}/work"

    def of_command(self, number: int) -> Cgroup:
        """For killing it, seeing it empty and removing it."""
        return Cgroup(f"{self.work}/{number or 'main'}", {})

    def directory_of(self, controller: str) -> str:
        return self.legacy.get(controller, self.work)

    def freeze(self, frozen: bool) -> None:
        _write_if_there(f"{self.work}/cgroup.freeze", int(frozen))

    def wait_frozen(self, deadline: float) -> bool:
        while files.read_counters(f"{self.work}/cgroup.events").get("frozen", 1) == 0:
            if time.monotonic() >= deadline:
                return False
            time.sleep(_RECHECK_SECONDS)
        return True

    def kill(self) -> bool:
        """False if there is no such cgroup, or the kernel is older than cgroup.kill."""
        return _write_if_there(f"{self.path}/cgroup.kill", 1)

    def is_populated(self) -> bool:
        return files.read_counters(f"{self.path}/cgroup.events").get("populated", 0) == 1

    def pids(self) -> list[int]:
        listings = (files.read(f"{directory}/cgroup.procs") for directory in _deepest_first(self.path))
        return [int(pid) for listing in listings for pid in listing.split()]

    def memory_kills(self) -> int:
        name = "memory.oom_control" if "memory" in self.legacy else "memory.events"
        return files.read_counters(f"{self.directory_of('memory')}/{name}").get("oom_kill", 0)

    def refused_pids(self) -> bool:
        return files.read_counters(f"{self.directory_of('pids')}/pids.events").get("max", 0) > 0

    def usage(self) -> Usage:
        microseconds = files.read_counters(f"{self.work}/cpu.stat").get("usage_usec")
        peak = "memory.max_usage_in_bytes" if "memory" in self.legacy else "memory.peak"
        return Usage(
            cpu_seconds=None if microseconds is None else microseconds / 1e6,
            peak_memory_bytes=files.read_number(f"{self.directory_of('memory')}/{peak}"),
            peak_pids=files.read_number(f"{self.directory_of('pids')}/pids.peak"),
        )

    def remove_if_empty(self) -> bool:
        return _remove(self.path)

    def remove(self, patience: float = 2.0) -> None:
        deadline = time.monotonic() + patience
        for directory in (*_deepest_first(self.path), *self.legacy.values()):
            # The last process leaves its cgroups a moment after it can be seen to have exited.
            while not _remove(directory) and time.monotonic() < deadline:
                time.sleep(_RECHECK_SECONDS)


def _deepest_first(directory: str) -> list[str]:
    try:
        if os.stat(directory).st_nlink == 2:  # no subdirectory, and listing a cgroup is slow
            return [directory]
        with os.scandir(directory) as entries:
            children = [entry.path for entry in entries if entry.is_dir()]
    except OSError:
        return []
    return [*(path for child in children for path in _deepest_first(child)), directory]


def _remove(directory: str) -> bool:
    try:
        os.rmdir(directory)
    except OSError as error:
        return error.errno != errno.EBUSY
    return True


def _write_if_there(path: str, value: int) -> bool:
    try:
        files.write(path, value)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENODEV):  # the latter if removed after the open
            raise
        return False
    return True
