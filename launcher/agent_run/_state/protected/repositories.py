"""Deals with git directories that a run has moved, deleted or made, and with new files that git would run."""

import os
import stat
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from agent_run._policy import paths
from agent_run._policy.baseline import Baseline, Item, moved
from agent_run._sandbox.host.files import read_bytes, read_text, trace
from agent_run._sandbox.host.git import git_write_back
from agent_run._sandbox.host.git.git_scopes import follow
from agent_run._state.protected.recording import directory_id, is_in_place
from agent_run._state.protected.repairs import CONFIGS, MOST_ONE_BY_ONE, Repairs

_MAX_HOOK_BYTES = 1 << 20
_FINE_TICK_SECONDS, _COARSE_TICK_SECONDS = 0.02, 2.0  # of a file system's clock


def follow_moves(baseline: Baseline, repairs: Repairs, find_all: Callable[[], Iterable[str]]) -> Baseline:
    """Moves each git directory back, unless its working tree went along. Then the baseline follows it."""
    for path, wanted in sorted(baseline.git_directories.items()):
        if path not in baseline.git_directories or is_in_place(path, wanted) or _is_closed_off(path):
            continue
        if path in baseline.trees:
            continue  # the run has no right to move that
        others = [one for one in find_all() if baseline.is_guarded(one)]
        now = next((one for one in others if directory_id(one) == wanted), None)
        is_taken = os.path.lexists(path) and not trace(paths.parent(path))[1]
        is_diverted = is_taken and directory_id(path) is None
        if now and paths.basename(now) == paths.basename(path) and not is_taken:
            baseline = moved(baseline, path, now)
        elif now := now or (_copy_behind(path, baseline) if is_diverted else None):
            with repairs.trying(path):
                _move_back(now, path, repairs)
    return baseline


def _is_closed_off(path: str) -> bool:
    try:
        os.lstat(path)
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


def _move_back(now: str, path: str, repairs: Repairs) -> None:
    if paths.within(now, path):  # it would be set aside along with what has taken its place
        interim = f"{path}.moved-{os.urandom(3).hex()}"
        repairs.rename(now, interim)
        now = interim
    repairs.move_back(now, path)


def _copy_behind(path: str, baseline: Baseline) -> str | None:
    """Where a link or a `.git` file now leads. The history may be nowhere else."""
    pointed = follow(paths.parent(path), read_text(path).removeprefix("gitdir: ").rstrip("\r\n"))
    target = pointed or trace(path)[0]
    is_repository = all(os.path.lexists(f"{target}/{name}") for name in ("HEAD", "objects", "refs"))
    is_free = baseline.is_guarded(target) and target not in baseline.git_directories
    return target if is_repository and is_free and not paths.within(path, target) else None


def without_deleted(baseline: Baseline, repairs: Repairs) -> Baseline:
    """Hooks and settings alone make no repository, so those of a deleted one are only kept."""
    gone = []
    for path in baseline.git_directories:
        with repairs.trying(path):
            if not repairs.is_directory(path):
                gone.append(path)
                if os.path.lexists(path):
                    _set_aside_diversion(path, baseline, repairs)
    pointers = (path for path in baseline.items if paths.basename(path) == ".git")
    gone += [path for path in pointers if not (os.path.lexists(paths.parent(path)) or _is_closed_off(path))]
    items = {}
    for path, item in baseline.items.items():
        if not paths.within_any(path, gone):
            items[path] = item
        elif item.kind == "file" and item.content and _is_worth_keeping(path):
            with repairs.trying(path):
                repairs.shelf.keep_orphan(path, baseline.root_of(path), item.content, item.mode)
    left = {path: one for path, one in baseline.git_directories.items() if path not in gone}
    return replace(baseline, items=items, git_directories=left)


def _set_aside_diversion(path: str, baseline: Baseline, repairs: Repairs) -> None:
    """The link or the file that stands for this git directory, or for a directory above it."""
    for step in filter(baseline.is_guarded, (path, *paths.ancestors(path))):
        if repairs.status(step) and not repairs.is_directory(step):
            repairs.set_aside(step, step)


def _is_worth_keeping(path: str) -> bool:
    return paths.basename(path) not in (".git", "commondir", "gitdir") and not path.endswith(".sample")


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


def is_older(path: str, when: float, repairs: Repairs) -> bool:
    """Whether the run has left it alone. A repository or a setting that is new may name an old file."""
    inside = [f"{path}/{name}" for name in repairs.names_in(path)] if repairs.is_directory(path) else []
    for status in filter(None, map(repairs.status, (path, *inside))):
        tick = _FINE_TICK_SECONDS if status.st_ctime_ns % 10**9 else _COARSE_TICK_SECONDS
        if status.st_ctime > when - tick:
            return False
    return True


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
