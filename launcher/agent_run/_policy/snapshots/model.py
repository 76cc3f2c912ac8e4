"""What snapshots, comparisons and undos are made of. Paths are absolute."""

import stat

from msgspec import Struct

DEFAULT_MAX_BYTES = 2 << 30
MAX_ENTRIES = 500_000

_KINDS = {
    stat.S_IFREG: "file",
    stat.S_IFDIR: "directory",
    stat.S_IFLNK: "link",
    stat.S_IFIFO: "fifo",
    stat.S_IFSOCK: "socket",
}


class Scope(Struct, frozen=True):
    """What a snapshot covers."""

    roots: tuple[str, ...]  # the workspace first
    skip: tuple[str, ...] = ()  # globs
    leave_out: tuple[str, ...] = ()  # paths
    max_bytes: int = DEFAULT_MAX_BYTES


class Entry(Struct, frozen=True, gc=False):
    """One name in a tree. The numbers are those of `stat`, with times in nanoseconds."""

    mode: int
    inode: int
    size: int
    mtime: int
    ctime: int
    uid: int
    gid: int
    links: int
    blocks: int
    ref: bytes = b""  # a link's target, or the digest of the contents. Empty if they were not read
    skipped: str = ""  # why, if it was
    is_unsettled: bool = False  # it could have changed since, with no trace in its times
    is_mount: bool = False
    owner_counts: bool = False  # only root can put an owner back

    @property
    def kind(self) -> str:
        return _KINDS.get(stat.S_IFMT(self.mode), "device")

    @property
    def stamp(self) -> tuple[int, ...]:
        """It changes whenever the entry does. A program can forge all of it but the ctime."""
        return self.mode, self.inode, self.size, self.mtime, self.ctime

    @property
    def cost(self) -> int:
        """The bytes that a copy takes. Holes are free."""
        return min(self.size, self.blocks * 512)


def is_directory(entry: Entry | None) -> bool:
    return entry is not None and stat.S_ISDIR(entry.mode)


def is_file(entry: Entry | None) -> bool:
    return entry is not None and stat.S_ISREG(entry.mode)


def same(wanted: Entry | None, found: Entry | None) -> bool:
    """Whether what was found needs no putting back. What a directory holds is a question of its own."""
    if wanted is None or found is None:
        return wanted is found
    if wanted.mode != found.mode:
        return False
    if wanted.owner_counts and (wanted.uid, wanted.gid) != (found.uid, found.gid):
        return False
    if not is_file(wanted):
        return is_directory(wanted) or wanted.ref == found.ref
    if found.links > wanted.links == 1 and found.inode != wanted.inode:
        return False  # swapped for a hard link, through which a later edit would reach another file
    if wanted.ref and found.ref:
        return wanted.ref == found.ref
    return wanted.stamp == found.stamp


def _change(before: Entry | None, after: Entry | None) -> str:
    return "added" if before is None else "deleted" if after is None else "modified"


class Change(Struct, frozen=True, gc=False):
    path: str
    before: Entry | None
    after: Entry | None
    uncertain: bool = False  # it changed after the run's end, so it may be a person's work

    @property
    def change(self) -> str:
        return _change(self.before, self.after)


class Skipped(Struct, frozen=True):
    path: str
    why: str
    change: str | None = None  # as far as can be seen without looking inside

    @classmethod
    def between(cls, path: str, why: str, before: Entry | None, after: Entry | None) -> "Skipped":
        is_untouched = before and after and before.stamp[:-1] == after.stamp[:-1]
        return cls(path, why, None if is_untouched else _change(before, after))


class Comparison(Struct, frozen=True):
    changes: list[Change]  # sorted, so a directory comes before what it holds
    skipped: list[Skipped]


class Refusal(Struct, frozen=True):
    path: str
    why: str
    can_force: bool = False


class Undone(Struct, frozen=True):
    changes: list[Change]  # from what stood there to what was put back
    refused: list[Refusal]
    skipped: list[Skipped]
    number: int | None = None  # among the owner's undos. None if nothing was recorded
