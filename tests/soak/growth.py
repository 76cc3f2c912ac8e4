"""Whether the processes that last from trial to trial, such as workers, gather memory or descriptors."""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

from soak import proc

_WINDOW = 4  # a process is judged by the least of this many samples, since any one may catch it at work
_MOST_KIB = 4096  # SQLite's cache alone may fill to 2,000 KiB
_MOST_DESCRIPTORS = 2


class Size(NamedTuple):
    kib: int
    descriptors: int


class Growth:
    def __init__(self) -> None:
        self._samples: dict[proc.Process, list[Size]] = {}
        self._commands: dict[proc.Process, str] = {}

    def sample(self) -> None:
        for process in proc.descendants(os.getpid()):
            with contextlib.suppress(OSError, IndexError):  # it has gone
                status = Path(f"/proc/{process.pid}/status").read_text()
                kib = sum(int(status.partition(row)[2].split()[0]) for row in ("RssAnon:", "VmSwap:"))
                size = Size(kib, _count_descriptors(process.pid))
                self._samples.setdefault(process, []).append(size)
                self._commands[process] = process.command()

    def leaks(self) -> list[str]:
        found = []
        for command, grown in self._growth():
            if grown.kib > _MOST_KIB:
                found.append(f"memory: {grown.kib} KiB more in {command}")
            if grown.descriptors > _MOST_DESCRIPTORS:
                found.append(f"descriptors: {grown.descriptors} more in {command}")
        return found

    def of_workers(self) -> list[int]:
        """In KiB, for each that lived long enough to be judged."""
        return [grown.kib for command, grown in self._growth() if "worker.main" in command]

    def _growth(self) -> list[tuple[str, Size]]:
        """The first window is for warming up, so the second is compared with the last."""
        found = []
        for process, samples in self._samples.items():
            if len(samples) >= 3 * _WINDOW:
                early, late = _least(samples[_WINDOW : 2 * _WINDOW]), _least(samples[-_WINDOW:])
                grown = Size(late.kib - early.kib, late.descriptors - early.descriptors)
                found.append((self._commands[process], grown))
        return found


def _least(samples: list[Size]) -> Size:
    return Size(*map(min, zip(*samples, strict=True)))


def _count_descriptors(pid: int) -> int:
    try:
        return len(os.listdir(f"/proc/{pid}/fd"))
    except PermissionError:  # only root can list those of a process that cannot be dumped
        return os.stat(f"/proc/{pid}/fd").st_size
