"""For root: other accounts' processes, as /proc shows them. Nothing here touches a file that they name."""

import contextlib
import os
import resource
from collections.abc import Container, Iterator

from msgspec import Struct

from agent_run._sandbox.linux import marker, pinned_file, privileges
from agent_run._sandbox.posix.starting import close_all_but

SEES_EVERY_ACCOUNT = True
LOADED_TO_KILL = ("agent_run._sandbox.linux.cgroups.freezer",)


class Owner(Struct, frozen=True):
    uid: int
    gid: int
    groups: tuple[int, ...]


def is_in_container(pid: int) -> bool:
    with contextlib.suppress(OSError):
        return not os.path.samefile(f"/proc/{pid}/ns/pid", "/proc/self/ns/pid")
    return False


def owner_outside_runs(pid: int) -> Owner | None:
    """None for a process of a run or a container, and for a setuid program."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/status", "rb") as file:
        rows = {name: rest.split() for name, _, rest in (line.partition(b":") for line in file)}
        (uid, *others), gid = set(map(int, rows[b"Uid"])), int(rows[b"Gid"][0])
        if not (others or is_in_container(pid) or marker.is_marked(pid)):
            return Owner(uid, gid, tuple(map(int, rows[b"Groups"])))
    return None


def name_of_descriptor(pid: int, number: str) -> str:
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/{pid}/fd/{number}")
    return ""


def is_out_of_reach(pid: int) -> bool:
    """Whether it lives, and we cannot open its pinned file: it may have a capability that we lack."""
    try:
        os.close(os.open(f"/proc/{pid}/fd/{pinned_file.NUMBER}", os.O_PATH))
    except (FileNotFoundError, ProcessLookupError):
        return False
    except PermissionError:  # which is also the answer for one that is exiting, and has no command line left
        gone = contextlib.suppress(FileNotFoundError, ProcessLookupError)
        with gone, open(f"/proc/{pid}/cmdline", "rb") as file:
            return bool(file.read(1))
    return False


def files_open_in(programs: tuple[str, ...], *, but: Container[int]) -> Iterator[tuple[int, str]]:
    """For each process whose name starts with one of these, the paths that it has open."""
    for pid in (pid for pid in map(int, filter(str.isdigit, os.listdir("/proc"))) if pid not in but):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/comm", errors="replace") as name:
            if name.read().startswith(programs):
                yield from {
                    (pid, name_of_descriptor(pid, number)) for number in os.listdir(f"/proc/{pid}/fd")
                }


def become(owner: Owner, *, keep: int) -> None:
    """For a fork of root's. It is left with nothing of root's but the descriptor to keep."""
    os.setsid()
    os.chdir("/")
    os.environ.clear()
    null = os.open(os.devnull, os.O_RDWR)
    for stream in {0, 1, 2} - {keep}:
        os.dup2(null, stream)
    close_all_but(keep)
    os.umask(0o077)
    _lift_limits()
    if owner.uid != 0:
        os.setgroups(owner.groups)
        os.setresgid(owner.gid, owner.gid, owner.gid)
        os.setresuid(owner.uid, owner.uid, owner.uid)
    privileges.forbid_inspection()


def _lift_limits() -> None:
    """Each run takes descriptors, and a runaway agent may have used up its account's processes."""
    for limit in (resource.RLIMIT_NOFILE, resource.RLIMIT_NPROC):
        resource.setrlimit(limit, (resource.getrlimit(limit)[1],) * 2)
    with contextlib.suppress(OSError, ValueError):  # in a container, root may not
        resource.setrlimit(resource.RLIMIT_NPROC, (resource.RLIM_INFINITY,) * 2)
