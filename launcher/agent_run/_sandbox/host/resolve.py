"""From settings as they were typed to a Policy: loads the profile, and resolves paths on this host."""

from __future__ import annotations

import os
import stat
from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec import structs

from agent_run._policy import known_paths, paths
from agent_run._policy.environment import inherited_environment
from agent_run._policy.grants import Grant
from agent_run._policy.options import Settings, build_policy, merge
from agent_run._policy.policy import Link, Policy, RuleList
from agent_run._sandbox.host import account
from agent_run._sandbox.host.files import absolute, trace
from agent_run._sandbox.posix.spelling import as_listed
from agent_run.errors import PolicyError

if TYPE_CHECKING:
    from agent_run._policy.caveats import Terms
    from agent_run._sandbox.host.profiles import Loaded


def resolve_policy(
    flags: Settings, profile: Loaded | None, command: Sequence[str], cwd: str, terms: Terms | None = None
) -> Policy:
    """Relative paths start from `cwd` in flags, and from the workspace in a profile's grants."""
    cwd = as_listed(cwd)  # the kernel may give it as it was typed
    base, name, files = (profile.settings, profile.name, profile.files) if profile else ({}, None, ())
    if "credentials" in base or "credentials" in flags:
        base, flags = _with_credentials(base, flags)
    if terms:
        from agent_run._policy import caveats

        base = merge(caveats.defaults(terms, merge(base, flags)), base)
    settings = merge(base, flags)
    workspace, links = trace(absolute(settings.get("workspace", cwd), cwd))
    if not os.path.isdir(workspace):
        raise PolicyError(f"the workspace {workspace} is not a directory. Create it, or change --workspace")
    layers = ((base.get("grants", ()), workspace), (flags.get("grants", ()), cwd))
    routes = [(grant, *_resolve_grant(grant, start)) for layer, start in layers for grant in layer]
    grants = [resolved for _, resolved, _ in routes]
    written = [grant.path for grant in grants if grant.kind == "write" and grant.path]
    # From a repository's top, its own packages are fair workspaces; its dot directories are not.
    if links and (not paths.within(workspace, cwd) or "/." in "/" + paths.relative(workspace, cwd)):
        _refuse_planted(links, _plantable([cwd, *written]), "the workspace", f"--workspace {workspace}")
    plantable = _plantable([workspace, cwd, *written] if any(route for _, _, route in routes) else [])
    for grant, resolved, route in routes:
        _refuse_planted(route, plantable, str(grant), str(resolved))
        links += route
    hide = tuple(os.path.expanduser(pattern) for pattern in settings.get("hide", ()))
    settings |= {"workspace": workspace, "grants": tuple(grants), "hide": hide}
    if entrypoint := settings.get("entrypoint"):  # no shell has seen it
        settings["entrypoint"] = (os.path.expanduser(entrypoint[0]), *entrypoint[1:])
    policy = build_policy(settings, tuple(command), cwd=cwd, profile_name=name)
    policy = structs.replace(policy, profile_files=files, links=links, public_env=_public(policy, profile))
    if terms:
        caveats.check_launch(terms, policy)
        policy = structs.replace(policy, ceilings=terms.ceilings, prices=caveats.prices_for(terms, policy))
    if policy.has("secret"):
        policy = _with_routes(policy, settings)
    policy = structs.replace(policy, rules=(*_rules_in(settings), *(terms.rules if terms else ())))
    _check_rules(policy)
    if "on_stop" in settings:
        from agent_run._sandbox.host.on_stop_command import resolve_hook

        policy = structs.replace(policy, on_stop=resolve_hook(settings["on_stop"], policy, cwd))
    return policy


def with_more_grants(policy: Policy, more: Sequence[Grant], cwd: str) -> Policy:
    """The policy of a run that is resumed with these too. They pass the checks of a launch from `cwd`."""
    cwd = as_listed(cwd)
    found = [(grant, *_resolve_grant(grant, cwd)) for grant in more]
    grants = tuple(dict.fromkeys([*policy.grants, *(resolved for _, resolved, _ in found)]))
    wider = structs.replace(policy, grants=grants)
    plantable = _plantable([policy.workspace, cwd, *wider.granted("write")])
    for grant, resolved, links in found:
        _refuse_planted(links, plantable, str(grant), str(resolved))
        wider = structs.replace(wider, links=wider.links + links)
    if secrets := tuple(grant for grant in grants if grant.kind == "secret" and grant not in policy.grants):
        settings = _profile_settings(policy)
        routes = _with_routes(structs.replace(policy, grants=secrets), settings).routes
        newer = (one for one in _rules_in(settings) if one.secret not in policy.targets("secret"))
        rules = tuple(dict.fromkeys([*policy.rules, *newer]))
        wider = structs.replace(wider, routes=policy.routes + routes, rules=rules)
        _check_rules(wider)
    return wider


