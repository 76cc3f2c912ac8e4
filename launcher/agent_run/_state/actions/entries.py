"""Turns what the lifecycle logs into history entries, the same way for the supervisor and for agent-ctl."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import msgspec

from agent_run._policy.lifecycle.model import ENDINGS, Log
from agent_run._state.history.events import Entry, closing_key, ending_key, event, new_id
from agent_run._state.live.record import Identity, Record, view_of
from agent_run._state.switch import UNREADABLE_ID, Switch


def entries_for(
    logs: Iterable[Log], record: Record, switch: Switch, recipe: str | None = None
) -> list[Entry]:
    """`record` holds the status after these logs."""
    entries = [_entry(log, record, recipe) for log in logs]
    toggles = {entry.event.get("toggle_id") for entry in entries} - {None, UNREADABLE_ID}
    # `off` kills before it logs, so a supervisor may get here first. The flip belongs ahead of its effects.
    flips = [flip.entry() for flip in switch.flips() if flip.toggle_id in toggles] if toggles else []
    return flips + entries


def description(identity: Identity) -> dict[str, Any]:
    return {name: getattr(identity, name) for name in ("name", "agent", "tenant", "command", "grants")}


def _entry(log: Log, record: Record, recipe: str | None) -> Entry:
    identity, fields = record.identity, log.fields
    run_id = identity.id
    if log.type == "launch-refused":
        refusal = event(log.type, None, log.code, log.reason, **fields, **description(identity))
        return Entry(closing_key(run_id), refusal, run_id)
    key, view = new_id() + new_id(), None
    if log.type == "ended":
        key, view = closing_key(run_id, identity.life), view_of(record)
        fields = fields | {"usage": msgspec.structs.asdict(record.status.usage), "spent": record.spent}
    elif log.type == "launched":
        key, view = f"{run_id}:{fields['attempt']}:launched", view_of(record)
        fields = fields | description(identity) | {"isolation": identity.isolation, "cgroup": view.cgroup}
        fields |= {"parent": view.parent, "token": view.token, "for_run": view.for_run}
    elif log.type in ("queued", "resumed"):
        view = view_of(record)
    elif "effect" in fields and log.type in ("parked", "effect-unknown"):
        key = f"{fields['effect']}:{log.type}:{identity.life * (log.type == 'parked')}"
    elif log.type in ENDINGS:
        key = ending_key(run_id, fields["attempt"])
    elif log.type == "stop-requested":
        key = f"{run_id}:stop:{fields.get('mode', log.code)}{identity.life}"
    logged = event(log.type, run_id, log.code, log.reason, **fields)
    return Entry(key, logged, run_id, view, identity.life, recipe if view else None)
