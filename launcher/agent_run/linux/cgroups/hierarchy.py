"""Finding the caller's own cgroups. A run's are made beneath them, so the caller's limits still apply."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence

from msgspec import Struct

from agent_run.errors import Unenforceable
from agent_run.linux.cgroups import files
from agent_run.linux.mount_table import HostMount
from agent_run.policy import paths
from agent_run.policy.policy import Limits

CONTROLLERS = {"memory": "memory", "pids": "pids", "cpus": "cpu"}  # by the limit that needs them


class Hierarchy(Struct, frozen=True):
    unified: str | None  # the caller's cgroup v2 directory
    legacy: dict[str, str]  # its v1 directories, by controller


def locate(table: Sequence[HostMount], membership: str) -> Hierarchy:
    """`membership` is the text of /proc/self/cgroup."""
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
    return Hierarchy(found.get(""), {name: found[name] for name in CONTROLLERS.values() if name in found})


def own_hierarchy(table: Sequence[HostMount]) -> Hierarchy:
    return locate(table, files.read("/proc/self/cgroup"))


def delegation_fix() -> str:
    user = "" if os.geteuid() == 0 else " --user"
    return f"Start it in a cgroup of its own: systemd-run{user} --scope -p Delegate=yes agent-run ..."


def problem(hierarchy: Hierarchy) -> str | None:
    """Why no cgroup can be had, with the fix."""
    if hierarchy.unified is None:
        return "this host has no cgroup v2 mount. Boot it with systemd.unified_cgroup_hierarchy=1"
    if not _can_create_in(hierarchy.unified):
        return f"this account cannot create one in {hierarchy.unified}. {delegation_fix()}"
    return None


def _can_create_in(directory: str) -> bool:
    return os.access(directory, os.W_OK) and os.access(f"{directory}/cgroup.procs", os.W_OK)


def enabled_controllers(directory: str) -> list[str]:
    return files.read(f"{directory}/cgroup.subtree_control").split()


def check_limits(hierarchy: Hierarchy, limits: Limits, own_pids: Sequence[int]) -> None:
    """Refuse a limit that the kernel would not enforce."""
    for limit in limits.requested():
        controller = CONTROLLERS[limit]
        needs = f"--{limit} needs the {controller} controller"
        if directory := hierarchy.legacy.get(controller):
            if not _can_create_in(directory):
                raise Unenforceable(
                    f"{needs}, and here that is cgroup v1, which this account cannot use. "
                    "Run as root, or boot with systemd.unified_cgroup_hierarchy=1"
                )
        elif controller not in files.read(f"{hierarchy.unified}/cgroup.controllers").split():
            raise Unenforceable(f"{needs}, which {hierarchy.unified} was not given. {delegation_fix()}")
        elif controller not in enabled_controllers(str(hierarchy.unified)) and not _is_ours(
            str(hierarchy.unified), own_pids
        ):
            raise Unenforceable(f"{needs}, but other processes share {hierarchy.unified}. {delegation_fix()}")


def _is_ours(directory: str, own_pids: Sequence[int]) -> bool:
    return {int(pid) for pid in files.read(f"{directory}/cgroup.procs").split()} <= set(own_pids)


@contextlib.contextmanager
def controllers_enabled(hierarchy: Hierarchy, limits: Limits, own_pids: Sequence[int]) -> Iterator[None]:
    """Cgroup v2 lends controllers only from a cgroup with no processes, so ours step into a leaf."""
    own = hierarchy.unified
    needed = {CONTROLLERS[limit] for limit in limits.requested()} - set(hierarchy.legacy)
    if own is None or not needed or needed <= set(enabled_controllers(own)):
        yield
        return
    offered = set(files.read(f"{own}/cgroup.controllers").split())
    added = (offered & set(CONTROLLERS.values())) - set(enabled_controllers(own))
    leaf = f"{own}/agent-run-supervisor-{os.getpid()}"
    os.mkdir(leaf)
    try:
        for pid in own_pids:
            files.write(f"{leaf}/cgroup.procs", pid)
        files.write(f"{own}/cgroup.subtree_control", " ".join(f"+{name}" for name in added))
        yield
    finally:
        # If this fails, the leaf goes when its owner removes the cgroup that we were given.
        with contextlib.suppress(OSError):
            files.write(f"{own}/cgroup.subtree_control", " ".join(f"-{name}" for name in added))
            for member in files.read(f"{leaf}/cgroup.procs").split():
                files.write(f"{own}/cgroup.procs", member)
            os.rmdir(leaf)
