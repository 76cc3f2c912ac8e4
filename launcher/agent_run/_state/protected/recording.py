"""Reads the protected paths into a baseline, and tells which of them differ from it later."""

import contextlib
import os
import stat
import time
from collections.abc import Iterable, Iterator, Sequence

from agent_run._policy import known_paths, paths
from agent_run._policy.baseline import Baseline, DirectoryId, Item, SearchScope
from agent_run._sandbox.host.files import entries, trace
from agent_run._sandbox.host.no_follow import read_file
from agent_run._sandbox.host.workspace import came_with_a_package
from agent_run._sandbox.posix.spelling import listed_name
from agent_run._sandbox.system.birth_time import birth_time

# Every launch copies these files, so the limits bound what it costs.
MAX_BYTES = 32 << 20
MAX_ENTRIES = 2000  # in one protected directory
_UNWATCHED = Item("unwatched")


def record(
    executed: Sequence[str], git_directories: Iterable[str], trees: list[str], named: Sequence[str],
    search: SearchScope,
) -> Baseline:  # fmt: skip
    """`executed` is what the host may execute, and `named` what the run's grants name."""
    configured = (paths.parent(path) for path in executed if paths.basename(path) == "config")
    known = [*git_directories, *(path for path in configured if os.path.lexists(f"{path}/HEAD"))]
    directories = with_inner_directories(trace(path)[0] for path in known)
    routes = [trace(path) for path in (*executed, *_in_git(directories)) if not came_with_a_package(path)]
    containers = {f"{directory}/modules" for directory in directories}
    roots = {real for real, _ in routes} - containers
    roots |= {link.path for _, links in routes for link in links}
    granted = list(filter(paths.Trees(roots).hold, named))
    baseline = Baseline(
        taken=time.time(), trees=trees, granted=granted, items={}, git_directories={}, search=search
    )
    reader, of_git = _Reader(granted), set(directories)
    # Git's own come first, while there is room.
    for root in sorted(filter(baseline.is_guarded, roots), key=lambda p: (paths.parent(p) not in of_git, p)):
        if root not in baseline.items:
            baseline.items.update(reader.read_tree(root))
    for directory in filter(baseline.is_writable, directories):
        if found := directory_id(directory):
            baseline.git_directories[directory] = found
    return baseline


def with_inner_directories(git_directories: Iterable[str]) -> list[str]:
    """With those of their worktrees and submodules, whether or not these are checked out."""
    found, seen = dict[str, None](), set[str]()
    pending = [(directory, True) for directory in git_directories]
    while pending:
        directory, is_known = pending.pop()
        if is_known or os.path.lexists(f"{directory}/HEAD"):
            found[directory] = None
            holders = [f"{directory}/{name}" for name in ("modules", "worktrees")]
        else:
            holders = [directory]  # a submodule's name may have slashes
        for holder in (one for one in holders if one not in seen and not os.path.islink(one)):
            seen.add(holder)
            pending += [(one.path, False) for one in entries(holder) if one.is_dir(follow_symlinks=False)]
    return sorted(found)


def _in_git(directories: Iterable[str]) -> Iterator[str]:
    names = (*known_paths.PROTECTED_IN_GIT, *known_paths.PROTECTED_IN_WORKTREE_ADMIN)
    candidates = (f"{directory}/{name}" for directory in directories for name in dict.fromkeys(names))
    return filter(os.path.lexists, candidates)


def directory_id(path: str) -> DirectoryId | None:
    with contextlib.suppress(OSError):
        if stat.S_ISDIR((status := os.lstat(path)).st_mode):
            return DirectoryId(status.st_ino, birth_time(path, status.st_ino))
    return None


def is_in_place(path: str, wanted: DirectoryId) -> bool:
    return directory_id(path) == wanted and not trace(path)[1]


class _Reader:
    def __init__(self, granted: Sequence[str]) -> None:
        self._granted, self._room = granted, MAX_BYTES

    def read_tree(self, root: str) -> dict[str, Item]:
        """Level by level, so that it is the depths of a large directory that go unwatched."""
        items, pending = dict[str, Item](), [root]
        for path in pending:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                items[path], names = self._read(path, is_root=path == root)
                if len(pending) + len(names) > MAX_ENTRIES:
                    items[path] = _UNWATCHED
                else:
                    pending += [f"{path}/{name}" for name in sorted(names)]
        return items

    def _read(self, path: str, *, is_root: bool) -> tuple[Item, list[str]]:
        try:
            status = os.lstat(path)
            names = os.listdir(path) if stat.S_ISDIR(status.st_mode) else []
        except (FileNotFoundError, NotADirectoryError):
            raise
        except OSError:
            return _UNWATCHED, []
        # Agents keep packages and whole working trees beside their settings.
        is_other_work = not is_root and (paths.basename(path) in ("node_modules", ".git") or ".git" in names)
        mode, owner = stat.S_IMODE(status.st_mode), (status.st_uid, status.st_gid)
        if path in self._granted or is_other_work:
            return _UNWATCHED, []
        if stat.S_ISDIR(status.st_mode):
            return Item("directory", mode, owner), names
        if stat.S_ISLNK(status.st_mode):
            return Item("link", mode, owner, os.fsencode(os.readlink(path))), []
        if stat.S_ISREG(status.st_mode):
            stamp = (status.st_ino, status.st_ctime_ns)
            return Item("file", mode, owner, self._content(path), stamp, status.st_nlink), []
        return _UNWATCHED, []

    def _content(self, path: str) -> bytes | None:
        try:
            content = read_file(path, limit=self._room)
        except OSError:
            return None
        self._room -= len(content)
        return content


def is_as_recorded(item: Item, name: str, directory: int | None = None) -> bool:
    """Of a directory, only its kind and its mode count here."""
    try:
        status = os.lstat(name, dir_fd=directory)
        if item.kind == "link":
            return os.fsencode(os.readlink(name, dir_fd=directory)) == item.content
        if status.st_mode != item.mode | (stat.S_IFDIR if item.kind == "directory" else stat.S_IFREG):
            return False
        if item.kind == "directory":
            return True
        if item.content is None:
            return (status.st_ino, status.st_ctime_ns) == item.stamp
        if status.st_nlink > item.names:
            return False
        return read_file(name, directory, limit=len(item.content)) == item.content
    except OSError:
        return False


def respelt(baseline: Baseline) -> Iterator[str]:
    """The steps to the protected paths that their directories now list in another spelling."""
    roots = [path for path in baseline.items if paths.parent(path) not in baseline.items]
    steps = {step for path in (*roots, *baseline.git_directories) for step in (path, *paths.ancestors(path))}
    for step in sorted(filter(baseline.is_guarded, steps)):
        directory, name = paths.parent(step), paths.basename(step)
        if listed_name(directory, name) != name and not trace(directory)[1]:
            yield step


def changed_roots(baseline: Baseline) -> list[str]:
    """It only reads, and this is all the work that most attempts leave."""
    items, changed = baseline.items, set[str]()
    for path, item in sorted(items.items()):
        root = baseline.root_of(path)
        if root in changed or item.kind == "unwatched":
            continue
        is_diverted = path == root and bool(trace(paths.parent(path))[1])
        if is_diverted or not is_as_recorded(item, path) or _holds_strangers(path, items):
            changed.add(root)
    return sorted(changed)


def _holds_strangers(path: str, items: dict[str, Item]) -> bool:
    return items[path].kind == "directory" and any(entry.path not in items for entry in entries(path))
