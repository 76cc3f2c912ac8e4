"""Turns what the lifecycle logs into history entries, the same way for the supervisor and for agent-ctl."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import msgspec

from agent_run.control.record import Identity, Record, view_of
from agent_run.control.switch import UNREADABLE_ID, Switch
from agent_run.history.events import Entry, closing_key, ending_key, event, new_id
from agent_run.lifecycle.model import ENDINGS, Log


def entries_for(logs: Iterable[Log], record: Record, switch: Switch) -> list[Entry]:
    """`record` holds the status after these logs."""
    entries = [_entry(log, record) for log in logs]
    toggles = {entry.event.get("toggle_id") for entry in entries} - {None, UNREADABLE_ID}
    # `off` kills before it logs, so a supervisor may get here first. The flip belongs ahead of its effects.
    flips = [flip.entry() for flip in switch.flips() if flip.toggle_id in toggles] if toggles else []
    return flips + entries


def description(identity: Identity) -> dict[str, Any]:
    return {name: getattr(identity, name) for name in ("name", "agent", "tenant", "command", "grants")}


def _entry(log: Log, record: Record) -> Entry:
    identity, fields = record.identity, log.fields
    run_id = identity.id
    if log.type == "launch-refused":
        refusal = event(log.type, None, log.code, log.reason, **fields, **description(identity))
        return Entry(closing_key(run_id), refusal, run_id)
    key, view = new_id() + new_id(), None
    if log.type == "ended":
        key, view = closing_key(run_id), view_of(record)
        fields = fields | {"usage": msgspec.structs.asdict(record.status.usage), "spent": record.spent}
    elif log.type == "launched":
        key, view = f"{run_id}:{fields['attempt']}:launched", view_of(record)
        fields = fields | description(identity) | {"isolation": identity.isolation, "cgroup": view.cgroup}
        fields |= {"parent": view.parent, "token": view.token}
    elif log.type in ENDINGS:
        key = ending_key(run_id, fields["attempt"])
    elif log.type == "stop-requested":
        key = f"{run_id}:stop:{fields.get('mode', log.code)}"
    return Entry(key, event(log.type, run_id, log.code, log.reason, **fields), run_id, view)
