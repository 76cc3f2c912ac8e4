"""The second half of a snapshot: reading the files that have changed, and storing the listings."""

import errno
import os
import stat
from collections import Counter
from collections.abc import Iterator, Mapping

from agent_run._policy import paths
from agent_run._policy.snapshots import skips
from agent_run._policy.snapshots.model import Entry, Scope, is_file
from agent_run._policy.snapshots.tree import Tree
from agent_run._sandbox.system.file_systems import is_open_for_writing
from agent_run._state.snapshots import blocks
from agent_run._state.snapshots.cursor import Cursor
from agent_run._state.snapshots.failures import OUR_OWN_TROUBLE, TooLarge, is_disk_full
from agent_run._state.snapshots.jobs import Job
from agent_run._state.snapshots.listings import (
    CTIME,
    INODE,
    LINKS,
    MODE,
    SIZE,
    Mark,
    is_recent,
    row_of,
    stamp_of,
)
from agent_run._state.snapshots.scanning import Folder, Scan

_MAX_FILES_LATER = 100_000
_ROOM_TO_LEAVE = 64 << 20


def _tops_of(scope: Scope) -> list[str]:
    """The roots that the walk of no other root comes to."""
    if "/" in scope.roots:
        raise TooLarge(
            "a snapshot cannot hold the whole file system. Grant less than /, or use --no-snapshot"
        )
    roots, left_out = set(scope.roots), set(scope.leave_out)

    def is_reached(root: str) -> bool:
        nearest = next((one for one in paths.ancestors(root) if one in roots or one in left_out), None)
        return nearest is not None and nearest not in left_out

    return sorted(root for root in roots if not is_reached(root))


