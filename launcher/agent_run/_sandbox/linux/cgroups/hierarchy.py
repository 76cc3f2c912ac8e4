"""Finding a process's cgroups, and whether a run's can be made beneath them."""

import os
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from agent_run._policy import paths
from agent_run._policy.policy import Limits
from agent_run._sandbox.linux.cgroups import files
from agent_run._sandbox.linux.mount_table import HostMount

CONTROLLERS = {"memory": "memory", "pids": "pids", "cpus": "cpu"}  # by the limit that needs them


class Hierarchy(Struct, frozen=True):
    unified: str | None  # its cgroup v2 directory
    legacy: dict[str, str]  # its v1 directories, by controller
    freezer: str | None = None

    @property
    def base(self) -> str | None:
        """Where the cgroups that hold, freeze and kill a run are made."""
        return self.unified or self.freezer


class Obstacle(Struct, frozen=True):
    kind: Literal["absent", "v1", "read-only", "unwritable", "not-given", "shared"]
    cause: str  # a clause that can follow "but"
    limit: str | None = None  # the one that it rules out, if a cgroup can be had nonetheless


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
    wanted = (*CONTROLLERS.values(), *(() if "" in found else ("cpuacct",)))  # v2 always counts time
    legacy = {name: found[name] for name in wanted if name in found}
    # A run's freezer cgroups nest, and its others do not, so they cannot share a mount.
    freezer = None if found.get("freezer") in legacy.values() else found.get("freezer")
    return Hierarchy(found.get(""), legacy, freezer)


def membership_of(pid: int | str) -> str:
    return files.read(f"/proc/{pid}/cgroup")


def problem(own: Hierarchy) -> str | None:
    """Why no cgroup at all can be made beneath these."""
    if own.base is None:
        return "this host has no cgroup v2 mount and no v1 freezer"
    return None if _can_create_in(own.base) else f"this account cannot create one in {own.base}"


def obstacle_in(own: Hierarchy, limits: Limits) -> Obstacle | None:
    """Those that a move to another cgroup would not remove come first."""
    cause = problem(own)
    if cause and own.base and _is_read_only(own.base):
        return Obstacle("read-only", f"{own.base} is mounted read-only")
    if cause and own.unified is None:
        return Obstacle("v1" if own.freezer else "absent", cause)
    for limit in limits.requested():
        directory = own.legacy.get(CONTROLLERS[limit])
        if directory and not _can_create_in(directory):
            return Obstacle("v1", "here that is cgroup v1, which this account cannot use", limit)
        if not directory and own.unified is None:
            return Obstacle("absent", "it is not mounted here", limit)
    if cause:
        return Obstacle("unwritable", cause)
    needed = unified_needs(own, limits)
    for controller, limit in needed.items():
        if controller not in offered_controllers(str(own.unified)):
            return Obstacle("not-given", f"{own.unified} was not given it", limit)
    for controller, limit in needed.items():
        if controller not in enabled_controllers(str(own.unified)):
            return Obstacle("shared", f"{own.unified} cannot lend it while it holds processes", limit)
    return None


def unified_needs(own: Hierarchy, limits: Limits) -> dict[str, str]:
    """The limits that cgroup v2 would have to enforce, by controller."""
    return {CONTROLLERS[limit]: limit for limit in limits.requested() if CONTROLLERS[limit] not in own.legacy}


def _is_read_only(directory: str) -> bool:
    try:
        return bool(os.statvfs(directory).f_flag & os.ST_RDONLY)
    except OSError:
        return False


def _can_create_in(directory: str) -> bool:
    return os.access(directory, os.W_OK) and os.access(f"{directory}/cgroup.procs", os.W_OK)


def offered_controllers(directory: str) -> list[str]:
    return files.read(f"{directory}/cgroup.controllers").split()


def enabled_controllers(directory: str) -> list[str]:
    return files.read(f"{directory}/cgroup.subtree_control").split()


def scope_prefix(spawner: int) -> str:
    """How the name of a scope that was started for this spawner begins."""
    return f"agent-run-spawner-{spawner}-"
