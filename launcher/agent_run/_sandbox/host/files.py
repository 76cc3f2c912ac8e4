"""Looking at files that an agent may have prepared: links are recorded, and reads are bounded."""

from __future__ import annotations

import contextlib
import functools
import os
import stat
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, ClassVar

from agent_run._policy import paths
from agent_run._policy.policy import Link
from agent_run._sandbox.posix.spelling import listed_name
from agent_run.errors import PolicyError

if TYPE_CHECKING:
    from agent_run._policy.facts import Guarded

_MAX_LINKS = 40
MAX_SEARCH_SECONDS = 10


class Budget:
    """Bounds a search, in processor time, so that no tree can keep a supervisor busy."""

    _reasons_to_stop: ClassVar[list[Callable[[], bool]]] = []

    @classmethod
    @contextlib.contextmanager
    def all_spent_when(cls, is_unwanted: Callable[[], bool]) -> Iterator[None]:
        """Cuts short any search in the block, which then fails as one that took too long."""
        cls._reasons_to_stop.append(is_unwanted)
        try:
            yield
        finally:
            cls._reasons_to_stop.remove(is_unwanted)

    def __init__(self, fix: str, seconds: float = MAX_SEARCH_SECONDS) -> None:
        self._fix, self._ends = fix, time.thread_time() + seconds

    def is_spent(self) -> bool:
        return time.thread_time() > self._ends or any(is_so() for is_so in self._reasons_to_stop)

    def check(self) -> None:
        if self.is_spent():
            raise PolicyError(f"searching the workspace took over {MAX_SEARCH_SECONDS} seconds. {self._fix}")


def is_closed(path: str) -> bool:
    """A directory that cannot be searched. If the caller owns it, a run could still open it with chmod."""
    return not os.access(path, os.R_OK | os.X_OK) and os.path.isdir(path)


def trace(path: str) -> tuple[str, tuple[Link, ...]]:
    """The real path of an absolute one, and every symbolic link on the way. It need not exist.

    Each name is spelt as its directory lists it, so two paths to one file are the same text.
    """
    real, links = "/", list[Link]()
    pending = path.split("/")[::-1]
    while pending:
        name = pending.pop()
        if name in ("", "."):
            continue
        step = paths.parent(real) if name == ".." else paths.join(real, listed_name(real, name))
        try:
            target = os.readlink(step)
        except OSError:
            target = None
        if target is None or len(links) == _MAX_LINKS:
            real = step
            continue
        links.append(Link(step, target))
        pending += target.split("/")[::-1]
        if target.startswith("/"):
            real = "/"
    return real, tuple(links)


def guard(path: str, why: str) -> Guarded:
    from agent_run._policy.facts import Guarded  # agent-ctl uses this file too, and does without

    real, links = trace(path)
    return Guarded(real, why, links, as_empty=os.path.isdir(real) and not is_closed(real))


def guard_existing(directory: str, names: tuple[str, ...], why: str) -> list[Guarded]:
    candidates = (paths.join(directory, name.lstrip("/")) for name in names)
    return [guard(path, why) for path in candidates if os.access(path, os.F_OK)]


def read_bytes(path: str, limit: int) -> bytes:
    """Empty unless this is a readable, regular file within the limit."""
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode) or status.st_size > limit:
            return b""
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY), "rb") as file:
            return file.read(status.st_size) or b""
    except (OSError, ValueError):
        return b""


def read_text(path: str) -> str:
    return os.fsdecode(read_bytes(path, 1 << 20)).replace("\0", "")


def entries(directory: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(directory) as found:
            return list(found)
    except OSError:
        return []


def current_directory() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        raise PolicyError("the current directory no longer exists. Change to another one") from None


def absolute(path: str, directory: str) -> str:
    return os.path.join(directory, os.path.expanduser(path))


def real_path(path: str, directory: str) -> str:
    """Where a path leads, as a person typed it in that directory."""
    return trace(absolute(path, directory))[0]


def is_of_kind(kind: int, path: str) -> bool:
    try:
        return stat.S_IFMT(os.stat(path).st_mode) == kind
    except OSError:
        return False


is_socket = functools.partial(is_of_kind, stat.S_IFSOCK)
