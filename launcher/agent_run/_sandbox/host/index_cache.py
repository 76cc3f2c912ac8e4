"""Keeps the index of each large tree in the state directory, where no run can reach it.

It only saves time. A file that is missing, damaged or of another format means a full search.
"""

import binascii
import contextlib
import os
import sys

import msgspec

from agent_run._policy import paths
from agent_run._sandbox.host.tree_index import RULES, Index

_PREFIX = "search-v1-"
_FEWEST_DIRECTORIES, _FEWEST_ENTRIES = 50, 2000  # a smaller tree is read about as fast as its index
_MOST_FILES = 64
_CHECKSUM_BYTES = 4
# On others, such as FAT, FUSE and network shares, a directory can change and keep its change time.
_KEEP_CHANGE_TIMES = ("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs", "tmpfs", "overlay")


class IndexCache:
    def __init__(self, directory: str, tree: str, skipped: frozenset[bytes]) -> None:
        self._directory, self._tree = directory, tree
        self._key = b"\0".join([os.fsencode(tree), RULES, *sorted(skipped)])
        self._path = f"{directory}/{_PREFIX}{binascii.crc32(self._key):08x}"

    def load(self) -> Index | None:
        try:
            with open(self._path, "rb") as file:
                checksum, content = file.read(_CHECKSUM_BYTES), file.read()
            if checksum != _checksum(content):
                return None
            key, index = msgspec.msgpack.decode(content, type=tuple[bytes, Index])
        except (OSError, msgspec.DecodeError):
            return None
        if key != self._key:
            return None
        for point in map(os.fsencode, _unreliable_mounts(self._tree)):
            for position, directory in enumerate(index.directories):
                if (directory + b"/").startswith(point):
                    index.change_times[position] = 0
        return index

    def save(self, index: Index, entries_read: int = 0) -> None:
        if len(index.directories) < _FEWEST_DIRECTORIES and entries_read < _FEWEST_ENTRIES:
            return
        content = msgspec.msgpack.encode((self._key, index))
        draft = f"{self._path}.{os.urandom(6).hex()}"
        try:
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.write(_checksum(content) + content)
            # Renaming over a file would make ext4 write the new one to the disk at once.
            try:
                os.unlink(self._path)
            except FileNotFoundError:
                self._remove_the_oldest()
            os.rename(draft, self._path)
        except OSError:
            with contextlib.suppress(OSError):
                os.unlink(draft)

    def _remove_the_oldest(self) -> None:
        with os.scandir(self._directory) as listing:
            files = [entry for entry in listing if entry.name.startswith(_PREFIX)]
        for entry in sorted(files, key=lambda entry: entry.stat().st_mtime_ns)[:-_MOST_FILES]:
            os.unlink(entry)


def _checksum(content: bytes) -> bytes:
    return binascii.crc32(content).to_bytes(_CHECKSUM_BYTES)


def _unreliable_mounts(tree: str) -> list[str]:
    """Those that hold the tree or lie in it, each with a slash at its end."""
    if sys.platform == "linux":
        from agent_run._sandbox.linux.mount_table import read_mount_table

        kinds = {mount.point: mount.filesystem for mount in read_mount_table()}
        holder = max((point for point in kinds if paths.within(tree, point)), key=len, default="/")
        points = {holder, *(point for point in kinds if paths.within(point, tree))}
        return [paths.join(point, "") for point in points if kinds.get(point) not in _KEEP_CHANGE_TIMES]
    # macOS mounts every other disk and share there.
    return ["/Volumes/"] if tree == "/" or paths.within(tree, "/Volumes") else []
