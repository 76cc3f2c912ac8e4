"""The policy of a launch by the Python API inside a run.

It is a sub-agent's, but the options mean what they do outside a run, or are refused. All come from an agent.
"""

import os

from msgspec.structs import replace

from agent_run._policy import paths
from agent_run._policy.options import DEFAULTS, OPTIONS, Settings, merge, parse_options
from agent_run._policy.policy import Policy, Route
from agent_run._policy.profile import parse_profile
from agent_run._policy.values import MAX_LABEL_LENGTH
from agent_run._sandbox.host.files import absolute
from agent_run._sandbox.host.profiles import profile_name
from agent_run._supervisor import subagent_policy
from agent_run._supervisor.request import LaunchRequest
from agent_run._supervisor.subagent_policy import Parent
from agent_run._text import printable
from agent_run.errors import PolicyError

# Beside a sub-agent's options. None of these adds to what it can do.
_ITS_OWN = (
    "strict", "private_tmp", "health_cmd", "health_interval", "expected_denials", "allow_irreversible",
)  # fmt: skip
# These are the outer run's to choose. A launch may only repeat the choice.
_THE_OUTER_RUNS = (
    "tenant", "isolation", "snapshot", "snapshot_skip", "snapshot_max", "prices", "ask_timeout",
    "breaker_failures", "breaker_cooldown",
)  # fmt: skip


def policy_inside(parent: Parent, request: LaunchRequest) -> Policy:
    assert request.inside is not None
    options, outer = dict(request.options), parent.policy
    built_in = {"profile": options.pop("profile")} if "profile" in options else {}
    settings = _settings(request, parse_options(options))
    is_detached = request.is_sandbox and settings.pop("detach", False)
    settings = {key: value for key, value in settings.items() if _is_its_own(key, value, parent)}
    irreversible = settings.get("allow_irreversible", ())
    if "*" not in outer.allow_irreversible and not {*irreversible} <= {*outer.allow_irreversible}:
        raise PolicyError(
            "allow_irreversible names more than the outer run's does. Add the names to that run's profile"
        )
    settings["secrets"] = _only_rules(settings.get("secrets", ()), outer)
    if request.is_sandbox:
        settings["entrypoint"] = ()
    policy = subagent_policy.policy_beneath(parent, built_in, request.command, request.cwd, settings)
    files = [os.path.normpath(path) for path, _ in request.inside.profile_files]
    named_for = files[-1] if files else built_in.get("profile")
    default = profile_name(named_for) if named_for else paths.basename(policy.command[0])
    return replace(
        policy,
        agent=settings.get("agent") or printable(default).strip()[:MAX_LABEL_LENGTH] or outer.agent,
        allow_irreversible=irreversible,
        detach=is_detached,
        private_tmp=settings.get("private_tmp", request.is_for_an_adapter or outer.private_tmp),
        # To be protected from its commands. Of any other path, the host is not even asked.
        profile_files=tuple(path for path in files if paths.within_any(path, policy.writable)),
    )


def _settings(request: LaunchRequest, keywords: Settings) -> Settings:
    """The profile's files, then the keywords, then the values of the variables that it takes over."""
    assert request.inside is not None
    base: Settings = {}
    for _, content in request.inside.profile_files:
        base = merge(base, parse_profile(content.encode("latin-1")).settings)
    workspace = absolute((base | keywords).get("workspace", request.cwd), request.cwd)
    base["grants"] = tuple(
        replace(g, path=g.path and absolute(g.path, workspace)) for g in base.get("grants", ())
    )
    settings = merge(merge(base, keywords), parse_options({"env": request.inside.variables}))
    return settings | {"workspace": workspace}


def _only_rules(said: tuple[Route, ...], outer: Policy) -> tuple[Route, ...]:
    """A key goes where the outer run sends it. A launch may repeat that, and add rules."""
    held = {route.name: route for route in outer.routes}
    for route in (route for route in said if route.name in held):
        for field in ("upstream", "header", "base_url_env"):
            if getattr(route, field) not in (None, getattr(held[route.name], field)):
                raise PolicyError(
                    f"inside a run, the {field} of {route.name} is the outer run's. "
                    "Leave it out, or set the same in that run's profile"
                )
    unused = {route.name for route in said if route.upstream} - set(held)  # it cannot be granted those
    return tuple(Route(route.name, rules=route.rules) for route in said if route.name not in unused)


def _is_its_own(key: str, value: object, parent: Parent) -> bool:
    """False for an option that changes nothing. Raises for one that cannot be honoured."""
    if key in subagent_policy.OPTIONS or key in _ITS_OWN:
        return True
    if value == DEFAULTS[key]:
        return False
    if key not in _THE_OUTER_RUNS:
        fix = "Only a Sandbox can be detached there" if key == "detach" else "Leave it out"
        raise PolicyError(f"inside a run, a launch cannot have {key}. {fix}")
    if value == (parent.isolation if key == "isolation" else getattr(parent.policy, key)):
        return False
    option = OPTIONS[key]
    flag = f"{option.flag} {value}" if key in ("tenant", "isolation") else option.flag
    fix = f"start that run with: {flag}" if option.group else "set the same in that run's profile"
    raise PolicyError(f"inside a run, {key} is the outer run's. Leave it out, or {fix}")
