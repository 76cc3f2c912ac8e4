"""The arguments of a waiting call, and the files that they name."""

from __future__ import annotations

import errno
import os
import struct
import time
from collections.abc import Callable

from agent_run._sandbox.linux import libc
from agent_run._sandbox.linux.seccomp import Notification

TYPE_CHECKING = False
if TYPE_CHECKING:
    from agent_run._sandbox.landlock.broker.path_view import PathView

MAX_SOCKET_PATH_BYTES = 107
_PATH_MAX = 4096
_OWN_DESCRIPTORS = (b"/proc/self/fd/", b"/proc/thread-self/fd/", b"/dev/fd/")
_STREAMS = {b"/dev/stdin": b"/dev/fd/0", b"/dev/stdout": b"/dev/fd/1", b"/dev/stderr": b"/dev/fd/2"}


class Denied(Exception):
    """Init is to refuse the call, and have that logged."""


class Later(Exception):
    """The call cannot be answered yet, and its caller would wait. Init is to try again."""


def failure(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def name_of(descriptor: int) -> str:
    """Leads to exactly the file that the descriptor is for, even if that is a link."""
    return f"/proc/self/fd/{descriptor}"


class Call:
    """Whatever it opens stays open until `close`."""

    def __init__(self, name: str, notification: Notification) -> None:
        self.name, self.notification, self.arguments = name, notification, notification.arguments
        self.since = time.monotonic()
        self.view: PathView | None = None  # with --private-tmp, which `start_of` and `resolve` then obey
        self._opened: list[int] = []
        self._process: int | None = None

    def hold(self, descriptor: int) -> int:
        self._opened.append(descriptor)
        return descriptor

    def close(self) -> None:
        self._process = None
        while self._opened:
            os.close(self._opened.pop())

    def integer(self, index: int) -> int:
        return self.notification.integer(index)

    def read(self, index: int, size: int) -> bytes:
        data = self._read_up_to(index, size) if size else b""
        if len(data) < size:
            raise failure(errno.EFAULT)
        return data

    def text(self, index: int) -> bytes:
        text, end, _ = self._read_up_to(index, _PATH_MAX).partition(b"\0")
        if not end:
            raise failure(errno.ENAMETOOLONG if len(text) == _PATH_MAX else errno.EFAULT)
        return text

    def addresses(self, index: int, limit: int) -> list[int]:
        """An array that ends with a null pointer, as exec takes."""
        size = _PATH_MAX
        while self.arguments[index]:
            data = self._read_up_to(index, size)
            if 0 in (found := struct.unpack_from(f"{len(data) // 8}Q", data)):
                return list(found[: found.index(0)])
            if len(data) < size or len(found) >= limit:
                raise failure(errno.EFAULT if len(data) < size else errno.E2BIG)
            size *= 8
        return []

    def write(self, index: int, data: bytes) -> None:
        memory = self._open("mem", os.O_WRONLY)
        try:
            written = os.pwrite(memory, data, self.arguments[index])
        except (OSError, OverflowError):
            written = 0
        if written < len(data):
            raise failure(errno.EFAULT)

    def _read_up_to(self, index: int, size: int) -> bytes:
        memory = self._open("mem", os.O_RDONLY)
        try:
            return os.pread(memory, size, self.arguments[index])
        except (OSError, OverflowError):
            raise failure(errno.EFAULT) from None

    def _open(self, name: str, flags: int) -> int:
        if self._process is None:
            process = self.hold(os.open(f"/proc/{self.notification.thread}", os.O_PATH))
            self.notification.check_waiting()
            self._process = process
        return self.hold(os.open(name, flags, dir_fd=self._process))

    def field(self, file: str, key: bytes) -> bytes:
        """From the caller's `status`, or from one of its `fdinfo` files. Empty if there is none."""
        text = b"\n" + os.read(self._open(file, os.O_RDONLY), 4096)
        os.close(self._opened.pop())  # one call may ask about thousands
        return text.partition(b"\n" + key + b":")[2].partition(b"\n")[0].strip()

    def descriptors(self) -> list[int]:
        return [int(name) for name in os.listdir(self._open("fd", os.O_RDONLY | os.O_DIRECTORY))]

    def umask(self) -> int:
        return int(self.field("status", b"Umask"), 8)

    def file(self, descriptor: int) -> int:
        """Our own handle on one of the caller's files."""
        try:
            return self._open("cwd" if descriptor == libc.AT_FDCWD else f"fd/{descriptor}", os.O_PATH)
        except FileNotFoundError:
            raise failure(errno.EBADF) from None

    def start_of(self, directory: int, path: bytes, *, follow: bool = False) -> tuple[int, bytes]:
        """Where to begin, and what to look up from there, to find what the caller would."""
        place = self.view and self.view.locate(self.notification.thread, directory, path, follow=follow)
        if place and place.is_displaced:
            folder, _, name = (path := place.real).rpartition(b"/")
            if place.is_plain and name and len(path) > MAX_SOCKET_PATH_BYTES:  # it may be for `bind`
                return self.hold(libc.open_path(os.fsdecode(folder or b"/"))), name
        path = _STREAMS.get(path, path)
        for prefix in _OWN_DESCRIPTORS:
            number, _, rest = path.removeprefix(prefix).partition(b"/")
            if path.startswith(prefix) and number.isdigit():
                return self.file(int(number)), rest.lstrip(b"/")
        return (libc.AT_FDCWD if path.startswith(b"/") else self.file(directory)), path

    def resolve(self, directory: int, path: bytes, *, follow: bool = True) -> int:
        if not path:
            raise failure(errno.ENOENT)
        start, rest = self.start_of(directory, path, follow=follow)
        return self.hold(libc.open_path_for_another(rest, start, follow=follow)) if rest else start


class Umask:
    """The caller's, for the length of a `with` block."""

    def __init__(self, call: Call) -> None:
        self._call = call

    def __enter__(self) -> None:
        self._ours = os.umask(self._call.umask())

    def __exit__(self, *_: object) -> None:
        os.umask(self._ours)


Handler = Callable[[Call], None]
