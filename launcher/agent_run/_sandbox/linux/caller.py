"""What the launcher needs to know of the process that calls it, and of its machine."""

import contextlib
import os
from collections.abc import Iterator

from agent_run._sandbox.posix import portable

DIRECTORY_HANDLE = os.O_PATH


def machine_id() -> str:
    """Empty if it has none."""
    try:
        descriptor = os.open("/etc/machine-id", os.O_RDONLY | os.O_NONBLOCK)
        with open(descriptor, "rb", buffering=0) as file:
            return os.fsdecode(file.read(4096) or b"").replace("\0", "").strip()
    except OSError:
        return ""


def umask() -> int:
    """os.umask can read it only by changing it, under the feet of other threads."""
    with open("/proc/self/status", "rb", buffering=0) as file:
        if words := file.read(256).partition(b"Umask:")[2].split():
            return int(words[0], 8)
    return 0o077  # gVisor, or Linux before 4.7: the launch must get as far as its refusal


def placement() -> bytes:
    """What, beside its account, a child of this process would inherit of its limits."""
    with open("/proc/self/cgroup", "rb", buffering=0) as file:
        return file.read(4096)


def variable_of_ancestors(name: str) -> str | None:
    """Its value in the nearest ancestor that was started with it, as far up as this process may look."""
    pid, start = os.getppid(), os.fsencode(f"{name}=")
    with contextlib.suppress(OSError, IndexError):
        while pid > 1:
            with open(f"/proc/{pid}/environ", "rb") as file:
                for entry in file.read().split(b"\0"):
                    if entry.startswith(start):
                        return os.fsdecode(entry.removeprefix(start))
            with open(f"/proc/{pid}/stat", "rb") as file:
                pid = int(file.read().rpartition(b")")[2].split()[1])
    return None


def introduction() -> list[int]:
    """The descriptors to send, last, to a process that is to watch this one."""
    return [portable.pidfd_open(os.getpid())]


def watch_caller(pid: int, descriptors: list[int]) -> int:
    """Takes the introduction off the list. Returns a descriptor that is readable once the caller has died."""
    return descriptors.pop()


@contextlib.contextmanager
def reached_through(directory: int) -> Iterator[str]:
    """A short path to an open directory, which needs no way through its ancestors."""
    yield f"/proc/self/fd/{directory}"


def die_with_parent() -> None:
    """Even while stopped."""
    from agent_run._sandbox.linux import privileges

    privileges.on_death_of_parent(9)
