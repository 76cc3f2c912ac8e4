"""Whether a launch on a systemd host asks for a scope, and what comes of it."""

from __future__ import annotations

import contextlib
import os
import pwd
from collections.abc import Sequence

from agent_run._policy.policy import Policy
from agent_run._sandbox.linux.cgroups import hierarchy
from agent_run._sandbox.linux.cgroups.hierarchy import Hierarchy, Obstacle
from agent_run._sandbox.linux.cgroups.systemd import advice, scope
from agent_run._sandbox.linux.cgroups.systemd.advice import Caller, NoScope
from agent_run._sandbox.linux.mount_table import HostMount


def ask(
    policy: Policy,
    own: Hierarchy,
    obstacle: Obstacle | None,
    spawner: int,
    table: Sequence[HostMount],
    *,
    can_lend: bool,
) -> tuple[str | None, str | None, tuple[str, ...]]:
    """A scope's directory, a problem, and notes. With neither of the first two, `own` will do."""
    has_moved = scope.holding(spawner, table) is not None
    if can_lend and not has_moved and _was_received(str(own.unified)):
        obstacle = None
    outcome: str | NoScope | None = None
    if advice.would_a_scope_help(obstacle) if obstacle else has_moved:
        outcome = scope.obtain(own, hierarchy.unified_needs(own, policy.limits), spawner, table)

    caller = _caller()
    notes = advice.logout_notes(caller, is_detached=policy.detach, is_in_scope=isinstance(outcome, str))
    if isinstance(outcome, str):
        return outcome, None, notes
    problem = advice.explain(obstacle, outcome, caller) if obstacle else None
    if problem and outcome and outcome.kind == "failed":  # unlike the others, not how this host always is
        notes += (f"this run has no cgroup, as {problem}",)
    return None, problem, notes


def _was_received(directory: str) -> bool:
    """In a unit that is not delegated, systemd may take controllers back, and stops it at a memory kill."""
    if not directory.endswith((".service", ".scope")):
        return True
    for mark in ("user.delegate", "trusted.delegate"):
        with contextlib.suppress(OSError):
            return os.getxattr(directory, mark) == b"1"
    return os.stat(directory).st_uid == os.geteuid() != os.stat(f"{directory}/..").st_uid


def _caller() -> Caller:
    uid = os.geteuid()
    try:
        user = pwd.getpwuid(uid).pw_name
    except KeyError:
        user = str(uid)
    is_lingering = os.path.exists(f"/var/lib/systemd/linger/{user}")
    return Caller(user, uid == 0, is_lingering, advice.units_in(hierarchy.membership_of("self")))
