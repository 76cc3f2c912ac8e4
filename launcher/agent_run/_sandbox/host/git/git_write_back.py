"""Writes the harmless part of a run's git settings into the host's files, and reports the rest."""

import contextlib
import errno
import os
import re
import time
from collections.abc import Iterator, Sequence

from agent_run._policy import git_merge, paths
from agent_run._policy.git_settings import config_text, is_true
from agent_run._policy.lifecycle.model import Log
from agent_run._policy.names import fold
from agent_run._sandbox.host.files import entries, read_text
from agent_run._sandbox.host.git import git_config
from agent_run._sandbox.host.git.git_config_edit import edited
from agent_run._sandbox.host.git.git_scopes import follow
from agent_run._sandbox.host.no_follow import opened_directory, opened_file, read_file, write_new
from agent_run._text import shorten, storable

# Whoever stops a run waits about two seconds for its last reports, and then ends it without them. So nothing
# that a run leaves behind may keep us long.
_MAX_PROCESSOR_SECONDS = 0.5
MAX_GROWTH = 64 << 10
_STALE_LOCK_SECONDS = 0.5  # git holds its lock for a moment
_MAX_LOCK_SECONDS = 2.0  # for all the files together, while other runs take turns at a lock
_MAX_BYTES = 512 << 10  # well within what the next launch will read
_MAX_WORKTREE_CONFIG = 4 << 10  # a larger one is not read, and counts as harmful
_MAX_KEYS_REPORTED = 20


def write_back(edits: Sequence[tuple[str, bytes, str]], appeared: Sequence[str]) -> list[Log]:
    """Each edit is the host's file, the text that the run was given, and the run's copy."""
    logs = [_set_aside(path) for path in appeared if _redirects_git(path)]
    lock_deadline = time.monotonic() + _MAX_LOCK_SECONDS
    work_deadline = time.thread_time() + _MAX_PROCESSOR_SECONDS
    for original, at_start, copy in edits:
        try:
            if time.thread_time() > work_deadline:
                raise TimeoutError(errno.ETIMEDOUT, "the other repositories took too long")
            of_run = _values_of_copy(copy, limit=len(at_start) + MAX_GROWTH)
            logs += _merge(original, _values(at_start), of_run, lock_deadline)
        except (OSError, ValueError) as error:
            why = getattr(error, "strerror", None) or str(error)
            logs.append(
                _log("not-kept", original, f"none of the run's changes to {original} were kept: {why}")
            )
    return logs


def _values(content: bytes) -> git_merge.Values:
    return git_merge.by_key(git_config.parse(os.fsdecode(content)))


def _values_of_copy(copy: str, limit: int) -> git_merge.Values:
    try:
        return _values(read_file(copy, limit=limit))
    except OSError as error:
        if error.errno == errno.EFBIG:
            raise ValueError(f"they add more than {MAX_GROWTH >> 10} KiB") from None
        raise ValueError(f"its copy cannot be read ({error.strerror})") from None
    except ValueError as error:
        raise ValueError(f"its copy cannot be read ({error})") from None


def _merge(path: str, at_start: git_merge.Values, of_run: git_merge.Values, deadline: float) -> list[Log]:
    name = paths.basename(path)
    may_add = _may_add_worktree_config(path, of_run)

    def against(content: bytes) -> git_merge.Merge:
        return git_merge.merge(at_start, of_run, _values(content), may_add_worktree_config=may_add)

    with opened_directory(paths.parent(path)) as directory:
        merge = against(read_file(name, directory))
        if merge.kept:
            with _locked(path, directory, deadline):
                merge = against(content := read_file(name, directory))
                _overwrite(name, directory, content, os.fsencode(edited(os.fsdecode(content), merge.kept)))
    return _merge_logs(path, merge)


def harmless_version(path: str, at_start: bytes, of_run: bytes | None) -> tuple[bytes, list[Log]]:
    """For a run that has changed the host's file itself. Returns the text that the file should have."""
    if of_run is None:
        return at_start, []
    try:
        before, after = (git_config.parse(os.fsdecode(content)) for content in (at_start, of_run))
        old, new = git_merge.by_key(before), git_merge.by_key(after)
        merge = git_merge.merge(old, new, old, may_add_worktree_config=_may_add_worktree_config(path, new))
        # Their order counts too, as a later setting overrides one from an earlier include.
        others = [[pair for pair in pairs if pair[0] not in merge.kept] for pairs in (before, after)]
        if others[0] == others[1]:
            return of_run, _merge_logs(path, merge)
        text = os.fsencode(edited(os.fsdecode(at_start), merge.kept)) if merge.kept else at_start
    except ValueError:
        return at_start, []
    return text, _merge_logs(path, merge)


def harmless_in_new_repository(path: str, content: bytes, trees: Sequence[str]) -> tuple[bytes, list[Log]]:
    """Likewise for a repository that the run has made. `trees` is where its working tree may lie."""
    pairs, bad_line = git_config.parse_what_is_valid(os.fsdecode(content))

    def is_kept(key: str, value: str | None) -> bool:
        if key == "core.worktree":
            return "\0" not in (value or "") and _is_own_working_tree(paths.parent(path), value or "", trees)
        return git_merge.suits_a_new_repository(key, value)

    kept = [pair for pair in pairs if is_kept(*pair)]
    if kept == pairs and not bad_line:
        return content, []
    refused = list(dict.fromkeys(key for key, value in pairs if not is_kept(key, value)))
    return os.fsencode(config_text(kept)), _merge_logs(path, git_merge.Merge({}, refused, []))


