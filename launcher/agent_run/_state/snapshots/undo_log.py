"""An owner's undos. Each is two snapshots, `undo-N.before` and `undo-N.after`.

While one is under way, a file beside them says which it is, and which path is half done.
"""

import contextlib
import json
import re
import time
from collections.abc import Iterator, Mapping

import msgspec

from agent_run._state import slots
from agent_run._state.snapshots.records import VERSION, Records, Snapshot, overwrite

Pair = tuple[Snapshot, Snapshot]


def numbers_of(records: Records, owner: str) -> list[int]:
    found = (re.fullmatch(r"undo-([0-9]+)\.after", label) for label in records.labels(owner))
    return sorted(int(match[1]) for match in found if match)


def pair_of(records: Records, owner: str, number: int) -> Pair | None:
    before, after = (records.get(owner, f"undo-{number}.{side}") for side in ("before", "after"))
    return (before, after) if before and after else None


class UndoLog:
    def __init__(self, records: Records, before: Snapshot) -> None:
        """For an undo that goes back to `before`."""
        self._records, self._before = records, before
        self._path = f"{records.directory_of(before.owner)}/.undoing-{before.label}"
        self._number, self._half_done = 0, list[str]()
        self._open_changes = 0
        unreadable = (OSError, ValueError, msgspec.ValidationError, RecursionError)
        with contextlib.suppress(*unreadable), open(self._path) as file:
            self._number, self._half_done = msgspec.convert(json.load(file), tuple[int, list[str]])
        if self._number != max(numbers_of(records, before.owner), default=0):
            self._number = 0  # another has been done since, so a new one starts

    def unfinished(self) -> Pair | None:
        return pair_of(self._records, self._before.owner, self._number)

    def start_another(self) -> None:
        """The unfinished undo then keeps its own record."""
        self._number = 0

    def half_done(self) -> list[str]:
        return self._half_done

    def begin(self, replaced: Mapping[str, bytes], result: Mapping[str, bytes]) -> int:
        owner, scope = self._before.owner, self._before.scope
        self._number = self._number or max(numbers_of(self._records, owner), default=0) + 1
        self._write()
        for side, tops in (("before", replaced), ("after", result)):
            label, hex_tops = f"undo-{self._number}.{side}", {root: ref.hex() for root, ref in tops.items()}
            self._records.add(Snapshot(VERSION, owner, label, time.time(), scope, hex_tops), replace=True)
        return self._number

    @contextlib.contextmanager
    def changing(self, path: str) -> Iterator[None]:
        self._half_done = [*self._half_done, path]
        with contextlib.suppress(OSError):
            self._write()
        self._open_changes += 1
        yield
        self._open_changes -= 1
        self._half_done = [one for one in self._half_done if one != path]
        with contextlib.suppress(OSError):
            self._write()

    def finish(self) -> None:
        """After a step that failed halfway, as on a full disk, the undo stays unfinished."""
        if not self._open_changes:
            slots.remove(self._path)

    def _write(self) -> None:
        overwrite(self._path, json.dumps([self._number, self._half_done]).encode())
