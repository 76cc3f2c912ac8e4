"""Where the parts of each repository lie, for `git_layout`.

An agent can write any pointer in its workspace. So a pointer opens a directory only if that points back.
"""

import functools
import os
from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from agent_run._policy import paths
from agent_run._policy.facts import Enclosing, Facts, GitConfig, GitFacts, Guarded, OtherWorktree, Worktree
from agent_run._policy.git_credentials import may_hold_credentials, without_credentials
from agent_run._policy.git_layout import SYSTEM_GIT, may_run_git
from agent_run._policy.names import fold
from agent_run._policy.policy import Policy
from agent_run._sandbox.host.files import entries, read_text, trace
from agent_run._sandbox.host.git import git_config
from agent_run._sandbox.host.git.repository import Repository
from agent_run._sandbox.posix.spelling import as_listed

_CHANGED_BY_A_COMMIT = ("objects", "refs", "logs", "reftable", "lfs", "rr-cache")
# Without the other worktrees' HEAD and index, `git prune` would delete what they need.
_CONSULTED = (
    "HEAD",
    "config",
    "packed-refs",
    "shallow",
    "info",
    "hooks",
    "index",
    "worktrees",
    "config.worktree",
)
_HARMLESS = ("COMMIT_EDITMSG", "ORIG_HEAD", "branches", "description")
_MAX_COPIES = 200


def with_git(
    facts: Facts, policy: Policy, repositories: Sequence[Repository], variables: Mapping[str, str]
) -> Facts:
    """`variables` is the run's environment."""
    own = next((one for one in repositories if one.top == policy.workspace and not one.is_bare), None)
    worktree = _outer_repository(own) if own else None
    enclosing = None if worktree else _enclosing(policy, own)
    if enclosing and not own and paths.within_any(enclosing.directory, policy.writable):
        repositories = (*repositories, Repository(enclosing.top))
    commons = dict.fromkeys(one.common for one in repositories)
    is_changed = bool(repositories and policy.writable)
    program = _program(variables["PATH"]) if is_changed and policy.has("subprocess") else ""
    git = GitFacts(
        configs=tuple(_configs(facts.protected, policy)),
        directories=tuple(dict.fromkeys([*commons, *(one.directory for one in repositories)])),
        submodules=tuple(one.directory for one in repositories if _is_submodule(one)),
        worktrees=tuple(other for common in commons for other in _worktrees(common)),
        enclosing=enclosing,
        has_ref_files=bool(worktree and _has_ref_files(worktree.common)),
        program=program,
        has_system_git=program == SYSTEM_GIT or bool(program and _program("/usr/bin") == SYSTEM_GIT),
        wrapper=_wrapper() if program else "",
    )
    private = _private_entries(worktree, policy) if worktree else ()
    return replace(facts, git=git, worktree=worktree, secrets=(*facts.secrets, *private))


def _is_git_directory(path: str) -> bool:
    return {entry.name for entry in entries(path) if not entry.is_symlink()} >= {"HEAD", "objects", "refs"}


def _followed(pointer: str) -> str:
    """Where a file such as `gitdir` leads, or nothing."""
    target = read_text(pointer).rstrip("\r\n")
    return trace(os.path.join(paths.parent(pointer), target))[0] if target else ""


def _is_linked_worktree(repository: Repository) -> bool:
    record = repository.directory
    return (
        paths.parent(record) == f"{repository.common}/worktrees"
        and _followed(f"{record}/gitdir") == as_listed(paths.join(repository.top, ".git"))
        and _is_git_directory(repository.common)
    )


def _is_submodule(repository: Repository) -> bool:
    directory = repository.directory
    if "/modules/" not in directory or directory != repository.common or not _is_git_directory(directory):
        return False
    texts = (read_text(f"{directory}/{name}") for name in ("config", "config.worktree"))
    settings = dict(pair for text in texts for pair in git_config.parse_what_is_valid(text)[0])
    top = settings.get("core.worktree")
    return bool(top) and trace(os.path.join(directory, top or ""))[0] == repository.top


