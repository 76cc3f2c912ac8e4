"""A live run's record: what it is, how far it has got, and what operators want of it.

Each slot has one purpose, so that nobody needs a lock. A stop writes its slot and then reads the status;
a launch writes the status and then reads those slots. Whichever comes second sees the other.
"""

import contextlib
import os
import time
from typing import Any

import msgspec
from msgspec import Struct

from agent_run._policy.lifecycle.model import Cause, Drain, Lifecycle, Stop, Usage
from agent_run._policy.lifecycle.state_machine import WAITING
from agent_run._policy.policy import HeldToken
from agent_run._policy.remembering import remembering_the_last
from agent_run._sandbox.system.processes import ProcessId, Tree
from agent_run._state import slots
from agent_run._state.history.events import RunView, timestamp
from agent_run._state.live import amendments
from agent_run._state.live.amendments import Amendment, ProxyNote, Question

SLOT_BYTES = 4096
_FORMAT_VERSION = 1


class Hook(Struct, frozen=True):
    """--on-stop."""

    words: tuple[str, ...]
    writable: tuple[str, ...]  # by the run, and so kept out of the hook's environment
    secrets: tuple[str, ...]  # the variables whose values are kept out of the log


class Identity(Struct, frozen=True, kw_only=True):
    """It is written once, and holds no environment value. When it is read, amendments add their grants."""

    version: int = _FORMAT_VERSION
    id: str
    name: str | None
    agent: str
    tenant: str | None
    command: tuple[str, ...]
    grants: tuple[str, ...]
    workspace: str
    isolation: str
    detached: bool
    sandbox: bool
    started: str
    supervisor: ProcessId
    ancestors: tuple[str, ...] = ()  # of a sub-agent, its parent first
    held_token: HeldToken | None = None
    hook: Hook | None = None
    life: str = ""  # another for each resume
    for_run: str | None = None  # of a follow-up, the run that left it
    is_deferred: bool = False  # that follow-up is from its outbox
    outer_agents: tuple[str, ...] = ()
    amendments_version: int = 0  # of the file that holds them. Only a run with a proxy has one
    budgets: tuple[str, ...] = ()
    obeys_standing_budgets: bool = False  # an older release's supervisor does not
    logged: bool = False

    @property
    def agents(self) -> tuple[str, ...]:
        return (self.agent, *self.outer_agents)

    @property
    def family(self) -> str:
        """Its own id, or that of its highest ancestor."""
        return self.ancestors[-1] if self.ancestors else self.id

    @property
    def label(self) -> str:
        return f"{self.name} ({self.id})" if self.name else self.id


class Status(Struct, frozen=True):
    """Written by the supervisor alone."""

    lifecycle: Lifecycle
    tree: Tree = Tree()
    usage: Usage = Usage()  # of the attempts that are over
    scratch: str | None = None  # the attempt's private directories, if they are on the host
    has_ledger: bool = False


class PauseNote(Struct, frozen=True):
    actor: str
    code: str  # operator, job-control or parent


class Record(Struct, frozen=True):
    identity: Identity
    status: Status
    stop: Stop | None = None
    kill: Stop | None = None
    switch: Stop | None = None
    drain: Drain | None = None
    pause: PauseNote | None = None
    is_damaged: bool = False  # only its intact intents were read, and the rest is from a copy
    spent: dict[str, float] = {}  # from a file of its own, where someone has looked
    amendments: tuple[Amendment, ...] = ()
    note: ProxyNote = ProxyNote()  # of the attempt that is under way

    @property
    def stops(self) -> list[Stop]:
        """Strongest first."""
        return [stop for stop in (self.kill, self.stop, self.switch) if stop]

    def is_killed_and_gone(self) -> bool:
        return bool(self.kill or self.switch) and self.status.tree.is_gone()

    @property
    def is_stopping(self) -> bool:
        return bool(self.stops or self.status.lifecycle.cause)

    @property
    def refused(self) -> list[str]:
        return [pattern for amendment in self.amendments for pattern in amendment.refused]

    def open_questions(self) -> list[Question]:
        """A paused proxy still lists those that have been answered."""
        if self.is_stopping or not self.note.questions:
            return []
        from agent_run._policy.widening import is_answered

        grants, refused = self.identity.grants, self.refused
        return [one for one in self.note.questions if not is_answered(grants, refused, one.host, one.port)]


_SLOT_TYPES: dict[str, Any] = {
    "status": Status,
    "stop": Stop,
    "kill": Stop,
    "switch": Stop,
    "drain": Drain,
    "pause": PauseNote,
}
INTENTS = ("stop", "kill", "switch", "drain")
_SLOT_INDEXES = {name: index for index, name in enumerate(_SLOT_TYPES)}
_IDENTITY_OFFSET = SLOT_BYTES * len(_SLOT_TYPES)


