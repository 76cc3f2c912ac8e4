"""Getting a place for a launch's cgroups."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from msgspec import Struct

from agent_run.linux.cgroups import hierarchy
from agent_run.linux.cgroups.hierarchy import Hierarchy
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
    own, own_pids = hierarchy.own_hierarchy(read_mount_table()), (os.getpid(), spawner_pid)
    problem = hierarchy.problem(own)
    check_cgroup(policy, problem)
    hierarchy.check_limits(own, policy.limits, own_pids)
    with hierarchy.controllers_enabled(own, policy.limits, own_pids):
        yield Place(own, problem)
