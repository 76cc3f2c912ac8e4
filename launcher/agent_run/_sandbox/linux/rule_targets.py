"""Landlock accepts a rule on any file, but on some file systems the rule then grants nothing.

A rule belongs to an inode. 9p makes a new inode for a path whenever nothing holds it open, and overlayfs does
so for a hard link, so those are held. A file system that is stacked on another, such as Docker Desktop's,
can fail however a rule is made, so what was granted is opened once more after confinement.
"""

from __future__ import annotations

import itertools
import os
import resource
import stat

from agent_run.errors import Unenforceable

# These keep one inode for each file.
_PLAIN = frozenset((
    "bcachefs", "btrfs", "devpts", "devtmpfs", "erofs", "ext2", "ext3", "ext4", "f2fs", "mqueue", "nfs",
    "nfs4", "proc", "ramfs", "squashfs", "sysfs", "tmpfs", "xfs", "zfs",
))  # fmt: skip
_FIXES_FOR_STACKED = {
    "fakeowner": "That is a bind mount of Docker Desktop's. Use a named volume, or copy the files into the "
    "container",
    "ecryptfs": "Move the files out of the encrypted directory",
}
_OTHER_FIX = "Move the files to a local file system, such as ext4"
_ENTRIES_SEARCHED = 64

# Until init exits, and shared by its layers. A command's process closes them before it reaches its gate.
_held: dict[tuple[str, int, int], int] = {}


class RuleTargets:
    """The files and directories that one layer has rules for."""

    def __init__(self) -> None:
        self._table: str | None = None
        self._stacked: list[tuple[str, str]] | None = None
        self._file_systems: dict[int, str] = {}  # by device
        self._samples: dict[str, str] = {}  # the paths to try, and what to say if each fails
        self._ruled: dict[str, tuple[str, int]] = {}  # for each of those, the path and inode with the rule
        self._kinds_sampled: set[object] = set()

    def keeps_rule(self, status: os.stat_result) -> bool:
        """Whether a rule on this file lasts though nothing holds the file open."""
        file_system = self._file_system(status.st_dev)
        is_hard_link = status.st_nlink > 1 and not stat.S_ISDIR(status.st_mode)
        return file_system in _PLAIN or (file_system == "overlay" and not is_hard_link)

    def hold(self, path: str, descriptor: int, status: os.stat_result) -> bool:
        """Keep a copy of the descriptor if its rule needs that. False if there is no room for one."""
        key = (path, status.st_dev, status.st_ino)
        if self.keeps_rule(status) or key in _held:
            return True
        if len(_held) >= _file_limit() // 2:  # init needs the rest for the run's calls
            return False
        _held[key] = os.dup(descriptor)
        return True

    def expect_readable(
        self, path: str, status: os.stat_result, *, is_held: bool, is_entry: bool, files: bool, listing: bool
    ) -> None:
        """Of many paths that would fail alike, only the first is tried.

        `files` and `listing` say what must work in a directory. eCryptfs allows the one without the other.
        """
        is_directory, file_system = stat.S_ISDIR(status.st_mode), self._file_system(status.st_dev)
        is_usual = file_system in _PLAIN or file_system == "overlay"
        key = (status.st_dev, is_directory, files, listing, is_held) if is_usual or is_entry else path
        if key in self._kinds_sampled or not (is_directory or stat.S_ISREG(status.st_mode)):
            return
        cause = _cause(file_system) if is_held else _shortage(file_system)
        self._kinds_sampled.add(key)
        if listing or not is_directory:
            self._samples[path], self._ruled[path] = cause, (path, status.st_ino)
        if is_directory and files and not is_usual and (file := _a_file_in(path)):
            self._samples[file], self._ruled[file] = cause, (path, status.st_ino)

    def expect_mounts_beneath(self, tree: str, left_out: tuple[str, ...]) -> None:
        """Only of the kinds that are known to fail: any other may be one that hangs when it is opened."""
        for point, file_system in self._stacked_mounts():
            if point.startswith(f"{tree}/") and not f"{point}/".startswith(left_out):
                for path in filter(None, (point, _a_file_in(point))):
                    self._samples[path] = _cause(file_system)

    def _stacked_mounts(self) -> list[tuple[str, str]]:
        """Found once, since the table grows with the number of trees that are asked about."""
        if self._stacked is None:
            table = self._mount_table()
            self._stacked = [
                (_mount_point(line), name)
                for name in _FIXES_FOR_STACKED
                if f" - {name} " in table
                for line in table.split("\n")
                if f" - {name} " in line
            ]
        return self._stacked

    def readable_now(self) -> list[tuple[str, str]]:
        """The control, for just before confinement: a mode or a server may keep a path closed anyway."""
        return [
            (path, cause)
            for path, cause in self._samples.items()
            if not self._was_replaced(path) and _try_opening(path) is None
        ]

    def _was_replaced(self, sample: str) -> bool:
        """As by an editor, before a sandbox's first command. Then the rule is not at fault."""
        if sample not in self._ruled:
            return False
        path, inode = self._ruled[sample]
        try:
            return os.lstat(path).st_ino != inode
        except OSError:
            return True

    def forget_samples(self) -> None:
        self._samples.clear()

    def _mount_table(self) -> str:
        if self._table is None:
            with open("/proc/self/mountinfo", "rb") as file:
                self._table = os.fsdecode(file.read())
        return self._table

    def _file_system(self, device: int) -> str:
        """Empty for a device that no mount has, such as a btrfs subvolume's."""
        if device not in self._file_systems:
            rest = self._mount_table().partition(f" {os.major(device)}:{os.minor(device)} ")[2]
            self._file_systems[device] = rest.partition(" - ")[2].partition(" ")[0]
        return self._file_systems[device]


def check_still_readable(samples: list[tuple[str, str]]) -> None:
    for path, cause in samples:
        if isinstance(_try_opening(path), PermissionError):
            raise Unenforceable(f"{path} is granted, but Landlock denies it, as {cause}")


def _cause(file_system: str) -> str:
    if file_system in _PLAIN:
        return f"its rule on {file_system} had no effect. Report this, with: agent-ctl doctor --json"
    name = f"its file system, {file_system}" if file_system else "its file system"
    return f"rules have no effect on {name}. {_FIXES_FOR_STACKED.get(file_system, _OTHER_FIX)}"


def _shortage(file_system: str) -> str:
    return (
        f"each rule on {file_system or 'its file system'} takes an open file, and half of the limit of "
        f"{_file_limit()} is used up. Raise `ulimit -Hn`, or move the hidden files out of large directories"
    )


def _file_limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def _mount_point(line: str) -> str:
    first, *rest = line.split(" ")[4].split("\\")
    return first + "".join(chr(int(part[:3], 8)) + part[3:] for part in rest)


def _a_file_in(directory: str) -> str | None:
    try:
        with os.scandir(directory) as entries:
            first = itertools.islice(entries, _ENTRIES_SEARCHED)
            return next((entry.path for entry in first if entry.is_file(follow_symlinks=False)), None)
    except OSError:
        return None


def _try_opening(path: str) -> OSError | None:
    try:
        os.close(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY))
    except OSError as error:
        return error
    return None
