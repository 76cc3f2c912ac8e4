"""The SQLite file: its schema, events, and the runs that they are about."""

import contextlib
import itertools
import os
import sqlite3
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import msgspec

from agent_run._state import slots
from agent_run._state.history.events import Entry, HistoryDamaged, HistoryUnavailable, RunView, closing_key
from agent_run.errors import Error

T = TypeVar("T")

# The statements that lead to each version from the one before.
_MIGRATIONS = (
    (
        """CREATE TABLE events (
            seq INTEGER PRIMARY KEY AUTOINCREMENT,
            key TEXT NOT NULL UNIQUE,
            time TEXT NOT NULL,
            type TEXT NOT NULL,
            run TEXT,
            body TEXT NOT NULL
        )""",
        "CREATE INDEX events_by_run ON events (run)",
        "CREATE TABLE runs (id TEXT PRIMARY KEY, name TEXT, started TEXT NOT NULL, ended TEXT, "
        "body TEXT NOT NULL)",
        "CREATE INDEX runs_by_name ON runs (name, started) WHERE name IS NOT NULL",
    ),
    (
        "CREATE TABLE recipes (run TEXT PRIMARY KEY, body TEXT NOT NULL, dismissed INTEGER) WITHOUT ROWID",
        "CREATE TABLE checkpoints (run TEXT PRIMARY KEY, body BLOB NOT NULL)",
        """CREATE TABLE effects (
            seq INTEGER PRIMARY KEY,
            id TEXT NOT NULL UNIQUE,
            run TEXT NOT NULL,
            kind TEXT NOT NULL,
            key TEXT NOT NULL,
            state TEXT NOT NULL,
            body TEXT NOT NULL
        )""",
        "CREATE INDEX effects_by_key ON effects (run, kind, key)",
        "CREATE INDEX effects_by_state ON effects (state, kind)",
        "CREATE TABLE breakers (tenant TEXT, name TEXT, body TEXT NOT NULL, PRIMARY KEY (tenant, name))",
    ),
)
SCHEMA_VERSION = len(_MIGRATIONS)
# Not json_extract, which SQLite can be built without. Inside a JSON string, quotes are escaped.
_WAS_SWITCHED_OFF = """instr(body, '"outcome":"toggle-killed"')"""
# These only save time, and every release keeps them up. So they need no new version, which would shut out
# the live runs of an older one.
_INDEXES = (
    f"CREATE INDEX IF NOT EXISTS runs_switched_off ON runs (id) WHERE {_WAS_SWITCHED_OFF}",
    "CREATE INDEX IF NOT EXISTS flips ON events (seq) WHERE type = 'sandbox-toggled'",
)
# A process that finds no other one connected reads the whole write-ahead log, so that is kept short.
_CHECKPOINT_PAGES = 256
_EVENT_KEYS = {"time", "type", "run", "code", "reason"}
# SQLite checks its pages, but not the text in them. Damage to a row or to the schema begins like this.
_SIGNS_OF_DAMAGE = ("Could not decode", "no such ", "unsupported file format")