def _is_own_working_tree(directory: str, value: str, trees: Sequence[str]) -> bool:
    """A checkout writes there, so it must not be another repository's tree, or its hooks."""
    top = follow(directory, value)
    if not paths.within_any(top, trees) or ".git" in fold(top).split("/"):
        return False
    pointer = read_text(f"{top}/.git").removeprefix("gitdir: ").rstrip("\r\n")
    return directory in (f"{top}/.git", follow(top, pointer))


def _may_add_worktree_config(path: str, of_run: git_merge.Values) -> bool:
    return git_merge.WORKTREE_CONFIG in of_run and all(map(_is_harmless, _worktree_configs(path)))


def _merge_logs(path: str, merge: git_merge.Merge) -> list[Log]:
    refused = f"the run's changes to these git settings were not kept. To keep them, make them in {path}"
    overruled = f"these git settings were also changed outside the run, and {path} keeps that change"
    redirected = f"the run chose another remote for a branch to pull from and push to. Check these in {path}"
    reports = [
        ("not-kept", refused, merge.refused),
        ("not-kept", overruled, merge.overruled),
        ("replaced", redirected, merge.redirected),
    ]
    return [_keys_log(code, path, text, keys) for code, text, keys in reports if keys]


@contextlib.contextmanager
def _locked(path: str, directory: int, deadline: float) -> Iterator[None]:
    lock = f"{paths.basename(path)}.lock"
    while True:
        try:
            write_new(lock, b"", directory)
            break
        except FileExistsError:
            if time.monotonic() > deadline or _age(lock, directory) > _STALE_LOCK_SECONDS:
                raise OSError(
                    errno.EEXIST, f"it is locked. If no git is running, delete {path}.lock"
                ) from None
            time.sleep(0.02)
    try:
        yield
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(lock, dir_fd=directory)


def _age(name: str, directory: int) -> float:
    try:
        return time.time() - os.lstat(name, dir_fd=directory).st_ctime
    except FileNotFoundError:
        return 0.0


def _overwrite(name: str, directory: int, old: bytes, new: bytes) -> None:
    """In place: a rename, as git does it, would take the file out from under the mounts of other runs.

    Blank lines make the two texts equally long, so that a full disk stops us before anything has changed.
    """
    if len(new) > max(len(old), _MAX_BYTES):
        raise ValueError(f"they would make it larger than {_MAX_BYTES >> 10} KiB")
    size = max(len(old), len(new))
    with opened_file(name, os.O_WRONLY, directory) as file:
        if os.pwrite(file, b"\n" * (size - len(old)), len(old)) < size - len(old):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        os.pwrite(file, new.ljust(size, b"\n"), 0)
        os.ftruncate(file, len(new))


def _worktree_configs(config: str) -> list[str]:
    common = paths.parent(config)
    directories = [common, *(entry.path for entry in entries(f"{common}/worktrees"))]
    return [f"{directory}/config.worktree" for directory in directories]


def _is_harmless(path: str) -> bool:
    try:
        return git_merge.are_harmless(_values(read_file(path, limit=_MAX_WORKTREE_CONFIG)))
    except (OSError, ValueError) as error:
        return isinstance(error, FileNotFoundError)


def _redirects_git(path: str) -> bool:
    """Whether the host's git would take settings from this new file that we would not keep."""
    if paths.basename(path) == "commondir":
        return True
    directory = paths.parent(path)
    is_linked = paths.basename(paths.parent(directory)) == "worktrees"
    common = paths.parent(paths.parent(directory)) if is_linked else directory
    with contextlib.suppress(OSError, ValueError):
        if not any(map(is_true, _values(read_file(f"{common}/config")).get(git_merge.WORKTREE_CONFIG, ()))):
            return False
    return not _is_harmless(path)


def _set_aside(path: str) -> Log:
    aside = f"{path}.untrusted-{os.urandom(3).hex()}"
    found = f"{path} appeared during the run, and could make git execute anything"
    try:
        with opened_directory(paths.parent(path)) as directory:
            os.rename(paths.basename(path), paths.basename(aside), src_dir_fd=directory, dst_dir_fd=directory)
    except OSError as error:
        return _log(
            "new", path, f"{found}. It cannot be moved ({error.strerror}). Delete it before you use git"
        )
    return _log(
        "set-aside", path, f"{found}. It is now {paths.basename(aside)}; rename it back if it is yours"
    )


def _keys_log(code: str, path: str, text: str, keys: Sequence[str]) -> Log:
    """Values are left out, and so are the logins in a key's URL, as they may be secret."""
    named = [
        storable(shorten(re.sub("//[^/]*@", "//", key[:4096]), 100)) for key in keys[:_MAX_KEYS_REPORTED]
    ]
    more = f" and {len(keys) - len(named)} more" if len(keys) > len(named) else ""
    return _log(code, path, f"{text}: {', '.join(named)}{more}", keys=named)


def _log(code: str, path: str, reason: str, **fields: object) -> Log:
    return Log("protected-path-changed", code, storable(reason), {"paths": [storable(path)], **fields})
