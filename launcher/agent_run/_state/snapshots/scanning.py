"""The first half of a snapshot: a walk that only calls `stat`, and finds what differs from the last one."""

import contextlib
import errno
import functools
import itertools
import os
import stat
from collections.abc import Iterator, Mapping

from msgspec import Struct, field

from agent_run._policy import paths
from agent_run._policy.snapshots import git, skips
from agent_run._policy.snapshots.model import Entry, Scope, is_directory
from agent_run._policy.snapshots.tree import Children, Tree
from agent_run._sandbox.posix.wire import closing
from agent_run._sandbox.system.caller import DIRECTORY_HANDLE
from agent_run._sandbox.system.file_systems import mount_points
from agent_run._state.snapshots import listings
from agent_run._state.snapshots.contents import EMPTY
from agent_run._state.snapshots.cursor import Cursor
from agent_run._state.snapshots.failures import OUR_OWN_TROUBLE, Damaged
from agent_run._state.snapshots.jobs import Job
from agent_run._state.snapshots.listings import MODE, SIZE, Listing, Mark, Row, row_of, stamp_of
from agent_run._state.snapshots.tally import Tally

_MAX_PATH_LENGTH = 32 << 10
_CHUNK = 4096
_KERNELS_OWN = frozenset({"proc", "sysfs", "cgroup", "cgroup2", "devpts", "debugfs", "tracefs"})
# In these a run can write without moving the ctime: through a mapping, or because there is no real ctime.
_LOOSE_CTIMES = frozenset({"tmpfs", "ramfs", "devtmpfs", "hugetlbfs", "vfat", "msdos", "exfat"})
# In these, unlike those of a network, a directory's ctime is sure to move with its names.
_TRUE_CTIMES = frozenset({"ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs", "zfs", "tmpfs", "overlay"})
_GONE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ESTALE)


class Folder(Struct, gc=False):
    """A directory on its way into a snapshot."""

    path: str
    parent: "Folder | None"  # None for a root's top
    position: int  # in the parent's listing
    cached_ref: bytes  # of its listing in the last snapshot
    base: Entry | None  # what the snapshot that this one will be compared with has here
    may_skip: bool
    file_system: str
    device: int = 0
    listing: Listing = field(default_factory=lambda: Listing(b"", [], [], {}))
    cached: Listing | None = None
    unread: list[int] = []  # the positions of files and links
    has_drafts: bool = False
    base_children: Children = {}


