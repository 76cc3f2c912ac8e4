"""What the judge asks of the host's files. Any of these calls may hang, so the supervisor makes none."""

import os
import stat
import struct

from agent_run._policy.tracing.access import Kind
from agent_run._sandbox.posix.wire import closing

_KINDS: dict[int, Kind] = {
    stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "link", stat.S_IFSOCK: "socket",
    stat.S_IFCHR: "device",
}  # fmt: skip
_MODES = {"read": os.R_OK, "exec": os.X_OK, "write": os.W_OK, "change": os.W_OK}
_ELF_64, _PT_INTERP = b"\x7fELF\x02", 3
_HEAD_BYTES = 4096


class HostFiles:
    """It remembers each answer until it is told to forget."""

    def __init__(self, began: float) -> None:
        self._began = began
        self._found: dict[str, os.stat_result | None] = {}

    def forget(self) -> None:
        self._found.clear()

    def _status(self, path: str) -> os.stat_result | None:
        if path not in self._found:
            try:
                self._found[path] = os.lstat(path)
            except OSError:
                self._found[path] = None
        return self._found[path]

    def kind(self, path: str) -> Kind | None:
        status = self._status(path)
        return _KINDS.get(stat.S_IFMT(status.st_mode), "other") if status else None

    def target(self, path: str) -> str | None:
        try:
            return os.readlink(path) if self.kind(path) == "link" else None
        except OSError:
            return None

    def real(self, path: str) -> str:
        return os.path.realpath(path)

    def permits(self, path: str, need: str) -> bool:
        status = self._status(path)
        if status is None or need == "see" or (need == "change" and status.st_uid == os.geteuid()):
            return status is not None
        return os.access(path, _MODES[need])

    def takes_root(self, path: str, need: str) -> bool:
        status = self._status(path)
        if os.geteuid() != 0 or status is None or need == "see" or (need == "change" and status.st_uid == 0):
            return False
        shift = 6 if status.st_uid == 0 else 3 if status.st_gid in (os.getegid(), *os.getgroups()) else 0
        return not status.st_mode >> shift & _MODES[need]

    def is_untouched(self, folder: str) -> bool:
        if (status := self._status(folder)) is None:
            return False
        # A file's times lag the clock by a tick, or by two seconds where they are whole ones.
        return status.st_ctime + (0.02 if status.st_ctime % 1 else 2) < self._began

    def interpreter(self, path: str) -> str | None:
        """The program that the kernel loads to execute this one."""
        if self.kind(path) != "file":
            return None
        try:
            with closing([os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)]) as (file,):
                head = os.pread(file, _HEAD_BYTES, 0)
                found = _loader(file, head) if head.startswith(_ELF_64) else _after_shebang(head)
        except (OSError, OverflowError, struct.error):
            return None
        return os.fsdecode(found.partition(b"\0")[0]) or None


def _after_shebang(head: bytes) -> bytes:
    words = head[2:].partition(b"\n")[0].split()
    return words[0] if head.startswith(b"#!") and words else b""


def _loader(file: int, head: bytes) -> bytes:
    start, size, count = struct.unpack_from("=32xQ14xHH", head)
    for index in range(count):
        kind, offset = struct.unpack_from("=I4xQ", head, start + index * size)
        if kind == _PT_INTERP:
            return os.pread(file, _HEAD_BYTES, offset)
    return b""
