"""A run's output: two files of bounded size, so that the newest is always kept."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from typing import Literal

import msgspec

from agent_run._sandbox.posix.wire import closing
from agent_run._state import slots

SEGMENT_BYTES = 5 << 20
_FOLLOW_SECONDS = 0.05
_SIZE_BYTES = 96


def segments(path: str) -> tuple[str, str]:
    """Older first."""
    return f"{path}.1", path


class TerminalSize(msgspec.Struct, frozen=True):
    """It is kept beside the log of a run that has a terminal, so that the output can be drawn again."""

    rows: int
    columns: int
    version: Literal[1] = 1


class OutputLog:
    def __init__(self, path: str) -> None:
        self._path = path
        self._descriptor = self._create()
        self._size = self._earlier = os.fstat(self._descriptor).st_size  # a resumed run adds to its log
        self._dropped = 0

    def _create(self) -> int:
        return os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)

    def write(self, data: bytes) -> None:
        """Never fails: a full disk must not take the supervisor down."""
        try:
            if self._size + len(data) > SEGMENT_BYTES:
                self._rotate()
            if self._dropped:
                note = f"\nagent-run: {self._dropped} bytes of output could not be written here\n"
                self._size += os.write(self._descriptor, note.encode())
                self._dropped = 0
            written = os.write(self._descriptor, data)
        except OSError:
            written = 0
        self._size += written
        self._dropped += len(data) - written

    def note_size(self, rows: int, columns: int) -> None:
        with (
            contextlib.suppress(OSError),
            slots.opened(f"{self._path}.size", os.O_WRONLY | os.O_CREAT) as file,
        ):
            slots.write(file, 0, _SIZE_BYTES, TerminalSize(rows, columns))

    def _rotate(self) -> None:
        older = segments(self._path)[0]
        if os.path.exists(self._path):
            slots.remove(older)  # renaming over it would make ext4 write every segment to the disk
        with contextlib.suppress(FileNotFoundError):
            os.rename(self._path, older)
        full, self._descriptor, self._size = self._descriptor, self._create(), 0
        os.close(full)

    def close(self) -> None:
        os.close(self._descriptor)

    def discard(self) -> None:
        self.close()
        if not self._earlier:
            remove(self._path)


def remove(path: str) -> None:
    slots.remove(*segments(path), f"{path}.size")


def terminal_size(path: str) -> TerminalSize | None:
    with contextlib.suppress(OSError, slots.Damaged), slots.opened(f"{path}.size", os.O_RDONLY) as file:
        return slots.decode(os.read(file, _SIZE_BYTES), _SIZE_BYTES, TerminalSize)
    return None


def read_on(path: str, cursor: str, size: int, *, backlog: int | None = None) -> tuple[bytes, str]:
    """For a reader that holds nothing open: the next bytes, and the cursor to give next time.

    With no cursor, or one that the log has outrun, it starts at the oldest byte, or `backlog` from the end.
    """
    with closing(_open_segments(path)) as files:
        places = [(str(status.st_ino), status.st_size) for status in map(os.fstat, files)]
        total, before = sum(length for _, length in places), 0
        start = 0 if backlog is None else max(0, total - backlog)
        name, _, offset = cursor.partition(":")
        for inode, length in places:
            if inode == name and offset.isdecimal() and int(offset) <= length:
                start = before + int(offset)
            before += length
        for file, (inode, length) in zip(files, places, strict=True):
            if start < length or file == files[-1]:
                data = os.pread(file, size, start)
                return data, f"{inode}:{start + len(data)}"
            start -= length
    return b"", cursor


def read(path: str, is_still_running: Callable[[], bool]) -> Iterator[bytes]:
    """What is there, then what comes, for as long as the run lasts."""
    offsets: dict[int, int] = {}  # by inode, which a rotation keeps
    held: list[int] = []  # keeps those inode numbers from being used again
    try:
        while True:
            is_last_pass = not is_still_running()
            earlier, held = held, _open_segments(path)
            offsets = {(inode := os.fstat(file).st_ino): offsets.get(inode, 0) for file in held}
            for descriptor in earlier:
                os.close(descriptor)
            for descriptor in held:
                inode = os.fstat(descriptor).st_ino
                while chunk := os.pread(descriptor, 1 << 16, offsets[inode]):
                    offsets[inode] += len(chunk)
                    yield chunk
            if is_last_pass:
                return
            time.sleep(_FOLLOW_SECONDS)
    finally:
        for descriptor in held:
            os.close(descriptor)


def _open_segments(path: str) -> list[int]:
    """Older first. The newer is opened first, so that a rotation in between cannot skip one."""
    opened: list[int] = []
    for segment in reversed(segments(path)):
        with contextlib.suppress(FileNotFoundError):
            opened.insert(0, os.open(segment, os.O_RDONLY))
    return opened


def tail(path: str, size: int) -> bytes:
    data = b""
    for segment in reversed(segments(path)):
        with contextlib.suppress(FileNotFoundError), open(segment, "rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - (size - len(data))))
            data = file.read(size - len(data)) + data
    return data
