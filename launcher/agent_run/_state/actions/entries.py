"""Turns what the lifecycle logs into history entries, the same way for the supervisor and for agent-ctl."""

from collections.abc import Iterable
from typing import Any

import msgspec

from agent_run._policy.lifecycle.model import ENDINGS, Log
from agent_run._state.history.events import Entry, RunView, closing_key, ending_key, event, new_id
from agent_run._state.live.record import Identity, Record, view_of
from agent_run._state.store import Store
from agent_run._state.switch import UNREADABLE_ID, Switch
from agent_run._text import storable
from agent_run.errors import describe

_MOST_NAMED = 200


def entries_for(
    logs: Iterable[Log], record: Record, switch: Switch, stored_policy: str | None = None
) -> list[Entry]:
    """`record` holds the status after these logs."""
    entries = [_entry(log, record, stored_policy) for log in logs]
    toggles = {entry.event.get("toggle_id") for entry in entries} - {None, UNREADABLE_ID}
    # `off` kills before it logs, so a supervisor may get here first. The flip belongs ahead of its effects.
    flips = [flip.entry() for flip in switch.flips() if flip.toggle_id in toggles] if toggles else []
    return flips + entries


def refusal(code: str | None, reason: str, **fields: Any) -> dict[str, Any]:
    return event("launch-refused", None, code, storable(reason), **fields)


def description(identity: Identity | RunView) -> dict[str, Any]:
    return {name: getattr(identity, name) for name in ("name", "agent", "tenant", "command", "grants")}


def _entry(log: Log, record: Record, stored_policy: str | None) -> Entry:
    identity, fields = record.identity, log.fields
    run_id, about = identity.id, description(identity)
    if log.type == "launch-refused":
        return Entry(closing_key(run_id), refusal(log.code, log.reason, **fields, **about), run_id)
    key, view = new_id(12), None
    if log.type == "ended":
        key, view = closing_key(run_id, identity.life), view_of(record)
        fields = fields | {"usage": msgspec.structs.asdict(record.status.usage), "spent": record.spent}
    elif log.type == "launched":
        key, view = f"{run_id}:{fields['attempt']}:launched", view_of(record)
        fields = fields | about | {"isolation": identity.isolation, "cgroup": view.cgroup}
        fields |= {"parent": view.parent, "token": view.token, "for_run": view.for_run}
    elif log.type in ("queued", "resumed"):
        view = view_of(record)
    elif "effect" in fields and log.type in ("parked", "effect-unknown"):
        key = f"{fields['effect']}:{log.type}:{identity.life * (log.type == 'parked')}"
    elif log.type in ENDINGS:
        key = ending_key(run_id, fields["attempt"])
    elif "kept_in" in fields:  # a slow supervisor and whoever stands in for it may both report this
        key = f"{fields['kept_in']}:{len(log.reason)}"
    elif log.type == "stop-requested":
        key = f"{run_id}:stop:{fields.get('mode', log.code)}{identity.life}"
    logged = event(log.type, run_id, log.code, log.reason, **fields)
    return Entry(key, logged, run_id, view, identity.life, stored_policy if view else None)


def left_open(store: Store, record: Record) -> list[Log]:
    """What a run leaves unknown or waiting in the ledger, to be logged with its last event."""
    from agent_run._state.history.ledger import NOT_STARTED, Ledger

    cause, identity = record.status.lifecycle.cause, record.identity
    assert cause is not None
    flip = store.switch.blocking(identity.agents, identity.tenant)
    try:
        found = Ledger(store.history.open()).open_in(identity.id)[:_MOST_NAMED]
    except Exception as error:  # whatever is in the ledger, the run must still end
        store.history.report(f"the effects of run {identity.id} cannot be read: {describe(error)}")
        return []
    logs, is_toggled = [], cause.outcome == "toggle-killed"
    for effect in found:
        fields = {"effect": effect.id, "kind": effect.kind, "name": effect.name, "key": effect.key}
        is_owed = effect.state == "held" and (effect.kind == "claim" or cause.outcome == "exited")
        is_of_last_attempt = effect.attempt == record.status.lifecycle.attempt
        is_waiting = effect.state == "held" or (effect.state in NOT_STARTED and is_of_last_attempt)
        if effect.kind == "effect" and effect.state in ("started", "unknown"):
            reason = f"the result of {effect.title} is unknown. See: agent-ctl effects {identity.id}"
            logs.append(Log("effect-unknown", None, reason, fields))
        elif (is_toggled and is_waiting) or (flip and is_owed):
            toggle = {"toggle_id": flip.toggle_id if flip else cause.toggle_id}
            logs.append(Log("parked", "switch", f"the switch has parked {effect.title}", fields | toggle))
    return logs