def initial_content(identity: Identity, status: Status) -> bytes:
    lines = [slots.encode(status if name == "status" else None, SLOT_BYTES) for name in _SLOT_TYPES]
    return b"".join(lines) + msgspec.json.encode(identity) + b"\n"


def write_slot(descriptor: int, name: str, value: object) -> None:
    slots.write(descriptor, _SLOT_INDEXES[name], SLOT_BYTES, value)


def read_record(descriptor: int) -> Record:
    return slots.read_steadily(lambda: _parse(content_of(descriptor)))


def content_of(descriptor: int) -> bytes:
    return os.pread(descriptor, os.fstat(descriptor).st_size, 0)


def _slot(data: bytes, name: str) -> Any:
    start = _SLOT_INDEXES[name] * SLOT_BYTES
    return slots.decode(data[start : start + SLOT_BYTES], SLOT_BYTES, _SLOT_TYPES[name])


def identity_in(data: bytes) -> Identity:
    try:
        return msgspec.json.decode(data[_IDENTITY_OFFSET:], type=Identity)
    except (ValueError, msgspec.DecodeError, RecursionError):
        raise slots.Damaged from None


@remembering_the_last  # a sandbox reads its record before each command
def _parse(data: bytes) -> Record:
    values = {name: _slot(data, name) for name in _SLOT_TYPES}
    if values["status"] is None:
        raise slots.Damaged
    return Record(identity_in(data), **values)


def amended(record: Record, path: str) -> Record:
    """With what is in its file of amendments, if it has one."""
    if record.identity.amendments_version != amendments.FORMAT_VERSION:
        return record
    (found, note), proxy = amendments.read(path), record.status.tree.proxy
    grants = dict.fromkeys([*record.identity.grants, *(grant for one in found for grant in one.grants)])
    return msgspec.structs.replace(
        record,
        identity=msgspec.structs.replace(record.identity, grants=tuple(grants)),
        amendments=found,
        note=note if note and proxy and note.pid == proxy.pid else ProxyNote(),
    )


def with_kills_in(backup: int, record: Record) -> Record:
    """Root writes a kill into the backup when the record's own file system hangs."""
    for name in ("kill", "switch"):
        if getattr(record, name) is None and os.pread(backup, 1, _SLOT_INDEXES[name] * SLOT_BYTES).strip():
            with contextlib.suppress(slots.Damaged):
                record = msgspec.structs.replace(record, **{name: _slot(content_of(backup), name)})
    return record


def salvage(data: bytes, copy: Record) -> Record:
    """The copy, with whichever of the operators' slots are still whole in the damaged data."""
    intact = {}
    for name in (*INTENTS, "pause"):
        with contextlib.suppress(slots.Damaged):
            intact[name] = _slot(data, name)
    return msgspec.structs.replace(copy, is_damaged=True, **intact)


def view_of(record: Record) -> RunView:
    """Reads what operators asked for too, so that it is true even while the supervisor is wedged."""
    identity, lifecycle = record.identity, record.status.lifecycle
    view = RunView(
        **{name: getattr(identity, name) for name in Identity.__struct_fields__ if name in _VIEW_FIELDS},
        state="running",
        attempt=max(1, lifecycle.attempt),
        supervisor_pid=identity.supervisor.pid,
        cgroup=record.status.tree.cgroup_path,
        exit_code=lifecycle.exit_code,
        spent=record.spent,
        parent=identity.ancestors[0] if identity.ancestors else None,
        token=identity.held_token.lineage[-1] if identity.held_token else None,
    )
    if lifecycle.phase == "ended" and lifecycle.cause:
        return ended_view(view, lifecycle.cause, record.status.usage)
    if record.is_stopping:
        deadlines = [stop.kill_at or 0.0 for stop in record.stops]
        remaining = min(deadlines + [lifecycle.kill_at or 0.0] * bool(lifecycle.cause)) - time.monotonic()
        if remaining > 0:
            return msgspec.structs.replace(view, state="grace", grace_remaining=round(remaining, 1))
        return msgspec.structs.replace(view, state="stop-requested")
    if record.pause:
        return msgspec.structs.replace(view, state="paused")
    return msgspec.structs.replace(view, state=lifecycle.phase) if lifecycle.phase in WAITING else view


_VIEW_FIELDS = frozenset(RunView.__struct_fields__)


def ended_view(view: RunView, cause: Cause, usage: Usage | None) -> RunView:
    return msgspec.structs.replace(
        view,
        state="ended",
        cgroup=None,
        outcome=cause.outcome,
        reason=cause.reason,
        exit_status=cause.exit_status,
        ended=timestamp(),
        usage=usage,
    )
