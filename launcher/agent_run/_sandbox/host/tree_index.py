"""Lists every directory of a tree with the notable names in it, and reads again only those that changed.

Adding, removing or renaming an entry sets its directory's change time, and no program can set that back.
So a directory with the same inode and change time as in the last search still has the same entries.
"""

import collections
import itertools
import os
import stat
import time

from msgspec import Struct

from agent_run._policy import known_paths, secret_names
from agent_run._policy.names import fold
from agent_run._sandbox.host.files import Budget
from agent_run._sandbox.posix.spelling import exists

GIT_HEAD = "HEAD"  # notable only in a directory that git would take for a repository
_NAMES = frozenset(map(os.fsencode, (".git", *known_paths.PROTECTED_NAMES, *secret_names.NAMES)))
_PREFIX, _SUFFIX = os.fsencode(secret_names.PREFIX), os.fsencode(secret_names.SUFFIX)
_UTF_8 = ("utf-8", "surrogateescape")
_OF_INTEREST = _NAMES | {b"head"}
# An index that was made by other rules is of no use.
RULES = b"/".join([*sorted(_NAMES), _PREFIX, _SUFFIX, b"in any spelling"])

_DEPTH_ALWAYS_READ = 3
_BATCH = 4096
_UNREAD = 0  # in place of a change time: the next search must read the directory
_SECOND = 10**9
# Two changes in one tick of the file system's clock get the same time.
_FINE_TICK, _COARSE_TICK = _SECOND // 20, 3 * _SECOND
# No mount could be put on a longer path, with a file's name and git's own directories added to it.
_LONGEST_PATH = os.pathconf("/", "PC_PATH_MAX") - 320


class Index(Struct):
    """The three lists run in step, with parents before their children."""

    directories: list[bytes]
    inodes: list[int]
    change_times: list[int]
    notable: dict[bytes, list[bytes]]


def new_index(tree: str) -> Index:
    return Index([os.fsencode(tree)], [0], [_UNREAD], {})