def room_in(store: str) -> int:
    """What a run's leavings may take of the disk."""
    disk = os.statvfs(store)
    free = disk.f_bavail * disk.f_frsize
    return max(free - _ROOM_TO_LEAVE, free // 2)


def record(job: Job, scope: Scope, base: Tree | None, *, is_wary: bool) -> dict[str, bytes]:
    """Stores the tree, and returns its tops."""
    cached = job.records.latest_tops(_tops_of(scope))
    with Cursor(cached, job.notes) as cursor:
        tops = _Reader(job, cursor, scope, base).take(cached, is_wary)
    job.batch.commit()
    return tops


def look(job: Job, scope: Scope, base: Tree, other: Tree, cached: Mapping[str, bytes]) -> dict[str, bytes]:
    """Stores nothing, so it works on a full disk. It reads only files that may be as in either tree."""
    with Cursor(cached, job.notes) as cursor:
        return _Looker(job, cursor, scope, base, other).take(cached, is_wary=True)


class _Reader:
    def __init__(self, job: Job, cursor: Cursor, scope: Scope, base: Tree | None) -> None:
        self._job, self._cursor, self._scope, self._base = job, cursor, scope, base
        self._own_links = Counter[int]()  # by inode
        self._linked: dict[tuple[int, ...], tuple[bytes, Mark | None]] = {}  # by stamp, once one name is read
        self._largest, self._room, self._files_left = scope.max_bytes, scope.max_bytes, _MAX_FILES_LATER

    def take(self, cached: Mapping[str, bytes], is_wary: bool) -> dict[str, bytes]:
        scan = Scan(self._job, self._cursor, self._scope, self._base, is_wary)
        scan.run(cached)
        self._prepare([folder for _, folder in scan.drafts])
        scan.drafts.reverse()
        while scan.drafts:
            root, folder = scan.drafts.pop()
            names = folder.listing.names()
            for at in folder.unread:
                self._job.interruption.check()
                self._read(folder, at, names[at])
            self._job.interruption.check()
            ref = self._save(folder.listing.encode())
            if folder.parent:
                folder.parent.listing.refs[folder.position] = ref
            else:
                scan.tops[root] = ref
        return scan.tops

    def _prepare(self, folders: list[Folder]) -> None:
        """Where a run has left more than the limit, the smallest files are the ones to store."""
        for folder in folders:
            rows = (folder.listing.rows[at] for at in folder.unread)
            self._own_links.update(row[INODE] for row in rows if row[LINKS] > 1)
        if self._base:
            room = self._room = min(self._room, room_in(self._job.store))
            for cost in sorted(self._costs(folders)):
                if (room := room - cost) < 0:
                    self._largest = cost
                    break

    def _costs(self, folders: list[Folder]) -> Iterator[int]:
        for folder in folders:
            self._job.interruption.check()
            yield from (Entry(*folder.listing.rows[at]).cost for at in folder.unread)

    def _read(self, folder: Folder, at: int, name: str) -> None:
        listing, row, path = folder.listing, folder.listing.rows[at], f"{folder.path}/{name}"
        mark = None
        try:
            if stat.S_ISLNK(row[MODE]):
                mark = Mark(is_unsettled=True) if is_recent(row[CTIME]) else None
                listing.refs[at] = os.readlink(os.fsencode(name), dir_fd=self._cursor.enter(folder.path))
            elif stamp_of(row) in self._linked:
                listing.refs[at], mark = self._linked[stamp_of(row)]
            elif self._is_wanted(path, Entry(*row), folder.base_children.get(name)):
                mark = self._read_file(folder, at, path)
                if row[LINKS] > 1 and listing.rows[at] == row:
                    self._linked[stamp_of(row)] = listing.refs[at], mark
        except _StoreFailed as failure:
            if not (self._base and is_disk_full(failure.error)):
                raise failure.error from None
        except OSError as error:
            if error.errno in OUR_OWN_TROUBLE:
                raise
            mark = None if self._base else Mark(skips.UNREADABLE)
        if mark:
            listing.marks[at] = mark

    def _read_file(self, folder: Folder, at: int, path: str) -> Mark | None:
        listing = folder.listing
        with self._cursor.reading(path, self._own_links.get(listing.rows[at][INODE], 1)) as (file, found):
            if found.st_size > listing.rows[at][SIZE] + self._scope.max_bytes:
                raise OSError(errno.ESTALE, "It has outgrown the limit meanwhile")
            opened = os.fstat(file)
            # A page that is mapped and dirty can be written again without moving the ctime.
            is_unsettled = is_recent(opened.st_ctime_ns) or is_open_for_writing(file)
            ref = self._take_contents(file, opened.st_size, folder.cached_ref != b"")
            if stamp_of(row_of(read := os.fstat(file))) != stamp_of(row_of(opened)):
                found, is_unsettled = read, True
        listing.rows[at], listing.refs[at] = row_of(found), ref
        return Mark(is_unsettled=True) if is_unsettled else None

    def _is_wanted(self, path: str, entry: Entry, base: Entry | None) -> bool:
        if not self._base or _may_be_same(base, entry):
            return True
        if entry.cost > min(self._largest, self._room) or not self._files_left:
            return False
        self._room, self._files_left = self._room - entry.cost, self._files_left - 1
        return True

    def _take_contents(self, file: int, size: int, is_likely_known: bool) -> bytes:
        try:
            return self._job.batch.add_file(file, size, is_likely_known=is_likely_known)
        except OSError as error:
            raise _StoreFailed(error) from None

    def _save(self, listing: bytes) -> bytes:
        return self._job.batch.add(listing)


class _Looker(_Reader):
    def __init__(self, job: Job, cursor: Cursor, scope: Scope, base: Tree, other: Tree) -> None:
        super().__init__(job, cursor, scope, base)
        self._other = other

    def _is_wanted(self, path: str, entry: Entry, base: Entry | None) -> bool:
        return _may_be_same(base, entry) or _may_be_same(self._other.at(path), entry)

    def _take_contents(self, file: int, size: int, is_likely_known: bool) -> bytes:
        return blocks.digest(file, size, self._job.interruption)

    def _save(self, listing: bytes) -> bytes:
        return self._job.remember(listing)


class _StoreFailed(Exception):
    """Tells trouble with the store from trouble with a file, which only costs that file."""

    def __init__(self, error: OSError) -> None:
        self.error = error


def _may_be_same(known: Entry | None, found: Entry) -> bool:
    """The cost counts too, or a run could have us read a terabyte by filling a sparse file."""
    if not (known and known.ref and is_file(known)):
        return False
    return known.size == found.size and found.cost <= 2 * known.cost + (1 << 20)
