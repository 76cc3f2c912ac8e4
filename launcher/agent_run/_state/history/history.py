"""Writing to history without depending on it.

What the database will not take waits in a spool directory, and the next writer or reader moves it in. What
cannot be spooled either is reported in full.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import msgspec

from agent_run._sandbox.host import files
from agent_run._state import slots
from agent_run._state.history.events import Entry, HistoryDamaged, HistoryUnavailable, new_id
from agent_run.errors import Error, describe

if TYPE_CHECKING:
    from agent_run._state.history.database import Database

TIMEOUT_SECONDS = 1.0
# After a failure the database is left alone for this long, so that one stop waits for it only once.
_RETRY_SECONDS = 3.0
_FAILURES = (OSError, Error)


class History:
    def __init__(self, directory: str, report: Callable[[str], None]) -> None:
        self.path = f"{directory}/history.db"
        self.problem: str | None = None
        self._spool = f"{directory}/spool"
        self._report = report
        self._database: Database | None = None
        self._inode: int | None = None
        self._retry_at = 0.0
        self._reported: set[str] = set()

    def report_to(self, report: Callable[[str], None]) -> None:
        self._report, self._reported, self.problem = report, set(), None

    def open(self) -> Database:
        """Opens it anew if `gc` has put another file in its place."""
        # Imported late: a launch does it while the sandbox is being built, and a stop after the kill.
        from agent_run._state.history.database import Database

        if self._database is None or self._inode != _inode(self.path):
            self._database = Database(self.path, TIMEOUT_SECONDS)
            self._inode = _inode(self.path)
        return self._database

    def close(self) -> None:
        if self._database:
            self._database.close()
        self._database = None

    def warm_up(self) -> None:
        """Open the database ahead of need. Any trouble shows again at the first write."""
        with contextlib.suppress(*_FAILURES):
            self.open()

    def append(self, entries: Sequence[Entry]) -> None:
        if not entries:
            return
        if time.monotonic() >= self._retry_at:
            try:
                self._insert(entries)
                return
            except _FAILURES as error:
                self.problem = describe(error)
                self._retry_at = time.monotonic() + _RETRY_SECONDS
        try:
            slots.create(f"{self._spool}/{time.time_ns():020d}-{new_id()}.json", msgspec.json.encode(entries))
            self.report(f"events wait in {self._spool}, as {self.problem}")
        except OSError as error:
            self.report(f"events cannot be spooled ({error.strerror}), and {self.problem}")
            for entry in entries:
                self.report(f"not logged: {msgspec.json.encode(entry.event).decode()}")

    def for_reading(self) -> Database:
        database = self.open()
        if self._spooled():
            try:
                self._insert(())
            except HistoryUnavailable as error:
                self.report(f"some events still wait in {self._spool}, as {error}")
        return database

    def set_aside_if_damaged(self, is_in_use: Callable[[], bool] = lambda: False) -> str | None:
        """Returns where the damaged file now is. The next write starts a new one.

        One with sound pages stays while it is in use: a run that lost its ledger would repeat its effects.
        """
        from agent_run._state.history.ledger import Ledger

        with contextlib.suppress(HistoryDamaged):
            (database := self.open()).check_pages()
            try:
                database.check_rows()
                Ledger(database).check()
            except HistoryDamaged:
                if not is_in_use():
                    raise
                self.report(f"{self.path} has a damaged row. Run agent-ctl gc again once no run is live")
            return None
        kept = f"{self.path}.damaged-{new_id()}"
        for suffix in ("-wal", "-shm", ""):
            with contextlib.suppress(FileNotFoundError):
                os.rename(self.path + suffix, kept + suffix)
        self._retry_at = 0.0
        return kept

    def _insert(self, entries: Sequence[Entry]) -> None:
        database = self.open()
        with database.transaction():
            spooled = self._spooled()
            for entry in (*(entry for path in spooled for entry in self._read_spool(path)), *entries):
                database.insert(entry)
        slots.remove(*spooled)

    def _spooled(self) -> list[str]:
        return sorted(entry.path for entry in files.entries(self._spool) if entry.name.endswith(".json"))

    def _read_spool(self, path: str) -> list[Entry]:
        try:
            with open(path, "rb") as file:
                return msgspec.json.decode(file.read(), type=list[Entry])
        except FileNotFoundError:
            return []  # someone else has just moved it in
        except (ValueError, msgspec.DecodeError, RecursionError):
            os.rename(path, f"{path}.damaged")
            self.report(f"spooled events are damaged, and were set aside as {path}.damaged")
            return []

    def report(self, text: str) -> None:
        """Tell whoever is there, once."""
        if text not in self._reported:
            self._reported.add(text)
            self._report(text)


def _inode(path: str) -> int | None:
    try:
        return os.stat(path).st_ino
    except FileNotFoundError:
        return None
