"""`--dry-run`: the Plan, for a person or as JSON. Variables are named, never shown."""

import re
import shlex
from collections.abc import Mapping

import msgspec

from agent_run import _text as text
from agent_run._cli import output
from agent_run._policy import budgets, git_layout, paths
from agent_run._policy.homes import label_of
from agent_run._policy.layout import GUEST_MODULE
from agent_run._policy.mount_tree import Mount
from agent_run._policy.plan import Plan
from agent_run._policy.policy import Policy, Route
from agent_run._policy.rules import parsing as rules
from agent_run._sandbox.host.resolve import check_secrets
from agent_run._state.store import Store
from agent_run._supervisor.preparation import preview
from agent_run._supervisor.request import LaunchRequest

_SETTINGS = (
    "command", "workspace", "name", "agent", "tenant", "timeout", "grace", "max_restarts", "backoff", "lease",
    "health_cmd", "max_concurrent", "on_stop", "snapshot", "snapshot_skip", "snapshot_max", "trace",
    "ask_timeout", "private_tmp",
)  # fmt: skip


def print_plan(
    policy: Policy, request: LaunchRequest, store: Store, platform: str | None, *, as_json: bool
) -> None:
    check_secrets(policy)
    prepared = preview(policy, request, store, platform)
    plan = prepared.plan
    of_proxy = _proxy_variables(policy, request, plan, prepared.environment) if plan.proxy else []
    variables = sorted({*prepared.environment, *of_proxy, "AGENT_RUN_ID", "AGENT_RUN_ATTEMPT"})
    profile = prepared.backend.native_profile(plan)
    if not as_json:
        _print_text(policy, plan, variables, prepared.backend.describe(plan), prepared.advice())
        if profile:
            output.lines(["", f"{plan.isolation.title()} profile:"])
            output.lines(f"  {line}".rstrip() for line in profile[0].splitlines())
            output.lines(["", "Its parameters, besides those that the launch supplies:"])
            output.table(profile[1].items(), indent="  ")
        return
    output.document(
        {name: getattr(policy, name) for name in _SETTINGS}
        | {"restart": "on-crash" if policy.restart else "no", "environment": variables}
        | {"kept_home": label_of(policy.home) if policy.home else None}
        | {"grants": [str(grant) for grant in policy.grants]}
        | {"budgets": [*map(budgets.spell, policy.budgets)], "secrets": [*map(_as_json, policy.routes)]}
        | {"rules": rules.as_json(policy.rules_in_force)}
        | msgspec.structs.asdict(plan)
        | {"mounts": [mount for mount in plan.mounts if mount.why not in (GUEST_MODULE, git_layout.WRAPPER)]}
        | ({plan.isolation: {"profile": profile[0], "parameters": profile[1]}} if profile else {})
    )


def _proxy_variables(
    policy: Policy, request: LaunchRequest, plan: Plan, environment: Mapping[str, str]
) -> list[str]:
    from agent_run._supervisor.proxy import settings, variables

    config = settings.config_for(policy, request.environment, 0, {}, (), has_own_loopback=True)
    return list(variables.for_run(config, plan, environment))


def _as_json(route: Route) -> dict[str, str | None]:
    return {key: getattr(route, key) for key in ("name", "upstream", "header", "base_url_env")}


def _destinations(route: Route) -> str:
    from agent_run._policy import github

    site = github.site_of([route])
    return ", ".join(dict.fromkeys([site.web, *site.apis.values()])) if site else route.upstream or ""


def _print_text(
    policy: Policy, plan: Plan, variables: list[str], own_rows: list[tuple[str, str]], notes: list[str]
) -> None:
    limits = plan.limits
    set_limits = [
        *([f"timeout {text.duration(policy.timeout)}"] if policy.timeout else []),
        *([f"memory {text.size(limits.memory)}"] if limits.memory else []),
        *([f"pids {limits.pids}"] if limits.pids else []),
        *([f"cpus {limits.cpus:g}"] if limits.cpus else []),
        *map(budgets.spell, policy.budgets),
        *([f"lease {text.duration(policy.lease)}"] if policy.lease else []),
        *([f"health check `{policy.health_cmd}`"] if policy.health_cmd else []),
        *([f"{policy.max_concurrent} at a time"] if policy.max_concurrent else []),
    ]
    restart = f"on a crash, {policy.max_restarts} times at most, first after {text.duration(policy.backoff)}"
    offline = "none" if "private-loopback" in plan.missing else "a private loopback"
    hosts = ", ".join([*plan.hosts, *["the hosts that you allow when asked"] * policy.has("ask")])
    network = f"only {hosts}, through a proxy" if hosts else f"{offline}; add --grant network"
    output.table(
        [
            ("command", shlex.join(policy.command)),
            ("agent", policy.agent),
            ("workspace", policy.workspace),
            ("home", f"{label_of(policy.home)}, kept in {plan.home}" if policy.home else "throwaway"),
            ("grants", ", ".join(map(str, policy.grants)) or "none"),
            ("processes", "allowed" if policy.has("subprocess") else "denied; add --grant subprocess"),
            ("network", "the host's, unfiltered" if plan.network else network),
            *(("published", f"127.0.0.1:{port}") for port in plan.published),
            *(("secret", f"{route.name}, only to {_destinations(route)}") for route in policy.routes),
            *rules.as_rows(policy.rules_in_force),
            *([("on stop", shlex.join(policy.on_stop))] if policy.on_stop else []),
            ("limits", ", ".join(set_limits) or "none"),
            ("restart", restart if policy.restart else "no"),
            *([("snapshot", _snapshot(policy))] if policy.snapshot else []),
            *([("trace", "each file that it is denied is logged")] if policy.trace else []),
            ("isolation", plan.isolation),
            *own_rows,
            ("missing", ", ".join(plan.missing) or "nothing"),
            *(("warning", warning) for warning in plan.warnings),
            *(("note", note) for note in notes),
            ("environment", " ".join(_without_numbered(variables))),
        ]
    )
    output.lines(["", "Files. The longest matching path decides:"])
    shown = [mount for mount in plan.mounts if _is_worth_a_row(mount)]
    output.table(((mount.kind, mount.path, mount.why) for mount in shown), indent="  ")


def _snapshot(policy: Policy) -> str:
    from agent_run._policy.snapshots.model import DEFAULT_MAX_BYTES

    if not policy.writable:
        return "empty, as the run can write no tree"
    past = "goes on without one" if policy.snapshot == "auto" else "is refused"
    skipped = f"; skips {', '.join(policy.snapshot_skip)}" if policy.snapshot_skip else ""
    limit = text.size(policy.snapshot_max or DEFAULT_MAX_BYTES)
    return f"of {', '.join(policy.writable)}{skipped}; past {limit}, the launch {past}"


def _without_numbered(variables: list[str]) -> list[str]:
    """Git's settings take two variables each, and a person needs to see only that there are some."""
    shortened = (re.sub(r"^(GIT_CONFIG_(KEY|VALUE)_)\d+$", r"\1*", name) for name in variables)
    return list(dict.fromkeys(shortened))


def _is_worth_a_row(mount: Mount) -> bool:
    if mount.kind == "link":
        return paths.parent(mount.content) in git_layout.COPIES
    return mount.kind != "file" and not paths.within(mount.path, git_layout.DIRECTORY)
