"""What runs did outside themselves: effects, claims and deferred commands. Also checkpoints and breakers.

Only what happens is written. That a `started` effect is unknown follows from its attempt being over, so no
stop has to write anything.
"""

import msgspec
from msgspec import Struct

from agent_run._policy.lifecycle.breaker import Breaker
from agent_run._state.history.database import Database

NOT_STARTED = ("awaiting-approval", "approved")


class Receipt(Struct, frozen=True, kw_only=True):
    effect: str
    action: tuple[str, ...]
    authorised_by: str
    result: str  # done, failed, unknown, or none where there was nothing to run
    residue: str | None
    time: str
    run: str | None = None  # the one that carried it out
    exit_code: int | None = None
    output: str = ""
    spent: dict[str, float] = {}


class Effect(Struct, frozen=True, kw_only=True):
    id: str
    run: str
    attempt: int
    kind: str  # effect, claim or deferred
    name: str
    key: str
    state: str  # awaiting-approval, approved, started, held, dropped, done, failed or unknown
    time: str
    tier: int | None = None
    detail: str | None = None
    command: tuple[str, ...] = ()  # its counter-action, its release, or itself
    residue: str | None = None  # what the agent says its counter-action leaves
    result: object = None
    note: str | None = None  # why it is in this state, where that was not the agent's doing
    approved_by: str | None = None
    receipt: Receipt | None = None
    by_rule: bool = False  # the proxy recorded it, so the agent has no say in its result

    @property
    def title(self) -> str:
        return f"{self.kind} {self.name} ({self.id})"

    @property
    def has_bad_receipt(self) -> bool:
        """Its command was run for it, and failed or was interrupted."""
        return self.receipt is not None and self.receipt.result in ("failed", "unknown")


class Ledger:
    """Write inside `database.durable_transaction()`."""

    def __init__(self, database: Database) -> None:
        self.database = database

    def put(self, effect: Effect) -> None:
        row = (effect.id, effect.run, effect.kind, effect.key, effect.state)
        self.database.execute(
            "INSERT INTO effects (id, run, kind, key, state, body) VALUES (?, ?, ?, ?, ?, ?) "
            "ON CONFLICT (id) DO UPDATE SET state = excluded.state, body = excluded.body",
            *row,
            msgspec.json.encode(effect).decode(),
        )

    def commit(self, *effects: Effect) -> None:
        """Write these in a transaction of their own."""
        with self.database.durable_transaction():
            for effect in effects:
                self.put(effect)

    def withdraw_outbox(self, run_id: str, why: str) -> None:
        with self.database.durable_transaction():
            for effect in self._where("run = ? AND kind = 'deferred' AND state = 'held'", run_id):
                self.put(msgspec.structs.replace(effect, state="failed", note=f"it never started, as {why}"))

    def _where(self, condition: str, *values: object) -> list[Effect]:
        rows = self.database.execute(f"SELECT body FROM effects WHERE {condition} ORDER BY seq", *values)
        return [self.database.decode(body, Effect) for (body,) in rows]

    def get(self, effect_id: str) -> Effect | None:
        return next(iter(self._where("id = ?", effect_id)), None)

    def with_prefix(self, prefix: str) -> list[Effect]:
        return self._where("id >= ? AND id < ?", prefix, prefix + "~")

    def of_run(self, run_id: str) -> list[Effect]:
        return self._where("run = ?", run_id)

    def open_in(self, run_id: str) -> list[Effect]:
        return self._where("run = ? AND state NOT IN ('done', 'failed', 'dropped')", run_id)

    def in_state(self, state: str) -> list[Effect]:
        return self._where("state = ?", state)

    def latest(self, run_id: str, kind: str, key: str) -> Effect | None:
        newest = "SELECT max(seq) FROM effects WHERE run = ? AND kind = ? AND key = ?"
        return next(iter(self._where(f"seq = ({newest})", run_id, kind, key)), None)

    def count(self, run_id: str, kind: str, state: str | None = None) -> int:
        query = "SELECT count(*) FROM effects WHERE run = ? AND kind = ? AND state = coalesce(?, state)"
        return int(self.database.execute(query, run_id, kind, state)[0][0])

    def save_checkpoint(self, run_id: str, state: bytes) -> None:
        self.database.execute("INSERT OR REPLACE INTO checkpoints VALUES (?, ?)", run_id, state)

    def checkpoint(self, run_id: str) -> bytes | None:
        rows = self.database.execute("SELECT body FROM checkpoints WHERE run = ?", run_id)
        return rows[0][0] if rows else None

    def breaker(self, tenant: str | None, name: str) -> Breaker:
        query = "SELECT body FROM breakers WHERE tenant = ? AND name = ?"
        rows = self.database.execute(query, tenant or "", name)
        return self.database.decode(rows[0][0], Breaker) if rows else Breaker()

    def set_breaker(self, tenant: str | None, name: str, breaker: Breaker) -> None:
        self.database.execute("DELETE FROM breakers WHERE tenant = ? AND name = ?", tenant or "", name)
        if breaker.failures:
            body = msgspec.json.encode(breaker).decode()
            self.database.execute("INSERT INTO breakers VALUES (?, ?, ?)", tenant or "", name, body)

    def check(self) -> None:
        """Raises HistoryDamaged unless every row can be read."""
        for (run_id,) in self.database.execute("SELECT DISTINCT run FROM effects"):
            self.of_run(run_id)
        self.tripped_breakers()

    def tripped_breakers(self) -> list[tuple[str | None, str, Breaker]]:
        rows = self.database.execute("SELECT tenant, name, body FROM breakers")
        found = [(who or None, name, self.database.decode(body, Breaker)) for who, name, body in rows]
        return [row for row in found if row[2].retry_at is not None]
