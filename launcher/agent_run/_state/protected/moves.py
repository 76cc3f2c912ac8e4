"""Deals with repositories and working trees that a run has moved, deleted or made anew in the same place."""

import contextlib
import os
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from agent_run._policy import git_merge, paths
from agent_run._policy.baseline import Baseline, moved, renamed
from agent_run._sandbox.host.files import entries, read_text, trace
from agent_run._sandbox.host.git import git_config, git_write_back
from agent_run._sandbox.host.git.git_config_edit import edited
from agent_run._sandbox.host.git.git_scopes import MAX_PATH, follow
from agent_run._state.protected.recording import directory_id, is_in_place
from agent_run._state.protected.repairs import Repairs

_FORMAT = ("core.repositoryformatversion", "extensions.objectformat", "extensions.refstorage")


def settle(baseline: Baseline, repairs: Repairs, find_all: Callable[[], Iterable[str]]) -> Baseline:
    """Returns the baseline for the repositories as they now lie. `find_all` searches for git directories."""
    baseline = _follow_git_directories(baseline, repairs, find_all)
    before = baseline
    for pointer in sorted(baseline.pointers, key=len, reverse=True):  # an inner tree before its outer one
        if not os.path.lexists(paths.parent(pointer)):
            baseline = _follow_working_tree(baseline, pointer, repairs, before)
    baseline = _without_deleted(baseline, repairs)
    for path, wanted in baseline.git_directories.items():
        if not is_in_place(path, wanted):  # git could not read a new one by the old one's format
            now = _settings(config := f"{path}/config", baseline, repairs)
            changes = {key: now.get(key, []) for key in _FORMAT}
            pairs = [(key, value) for key in changes for value in changes[key]]
            if pairs and all(git_merge.suits_a_new_repository(*pair) for pair in pairs):
                baseline = _with_settings(baseline, config, changes)
    return baseline


def _follow_git_directories(
    baseline: Baseline, repairs: Repairs, find_all: Callable[[], Iterable[str]]
) -> Baseline:
    """Moves each back, unless its working tree went along. Then the baseline follows it."""
    for path, wanted in sorted(baseline.git_directories.items()):
        if path not in baseline.git_directories or is_in_place(path, wanted) or _is_closed_off(path):
            continue
        if path in baseline.trees:
            continue  # the run has no right to move that
        others = [one for one in find_all() if baseline.is_guarded(one)]
        now = next((one for one in others if directory_id(one) == wanted), None)
        is_taken = os.path.lexists(path) and not trace(paths.parent(path))[1]
        is_diverted = is_taken and directory_id(path) is None
        if now and not is_taken and (paths.basename(now) == paths.basename(path) or _are_bare(path, now)):
            old_top, top = paths.parent(path), paths.parent(now)
            is_whole = paths.basename(path) == ".git" and not os.path.lexists(old_top)
            if is_whole and _is_vacant(top, baseline):
                baseline = renamed(baseline, old_top, top)
            else:
                baseline = moved(baseline, path, now)
        elif now := now or (_copy_behind(path, baseline) if is_diverted else None):
            with repairs.trying(path):
                repairs.move_back(now, path)
    return baseline


def _are_bare(*directories: str) -> bool:
    return all(path.endswith(".git") and paths.basename(path) != ".git" for path in directories)


def _is_vacant(top: str, baseline: Baseline) -> bool:
    """Whether a working tree can have moved here without taking the place of anything protected."""
    is_free = baseline.is_guarded(top) and not paths.within_any(top, baseline.git_directories)
    return is_free and not baseline.covers(top) and not any(paths.within(one, top) for one in baseline.items)


def _follow_working_tree(baseline: Baseline, pointer: str, repairs: Repairs, before: Baseline) -> Baseline:
    """After `git mv` or `git worktree move`, the moved tree and its git directory name each other."""
    directory = _named_by(pointer, baseline.items[pointer].content)
    record, config = f"{directory}/gitdir", f"{directory}/config"
    if directory not in baseline.git_directories:
        return baseline
    if record in baseline.items:
        way_back = repairs.read(record, MAX_PATH)
        top = paths.parent(_named_by(record, way_back) or "/")
        followed = _with_content(baseline, record, way_back)
    else:
        value = _settings(config, baseline, repairs).get("core.worktree", [None])[-1]
        top = follow(directory, value or "") or "/"
        followed = _with_settings(baseline, config, {"core.worktree": [value]})
    content = repairs.read(f"{top}/.git", MAX_PATH) if _is_vacant(top, before) else None
    if _named_by(f"{top}/.git", content) != directory:
        return baseline
    return _with_content(renamed(followed, paths.parent(pointer), top), f"{top}/.git", content)


