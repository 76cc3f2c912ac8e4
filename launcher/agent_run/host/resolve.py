"""From settings as they were typed to a Policy: loads the profile, and resolves paths on this host."""

from __future__ import annotations

import os
import stat
from collections.abc import Sequence

from msgspec import structs

from agent_run.errors import PolicyError
from agent_run.host import account
from agent_run.host.files import trace
from agent_run.policy import paths
from agent_run.policy.grants import Grant
from agent_run.policy.policy import Link, Policy, build_policy
from agent_run.policy.settings import Settings, merge


def current_directory() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        raise PolicyError("the current directory no longer exists. Change to another one") from None


def absolute(path: str, directory: str) -> str:
    return os.path.join(directory, os.path.expanduser(path))


def resolve_policy(flags: Settings, profile: str | None, command: Sequence[str], cwd: str) -> Policy:
    """Relative paths start from `cwd` in flags, and from the workspace in a profile's grants."""
    base, profile_name, profile_files = Settings(), None, tuple[str, ...]()
    if profile is not None:
        from agent_run.host.profiles import load_profile

        loaded = load_profile(profile, cwd)
        base, profile_name, profile_files = loaded.settings, loaded.name, loaded.files
    settings = merge(base, flags)
    workspace, links = trace(absolute(settings.workspace or cwd, cwd))
    if not os.path.isdir(workspace):
        raise PolicyError(f"the workspace {workspace} is not a directory. Create it, or change --workspace")
    grants = []
    for layer, directory in ((base, workspace), (flags, cwd)):
        for grant in layer.grants:
            resolved, route = _resolve_grant(grant, directory, workspace)
            grants.append(resolved)
            links += route
    hide = tuple(os.path.expanduser(pattern) for pattern in settings.hide)
    settings = structs.replace(settings, workspace=workspace, grants=tuple(grants), hide=hide)
    return build_policy(
        settings, tuple(command), cwd=cwd, profile_name=profile_name, profile_files=profile_files, links=links
    )


def _resolve_grant(grant: Grant, directory: str, workspace: str) -> tuple[Grant, tuple[Link, ...]]:
    if grant.path is None:
        return grant, ()
    path, links = trace(absolute(grant.path, directory))
    # An earlier run could have planted the link, to steer this grant. None can write to a home or above.
    was_writable = not any(paths.within(trace(home)[0], workspace) for home in account.homes(os.environ))
    planted = [link for link in links if was_writable and paths.within(link.path, workspace)]
    if planted and not paths.within(path, workspace):
        raise PolicyError(
            f"{grant} leads out of the workspace through the link {planted[0].path}, which an agent could "
            f"have made. If you mean its target, write: {grant.kind}:{path}"
        )
    try:
        mode = os.stat(path).st_mode
    except OSError as error:
        raise PolicyError(f"{grant}: {path}: {error.strerror}. Create it, or correct the path") from None
    if grant.kind == "socket" and not stat.S_ISSOCK(mode):
        raise PolicyError(f"{grant}: {path} is not a Unix socket. For a file, write: read:{path}")
    if grant.kind != "socket" and stat.S_ISSOCK(mode):
        raise PolicyError(f"{grant}: {path} is a Unix socket. Write: socket:{path}")
    if stat.S_ISBLK(mode):
        raise PolicyError(f"{grant}: {path} is a disk, which would open every file on it. Grant a directory")
    if grant.kind == "read" and stat.S_ISCHR(mode):
        raise PolicyError(f"{grant}: {path} is a device, which cannot be read-only. Write: write:{path}")
    return Grant(grant.kind, path), links
