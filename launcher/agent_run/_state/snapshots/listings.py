"""How one directory is stored. It holds each entry's `stat`, so the last snapshot is also the stat cache.

A listing names those of its directories by their digests. An unchanged directory is thus stored only once.
"""

import functools
import operator
import os
import stat
import time
from collections.abc import Callable, Mapping

import msgspec
from msgspec import Struct

from agent_run._policy import paths
from agent_run._policy.snapshots.model import Entry
from agent_run._policy.snapshots.tree import Children, Tree
from agent_run._state.snapshots.failures import Damaged

Row = tuple[int, int, int, int, int, int, int, int, int]  # the first fields of an Entry
MODE, INODE, SIZE, MTIME, CTIME, UID, GID, LINKS, BLOCKS = range(9)
row_of: Callable[[os.stat_result], Row] = operator.attrgetter(
    "st_mode", "st_ino", "st_size", "st_mtime_ns", "st_ctime_ns", "st_uid", "st_gid", "st_nlink", "st_blocks"
)
_LATEST = (1 << 63) - 1
_SECOND = 10**9
_TICK = _SECOND // 50  # a file's clock moves in steps of up to 10 ms, or of two seconds in old file systems


class Mark(Struct, frozen=True, array_like=True):
    """The last fields of an Entry, for the few that need them."""

    skipped: str = ""
    is_unsettled: bool = False
    is_mount: bool = False


UNMARKED = Mark()


class Listing(Struct, array_like=True, gc=False):
    joined_names: bytes  # sorted, with a slash after each
    rows: list[Row]
    refs: list[bytes]
    marks: dict[int, Mark]  # by position
    # The rest spares the next snapshot work.
    stamp: tuple[int, ...] = ()  # the directory's own inode and ctime, if they vouch for its names
    directories: list[int] = []  # their positions
    cost: int = 0  # of the files that are not skipped

    def names(self) -> list[str]:
        return os.fsdecode(self.joined_names).split("/")[:-1]

    def is_consistent(self) -> bool:
        """Each row has a name and a ref, each position a row, and no name leads out of the directory."""
        count, names = len(self.rows), b"/" + self.joined_names
        return (
            names.count(b"/") - 1 == count == len(self.refs)
            and all(0 <= at < count for at in (*self.marks, *self.directories))
            and not (b"/../" in names or b"/./" in names or b"\0" in names)
        )

    def find_directories(self) -> list[int]:
        return [at for at, row in enumerate(self.rows) if stat.S_ISDIR(row[MODE])]

    def costs(self) -> list[int]:
        costs = [min(row[SIZE], row[BLOCKS] * 512) if stat.S_ISREG(row[MODE]) else 0 for row in self.rows]
        for at, mark in self.marks.items():
            if mark.skipped:
                costs[at] = 0
        return costs

    def sum_up(self) -> None:
        self.directories, self.cost = self.find_directories(), sum(self.costs())

    def encode(self) -> bytes:
        self.sum_up()
        try:
            return msgspec.msgpack.encode(self)
        except OverflowError:
            self.rows = [storable(row) for row in self.rows]
            return msgspec.msgpack.encode(self)


_decoder = msgspec.msgpack.Decoder(Listing)


def decode(content: bytes) -> Listing:
    try:
        listing = _decoder.decode(content)
    except (ValueError, msgspec.DecodeError, RecursionError):
        listing = None
    if listing is None or not listing.is_consistent():
        raise Damaged("a snapshot is damaged, so it cannot be used")
    return listing


def join_names(names: list[str]) -> bytes:
    return os.fsencode("/".join([*names, ""]))


def stamp_of(row: Row) -> tuple[int, ...]:
    return row[: CTIME + 1]


def is_recent(ctime: int) -> bool:
    """Whether another change could get the same ctime."""
    return ctime > time.time_ns() - (_TICK if ctime % _SECOND else 2 * _SECOND + _TICK)


def storable(row: Row) -> Row:
    """A forged mtime can lie beyond 64 bits."""
    mode, inode, size, mtime, ctime, uid, gid, links, blocks = row
    return mode, inode, size, max(-_LATEST, min(mtime, _LATEST)), ctime, uid, gid, links, blocks


def children_of(listing: Listing) -> dict[str, Entry]:
    is_root, children = os.geteuid() == 0, {}
    for at, (name, row, ref) in enumerate(zip(listing.names(), listing.rows, listing.refs, strict=True)):
        mark = listing.marks.get(at, UNMARKED)
        children[name] = Entry(*row, ref, mark.skipped, mark.is_unsettled, mark.is_mount, is_root)
    return children


def listing_of(children: Children) -> Listing:
    listing = Listing(join_names(names := sorted(children)), [], [], {})
    for at, one in enumerate(children[name] for name in names):
        row = one.mode, one.inode, one.size, one.mtime, one.ctime, one.uid, one.gid, one.links, one.blocks
        listing.rows.append(row)
        listing.refs.append(one.ref)
        if (mark := Mark(one.skipped, one.is_unsettled, one.is_mount)) != UNMARKED:
            listing.marks[at] = mark
    return listing


def loader(read: Callable[[bytes], bytes]) -> Callable[[bytes], Children]:
    return functools.lru_cache(maxsize=1024)(lambda ref: children_of(decode(read(ref))))


def tree_of(tops: Mapping[str, bytes], load: Callable[[bytes], Children]) -> Tree:
    """A root's top is a listing of its parent with only the root in it, or nothing if the root is missing."""
    return Tree({root: load(ref).get(paths.basename(root)) for root, ref in tops.items()}, load)


def tops_of(tree: Tree, save: Callable[[Children], bytes]) -> dict[str, bytes]:
    return {root: save({paths.basename(root): entry} if entry else {}) for root, entry in tree.roots.items()}
