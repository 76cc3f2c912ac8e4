"""Getting a place for a launch's cgroups: beneath the caller's own, or else in a scope from systemd."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from agent_run.errors import Unenforceable
from agent_run.linux.cgroups import files, hierarchy, lending, obstacles, survey
from agent_run.linux.cgroups.hierarchy import CONTROLLERS, Hierarchy
from agent_run.linux.cgroups.obstacles import Obstacle
from agent_run.linux.mount_table import read_mount_table
from agent_run.policy.plan import check_cgroup
from agent_run.policy.policy import Policy


class Place(Struct, frozen=True):
    hierarchy: Hierarchy
    problem: str | None  # why no cgroup can be had, with the fix
    needs_spawner: bool = False  # it lasts only while the spawner lives
    notes: tuple[str, ...] = ()  # for standard error


@contextlib.contextmanager
def place_for(policy: Policy, spawner_pid: int) -> Iterator[Place]:
    """Refuses a limit that the kernel would not enforce."""
    table, membership = read_mount_table(), hierarchy.membership_of("self")
    own = hierarchy.locate(table, membership)
    obstacle = survey.obstacle_in(own, policy.limits)
    has_moved = hierarchy.scope_prefix(spawner_pid) in hierarchy.membership_of(spawner_pid)
    if not (obstacle or has_moved or policy.detach):
        yield Place(own, None)
        return

    situation, directory = survey.situation(own, membership), str(own.unified)
    is_alone = _is_shared_only_by(obstacle, directory, {os.getpid(), spawner_pid})
    wants_scope = obstacle.kind in obstacles.SCOPE_HELPS_WITH if obstacle else has_moved
    # In a unit that is not delegated, systemd may take controllers back, and stops it at a memory kill.
    if is_alone and not has_moved and lending.is_delegated(directory):
        wants_scope = False
    outcome: str | Obstacle | None = None
    if wants_scope and situation.has_systemd and not situation.is_read_only:
        from agent_run.linux.cgroups import scope

        outcome = scope.obtain(own, survey.unified_needs(own, policy.limits), spawner_pid, table)

    notes = obstacles.logout_notes(situation, is_detached=policy.detach, is_in_scope=isinstance(outcome, str))
    if isinstance(outcome, str):
        yield Place(replace(own, unified=outcome), None, needs_spawner=True, notes=notes)
    elif obstacle is None or is_alone:
        with lending.lent(directory) if is_alone else contextlib.nullcontext():
            yield Place(own, None, notes=notes)
    else:
        problem = obstacles.explain(obstacle, outcome, situation)
        if limit := obstacle.limit:
            raise Unenforceable(f"--{limit} needs the {CONTROLLERS[limit]} controller, but {problem}")
        check_cgroup(policy, problem)
        yield Place(own, problem, notes=notes)


def _is_shared_only_by(obstacle: Obstacle | None, directory: str, pids: set[int]) -> bool:
    return obstacle is not None and obstacle.kind == "shared" and set(files.members(directory)) <= pids