class Refresh:
    """Brings an index up to date, as far as the budget allows."""

    def __init__(
        self, index: Index, skipped: frozenset[bytes], budget: Budget, for_depths: Budget | None = None
    ) -> None:
        """Once the budget `for_depths` is spent, only the directories near the top are still read."""
        self.index, self._skipped = index, skipped
        self.closed: list[bytes] = []  # directories that could hold anything
        self.has_changed, self.entries_read = False, 0
        self._gone: set[bytes] = set()
        self._pending = collections.deque(self._stale())
        self._known = set(index.directories) if self._pending else set()
        count = len(index.directories)
        self.unread: list[bytes] = []
        most_slashes = index.directories[0].rstrip(b"/").count(b"/") + _DEPTH_ALWAYS_READ
        while self._pending:
            directory = index.directories[position := self._pending.popleft()]
            is_deep = directory.count(b"/") > most_slashes
            if budget.is_spent() or (is_deep and for_depths and for_depths.is_spent()):
                self.unread.append(directory)
            else:
                self._read(position)
        if len(index.directories) > count:
            self._sort()
        if self._gone or self.closed:
            self._prune()

    def _stale(self) -> list[int]:
        try:
            top = os.open(self.index.directories[0], os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        except OSError:
            return list(range(len(self.index.directories)))
        try:
            return self._stale_beneath(top)
        finally:
            os.close(top)

    def _stale_beneath(self, top: int) -> list[int]:
        """This loop is nearly all the time that a search of an unchanged tree takes."""
        index, lstat, stale = self.index, os.lstat, []
        inodes, change_times = index.inodes, index.change_times
        start = len(index.directories[0].rstrip(b"/")) + 1
        for position, directory in enumerate(index.directories):
            try:
                status = lstat(directory[start:] or b".", dir_fd=top)
            except OSError:
                stale.append(position)
                continue
            # Some file systems keep no times.
            change_time = status.st_ctime_ns
            if change_time != change_times[position] or status.st_ino != inodes[position] or not change_time:
                stale.append(position)
        return stale

    def _read(self, position: int) -> None:
        index, directory = self.index, self.index.directories[position]
        time_before, index.change_times[position] = index.change_times[position], _UNREAD
        index.notable.pop(directory, None)
        now = time.time_ns()
        try:
            status = os.lstat(directory)
            if not stat.S_ISDIR(status.st_mode):
                raise NotADirectoryError
            # If the caller owns a directory that cannot be entered, a run could still open it with chmod.
            if len(directory) > _LONGEST_PATH or not os.access(directory, os.R_OK | os.X_OK):
                os.lstat(directory)  # it may have just been removed
                raise PermissionError
            children, names = self._list(directory)
        except (FileNotFoundError, NotADirectoryError):
            self._gone.add(directory)
        except OSError:
            self.closed.append(directory)
        else:
            if names:
                index.notable[directory] = names
            self._add(children)
            index.inodes[position] = status.st_ino
            index.change_times[position] = _settled(status.st_ctime_ns, now)
        self.has_changed |= index.change_times[position] != time_before

    def _list(self, directory: bytes) -> tuple[list[bytes], list[bytes]]:
        """The directories and the notable names in it. It is read in batches, as it may hold millions."""
        children, notable = list[bytes](), set[bytes]()
        with os.scandir(directory) as listing:
            while entries := list(itertools.islice(listing, _BATCH)):
                self.entries_read += len(entries)
                children += [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
                notable.update(_notable(directory, [entry.name for entry in entries]))
        return children, sorted(notable)

    def _add(self, children: list[bytes]) -> None:
        index = self.index
        for child in children:
            if child not in self._known and child not in self._skipped:
                self._known.add(child)
                self._pending.append(len(index.directories))
                index.directories.append(child)
                index.inodes.append(0)
                index.change_times.append(_UNREAD)

    def _sort(self) -> None:
        """Looking up neighbours one after another takes half the time, as the processor has them at hand."""
        index = self.index
        order = sorted(range(len(index.directories)), key=index.directories.__getitem__)
        index.directories = [index.directories[position] for position in order]
        index.inodes = [index.inodes[position] for position in order]
        index.change_times = [index.change_times[position] for position in order]

    def _prune(self) -> None:
        """Forget what is gone, and all beneath it. A link in its place could lead to the same children."""
        old, dropped, closed = self.index, self._gone, set(self.closed)
        kept = Index([], [], [], old.notable)
        for directory, inode, change_time in zip(old.directories, old.inodes, old.change_times, strict=True):
            parent = directory.rpartition(b"/")[0]
            is_top = not kept.directories
            if not is_top and (directory in dropped or parent in dropped or parent in closed):
                dropped.add(directory)
                kept.notable.pop(directory, None)
            else:
                kept.directories.append(directory)
                kept.inodes.append(inode)
                kept.change_times.append(change_time)
        self.index = kept
        self.closed = [directory for directory in self.closed if directory not in dropped]


def _notable(directory: bytes, names: list[bytes]) -> list[bytes]:
    """The names by which programs would find something here. On a Mac, `.env` finds a file `.ENV`."""
    # Most directories hold nothing of the kind, and one pass over all their names says so.
    text = b"/".join(names)
    text = text.lower() if text.isascii() else fold(text.decode(*_UTF_8)).encode(*_UTF_8)
    folded = text.split(b"/")
    if _OF_INTEREST.isdisjoint(folded) and _PREFIX not in text and _SUFFIX not in text:
        return []
    listed = set(names)

    def is_found(name: bytes) -> bool:
        return name in listed or exists(b"%s/%s" % (directory, name))

    found = set[bytes]()
    for name, usual in zip(names, folded, strict=True):
        if _is_notable(usual):
            # Some file systems ignore the case of ASCII's letters only.
            spellings = (one for one in (name, name.lower(), usual) if _is_notable(one) and is_found(one))
            found.update(itertools.islice(spellings, 1))
    has_head = b"head" in folded and is_found(b"HEAD")
    if has_head and (is_found(b"commondir") or (is_found(b"objects") and is_found(b"refs"))):
        found.add(b"HEAD")
    return sorted(found)


def _is_notable(name: bytes) -> bool:
    return name in _NAMES or name.startswith(_PREFIX) or name.endswith(_SUFFIX)


def _settled(change_time: int, now: int) -> int:
    """The time, if any later change is sure to get another."""
    tick = _FINE_TICK if change_time % _SECOND else _COARSE_TICK
    return change_time if change_time < now - tick else _UNREAD
