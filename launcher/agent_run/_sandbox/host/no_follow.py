"""Reads and writes files where a run may have put a link, a FIFO or a huge file in their place."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator

from agent_run._sandbox.posix.wire import closing
from agent_run._sandbox.system.caller import DIRECTORY_HANDLE

_MAX_BYTES = 1 << 20


@contextlib.contextmanager
def opened_directory(path: str) -> Iterator[int]:
    """Fails if any step of this absolute path is a link."""
    with closing([os.open("/", DIRECTORY_HANDLE)]) as opened:
        for name in filter(None, path.split("/")):
            opened.append(os.open(name, DIRECTORY_HANDLE | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=opened[0]))
            os.close(opened.pop(0))
        yield opened[0]


@contextlib.contextmanager
def opened_file(name: str, access: int, directory: int | None = None) -> Iterator[int]:
    flags = access | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
    with closing([os.open(name, flags, dir_fd=directory)]) as (file,):
        if not stat.S_ISREG(os.fstat(file).st_mode):
            raise OSError(errno.EINVAL, "Not a regular file", name)
        yield file


def read_file(name: str, directory: int | None = None, *, limit: int = _MAX_BYTES) -> bytes:
    with opened_file(name, os.O_RDONLY, directory) as file:
        if (size := os.fstat(file).st_size) > limit:
            raise OSError(errno.EFBIG, os.strerror(errno.EFBIG), name)
        return os.pread(file, size, 0)


def write_new(name: str, content: bytes, directory: int | None = None, *, mode: int = 0o600) -> None:
    with open(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=directory), "wb") as file:
        file.write(content)
