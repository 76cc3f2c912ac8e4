"""When a run with a snapshot ended. That tells its changes from those that a person makes afterwards.

Each life of the run has a file of fixed slots, so a mark can be made on a full disk, and takes no lock.
"""

import contextlib
import os
import time
from collections.abc import Iterable
from typing import Literal

import msgspec
from msgspec import Struct

from agent_run._sandbox.posix.polling import wait_until
from agent_run._state import slots
from agent_run.errors import Error

# alive: the standby last saw a process. stopped: whoever ended it from outside saw none left.
# finished: none is left, and the run's git settings have been merged back.
Mark = Literal["alive", "stopped", "finished"]
_MARKS: tuple[Mark, ...] = ("alive", "stopped", "finished")
_SLOT_BYTES, _FORMAT = 64, 1
_RECENT_SECONDS = 5.0
_LONGEST_CLOCK_TICK_SECONDS = 0.02


class _Header(Struct, frozen=True):
    format: int
    secrets: tuple[bytes, ...] = ()  # paths whose contents are never to be shown
    outside: tuple[bytes, ...] = ()  # repositories that the run can change, and the snapshot does not cover
    was_too_large: bool = False  # so it went on without a snapshot


def _encoded(paths: Iterable[str]) -> tuple[bytes, ...]:
    return tuple(map(os.fsencode, paths))


class EndMarks:
    def __init__(self, path: str) -> None:
        self.path = path

    def create(self, secrets: Iterable[str], outside: Iterable[str], *, was_too_large: bool) -> None:
        os.makedirs(os.path.dirname(self.path), 0o700, exist_ok=True)
        now = time.time()
        header = _Header(_FORMAT, _encoded(secrets), _encoded(outside), was_too_large)
        marks = [slots.encode(now if name == "alive" else None, _SLOT_BYTES) for name in _MARKS]
        slots.create(self.path, b"".join(marks) + msgspec.json.encode(header))

    def secrets(self) -> list[str]:
        return list(map(os.fsdecode, self._header().secrets))

    def outside(self) -> list[str]:
        return list(map(os.fsdecode, self._header().outside))

    def was_too_large(self) -> bool:
        return self._header().was_too_large

    def _header(self) -> _Header:
        try:
            with open(self.path, "rb") as file:
                header = msgspec.json.decode(file.read()[len(_MARKS) * _SLOT_BYTES :], type=_Header)
        except (FileNotFoundError, ValueError, msgspec.DecodeError, RecursionError):  # as after a power cut
            return _Header(_FORMAT)
        if header.format > _FORMAT:
            raise Error("this run was recorded by a newer agent-run. Upgrade this one")
        return header

    def get(self, name: Mark) -> float | None:
        with contextlib.suppress(OSError, slots.Damaged), slots.opened(self.path, os.O_RDONLY) as file:
            start = _MARKS.index(name) * _SLOT_BYTES
            return slots.decode(os.pread(file, _SLOT_BYTES, start), _SLOT_BYTES, float)
        return None

    def set(self, name: Mark, when: float | None) -> None:
        """A mark that cannot be made only leaves more changes in doubt."""
        with contextlib.suppress(OSError), slots.opened(self.path, os.O_WRONLY) as file:
            slots.write(file, _MARKS.index(name), _SLOT_BYTES, when)

    def mark(self, name: Mark, when: float | None = None) -> None:
        """The first one stands. Once this returns, any change to a file gets a later time."""
        if self.get(name) is None:
            self.set(name, when := when or time.time())
            self._wait_for_file_clock(when)

    def is_recent(self, name: Mark) -> bool:
        return 0 <= time.time() - (self.get(name) or 0) < _RECENT_SECONDS

    def seen_ending_at(self) -> float | None:
        return min(filter(None, (self.get("stopped"), self.get("finished"))), default=None)

    def ended_at(self) -> float | None:
        """If nobody saw the run end, this is the last time that it was seen alive."""
        return self.seen_ending_at() or self.get("alive")

    def _wait_for_file_clock(self, when: float) -> None:
        """Files get their times from a clock that lags by up to one tick."""

        def has_passed() -> bool:
            os.utime(self.path)
            return os.stat(self.path).st_ctime > when

        with contextlib.suppress(OSError):
            wait_until(has_passed, time.monotonic() + _LONGEST_CLOCK_TICK_SECONDS, 0.0005)
