"""Naming a process so that the name cannot come to mean another one."""

import contextlib
import os

from msgspec import Struct

from agent_run._sandbox.macos import libsystem
from agent_run._sandbox.macos.exits import watch_exit
from agent_run._sandbox.posix.polling import is_readable
from agent_run._sandbox.posix.wire import closing


class ProcessId(Struct, frozen=True):
    pid: int
    started: int  # microseconds since 1970, so it tells boots apart too


def identify(pid: int) -> ProcessId:
    """For this process and its unreaped children. One that is already on its way out matches nothing."""
    found = libsystem.proc_pidinfo(pid)
    return ProcessId(pid, found.started if found else 0)


def _state(process: ProcessId) -> int:
    try:
        found = libsystem.proc_pidinfo(process.pid)
    except PermissionError:  # the pid has gone to another account
        return libsystem.SZOMB
    return found.state if found and found.started == process.started else libsystem.SZOMB


def is_stopped(process: ProcessId) -> bool:
    return _state(process) == libsystem.SSTOP


def send_signal(process: ProcessId, number: int) -> None:
    """Pids are given out in turn, so one does not change hands between these two calls."""
    if _state(process) != libsystem.SZOMB:
        with contextlib.suppress(ProcessLookupError):
            os.kill(process.pid, number)


def wait_for_exit(process: ProcessId, seconds: float) -> bool:
    with closing([watch_exit(process.pid)]) as (watch,):
        # Checked after watching, so the watch cannot be on a later holder of the pid.
        return _state(process) == libsystem.SZOMB or is_readable(watch, seconds)


def pin_file(name: str) -> int | None:
    """To find a process by a file that it holds takes /proc, so none is pinned, found or borrowed here."""
    return None


def find_pinned(prefix: str, only: object) -> list[tuple[int, str]]:
    return []


def borrow_pinned(pid: int, name: str, others: tuple[int, ...]) -> list[int]:
    return []
