"""The ledger as an operator sees it, and the decisions that are a person's to make."""

from __future__ import annotations

from msgspec.structs import replace

from agent_run._policy.lifecycle.model import Log
from agent_run._state.history.events import Entry, RunView, event, new_id
from agent_run._state.history.history import History
from agent_run._state.history.ledger import Effect, Ledger
from agent_run._state.live.record import Record
from agent_run._state.live.run import LiveRun
from agent_run._state.store import Store
from agent_run._state.switch import NO_REASON, Switch
from agent_run._text import quoted, storable
from agent_run.errors import Error, describe

_NOT_STARTED = ("awaiting-approval", "approved")
_MOST_NAMED = 200


def title(effect: Effect) -> str:
    return f"{effect.kind} {effect.name} ({effect.id})"


def _is_current(effect: Effect, record: Record | None) -> bool:
    return bool(
        record and record.status.lifecycle.released and record.status.lifecycle.attempt == effect.attempt
    )


def of_run(state: Store, journal: History, view: RunView) -> list[Effect]:
    """With what follows from the run's own state filled in."""
    record = LiveRun(state, view.id).read()
    is_blocked = Switch(state.switch).blocking((view.agent,), view.tenant) is not None

    def shown(effect: Effect) -> Effect:
        if effect.state == "held" and record is None:
            if effect.kind == "deferred" and view.outcome != "exited":
                return replace(effect, state="parked" if view.outcome == "toggle-killed" else "withheld")
            return replace(effect, state="parked" if is_blocked else "owed")
        if _is_current(effect, record):
            return effect
        if effect.state in _NOT_STARTED:
            return replace(effect, state="failed", note="it never started")
        return replace(effect, state="unknown") if effect.state == "started" else effect

    return [shown(effect) for effect in Ledger(journal.for_reading()).of_run(view.id)]


def awaiting_approval(state: Store, journal: History) -> list[Effect]:
    waiting = Ledger(journal.for_reading()).in_state("awaiting-approval")
    return [effect for effect in waiting if _is_current(effect, LiveRun(state, effect.run).read())]


def left_open(journal: History, record: Record, switch: Switch) -> list[Log]:
    """For a run's last step: what is unknown, and what the switch leaves waiting."""
    cause, identity = record.status.lifecycle.cause, record.identity
    assert cause is not None
    flip = switch.blocking(identity.agents, identity.tenant)
    try:
        found = Ledger(journal.open()).open_in(identity.id)[:_MOST_NAMED]
    except Exception as error:  # whatever is in the ledger, the run must still end
        journal.report(f"the effects of run {identity.id} cannot be read: {describe(error)}")
        return []
    logs, is_toggled = [], cause.outcome == "toggle-killed"
    for effect in found:
        fields = {"effect": effect.id, "kind": effect.kind, "name": effect.name, "key": effect.key}
        is_owed = effect.state == "held" and (effect.kind == "claim" or cause.outcome == "exited")
        is_waiting = effect.state == "held" or (
            effect.state in _NOT_STARTED and effect.attempt == record.status.lifecycle.attempt
        )
        if effect.kind == "effect" and effect.state in ("started", "unknown"):
            reason = f"the result of {title(effect)} is unknown. See: agent-ctl effects {identity.id}"
            logs.append(Log("effect-unknown", None, reason, fields))
        elif (is_toggled and is_waiting) or (flip and is_owed):
            toggle = {"toggle_id": flip.toggle_id if flip else cause.toggle_id}
            logs.append(Log("parked", "switch", f"the switch has parked {title(effect)}", fields | toggle))
    return logs


def _find(ledger: Ledger, reference: str) -> Effect:
    found = ledger.with_prefix(storable(reference)) if reference else []
    if len(found) != 1:
        problem = "more than one effect's id starts with" if found else "there is no effect"
        raise Error(f"{problem} {quoted(reference)}. List them with: agent-ctl effects [RUN]")
    return found[0]


def decide(
    state: Store, journal: History, reference: str, actor: str, reason: str | None, *, approves: bool
) -> Effect:
    """A deferred command can be denied too, which takes it out of the outbox."""
    ledger, reason = Ledger(journal.for_reading()), storable(reason or NO_REASON)[:1000]
    with ledger.database.durable_transaction():
        effect = _find(ledger, reference)
        run = LiveRun(state, effect.run)
        record = run.read()
        is_waiting = effect.state == "awaiting-approval" and _is_current(effect, record)
        if not (is_waiting or (not approves and (effect.kind, effect.state) == ("deferred", "held"))):
            raise Error(f"{title(effect)} is not awaiting approval. See: agent-ctl effects {effect.run}")
        denied = replace(effect, state="failed", note=f"denied by {actor}: {reason}")
        ledger.put(effect := replace(effect, state="approved", approved_by=actor) if approves else denied)
    code = "approved" if approves else "denied"
    log_about(journal, effect, record, "approval", code, f"{title(effect)} was {code}: {reason}", actor=actor)
    run.wake()
    return effect


def resolve(state: Store, journal: History, reference: str, result: str, actor: str) -> Effect:
    """A person has found out what became of an unknown one."""
    ledger = Ledger(journal.for_reading())
    with ledger.database.durable_transaction():
        effect = _find(ledger, reference)
        record = LiveRun(state, effect.run).read()
        if effect.state != "unknown" and (effect.state != "started" or _is_current(effect, record)):
            raise Error(f"{title(effect)} is not unknown. See: agent-ctl effects {effect.run}")
        ledger.put(effect := replace(effect, state=result, note=f"resolved by {actor}"))
    log_about(journal, effect, record, "effect-resolved", result, f"{title(effect)} is {result}", actor=actor)
    return effect


def log_about(
    journal: History,
    effect: Effect,
    record: Record | None,
    kind: str,
    code: str,
    reason: str,
    /,
    **fields: object,
) -> None:
    """A run's last event stays its last, so what comes later names it in `for_run`."""
    run_id, life = (effect.run, record.identity.life) if record else (None, "")
    logged = event(kind, run_id, code, reason, **{"effect": effect.id, "for_run": effect.run, **fields})
    journal.append([Entry(new_id() + new_id(), logged, run_id, life=life)])
