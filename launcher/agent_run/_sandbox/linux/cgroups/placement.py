"""Getting a place for a launch's cgroups: beneath the caller's own, or else in a scope from systemd."""

import contextlib
import os
from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from agent_run._policy.plan import check_cgroup
from agent_run._policy.policy import Policy
from agent_run._sandbox.linux.cgroups import files, hierarchy
from agent_run._sandbox.linux.cgroups.cgroup import Cgroup
from agent_run._sandbox.linux.cgroups.hierarchy import CONTROLLERS, Hierarchy, Obstacle
from agent_run._sandbox.linux.mount_table import read_mount_table
from agent_run.errors import Unenforceable

_NONE_ABOVE = "its parent has none. Leave the option out"
_CONTAINER_SIGNS = ("/.dockerenv", "/run/.containerenv")


class Placement(Struct, frozen=True):
    hierarchy: Hierarchy
    problem: str | None  # why no cgroup can be had, with the fix
    needs_spawner: bool = False  # it lasts only while the spawner lives
    notes: tuple[str, ...] = ()


@contextlib.contextmanager
def place_for(policy: Policy, spawner_pid: int) -> Iterator[Placement]:
    """Refuses a limit that the kernel would not enforce."""
    table = read_mount_table()
    own = hierarchy.locate(table, hierarchy.membership_of("self"))
    obstacle = hierarchy.obstacle_in(own, policy.limits)
    is_shared = obstacle is not None and obstacle.kind == "shared"
    can_lend = is_shared and set(files.members(str(own.unified))) <= {os.getpid(), spawner_pid}

    place = Placement(own, None)
    if os.path.isdir("/run/systemd/system") and (obstacle or policy.detach or _has_moved(spawner_pid)):
        from agent_run._sandbox.linux.cgroups.systemd.scope import ask

        scope, problem, notes = ask(policy, own, obstacle, spawner_pid, table, can_lend=can_lend)
        # The spawner keeps the scope alive, or systemd would remove our cgroups before they are read.
        place = Placement(replace(own, unified=scope or own.unified), problem, bool(scope), notes)
    elif obstacle and not can_lend:
        fix = fix_without_systemd(obstacle, is_container=any(map(os.path.exists, _CONTAINER_SIGNS)))
        place = Placement(own, f"{obstacle.cause}. {fix}")

    if place.problem and obstacle and (limit := obstacle.limit):
        raise Unenforceable(f"--{limit} needs the {CONTROLLERS[limit]} controller, but {place.problem}")
    check_cgroup(policy, place.problem)
    if can_lend and not place.needs_spawner:
        from agent_run._sandbox.linux.cgroups import subtree_control

        with subtree_control.controllers_enabled(str(own.unified)):
            yield place
    else:
        yield place


@contextlib.contextmanager
def place_beneath(parent: Cgroup | None, policy: Policy) -> Iterator[Placement]:
    """A sub-agent's: where its parent's limits, pause and kill take it in."""
    if parent is None:
        check_cgroup(policy, _NONE_ABOVE)
        yield Placement(Hierarchy(None, {}), _NONE_ABOVE)
        return
    legacy = hierarchy.locate(read_mount_table(), hierarchy.membership_of("self")).legacy | parent.legacy
    above = Hierarchy(None, legacy, parent.work) if parent.is_v1 else Hierarchy(parent.work, legacy)
    for controller, limit in hierarchy.unified_needs(above, policy.limits).items():
        if controller not in hierarchy.offered_controllers(parent.work):
            raise Unenforceable(f"a sub-agent can have --{limit} here only if its parent has. Leave it out")
        files.write(f"{parent.work}/cgroup.subtree_control", f"+{controller}")
    yield Placement(above, None)


def _has_moved(spawner_pid: int) -> bool:
    """A warm spawner may have, for an earlier launch."""
    return hierarchy.scope_prefix(spawner_pid) in hierarchy.membership_of(spawner_pid)


def fix_without_systemd(obstacle: Obstacle, *, is_container: bool) -> str:
    outside = "Limit the container instead, with docker run --memory, --pids-limit and --cpus"
    if obstacle.kind == "read-only":
        return f"{outside}. Root in it gets a cgroup with --security-opt writable-cgroups=true (Docker 28)"
    if is_container:
        return outside
    if obstacle.kind == "absent":
        return "Mount cgroup2 at /sys/fs/cgroup"
    if obstacle.kind == "v1":
        return "Run as root, or use a host with only cgroup v2"
    return "Start agent-run alone in a cgroup that this account owns, with the controllers that it needs"
