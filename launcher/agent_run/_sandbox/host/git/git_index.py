"""Which files a repository tracks, read from its index (gitformat-index 2 to 4, split and sparse)."""

import bisect
import contextlib
import functools
import os
import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

from agent_run._sandbox.host.git.git_scopes import Unreadable, read_whole

MAX_INDEX_BYTES = 256 << 20
_MAX_ENTRIES = 2_000_000
_MAX_NAME_BYTES = 1 << 16
_MAX_HASHED_BYTES = 1 << 20
_MOST_SEARCHES = 100  # of the whole file, which together take about as long as parsing it
_ASSUME_UNCHANGED, _EXTENDED, _STAGE = 0x8000, 0x4000, 0x3000
_SKIP_WORKTREE, _INTENT_TO_ADD = 0x4000 << 16, 0x2000 << 16  # the extended flags, above the others


class Entry(NamedTuple):
    mode: int
    size: int  # of the file in the working tree, when git last looked
    object_id: bytes
    flags: int

    @property
    def stage(self) -> int:
        return (self.flags & _STAGE) >> 12

    @property
    def has_content(self) -> bool:
        """Not so in a conflict, nor after `git add --intent-to-add`."""
        return not self.flags & (_STAGE | _INTENT_TO_ADD)

    @property
    def is_passed_over(self) -> bool:
        """git has been told not to look at the file."""
        return bool(self.flags & (_ASSUME_UNCHANGED | _SKIP_WORKTREE))


class Index:
    """Each question raises Unreadable if the index is damaged, or of a kind that we do not know."""

    def __init__(self, git_directory: str, id_bytes: int, count_read: Callable[[int, str], None]) -> None:
        self._directory, self._id_bytes, self._count_read = git_directory, id_bytes, count_read
        self._searches = 0

    def _read(self, name: str) -> bytes:
        path = f"{self._directory}/{name}"
        data = read_whole(path, MAX_INDEX_BYTES)
        self._count_read(len(data), path)
        return data

    def _parse(self, data: bytes) -> tuple[list[tuple[bytes, Entry]], bytes]:
        listed, extensions = _parse(data, self._id_bytes)
        # Version 4 stores only the end of each name.
        self._count_read(max(sum(len(name) for name, _ in listed) - len(data), 0), f"{self._directory}/index")
        return listed, extensions.get(b"link", b"")

    @functools.cached_property
    def _data(self) -> bytes:
        return self._read("index")

    @functools.cached_property
    def entries(self) -> dict[bytes, Entry]:
        """By path. A directory that a sparse index has folded up is one entry, whose name ends in a slash."""
        if not self._data:
            return {}
        try:
            listed, link = self._parse(self._data)
            return dict(self._with_shared(listed, link) if any(link[: self._id_bytes]) else listed)
        except (struct.error, ValueError, IndexError):
            raise Unreadable("it is damaged") from None

    def entry(self, name: bytes) -> Entry | None:
        return self.entries.get(name) if self._may_mention(name + b"\0") else None

    def covers(self, name: bytes) -> bool:
        """Whether git may track this path, or anything beneath it."""
        folded = (name[: at + 1] for at, byte in enumerate(name) if byte == ord("/"))
        if self.entry(name) or any(map(self.entry, folded)):
            return True
        prefix = name + b"/" if name else b""
        if not self._may_mention(prefix):
            return False
        after = bisect.bisect_left(self._names, prefix)
        return after < len(self._names) and self._names[after].startswith(prefix)

    @functools.cached_property
    def _names(self) -> list[bytes]:
        return sorted(self.entries)

    def _may_mention(self, text: bytes) -> bool:
        """Most launches ask only about untracked files, and this spares them the parsing of a large index."""
        self._searches += 1
        return self._searches > _MOST_SEARCHES or not self._has_names_in_full or text in self._data

    @functools.cached_property
    def _has_names_in_full(self) -> bool:
        is_split = b"link\0" in self._data  # the extension, or by chance a name
        return self._data.startswith((b"DIRC\0\0\0\2", b"DIRC\0\0\0\3")) and not is_split

    def _with_shared(self, own: list[tuple[bytes, Entry]], link: bytes) -> list[tuple[bytes, Entry]]:
        """A split index lists only what differs from a shared one. Its replacements come first, unnamed."""
        shared_id, bitmaps = link[: self._id_bytes], link[self._id_bytes :]
        data = self._read(f"sharedindex.{shared_id.hex()}")
        if not data:
            raise Unreadable("its shared part is missing")
        shared, _ = self._parse(data)
        deleted, replaced = _bitmaps(bitmaps, len(shared)) if bitmaps else ([], [])
        for number, position in enumerate(replaced):
            shared[position] = (shared[position][0], own[number][1])
        gone = set(deleted)
        return [item for position, item in enumerate(shared) if position not in gone] + own[len(replaced) :]


