"""What a job must put right in a tree before it ends. If it is killed, the next job does that."""

import contextlib
import json
import os

import msgspec
from msgspec import Struct

from agent_run._sandbox.host.files import entries
from agent_run._sandbox.host.no_follow import write_new
from agent_run._state import slots

_UNREADABLE = (OSError, ValueError, msgspec.ValidationError, RecursionError)


class Note(Struct, frozen=True):
    """A mode to put back or, with none, a draft to remove."""

    path: str
    mode_now: int | None = None
    mode_before: int = 0
    inode: int = 0


class Notes:
    def __init__(self, directory: str) -> None:
        self._directory, self._count = directory, 0

    def add(self, note: Note) -> int:
        self._count += 1
        with contextlib.suppress(OSError):  # a full disk must not stop the undo that would free it
            if not os.path.isdir(self._directory):
                for directory in (os.path.dirname(self._directory), self._directory):
                    os.makedirs(directory, 0o700, exist_ok=True)
            write_new(f"{self._directory}/{self._count}", json.dumps(msgspec.to_builtins(note)).encode())
        return self._count

    def remove(self, number: int) -> None:
        slots.remove(f"{self._directory}/{number}")

    def left(self) -> list[tuple[int, Note]]:
        """The latest first, which puts what a directory holds before the directory."""
        found = {}
        for one in entries(self._directory):
            with contextlib.suppress(*_UNREADABLE), open(one.path) as file:
                found[int(one.name)] = msgspec.convert(json.load(file), Note)
        return sorted(found.items(), reverse=True)