def _outer_repository(repository: Repository) -> Worktree | None:
    common = repository.common
    if paths.within(repository.directory, repository.top):
        return None
    if _is_submodule(repository):
        return Worktree(common, (common,), ())
    if not _is_linked_worktree(repository):
        return None
    present = [entry.name for entry in entries(common) if not entry.is_symlink()]
    changed = (
        *(f"{common}/{name}" for name in _CHANGED_BY_A_COMMIT if name in present),
        repository.directory,
    )
    if paths.within(repository.top, common):  # its neighbours are worktrees too, and more may come
        return Worktree(common, changed, tuple(f"{common}/{n}" for n in present if _is_consulted(n)))
    # As a whole: a mount of packed-refs alone would go stale when the host's `git gc` replaces that file.
    return Worktree(common, changed, (common,))


def _is_consulted(name: str) -> bool:
    return name in _CONSULTED or name.startswith("sharedindex.")


def _private_entries(worktree: Worktree, policy: Policy) -> Iterator[Guarded]:
    """What a linked worktree does not need of the main repository, such as its submodules."""
    if worktree.common not in worktree.consulted or paths.within_any(worktree.common, policy.readable):
        return
    for entry in entries(worktree.common):
        is_needed = entry.name in (*_CHANGED_BY_A_COMMIT, *_HARMLESS) or _is_consulted(entry.name)
        if not is_needed and not entry.is_symlink() and not entry.name.endswith(".lock"):
            yield Guarded(entry.path, "it belongs to another worktree", as_empty=entry.is_dir())
    for other in _worktrees(worktree.common):
        modules = f"{other.record}/modules"
        if other.record not in worktree.changed and os.path.isdir(modules) and not os.path.islink(modules):
            yield Guarded(modules, "it belongs to another worktree", as_empty=True)


def _has_ref_files(common: str) -> bool:
    """Whether its refs are in plain files, and packed-refs is there or can be made."""
    packed = f"{common}/packed-refs"
    if os.path.islink(packed) or os.path.lexists(f"{common}/reftable"):
        return False
    return os.path.isfile(packed) or (not os.path.exists(packed) and os.access(common, os.W_OK))


def _worktrees(common: str) -> Iterator[OtherWorktree]:
    for record in sorted(entry.path for entry in entries(f"{common}/worktrees") if not entry.is_symlink()):
        pointer = _followed(f"{record}/gitdir")
        if fold(paths.basename(pointer)) == ".git" and not os.path.islink(paths.parent(record)):
            yield OtherWorktree(record, pointer, is_gone=not os.path.lexists(pointer))


def _enclosing(policy: Policy, own: Repository | None) -> Enclosing | None:
    """The repository that the host's git would use in the workspace, if that lies outside."""
    if own is None:
        above = (top for top in paths.ancestors(policy.workspace) if os.path.lexists(paths.join(top, ".git")))
        if (top := next(above, None)) is None:
            return None
        own = Repository(top)
        is_writable = paths.within_any(own.directory, policy.writable)
        if not is_writable and not (may_run_git(policy) and own.tracks(policy.workspace)):
            return None
    if paths.within(own.directory, policy.workspace) or not _is_git_directory(own.common):
        return None
    return Enclosing(own.top, own.directory, own.common)


def _configs(protected: Sequence[Guarded], policy: Policy) -> list[GitConfig]:
    """A file that is reached through a link gets no copy: the link may lead to any other file.

    Only the file itself says whether it is git's. A run can change what lies beside it.
    """
    found = []
    direct = {guarded.path for guarded in protected if not guarded.links}
    for path in sorted(direct):
        name = fold(paths.basename(path))
        if name not in ("config", "config.worktree") or not os.path.isfile(path):
            continue
        text = read_text(path)
        if name.endswith(".worktree") or "repositoryformatversion" in text.lower():
            found.append(GitConfig(path, has_credentials=_has_credentials(text, policy)))
    found.sort(key=lambda config: config.path.count("/"))
    return [replace(one, may_change=index < _MAX_COPIES) for index, one in enumerate(found)]


def _has_credentials(text: str, policy: Policy) -> bool:
    if not may_hold_credentials(text):
        return False
    pairs = git_config.parse_what_is_valid(text)[0]
    return without_credentials(pairs, policy) != pairs


def _program(search_path: str) -> str:
    candidates = (f"{directory}/git" for directory in search_path.split(":") if directory.startswith("/"))
    found = next((path for path in candidates if os.access(path, os.X_OK) and os.path.isfile(path)), None)
    return trace(found)[0] if found else ""


@functools.cache
def _wrapper() -> str:
    here = os.path.dirname(__file__)
    checks = read_text(f"{here}/git_wrapper_checks.sh")
    return read_text(f"{here}/git_wrapper.sh").replace("# CHECKS\n", checks, 1)
