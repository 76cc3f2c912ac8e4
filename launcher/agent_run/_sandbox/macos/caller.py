"""What the launcher needs to know of the process that calls it, and of its machine."""

import contextlib
import os
from collections.abc import Iterator

from agent_run._sandbox.macos import libsystem
from agent_run._sandbox.macos.exits import watch_exit
from agent_run._sandbox.posix.wire import closing
from agent_run.errors import Error, describe

DIRECTORY_HANDLE = os.O_RDONLY | os.O_DIRECTORY


def machine_id() -> str:
    """There is no falling back on its name, which changes with the network: the switch would be lost."""
    try:
        return libsystem.gethostuuid().hex()
    except OSError as error:
        raise Error(f"this Mac does not say which it is ({describe(error)}). Try again") from None


def umask() -> int:
    """Read off a new file: os.umask would change it, under the feet of other threads."""
    import tempfile

    path = f"{tempfile.gettempdir()}/agent-run-{os.urandom(8).hex()}"
    with closing([os.open(path, os.O_RDONLY | os.O_CREAT | os.O_EXCL, 0o777)]) as (file,):
        os.unlink(path)
        return ~os.fstat(file).st_mode & 0o777


def placement() -> bytes:
    """There is no cgroup to be moved to."""
    return b""


def variable_of_ancestors(name: str) -> str | None:
    """A run may not read another process's environment."""
    return None


def introduction() -> list[int]:
    """The pid has to do."""
    return []


def watch_caller(pid: int, descriptors: list[int]) -> int:
    return watch_exit(pid)


@contextlib.contextmanager
def reached_through(directory: int) -> Iterator[str]:
    """A short path to an open directory, which needs no way through its ancestors. For this thread only."""
    libsystem.pthread_fchdir_np(directory)
    try:
        yield "."
    finally:
        libsystem.pthread_fchdir_np(-1)


def die_with_parent() -> None:
    """A stopped process in a group of its own gets SIGHUP from the kernel once its parent has gone."""
