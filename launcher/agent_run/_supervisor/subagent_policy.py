"""A sub-agent's policy. All that it asks for comes from an agent."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from agent_run._policy import narrowing, routes, startup
from agent_run._policy.budgets import METERED
from agent_run._policy.narrowing import Bound
from agent_run._policy.options import Settings, build_policy, merge, parse_options
from agent_run._policy.policy import Ceiling, Limits, Policy, Route, RuleList
from agent_run._sandbox.host.files import absolute, trace
from agent_run._sandbox.host.profiles import builtin_names, load_profile
from agent_run._sandbox.system.processes import Tree
from agent_run._state.live.spending import Quota
from agent_run._text import quoted, shell_word, suggestion
from agent_run.errors import PolicyError

OPTIONS = (
    "grants", "profile", "workspace", "hide", "env", "agent", "timeout", "memory", "pids", "cpus", "budget",
    "grace", "lease", "home", "entrypoint", "secrets",
)  # fmt: skip


class Parent(Struct, frozen=True):
    policy: Policy
    isolation: str
    bound: Bound
    ancestors: tuple[str, ...]  # itself first
    tree: Tree
    quotas: tuple[Quota, ...]
    limits: Limits  # its own, or its nearest ancestor's


def for_followups(policy: Policy, parent: Parent) -> Policy:
    """A sub-agent's follow-ups run outside its parent's cgroup and budgets, and must gain nothing by that."""
    hidden = ("".join(f"[{c}]" if c in "*?[" else c for c in g.path) for g in parent.bound.facts.hidden)
    policy = replace(policy, hide=(*policy.hide, *hidden), limits=policy.limits.or_else(parent.limits))
    if any(budget.key in METERED for quota in parent.quotas for budget in quota.budgets):
        return replace(policy, routes=(), grants=tuple(g for g in policy.grants if g.kind != "secret"))
    return policy


def policy_beneath(
    parent: Parent,
    options: Mapping[str, Any],
    command: Sequence[str],
    cwd: str,
    checked: Settings | None = None,
) -> Policy:
    """`checked` are further settings, which the caller has found harmless."""
    outer, settings = parent.policy, _settings(options, parent.policy, checked or {})
    settings["hide"] = tuple(map(os.path.expanduser, settings.get("hide", ())))
    ceiling = Ceiling(outer.workspace, outer.grants)
    workspace = os.path.normpath(absolute(settings.get("workspace", outer.workspace), cwd))
    asked = settings.get("grants", ())
    grants = tuple(replace(g, path=g.path and os.path.normpath(absolute(g.path, cwd))) for g in asked)
    # By their spelling first, so that no answer tells of a path that the parent cannot see.
    if more := narrowing.excess(ceiling, workspace, grants):
        raise PolicyError(f"a sub-agent cannot have {more}, as its parent does not. {_fix_for(more)}")
    policy = build_policy(settings | {"workspace": workspace, "grants": grants}, tuple(command), cwd=cwd)
    for path in (*policy.readable, *policy.granted("socket"), policy.cwd):
        if not narrowing.is_seen(path, parent.bound) or trace(path)[0] != path or not os.path.exists(path):
            raise PolicyError(f"the parent sees no {path}, or only through a link. Give a real path")
    if not os.path.isdir(workspace):
        raise PolicyError(f"the workspace {workspace} is not a directory. Choose another")
    if policy.home and policy.home.name != (outer.home and outer.home.name):
        raise PolicyError(
            f"a sub-agent cannot have the home {policy.home.name}, as its parent does not. "
            "Use --home throwaway"
        )
    return replace(
        policy,
        home=outer.home if policy.home else None,
        env=tuple((name, value) for name, value in policy.env if value is not None),  # never the host's
        agent=settings.get("agent", outer.agent),
        outer_agents=outer.agents,
        tenant=outer.tenant,
        isolation=parent.isolation,
        routes=tuple(route for route in outer.routes if route.name in policy.targets("secret")),
        rules=tuple(dict.fromkeys([*outer.rules, *_own_rules(settings, outer)])),
        prices=outer.prices,
        allow_irreversible=outer.allow_irreversible,
        breaker_failures=outer.breaker_failures,
        breaker_cooldown=outer.breaker_cooldown,
        ask_timeout=outer.ask_timeout,
        private_tmp=outer.private_tmp,
        token=outer.token,
        ceilings=(*outer.ceilings, ceiling),
    )


def _own_rules(settings: Settings, outer: Policy) -> tuple[RuleList, ...]:
    own = routes.rules_in(settings.get("secrets", ()), "sub-agent", outer.targets("secret"))
    routes.check_rules(outer.routes, own)
    return own


def _fix_for(excess: str) -> str:
    if excess.startswith("the grant "):
        return (
            f"Ask for less, or start the parent with: --grant {shell_word(excess.removeprefix('the grant '))}"
        )
    return "Use a directory in the parent's workspace or in a path granted to it. Its own /tmp is not shared"


def _settings(options: Mapping[str, Any], outer: Policy, checked: Settings) -> Settings:
    for key in (key for key in options if key not in OPTIONS):
        raise PolicyError(f"a sub-agent takes no {quoted(key)}. Did you mean {suggestion(key, OPTIONS)}?")
    settings = parse_options({key: value for key, value in options.items() if key != "profile"})
    settings = merge(settings, checked)
    for route in settings.get("secrets", ()):
        if route != Route(route.name, rules=route.rules):
            raise PolicyError(f"a sub-agent cannot change how {route.name} is sent. Give only its rules")
    if "profile" not in options:
        return settings
    if options["profile"] not in builtin_names():
        raise PolicyError(f"a sub-agent takes only a built-in profile: {', '.join(builtin_names())}")
    base = load_profile(options["profile"], "/").settings
    if "credentials" in base:
        base_url_envs = {route.name: route.base_url_env for route in outer.routes}
        base, settings = startup.with_chosen(base, settings, base_url_envs, base_url_envs.get)
    return merge(base, settings)