class Scan:
    """With a `base`, it refuses nothing, and skips nothing that the base has recorded."""

    def __init__(self, job: Job, cursor: Cursor, scope: Scope, base: Tree | None, is_wary: bool) -> None:
        """`is_wary` says that a run has had the tree since the last snapshot."""
        self._job, self._cursor, self._scope, self._base, self._is_wary = job, cursor, scope, base, is_wary
        self._skips = skips.Skips(scope.skip, scope.roots)
        self._left_out: dict[str, set[str]] = {}
        for path in scope.leave_out:
            directory, _, name = path.rpartition("/")
            self._left_out.setdefault(directory, set()).add(name)
        self._store = os.stat(job.store)
        self._mounts = mount_points()
        self._tally = Tally(scope, refuses=base is None)
        self.drafts: list[tuple[str, Folder]] = []  # by root, those that have changed, the inner ones first
        self.tops: dict[str, bytes] = {}  # of the roots that have not

    def run(self, cached_tops: Mapping[str, bytes]) -> None:
        for root, cached in cached_tops.items():
            point = max((one for one in self._mounts if paths.within(root, one)), key=len, default="")
            may_skip = not git.repository_of(paths.parent(root))
            top = Folder(
                root.rpartition("/")[0], None, 0, cached, None, may_skip, self._mounts.get(point, "")
            )
            pending = [(top, self._list_top(top, root))]
            while pending:
                if (child := next(pending[-1][1], None)) is None:
                    self._finish(root, pending.pop()[0])
                elif (found := self._list(child)) is not None:
                    pending.append((child, found))
        self._tally.check_size()
        self._job.entries_seen = self._tally.entries

    def _list_top(self, top: Folder, root: str) -> Iterator[Folder]:
        name, top.cached = paths.basename(root), self._cached_listing(top.cached_ref)
        if self._base and (entry := self._base.at(root)):
            top.base_children = {name: entry}
        try:
            descriptor = self._cursor.enter(top.path)
            top.device = self._cursor.status.st_dev
            return self._fill(top, descriptor, [name])
        except OSError as error:
            if error.errno not in _GONE:
                raise
            return self._fill(top, -1, [])

    def _list(self, folder: Folder) -> Iterator[Folder] | None:
        """Gives the directories in it, or None if it is skipped after all."""
        assert folder.parent
        try:
            descriptor = self._cursor.enter(folder.path)
            status = self._cursor.status
            folder.device = status.st_dev
            folder.file_system = self._mounts.get(folder.path, folder.file_system)
            is_mount = folder.path in self._mounts or folder.device != folder.parent.device
            if not (why := self._why_not_entered(folder, status, is_mount)):
                if is_mount:
                    folder.parent.listing.marks[folder.position] = Mark(is_mount=True)
                folder.cached = self._cached_listing(folder.cached_ref)
                if folder.cached and folder.base and folder.base.ref == folder.cached_ref:
                    folder.base_children = listings.children_of(folder.cached)  # it need not be held twice
                elif self._base:
                    folder.base_children = self._base.children(folder.base)
                return self._fill(folder, descriptor, self._names_in(folder, descriptor, status))
        except OSError as error:
            if error.errno in OUR_OWN_TROUBLE:
                raise
            why = skips.UNREADABLE
        folder.parent.listing.marks[folder.position] = Mark(why)
        return None

    def _why_not_entered(self, folder: Folder, status: os.stat_result, is_mount: bool) -> str:
        if status.st_ino == self._store.st_ino and status.st_dev == self._store.st_dev:
            return skips.LEFT_OUT
        if folder.file_system in _KERNELS_OWN:
            return skips.SPECIAL
        base = folder.base
        if (
            self._base
            and is_mount != bool(base and base.is_mount)
            and not (base and base.inode == status.st_ino)
        ):
            return skips.MOUNTED
        return skips.TOO_DEEP if len(folder.path) > _MAX_PATH_LENGTH else ""

    def _names_in(self, folder: Folder, descriptor: int, status: os.stat_result) -> list[str]:
        if folder.file_system in _TRUE_CTIMES and not listings.is_recent(status.st_ctime_ns):
            folder.listing.stamp = status.st_ino, status.st_ctime_ns
        names = list[str]()
        if folder.cached and folder.listing.stamp and folder.cached.stamp == folder.listing.stamp:
            names = folder.cached.names()  # adding or removing one would have moved the ctime
            if self._tally.has_room(folder.path, len(names)):
                return names
        else:
            with os.scandir(descriptor) as found:
                while self._tally.has_room(folder.path, len(names)):
                    self._job.interruption.check()
                    if not (chunk := [one.name for one in itertools.islice(found, _CHUNK)]):
                        return sorted(names)
                    names += chunk
        folder.listing.stamp = ()
        return ["", *sorted(filter(None, folder.base_children))]  # the first stands for all the rest

    def _stat_all(self, descriptor: int, names: list[str]) -> list[Row]:
        """Takes the names that have vanished off the list."""
        lstat, rows = os.lstat, list[Row]()
        while len(rows) < len(names):
            self._job.interruption.check()
            chunk = names[len(rows) : len(rows) + _CHUNK]
            try:
                rows += [row_of(lstat(name, dir_fd=descriptor)) for name in chunk]
            except FileNotFoundError:
                start, found = len(rows), {name: _row_if_there(name, descriptor) for name in chunk}
                names[start : start + len(chunk)] = [name for name, row in found.items() if row]
                rows += filter(None, found.values())
        return rows

    def _fill(self, folder: Folder, descriptor: int, names: list[str]) -> Iterator[Folder]:
        listing, cached = folder.listing, folder.cached
        listing.rows = self._stat_all(descriptor, names)
        listing.joined_names = listings.join_names(names)
        if cached and (cached.rows != listing.rows or cached.joined_names != listing.joined_names):
            cached = None
        directories = cached.directories if cached else listing.find_directories()
        if folder.may_skip and git.is_bare_repository(names):
            folder.may_skip = False
        self._mark_skipped(folder, descriptor, names, directories)
        is_trusted = not (self._is_wary and folder.file_system in _LOOSE_CTIMES)
        is_whole = cached and cached.marks == listing.marks and cached.refs.count(b"") == len(cached.marks)
        if cached and is_whole and is_trusted:
            listing.directories, listing.cost, listing.refs = directories, cached.cost, cached.refs.copy()
            for at in directories:
                listing.refs[at] = b""
            cached_refs = cached.refs
        else:
            cached_refs = self._use_cache(folder, names, is_trusted)
            listing.sum_up()
        self._tally.add(folder.path, listing)
        inner = []
        for at in directories:
            if at not in listing.marks:
                base = folder.base_children.get(names[at])
                # Nothing may stay in a directory that has to make way for a file.
                may_skip = (
                    folder.may_skip
                    and names[at] not in git.REPOSITORY_NAMES
                    and (base is None or is_directory(base))
                )
                path = f"{folder.path}/{names[at]}"
                inner.append(Folder(path, folder, at, cached_refs[at], base, may_skip, folder.file_system))
        return (inner.pop() for _ in range(len(inner)))  # so that each is freed once it is done

    def _mark_skipped(
        self, folder: Folder, descriptor: int, names: list[str], directories: list[int]
    ) -> None:
        rows, marks, base = folder.listing.rows, folder.listing.marks, folder.base_children
        if folder.may_skip:
            may_match = self._skips.may_match
            matching = [at for at, name in enumerate(names) if may_match(name)] if may_match else []
            for at in (*directories, *matching):
                if (name := names[at]) not in base:
                    is_folder = stat.S_ISDIR(rows[at][MODE])
                    holds = functools.partial(_holds, descriptor, name)
                    if why := self._skips.why(f"{folder.path}/{name}", is_folder, holds):
                        marks[at] = Mark(why)
        left_out = self._left_out.get(folder.path, ())
        if base or left_out:
            for at, name in enumerate(names):
                if name in left_out:
                    marks[at] = Mark(skips.LEFT_OUT)
                elif name in base and base[name].skipped:
                    marks[at] = Mark(base[name].skipped)
        if names[:1] == [""]:
            marks[0] = Mark(skips.TOO_MANY)

    def _use_cache(self, folder: Folder, names: list[str], is_trusted: bool) -> list[bytes]:
        """Fills in the refs that are known still to be right. Returns those that the directories had."""
        listing, known = folder.listing, listings.children_of(folder.cached) if folder.cached else {}
        listing.refs, inner = [b""] * len(names), [b""] * len(names)
        for at, (name, row) in enumerate(zip(names, listing.rows, strict=True)):
            kind, old = stat.S_IFMT(row[MODE]), known.get(name)
            if at in listing.marks:
                continue
            if kind == stat.S_IFDIR:
                inner[at] = old.ref if old and is_directory(old) else b""
            elif kind == stat.S_IFIFO or (kind == stat.S_IFREG and not row[SIZE]):
                listing.refs[at] = EMPTY
            elif kind not in (stat.S_IFREG, stat.S_IFLNK):
                if not self._base:  # one that a run has made can be removed, but none can be made
                    listing.marks[at] = Mark(skips.SPECIAL)
            elif old and old.ref and is_trusted and not old.is_unsettled and old.stamp == stamp_of(row):
                listing.refs[at] = old.ref
            else:
                folder.unread.append(at)
        return inner

    def _cached_listing(self, ref: bytes) -> Listing | None:
        try:
            return listings.decode(self._job.read_listing(ref)) if ref else None
        except Damaged:
            return None

    def _finish(self, root: str, folder: Folder) -> None:
        if folder.unread or folder.has_drafts or folder.listing != folder.cached:
            folder.cached = None
            self.drafts.append((root, folder))
            if folder.parent:
                folder.parent.has_drafts = True
        elif folder.parent:
            folder.parent.listing.refs[folder.position] = folder.cached_ref
        else:
            self.tops[root] = folder.cached_ref


def _row_if_there(name: str, directory: int) -> Row | None:
    try:
        return row_of(os.lstat(name, dir_fd=directory))
    except FileNotFoundError:
        return None if name else (stat.S_IFREG, 0, 0, 0, 0, 0, 0, 0, 0)


def _holds(parent: int, directory: str, name: str) -> bool:
    with contextlib.suppress(OSError):
        flags = DIRECTORY_HANDLE | os.O_DIRECTORY | os.O_NOFOLLOW
        with closing([os.open(directory, flags, dir_fd=parent)]) as (descriptor,):
            return stat.S_ISREG(os.lstat(name, dir_fd=descriptor).st_mode)
    return False