class Database:
    def __init__(self, path: str, timeout: float) -> None:
        self._path = path
        try:
            if not os.path.exists(path):
                _create(path)
            self._connection = sqlite3.connect(path, timeout=timeout, isolation_level=None)
        except (sqlite3.Error, OSError) as error:
            raise self._failure(error) from None
        ((version,),) = self.execute("PRAGMA user_version")
        if version > SCHEMA_VERSION:
            raise Error(f"{path} was written by a newer agent-run. Upgrade this one")
        if version < 1:
            raise self._failure(sqlite3.DatabaseError("file is not a history database"))
        if version < SCHEMA_VERSION:
            with self.transaction():
                for statement in _statements_from(self.execute("PRAGMA user_version")[0][0]):
                    self.execute(statement)
        self.execute("PRAGMA synchronous = NORMAL")
        self.execute(f"PRAGMA wal_autocheckpoint = {_CHECKPOINT_PAGES}")

    def close(self) -> None:
        self._connection.close()

    def execute(self, statement: str, *values: object) -> list[Any]:
        try:
            return self._connection.execute(statement, values).fetchall()
        except sqlite3.Error as error:
            raise self._failure(error) from None
        except UnicodeDecodeError:  # SQLite's own message quotes the damage
            raise self._failure(sqlite3.DatabaseError("its schema is not text")) from None

    def decode(self, body: str, kind: type[T]) -> T:
        """A row's JSON."""
        try:
            return msgspec.json.decode(body, type=kind)
        except (msgspec.DecodeError, TypeError, UnicodeDecodeError, RecursionError) as error:
            raise self._failure(sqlite3.DatabaseError(f"a row cannot be read: {error}")) from None

    def _failure(self, error: Exception) -> Error:
        # The subclasses of DatabaseError are otherwise locks, full disks and the like.
        if type(error) is sqlite3.DatabaseError or str(error).startswith(_SIGNS_OF_DAMAGE):
            problem = str(error).partition(" with text ")[0]
            return HistoryDamaged(f"the history in {self._path} is damaged ({problem}). Run: agent-ctl gc")
        return HistoryUnavailable(f"the history in {self._path} is unavailable ({error})")

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        self.execute("BEGIN IMMEDIATE")
        try:
            yield
            self.execute("COMMIT")
        finally:
            with contextlib.suppress(sqlite3.Error):
                self._connection.rollback()

    @contextlib.contextmanager
    def durable_transaction(self) -> Iterator[None]:
        """It survives a power cut once it is over."""
        self.execute("PRAGMA synchronous = FULL")
        self.execute("PRAGMA fullfsync = ON")  # for macOS
        try:
            with self.transaction():
                yield
        finally:
            self.execute("PRAGMA synchronous = NORMAL")

    def insert(self, entry: Entry) -> None:
        event, view = entry.event, entry.view
        closing = closing_key(entry.run_id, entry.life) if entry.run_id else None
        if self.execute("SELECT 1 FROM events WHERE key = ? OR key = ?", entry.key, closing):
            return
        values = (entry.key, event["time"], event["type"], event["run"], _encode(event))
        self.execute("INSERT INTO events (key, time, type, run, body) VALUES (?, ?, ?, ?, ?)", *values)
        if view:
            row = (view.id, view.name, view.started, view.ended, _encode(view))
            self.execute("INSERT OR REPLACE INTO runs VALUES (?, ?, ?, ?, ?)", *row)
        if entry.stored_policy:
            self.execute("INSERT OR REPLACE INTO recipes VALUES (?, ?, 0)", entry.run_id, entry.stored_policy)

    def has_entry(self, key: str) -> bool:
        return bool(self.execute("SELECT 1 FROM events WHERE key = ?", key))

    def stored_policy(self, run_id: str) -> str | None:
        rows = self.execute("SELECT body FROM recipes WHERE run = ?", run_id)
        return rows[0][0] if rows else None

    def dismiss(self, run_id: str) -> None:
        """A person has stopped it after it ended: `on --resume` passes it over, and its outbox ends."""
        self.execute("UPDATE recipes SET dismissed = 1 WHERE run = ?", run_id)

    def is_dismissed(self, run_id: str) -> bool:
        return bool(self.execute("SELECT 1 FROM recipes WHERE run = ? AND dismissed", run_id))

    def events(
        self, *, run: str | None = None, types: Sequence[str] = (), since: str = "", after: int = 0
    ) -> Iterator[dict[str, Any]]:
        """In pages, so that a slow reader holds no transaction open."""
        query = "SELECT seq, body FROM events WHERE seq > ? AND time >= ?"
        query += " AND run = ?" if run else ""
        query += f" AND type IN ({', '.join('?' * len(types))})" if types else ""
        query += (
            " AND type = 'sandbox-toggled'" if list(types) == ["sandbox-toggled"] else ""
        )  # for its index
        values = (since, *([run] if run else []), *types)
        while rows := self.execute(f"{query} ORDER BY seq LIMIT 500", after, *values):
            for seq, body in rows:
                if not (event := self.decode(body, dict)).keys() >= _EVENT_KEYS:
                    raise self._failure(sqlite3.DatabaseError(f"event {seq} is not whole"))
                yield {"seq": seq, **event}
            after = rows[-1][0]

    def ended_runs(self) -> Iterator[RunView]:
        """Oldest first. Only their ids are held in memory, and a slow reader holds no transaction open."""
        order = self.execute("SELECT id FROM runs WHERE ended IS NOT NULL ORDER BY started")
        for start in range(0, len(order), 500):
            ids = [run_id for (run_id,) in order[start : start + 500]]
            is_listed = f"id IN ({', '.join('?' * len(ids))})"
            yield from self._runs(f"{is_listed} AND ended IS NOT NULL ORDER BY started", *ids)

    def next_ended_runs(self, before: str, after_id: str, count: int) -> list[RunView]:
        """A page of them, by id."""
        return self._runs(f"id > ? AND ended < ? ORDER BY id LIMIT {count:d}", after_id, before)

    def latest_ended_runs(self, count: int) -> list[RunView]:
        return self._runs(f"ended IS NOT NULL ORDER BY rowid DESC LIMIT {count:d}")

    def runs_holding(self, texts: Sequence[str]) -> Iterator[RunView]:
        """Newest first, those whose JSON holds each text. Case counts only outside ASCII."""
        query = "SELECT rowid, body FROM runs WHERE rowid < ?" + " AND instr(lower(body), lower(?))" * len(
            texts
        )
        before = 1 << 62
        while rows := self.execute(f"{query} ORDER BY rowid DESC LIMIT 200", before, *texts):
            yield from (self.decode(body, RunView) for _, body in rows)
            before = rows[-1][0]

    def event_counts(self) -> dict[str, int]:
        return dict(self.execute("SELECT type, count(*) FROM events GROUP BY type"))

    def unended_runs(self) -> list[RunView]:
        return self._runs("ended IS NULL")

    def runs_that_could_go_on(self, references: Sequence[str]) -> list[RunView]:
        """Ended runs that `on` could resume, or whose outbox it could send. References narrow the search."""
        marks = ", ".join("?" * len(references))
        is_named = f"(id IN ({marks}) OR name IN ({marks}))" if references else "1"
        is_dismissed = "EXISTS (SELECT 1 FROM recipes WHERE run = runs.id AND dismissed)"
        has_outbox = "id IN (SELECT run FROM effects WHERE state = 'held' AND kind = 'deferred')"
        # Asked one at a time, each has an index.
        kinds = (_WAS_SWITCHED_OFF, f"""instr(body, '"outcome":"exited"') AND {has_outbox}""")
        conditions = (f"{is_named} AND {kind} AND NOT {is_dismissed}" for kind in kinds)
        found = [view for one in conditions for view in self._runs(one, *references, *references)]
        return sorted(found, key=lambda view: view.started)

    def last_seq(self) -> int:
        return int(self.execute("SELECT coalesce(max(seq), 0) FROM events")[0][0])

    def runs_with_prefix(self, prefix: str) -> list[RunView]:
        """Two at most: enough to tell whether the prefix is unique."""
        return self._runs("id >= ? AND id < ? LIMIT 2", prefix, prefix + "~")

    def latest_run_named(self, name: str) -> RunView | None:
        return next(iter(self._runs("name = ? ORDER BY started DESC LIMIT 1", name)), None)

    def _runs(self, condition: str, *values: str) -> list[RunView]:
        rows = self.execute(f"SELECT body FROM runs WHERE {condition}", *values)
        return [self.decode(body, RunView) for (body,) in rows]

    def forget(self, run_ids: Sequence[str]) -> None:
        """For inside a transaction."""
        for table in ("events", "recipes", "checkpoints", "effects", "runs"):
            for run_id in run_ids:
                self.execute(f"DELETE FROM {table} WHERE {'id' if table == 'runs' else 'run'} = ?", run_id)

    def forget_other_events(self, time: str) -> None:
        """Delete the events about no run from before then."""
        # To resume a run takes the flips of the switch since it started.
        is_needed = "type = 'sandbox-toggled' AND time >= (SELECT coalesce(min(started), '~') FROM runs)"
        self.execute(f"DELETE FROM events WHERE run IS NULL AND time < ? AND NOT ({is_needed})", time)

    def add_missing_indexes(self) -> None:
        for statement in _INDEXES:
            self.execute(statement)

    def check_pages(self) -> None:
        ((verdict,),) = self.execute("PRAGMA quick_check(1)")
        if verdict != "ok":
            raise self._failure(sqlite3.DatabaseError(verdict))

    def check_rows(self) -> None:
        for _ in itertools.chain(self.events(), self.runs_holding(())):
            pass


def _statements_from(version: int) -> list[str]:
    statements = [one for step in _MIGRATIONS[version:] for one in step]
    return [*statements, f"PRAGMA user_version = {SCHEMA_VERSION}"]


def _encode(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _create(path: str) -> None:
    """Built aside and linked into place, so that racing launches all find it whole."""
    with slots.drafting(path) as draft, contextlib.closing(sqlite3.connect(draft)) as connection:
        schema = ";".join([*_statements_from(0), *_INDEXES])
        connection.executescript(f"BEGIN; {schema}; COMMIT; PRAGMA journal_mode = WAL;")
