"""Looking at the caller's own cgroup: whether it will do, and what kind of host it is on."""

from __future__ import annotations

import os
import pwd

from agent_run.linux.cgroups import hierarchy
from agent_run.linux.cgroups.hierarchy import CONTROLLERS, Hierarchy
from agent_run.linux.cgroups.obstacles import Obstacle, Situation, units_in
from agent_run.policy.policy import Limits


def obstacle_in(own: Hierarchy, limits: Limits) -> Obstacle | None:
    """Those that no scope would remove come first."""
    if own.base is None:
        return Obstacle("absent", "neither cgroup v2 nor the v1 freezer is mounted here")
    is_writable = hierarchy.can_create_in(own.base)
    if own.unified is None and not is_writable:
        return Obstacle("v1", "this host has only cgroup v1, which this account cannot use")
    for limit in limits.requested():
        directory = own.legacy.get(CONTROLLERS[limit])
        if directory and not hierarchy.can_create_in(directory):
            return Obstacle("v1", "here that is cgroup v1, which this account cannot use", limit)
        if not directory and own.unified is None:
            return Obstacle("absent", "it is not mounted here", limit)
    if not is_writable:
        return Obstacle("unwritable", f"this account cannot create one in {own.base}")
    needed = unified_needs(own, limits)
    for controller, limit in needed.items():
        if controller not in hierarchy.offered_controllers(own.base):
            return Obstacle("not-given", f"{own.base} was not given it", limit)
    for controller, limit in needed.items():
        if controller not in hierarchy.enabled_controllers(own.base):
            return Obstacle("shared", f"other processes share {own.base}", limit)
    return None


def unified_needs(own: Hierarchy, limits: Limits) -> dict[str, str]:
    """The limits that cgroup v2 would have to enforce, by controller."""
    return {CONTROLLERS[limit]: limit for limit in limits.requested() if CONTROLLERS[limit] not in own.legacy}


def situation(own: Hierarchy, membership: str) -> Situation:
    has_systemd, uid = os.path.isdir("/run/systemd/system"), os.geteuid()
    user = _name_of(uid) if has_systemd else str(uid)
    return Situation(
        user=user,
        is_root=uid == 0,
        has_systemd=has_systemd,
        is_read_only=own.base is not None and _is_read_only(own.base),
        is_container=os.path.exists("/.dockerenv") or os.path.exists("/run/.containerenv"),
        is_lingering=os.path.exists(f"/var/lib/systemd/linger/{user}"),
        units=units_in(membership),
    )


def _name_of(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def _is_read_only(directory: str) -> bool:
    try:
        return bool(os.statvfs(directory).f_flag & os.ST_RDONLY)
    except OSError:
        return False