def equals_a_tree(data: bytes) -> bool:
    """Whether an index stages just what a stored tree holds, as it does after a commit or a checkout.

    Its cache of trees says so. Staging anything sets the count of the root, which comes first, to -1.
    """
    for id_bytes in (20, 32):
        with contextlib.suppress(struct.error, ValueError, IndexError, Unreadable):
            trees = _parse(data, id_bytes)[1].get(b"TREE", b"")
            return trees.startswith(b"\0") and trees[1:2].isdigit()
    return False


def _parse(data: bytes, id_bytes: int) -> tuple[list[tuple[bytes, Entry]], dict[bytes, bytes]]:
    """The entries, and the extensions that we read."""
    signature, version, count = struct.unpack_from(">4sII", data)
    if signature != b"DIRC":
        raise ValueError("not an index")
    if version not in (2, 3, 4):
        raise Unreadable(f"its version, {version}, is unknown")
    if count > _MAX_ENTRIES:
        raise Unreadable("it is too large")
    fixed = struct.Struct(f">24xI8xI{id_bytes}sH")
    listed, position, name, name_bytes_left = [], 12, b"", MAX_INDEX_BYTES
    for _ in range(count):
        start = position
        mode, size, object_id, flags = fixed.unpack_from(data, start)
        position += fixed.size
        if flags & _EXTENDED:
            flags |= int.from_bytes(data[position : position + 2]) << 16
            position += 2
        kept = b""
        if version == 4:
            dropped, position = _varint(data, position)
            kept = name[: max(len(name) - dropped, 0)]
        end = data.index(b"\0", position, position + _MAX_NAME_BYTES)
        name = kept + data[position:end]
        name_bytes_left -= len(name)
        if name_bytes_left < 0:
            raise Unreadable("it is too large")
        listed.append((name, Entry(mode, size, object_id, flags)))
        position = end + 1 if version == 4 else start + (end - start + 8) // 8 * 8
    return listed, _extensions(data, position, len(data) - id_bytes)


def _extensions(data: bytes, position: int, end: int) -> dict[bytes, bytes]:
    found = {}
    while position < end:
        signature, size = struct.unpack_from(">4sI", data, position)
        position += 8 + size
        if signature in (b"link", b"TREE"):
            found[signature] = data[position - size : position]
        elif signature != b"sdir" and not signature[:1].isupper():  # a capital marks what may be passed over
            raise Unreadable("it is damaged, or has an unknown extension")
    if position != end:
        raise ValueError("cut short")
    return found


def _varint(data: bytes, position: int) -> tuple[int, int]:
    value = -1
    for length, byte in enumerate(data[position : position + 4], 1):
        value = (value + 1) << 7 | byte & 0x7F
        if byte < 0x80:
            return value, position + length
    raise ValueError("overlong number")


def _bitmaps(data: bytes, bits: int) -> Iterator[list[int]]:
    """The positions that are set in each of two bitmaps, which are compressed by the method EWAH."""
    start = 0
    for _ in range(2):
        (count,) = struct.unpack_from(">4xI", data, start)
        yield list(_set_bits(struct.unpack_from(f">{count}Q", data, start + 8), bits))
        start += 12 + 8 * count


def _set_bits(words: tuple[int, ...], bits: int) -> Iterator[int]:
    """A marker word stands for a run of like words, and says how many literal words follow it."""
    at, position = 0, 0
    while at < len(words):
        is_set, run, literals = words[at] & 1, (words[at] >> 1 & 0xFFFFFFFF) * 64, words[at] >> 33
        if position + run + 64 * literals > bits + 64:
            raise ValueError("more bits than entries")
        if is_set:
            yield from range(position, position + run)
        position += run
        for word in words[at + 1 : at + 1 + literals]:
            yield from (position + bit for bit in range(64) if word >> bit & 1)
            position += 64
        at += 1 + literals


def holds_content(object_id: bytes, path: str) -> bool:
    """An agent can put a secret's name in the index, but not its hash without having read it."""
    import hashlib

    if not os.path.isfile(path):
        return False
    try:
        content = read_whole(path, _MAX_HASHED_BYTES)
    except Unreadable:
        return False
    algorithm = "sha256" if len(object_id) == 32 else "sha1"
    # git may have given the file CRLF endings on its way out.
    forms = {content, content.replace(b"\r\n", b"\n")}
    return any(hashlib.new(algorithm, b"blob %d\0%s" % (len(f), f)).digest() == object_id for f in forms)
