"""Finding a process's cgroups, and what they offer."""

from __future__ import annotations

import os
from collections.abc import Sequence

from msgspec import Struct

from agent_run.linux.cgroups import files
from agent_run.linux.mount_table import HostMount
from agent_run.policy import paths

CONTROLLERS = {"memory": "memory", "pids": "pids", "cpus": "cpu"}  # by the limit that needs them


class Hierarchy(Struct, frozen=True):
    unified: str | None  # its cgroup v2 directory
    legacy: dict[str, str]  # its v1 directories, by controller
    freezer: str | None = None

    @property
    def base(self) -> str | None:
        """Where the cgroups that hold, freeze and kill a run are made."""
        return self.unified or self.freezer


def locate(table: Sequence[HostMount], membership: str) -> Hierarchy:
    """`membership` is the text of /proc/PID/cgroup."""
    found: dict[str, str] = {}
    for line in membership.splitlines():
        _, controllers, path = line.split(":", 2)
        for controller in controllers.split(","):
            for mount in table:
                is_v1 = mount.filesystem == "cgroup" and controller in mount.options
                is_v2 = mount.filesystem == "cgroup2" and not controller
                if (is_v1 or is_v2) and paths.within(path, mount.root) and "/.." not in path:
                    directory = paths.join(mount.point, paths.relative(path, mount.root)).rstrip("/")
                    found.setdefault(controller, directory)
    legacy = {name: found[name] for name in (*CONTROLLERS.values(), "cpuacct") if name in found}
    # A run's freezer cgroups nest, and its others do not, so they cannot share a mount.
    freezer = None if found.get("freezer") in legacy.values() else found.get("freezer")
    return Hierarchy(found.get(""), legacy, freezer)


def membership_of(pid: int | str) -> str:
    return files.read(f"/proc/{pid}/cgroup")


def can_create_in(directory: str) -> bool:
    return os.access(directory, os.W_OK) and os.access(f"{directory}/cgroup.procs", os.W_OK)


def offered_controllers(directory: str) -> list[str]:
    return files.read(f"{directory}/cgroup.controllers").split()


def enabled_controllers(directory: str) -> list[str]:
    return files.read(f"{directory}/cgroup.subtree_control").split()


def scope_prefix(spawner: int) -> str:
    """How the name of a scope that was started for this spawner begins."""
    return f"agent-run-spawner-{spawner}-"
