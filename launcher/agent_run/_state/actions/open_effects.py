"""What a run leaves unknown or waiting in the ledger, as things to log with its last event."""

from __future__ import annotations

from agent_run._policy.lifecycle.model import Log
from agent_run._state.history.ledger import NOT_STARTED, Ledger
from agent_run._state.live.record import Record
from agent_run._state.store import Store
from agent_run.errors import describe

_MOST_NAMED = 200


def left_open(store: Store, record: Record) -> list[Log]:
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
        is_waiting = effect.state == "held" or (
            effect.state in NOT_STARTED and effect.attempt == record.status.lifecycle.attempt
        )
        if effect.kind == "effect" and effect.state in ("started", "unknown"):
            reason = f"the result of {effect.title} is unknown. See: agent-ctl effects {identity.id}"
            logs.append(Log("effect-unknown", None, reason, fields))
        elif (is_toggled and is_waiting) or (flip and is_owed):
            toggle = {"toggle_id": flip.toggle_id if flip else cause.toggle_id}
            logs.append(Log("parked", "switch", f"the switch has parked {effect.title}", fields | toggle))
    return logs
