"""A memory file at a fixed descriptor number, by which a process can be found when no path leads to it."""

import contextlib
import fcntl
import os
from collections.abc import Iterable, Iterator, Sequence

from agent_run._sandbox.linux import marker
from agent_run._sandbox.posix import portable, wire

NUMBER = 211  # above what a process has open as a run starts, and below the smallest usual limit


def pin_file(name: str) -> int | None:
    """Returns None if the number cannot be had."""
    with contextlib.suppress(OSError), wire.closing([portable.memfd_create(name)]) as (file,):
        fcntl.flock(file, fcntl.LOCK_EX)  # the kernel notes who took the lock, and so whose file it is
        if (pinned := fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, NUMBER)) == NUMBER:
            return pinned
        os.close(pinned)
    return None


def _name_at(link: str) -> str:
    try:
        return os.readlink(link).removeprefix("/memfd:").removesuffix(" (deleted)")
    except OSError:
        return ""


def find_pinned(prefix: str, only: Iterable[int] | None) -> Iterator[tuple[int, str]]:
    """The pid and the file's name, for each process that seems to have one. It takes one call a process."""
    for pid in filter(str.isdigit, os.listdir("/proc")) if only is None else only:
        if (name := _name_at(f"/proc/{pid}/fd/{NUMBER}")).startswith(prefix):
            yield int(pid), name


def _is_own_file(handle: int) -> bool:
    return os.fstat(handle).st_uid == os.geteuid()


def borrow_pinned(pid: int, name: str, others: Sequence[int]) -> list[int]:
    """Handles on some other descriptors of that process, and then on its pinned file.

    Empty unless the process is this account's, is outside every run, and made the file itself. Otherwise an
    agent could have forged it.
    """
    handles: list[int] = []
    with contextlib.suppress(OSError):
        for number in (*others, NUMBER):
            handles.append(os.open(f"/proc/{pid}/fd/{number}", os.O_PATH))
        with open(f"/proc/{pid}/fdinfo/{NUMBER}") as file:
            is_maker = str(pid) in file.read().partition("FLOCK")[2].split()[:3]
        is_ours = os.stat(f"/proc/{pid}").st_uid == os.geteuid() and not marker.is_marked(pid)
        is_beside_us = os.path.samefile(f"/proc/{pid}/ns/pid", "/proc/self/ns/pid")
        # The name is read last, in case the process has gone on to another file meanwhile.
        names = {_name_at(f"/proc/self/fd/{handles[-1]}"), _name_at(f"/proc/{pid}/fd/{NUMBER}")}
        # Another account could have made the file, and then executed a setuid program.
        if is_maker and is_ours and is_beside_us and names == {name} and _is_own_file(handles[-1]):
            return handles
    with wire.closing(handles):
        return []