def _named_by(path: str, content: bytes | None) -> str:
    """Where a `.git` or a `gitdir` file with this content leads. Empty if nowhere."""
    text = os.fsdecode(content or b"").removeprefix("gitdir: ").rstrip("\r\n")
    return "" if "\0" in text else follow(paths.parent(path), text)


def _settings(path: str, baseline: Baseline, repairs: Repairs) -> git_merge.Values:
    before = baseline.items[path].content if path in baseline.items else None
    content = repairs.read(path, len(before or b"") + git_write_back.MAX_GROWTH)
    return git_merge.by_key(git_config.parse_what_is_valid(os.fsdecode(content or b""))[0])


def _with_settings(baseline: Baseline, path: str, changes: git_merge.Values) -> Baseline:
    if changes and (item := baseline.items.get(path)) and item.content:
        with contextlib.suppress(ValueError):
            return _with_content(baseline, path, os.fsencode(edited(os.fsdecode(item.content), changes)))
    return baseline


def _with_content(baseline: Baseline, path: str, content: bytes | None) -> Baseline:
    if baseline.items[path].kind != "file":
        return baseline
    return replace(baseline, items=baseline.items | {path: replace(baseline.items[path], content=content)})


def _is_closed_off(path: str) -> bool:
    try:
        os.lstat(path)
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


def _copy_behind(path: str, baseline: Baseline) -> str | None:
    """Where a link or a `.git` file now leads. The history may be nowhere else."""
    target = _named_by(path, os.fsencode(read_text(path))) or trace(path)[0]
    is_repository = all(os.path.lexists(f"{target}/{name}") for name in ("HEAD", "objects", "refs"))
    is_free = baseline.is_guarded(target) and target not in baseline.git_directories
    return target if is_repository and is_free and not paths.within(path, target) else None


def _without_deleted(baseline: Baseline, repairs: Repairs) -> Baseline:
    """Hooks and settings alone make no repository, so those of a deleted one are only kept."""
    gone = []
    for path in baseline.git_directories:
        with repairs.trying(path):
            if not repairs.is_directory(path):
                gone.append(path)
                if os.path.lexists(path):
                    _set_aside_diversion(path, baseline, repairs)
    tops = (paths.parent(path) for path in (*gone, *baseline.pointers) if paths.basename(path) == ".git")
    gone += [top for top in tops if baseline.is_guarded(top) and _is_emptied(top)]
    items = {}
    for path, item in baseline.items.items():
        if not paths.within_any(path, gone):
            items[path] = item
        elif item.kind == "file" and item.content and _is_worth_keeping(path):
            with repairs.trying(path):
                repairs.shelf.keep_orphan(path, baseline.root_of(path), item.content, item.mode)
    left = {path: one for path, one in baseline.git_directories.items() if path not in gone}
    return replace(baseline, items=items, git_directories=left)


def _is_emptied(top: str) -> bool:
    """As `rm -r` or `git submodule deinit` leaves a working tree."""
    is_absent = not (os.path.lexists(f"{top}/.git") or _is_closed_off(f"{top}/.git"))
    return is_absent and not trace(top)[1] and not entries(top)


def _set_aside_diversion(path: str, baseline: Baseline, repairs: Repairs) -> None:
    """The link or the file that stands for this git directory, or for a directory above it."""
    for step in filter(baseline.is_guarded, (path, *paths.ancestors(path))):
        if repairs.status(step) and not repairs.is_directory(step):
            repairs.set_aside(step, step)


def _is_worth_keeping(path: str) -> bool:
    return paths.basename(path) not in (".git", "commondir", "gitdir") and not path.endswith(".sample")
