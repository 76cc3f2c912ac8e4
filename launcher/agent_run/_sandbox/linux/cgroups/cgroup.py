"""One attempt's cgroup: `init`, and `work` with each command beneath it.

Only `work` is limited or frozen. Init must stay awake to end the run if its supervisor dies in a pause.
"""

from __future__ import annotations

import errno
import functools
import os
import time

from msgspec import Struct

from agent_run._policy.lifecycle.model import Usage
from agent_run._sandbox.linux.cgroups import files
from agent_run._sandbox.posix.polling import wait_until

_RECHECK_SECONDS = 0.001


class Cgroup(Struct, frozen=True, omit_defaults=True):
    """Every method takes a cgroup that is already gone in its stride."""

    path: str
    legacy: dict[str, str]  # v1 directories that limit and count `work`, by controller
    is_v1: bool = False  # `path` is in the v1 freezer
    outlet: str | None = None  # of a command in the v1 freezer: a cgroup of the run's that is never frozen
    holds_init: bool = True  # a worker's spare init was born before the cgroup, and stays outside it

    @property
    def init(self) -> str:
        return f"{self.path}/init"

    @property
    def work(self) -> str:
        return f"{self.path}/work"

    def of_command(self, number: int) -> Cgroup:
        """For killing it, seeing it empty and removing it."""
        return Cgroup(f"{self.work}/{number or 'main'}", {}, self.is_v1, self.init if self.is_v1 else None)

    def directory_of(self, controller: str) -> str:
        return self.legacy.get(controller, self.work)

    def freeze(self, frozen: bool) -> None:
        if self.is_v1:
            files.write_if_there(f"{self.work}/freezer.state", "FROZEN" if frozen else "THAWED")
        else:
            files.write_if_there(f"{self.work}/cgroup.freeze", int(frozen))

    def _is_at_rest(self) -> bool:
        if self.is_v1:
            return files.read(f"{self.work}/freezer.state").strip() in ("FROZEN", "")
        return files.read_counters(f"{self.work}/cgroup.events").get("frozen", 1) == 1

    def wait_frozen(self, deadline: float) -> bool:
        return wait_until(self._is_at_rest, deadline, _RECHECK_SECONDS)

    def kill(self) -> bool:
        """False if init may still live: it is not in here, or there is no such cgroup or no cgroup.kill."""
        if not self.is_v1:
            return files.write_if_there(f"{self.path}/cgroup.kill", 1) and self.holds_init
        from agent_run._sandbox.linux.cgroups import freezer

        if self.outlet:
            freezer.kill(self.path, self.outlet)
        else:
            # Init goes last: should this process die half-way, only init is left to thaw the rest.
            freezer.kill(self.work)
            freezer.kill_members(self.path)
        return os.path.isdir(self.path)

    def is_populated(self) -> bool:
        if self.is_v1:
            return bool(self.pids())
        return files.read_counters(f"{self.path}/cgroup.events").get("populated", 0) == 1

    def pids(self) -> list[int]:
        # Sorted, `init` comes before `work`, so a new command is not missed on its way from one to the other.
        return [pid for cgroup in sorted(files.deepest_first(self.path)) for pid in files.members(cgroup)]

    def memory_kills(self) -> int:
        name = "memory.oom_control" if "memory" in self.legacy else "memory.events"
        return files.read_counters(f"{self.directory_of('memory')}/{name}").get("oom_kill", 0)

    def refused_pids(self) -> bool:
        return files.read_counters(f"{self.directory_of('pids')}/pids.events").get("max", 0) > 0

    def _cpu_seconds(self) -> float | None:
        if self.is_v1:
            nanoseconds = files.read_number(f"{self.directory_of('cpuacct')}/cpuacct.usage")
            return None if nanoseconds is None else nanoseconds / 1e9
        microseconds = files.read_counters(f"{self.work}/cpu.stat").get("usage_usec")
        return None if microseconds is None else microseconds / 1e6

    def usage(self) -> Usage:
        peak = "memory.max_usage_in_bytes" if "memory" in self.legacy else "memory.peak"
        return Usage(
            cpu_seconds=self._cpu_seconds(),
            peak_memory_bytes=files.read_number(f"{self.directory_of('memory')}/{peak}"),
            peak_pids=files.read_number(f"{self.directory_of('pids')}/pids.peak"),
        )

    def remove_if_empty(self) -> bool:
        return _remove(self.path)

    def remove(self, timeout: float = 2.0) -> None:
        deadline = time.monotonic() + timeout
        for directory in (*files.deepest_first(self.path), *self.legacy.values()):
            # The last process leaves its cgroups a moment after it can be seen to have exited.
            wait_until(functools.partial(_remove, directory), deadline, _RECHECK_SECONDS)


def _remove(directory: str) -> bool:
    try:
        os.rmdir(directory)
    except OSError as error:
        return error.errno != errno.EBUSY
    return True
