"""Deals with git directories that a run has made, and with new files that git would run."""

import os
import stat

from msgspec.structs import replace

from agent_run._policy import paths
from agent_run._policy.baseline import Baseline, Item
from agent_run._sandbox.host.files import read_bytes
from agent_run._sandbox.host.git import git_write_back
from agent_run._sandbox.host.git.git_scopes import follow
from agent_run._state.protected.repairs import CONFIGS, MOST_ONE_BY_ONE, Repairs

_MAX_HOOK_BYTES = 1 << 20
_FINE_TICK_SECONDS, _COARSE_TICK_SECONDS = 0.02, 2.0  # of a file system's clock


def clean_new_settings(directory: str, baseline: Baseline, repairs: Repairs) -> None:
    """For the files in a git directory that steer git, and that were not there before."""
    for name in ("commondir", *reversed(CONFIGS)):
        path = f"{directory}/{name}"
        if not baseline.is_guarded(path) or baseline.covers(path) or not (status := repairs.status(path)):
            continue
        content = repairs.read(path, git_write_back.MAX_GROWTH)
        item = Item("file", stat.S_IMODE(status.st_mode), (status.st_uid, status.st_gid), b"")
        if content is None:
            repairs.set_aside(path, path)
        elif name == "commondir":
            if not _leads_to_its_own(directory, content):
                repairs.set_aside(path, path)
        elif name == "config" and directory not in baseline.git_directories:
            wanted, logs = git_write_back.harmless_in_new_repository(path, content, baseline.trees)
            repairs.logs += logs
            if wanted != content:
                repairs.replace(path, path, replace(item, content=wanted))
        else:
            repairs.keep_harmless_settings(path, item)


def _leads_to_its_own(directory: str, commondir: bytes) -> bool:
    """As it does in the record that `git worktree add` makes."""
    target = os.fsdecode(commondir).rstrip("\r\n")
    return "\0" not in target and paths.parent(directory) == f"{follow(directory, target)}/worktrees"


def is_older(path: str, top: str, baseline: Baseline, repairs: Repairs) -> bool:
    """Whether the run has left it alone. A repository or a setting that is new may name an old file.

    `top` is the working tree whose settings name it. Renaming a directory on the way from there counts.
    """
    inside = [f"{path}/{name}" for name in repairs.names_in(path)] if repairs.is_directory(path) else []
    way = [
        step for step in paths.ancestors(path) if baseline.is_guarded(step) and not paths.within(top, step)
    ]
    return not any(has_changed(one, baseline) for one in map(repairs.status, (path, *inside, *way)) if one)


def has_changed(status: os.stat_result, baseline: Baseline) -> bool:
    tick = _FINE_TICK_SECONDS if status.st_ctime_ns % 10**9 else _COARSE_TICK_SECONDS
    return status.st_ctime > baseline.taken - tick


def open_up(directory: str, baseline: Baseline, repairs: Repairs) -> None:
    """Git can enter a directory that the run has closed to listing, so the search must see into it too."""
    if (status := repairs.status(directory)) and stat.S_ISDIR(status.st_mode):
        is_shelter = status.st_mode & (stat.S_IRUSR | stat.S_IXUSR) == stat.S_IXUSR
        if is_shelter and status.st_uid == os.geteuid() and has_changed(status, baseline):
            repairs.set_mode(directory, directory, stat.S_IMODE(status.st_mode) | stat.S_IRUSR)


def set_aside_new_programs(path: str, is_hooks: bool, templates: list[str], repairs: Repairs) -> None:
    """`is_hooks` says that this is a repository's own directory of hooks, which `git init` fills."""
    if not repairs.is_directory(path):
        repairs.set_aside(path, path)
        return
    planted = [name for name in repairs.names_in(path) if not name.endswith(".sample")]
    if planted and (not is_hooks or len(planted) > MOST_ONE_BY_ONE):
        repairs.set_aside(path, path)
        return
    for name in planted:
        content = repairs.read(f"{path}/{name}", _MAX_HOOK_BYTES)
        if not content or all(content != read_bytes(f"{one}/{name}", _MAX_HOOK_BYTES) for one in templates):
            repairs.set_aside(f"{path}/{name}", path)