def _check_rules(policy: Policy) -> None:
    if policy.rules:
        from agent_run._policy import routes

        routes.check_rules(policy.routes, policy.rules)


def _rules_in(settings: Settings) -> tuple[RuleList, ...]:
    if not settings.get("secrets"):
        return ()
    from agent_run._policy import routes

    return routes.rules_in(settings["secrets"], "launch")


def _profile_settings(policy: Policy) -> Settings:
    """History keeps only the routes of granted secrets, so that of a further one is read again."""
    from agent_run._sandbox.host.profiles import load_profile

    return load_profile(policy.profile_files[-1], "/").settings if policy.profile_files else {}


def _with_credentials(base: Settings, flags: Settings) -> tuple[Settings, Settings]:
    from agent_run._policy import routes, startup

    settings = merge(base, flags)
    available = [name for name, value in os.environ.items() if value.strip()]

    def base_url_env(name: str) -> str | None:
        return routes.route_for(name, settings.get("secrets", ()), os.environ).base_url_env

    return startup.with_chosen(base, flags, available, base_url_env)


def _public(policy: Policy, profile: Loaded | None) -> tuple[tuple[str, str], ...]:
    in_effect = dict(policy.env)
    return tuple(pair for pair in profile.public_env if in_effect[pair[0]] == pair[1]) if profile else ()


def _with_routes(policy: Policy, settings: Settings) -> Policy:
    from agent_run._policy import routes

    said = settings.get("secrets", ())
    credentials = [credential.secret for credential in settings.get("credentials", ())]
    found = (routes.route_for(name, said, os.environ, credentials) for name in policy.targets("secret"))
    return structs.replace(policy, routes=tuple(found))


def check_secrets(policy: Policy) -> None:
    """Before anything about the launch is logged or printed."""
    for name in policy.targets("secret"):
        from agent_run._policy import routes

        shown = [*policy.command, *policy.on_stop, *inherited_environment(policy, os.environ).values()]
        labels = filter(None, (policy.name, policy.agent, policy.tenant))
        routes.check_value(name, os.environ.get(name), [*shown, *labels])


def _plantable(trees: list[str]) -> paths.Trees:
    """Those in which an earlier run could have made a link, to steer this launch."""
    if not trees:
        return paths.Trees()
    shared = paths.Trees([*(trace(home)[0] for home in account.homes(os.environ)), *known_paths.SCRATCH])
    return paths.Trees(tree for tree in trees if not shared.inside(tree))


def _refuse_planted(links: tuple[Link, ...], plantable: paths.Trees, what: str, real: str) -> None:
    for link in links:
        if plantable.hold(link.path):
            raise PolicyError(
                f"{what} leads through the link {link.path}, which an agent could have made. "
                f"If you mean its target, write: {real}"
            )


def _resolve_grant(grant: Grant, directory: str) -> tuple[Grant, tuple[Link, ...]]:
    if grant.path is None:
        return grant, ()
    path, links = trace(absolute(grant.path, directory))
    try:
        mode = os.stat(path).st_mode
    except OSError as error:
        fix = "Create it, or correct the path"
        if isinstance(error, PermissionError):
            fix = "A run can have no more access than its caller"
        elif "," in grant.path:
            fix = "A path takes the rest of its --grant, commas too: give other grants their own"
        raise PolicyError(f"{grant}: {path}: {error.strerror}. {fix}") from None
    if grant.kind == "socket" and not stat.S_ISSOCK(mode):
        raise PolicyError(f"{grant}: {path} is not a Unix socket. For a file, write: read:{path}")
    if grant.kind != "socket" and stat.S_ISSOCK(mode):
        raise PolicyError(f"{grant}: {path} is a Unix socket. Write: socket:{path}")
    if stat.S_ISBLK(mode):
        raise PolicyError(f"{grant}: {path} is a disk, which would open every file on it. Grant a directory")
    if grant.kind == "read" and stat.S_ISCHR(mode):
        raise PolicyError(f"{grant}: {path} is a device, which cannot be read-only. Write: write:{path}")
    return Grant(grant.kind, path), links
