"""What /proc says. The observers share none of the launcher's code."""

import contextlib
import os
import signal
from pathlib import Path
from typing import NamedTuple


class Process(NamedTuple):
    pid: int
    started: int

    def command(self) -> str:
        with contextlib.suppress(OSError):
            return Path(f"/proc/{self.pid}/cmdline").read_text(errors="replace").replace("\0", " ").strip()
        return ""

    def describe(self) -> str:
        """With its state, and where it waits in the kernel."""
        state, place = (stat(self.pid) or [b"gone"])[0].decode(), ""
        with contextlib.suppress(OSError):
            place = Path(f"/proc/{self.pid}/wchan").read_text()
        return f"{self.pid} {state} {place} {self.command()[-100:]}"


def pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def stat(pid: int) -> list[bytes] | None:
    """The fields that follow the name, so that the state is first and the parent second."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
        return file.read(4096).rpartition(b")")[2].split() or None
    return None


def environment(pid: int) -> bytes:
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/environ").read_bytes()
    return b""


def descendants(ancestor: int) -> list[Process]:
    children: dict[int, list[Process]] = {}
    for pid in pids():
        if fields := stat(pid):
            children.setdefault(int(fields[1]), []).append(Process(pid, int(fields[19])))
    found = children.pop(ancestor, [])
    for process in found:
        found += children.pop(process.pid, [])
    return found


def send_signal(process: Process, number: int) -> None:
    """It never reaches a later holder of the pid."""
    with contextlib.suppress(ProcessLookupError, FileNotFoundError):
        descriptor = os.pidfd_open(process.pid)
        try:
            if (fields := stat(process.pid)) and int(fields[19]) == process.started:
                signal.pidfd_send_signal(descriptor, number)
        finally:
            os.close(descriptor)
