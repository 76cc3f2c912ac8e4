"""Naming a process so that the name cannot come to mean another one."""

import contextlib
import functools
import os

from msgspec import Struct

from agent_run._sandbox.linux.process_table import status
from agent_run._sandbox.posix import portable
from agent_run._sandbox.posix.polling import is_readable
from agent_run._sandbox.posix.wire import closing


class ProcessId(Struct, frozen=True):
    pid: int
    started: int  # clock ticks since boot
    boot: str
    namespace: int  # the PID namespace in which `pid` means this process


@functools.cache
def boot_id() -> str:
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()


@functools.cache
def _namespace() -> int:
    return os.stat("/proc/self/ns/pid").st_ino


def identify(pid: int) -> ProcessId:
    """For this process and its unreaped children, whose pids cannot have been reused."""
    found = status(pid)
    if found is None:
        raise ProcessLookupError(f"/proc does not show process {pid}")
    return ProcessId(pid, found.started, boot_id(), _namespace())


def is_stopped(process: ProcessId) -> bool:
    found = None if is_out_of_sight(process) else status(process.pid)
    return found is not None and found.state in "Tt"


def is_out_of_sight(process: ProcessId) -> bool:
    """It may be alive, but in another container, where its pid means something else."""
    return process.boot == boot_id() and process.namespace != _namespace()


def open_pidfd(process: ProcessId) -> int | None:
    """None if it is gone, or out of sight."""
    if (process.boot, process.namespace) != (boot_id(), _namespace()):
        return None
    try:
        descriptor = portable.pidfd_open(process.pid)
    except (ProcessLookupError, FileNotFoundError):
        return None
    except OSError:
        if (found := status(process.pid)) and found.started == process.started:
            raise
        return None  # the pid now belongs to a thread
    # Checked after opening, so the descriptor cannot be for a later holder of the pid.
    found = status(process.pid)
    if found and found.started == process.started:
        return descriptor
    os.close(descriptor)
    return None


def send_signal(process: ProcessId, number: int) -> None:
    if (descriptor := open_pidfd(process)) is not None:
        with closing([descriptor]), contextlib.suppress(ProcessLookupError):
            portable.pidfd_send_signal(descriptor, number)


def wait_for_exit(process: ProcessId, seconds: float) -> bool:
    if (descriptor := open_pidfd(process)) is None:
        return True
    with closing([descriptor]):
        return is_readable(descriptor, seconds)
