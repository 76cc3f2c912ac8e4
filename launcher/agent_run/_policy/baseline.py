"""A baseline: the protected paths as they were when an attempt began. Its paths lead through no link."""

import functools
from collections.abc import Collection, Iterable
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from agent_run._policy import known_paths, paths

FORMAT = 1
_NOT_GITS = known_paths.PROTECTED_NAMES - {".husky"}
# `unwatched` is left as the run leaves it, with all beneath it.
Kind = Literal["file", "link", "directory", "unwatched"]


class Item(Struct, frozen=True):
    kind: Kind
    mode: int = 0
    owner: tuple[int, int] = (0, 0)
    content: bytes | None = None  # a link's target, or a file's bytes if there was room for them
    stamp: tuple[int, int] = (0, 0)  # the inode and the change time, which stand in for missing bytes
    names: int = 1  # a further hard link would let a later run write the file


class DirectoryId(Struct, frozen=True):
    """Tells a directory under any name. A new one may get the inode of one that was deleted."""

    inode: int
    born: float | None


class SearchScope(Struct, frozen=True):
    """What it takes to search the trees again, for whoever ends the attempt."""

    trees: list[str]
    skipped: list[str]
    variables: dict[str, str]  # those that say where the caller's git finds its settings


class Baseline(Struct, frozen=True, kw_only=True, dict=True):
    format: int = FORMAT
    taken: float
    trees: list[str]  # what the run can write
    granted: list[str]  # protected paths that a grant names
    items: dict[str, Item]
    git_directories: dict[str, DirectoryId]
    search: SearchScope

    @property
    def pointers(self) -> list[str]:
        """The `.git` files of submodules and linked worktrees."""
        return [path for path, item in self.items.items() if path.endswith("/.git") and item.kind == "file"]

    def root_of(self, path: str) -> str:
        """The protected path that this one is part of, such as .git/hooks for a hook."""
        while paths.parent(path) in self.items:
            path = paths.parent(path)
        return path

    def covers(self, path: str) -> bool:
        """Whether it says what belongs at this path, which may be nothing."""
        above = next((self.items[step] for step in paths.ancestors(path) if step in self.items), None)
        return path in self.items or (above is not None and above.kind != "unwatched")

    @functools.cached_property
    def _writable(self) -> paths.Trees:
        return paths.Trees(self.trees)

    @functools.cached_property
    def _opened(self) -> paths.Trees:
        return paths.Trees(self.granted)

    def is_writable(self, path: str) -> bool:
        return self._writable.hold(path)

    def is_guarded(self, path: str) -> bool:
        """Whether the run could write here, and no grant lets that last."""
        return self.is_writable(path) and path not in self._writable and not self._opened.hold(path)


def inheriting(own: Baseline, others: Iterable[Baseline], profiles: Collection[str]) -> Baseline:
    """Where another attempt has yet to be put back, the disk may hold what that one planted.

    So its baseline counts there, and the oldest counts most. What it would leave in place if it were new,
    such as a first `.envrc`, is taken as it is found.
    """
    roots = {path: own.root_of(path) for path in own.items}
    as_found = {path for path, root in roots.items() if root in profiles or paths.basename(root) in _NOT_GITS}
    items, directories, taken = own.items, own.git_directories, own.taken
    for other in sorted(others, key=lambda other: -other.taken):
        if not any(map(own.is_writable, other.trees)) and not any(map(other.is_writable, own.trees)):
            continue
        taken = min(taken, other.taken)
        unknown = {path for path in as_found if not other.covers(roots[path])}
        items = {path: item for path, item in items.items() if path in unknown or not other.is_guarded(path)}
        items |= {path: item for path, item in other.items.items() if _is_shared(path, own, other)}
        directories = {path: one for path, one in directories.items() if not other.is_writable(path)}
        directories |= {path: one for path, one in other.git_directories.items() if own.is_writable(path)}
    granted = {path: Item("unwatched") for path in own.granted if paths.parent(path) in items}
    return replace(own, taken=taken, items=items | granted, git_directories=directories)


def _is_shared(path: str, own: Baseline, other: Baseline) -> bool:
    return own.is_guarded(path) and other.is_guarded(path)


def moved(baseline: Baseline, old: str, new: str) -> Baseline:
    """For a git directory that has moved, perhaps to where another one was."""
    items = {path: item for path, item in baseline.items.items() if not paths.within(path, new)}
    directories = {path: one for path, one in baseline.git_directories.items() if not paths.within(path, new)}
    return renamed(replace(baseline, items=items, git_directories=directories), old, new)


def renamed(baseline: Baseline, old: str, new: str) -> Baseline:
    def now(path: str) -> str:
        return new + path[len(old) :] if paths.within(path, old) else path

    return replace(
        baseline,
        items={now(path): item for path, item in baseline.items.items()},
        git_directories={now(path): one for path, one in baseline.git_directories.items()},
    )
