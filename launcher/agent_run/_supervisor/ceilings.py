"""The Plan of a run that has a token or a parent."""

import os
from collections.abc import Callable

from msgspec.structs import replace

from agent_run._policy import narrowing
from agent_run._policy.facts import Facts
from agent_run._policy.narrowing import Bound
from agent_run._policy.plan import Plan
from agent_run._policy.planner import Planner
from agent_run._policy.policy import Ceiling, Policy


def plan_within(
    policy: Policy,
    facts: Facts,
    parent: Bound | None,
    survey: Callable[[Policy], Facts],
    planner: type[Planner],
    is_sandbox: bool,
) -> tuple[Facts, Plan]:
    """A parent's own Plan has been through its token's ceilings already."""
    of_token = (_of_token(policy, one, survey, planner) for one in policy.ceilings)
    bounds = [_as_it_is_now(parent)] if parent else list(of_token)
    for bound in bounds:
        facts = narrowing.within(facts, bound)
    seen = (path for path in facts.toolchains if all(narrowing.is_seen(path, bound) for bound in bounds))
    facts = replace(facts, toolchains=tuple(seen))
    plan = planner(policy, facts, is_sandbox=is_sandbox).compile()
    for bound in bounds:
        narrowing.check_view(plan.mounts, bound, facts.scratch)
    return facts, plan


def _of_token(
    policy: Policy, ceiling: Ceiling, survey: Callable[[Policy], Facts], planner: type[Planner]
) -> Bound:
    # Without --env, through which PATH could lead anywhere.
    top = ceiling.workspace
    widest = replace(policy, workspace=top, cwd=top, grants=ceiling.grants, hide=(), env=())
    facts = survey(widest)
    return Bound(facts, planner(widest, facts).lay_out().mounts, "the token")


def _as_it_is_now(parent: Bound) -> Bound:
    """What is gone needs no guard, and could not be given one."""
    facts = parent.facts
    kept = {
        kind: tuple(guarded for guarded in getattr(facts, kind) if os.path.lexists(guarded.path))
        for kind in ("hidden", "secrets", "protected")
    }
    gone = {guarded.path for kind in kept for guarded in getattr(facts, kind) if guarded not in kept[kind]}
    mounts = tuple(mount for mount in parent.mounts if mount.path not in gone)
    return replace(parent, facts=replace(facts, **kept), mounts=mounts)
