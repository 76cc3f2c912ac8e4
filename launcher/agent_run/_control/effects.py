"""The ledger as an operator sees it, and the decisions that are a person's to make."""

import contextlib
from collections.abc import Collection

from msgspec.structs import replace

from agent_run._state.history.events import RunView, event
from agent_run._state.history.ledger import NOT_STARTED, Effect, Ledger
from agent_run._state.live.record import Record
from agent_run._state.store import Store
from agent_run._state.switch import NO_REASON
from agent_run._text import quoted, storable
from agent_run.errors import Error


def _is_current(effect: Effect, record: Record | None) -> bool:
    lifecycle = record.status.lifecycle if record else None
    return bool(lifecycle and lifecycle.released and lifecycle.attempt == effect.attempt)


def _is_parked(effect: Effect, view: RunView, ledger: Ledger) -> bool:
    """It was waiting for approval when the switch ended its run, which will ask again once it is resumed."""
    is_last = (view.outcome, view.attempt) == ("toggle-killed", effect.attempt)
    return effect.state in NOT_STARTED and is_last and not ledger.database.is_dismissed(view.id)


def _is_uncertain(effect: Effect) -> bool:
    """Nobody knows whether it happened, and no counter-action has made that moot."""
    return effect.state in ("started", "unknown") and not (effect.receipt and effect.receipt.result == "done")


def of_run(store: Store, view: RunView) -> list[Effect]:
    """With what follows from the run's own state filled in."""
    record, ledger = store.runs[view.id].read(), store.ledger
    is_blocked = store.switch.blocking((view.agent,), view.tenant) is not None

    def shown(effect: Effect) -> Effect:
        if effect.state == "held" and record is None:
            if effect.kind == "deferred" and view.outcome != "exited":
                return replace(effect, state="parked" if view.outcome == "toggle-killed" else "withheld")
            return replace(effect, state="parked" if is_blocked else "owed")
        if _is_current(effect, record):
            return effect
        if _is_parked(effect, view, ledger):
            return replace(effect, state="parked", note="it never started; a resumed run asks again")
        if effect.state in NOT_STARTED:
            return replace(effect, state="failed", note="it never started")
        return replace(effect, state="unknown") if effect.state == "started" else effect

    return [shown(effect) for effect in ledger.of_run(view.id)]


def unknown(
    store: Store, run_ids: Collection[str] | None = None, *, have_stopped: bool = False
) -> list[Effect]:
    """What may or may not have happened, in these runs or in any. Empty if the history cannot be read."""

    def is_under_way(effect: Effect) -> bool:
        if have_stopped:
            return False
        if effect.kind != "effect":  # a follow-up is written as unknown before it starts
            return any(record.identity.for_run == effect.run for record in store.runs.records())
        return effect.state == "started" and _is_current(effect, store.runs[effect.run].read())

    with contextlib.suppress(Error, OSError):
        found = filter(_is_uncertain, [*store.ledger.in_state("started"), *store.ledger.in_state("unknown")])
        return [e for e in found if (run_ids is None or e.run in run_ids) and not is_under_way(e)]
    return []


def has_open_items(ledger: Ledger, view: RunView) -> bool:
    """Whether an ended run has anything that a person, or `on`, still has to deal with."""
    will_send = view.outcome in ("exited", "toggle-killed")
    return any(
        _is_uncertain(effect)
        or _is_parked(effect, view, ledger)
        or (effect.kind == "effect" and effect.has_bad_receipt)
        or (effect.kind == "claim" and effect.state in ("held", "failed"))
        or (effect.state == "held" and will_send and not ledger.database.is_dismissed(view.id))
        for effect in ledger.of_run(view.id)
    )


def awaiting_approval(store: Store) -> list[Effect]:
    waiting = store.ledger.in_state("awaiting-approval")
    return [effect for effect in waiting if _is_current(effect, store.runs[effect.run].read())]


def _find(ledger: Ledger, reference: str) -> Effect:
    found = ledger.with_prefix(storable(reference)) if reference else []
    if len(found) != 1:
        problem = "more than one effect's id starts with" if found else "there is no effect"
        raise Error(f"{problem} {quoted(reference)}. List them with: agent-ctl effects [RUN]")
    return found[0]


def decide(store: Store, reference: str, actor: str, reason: str | None, *, approves: bool) -> Effect:
    """A parked approval or a deferred command can be denied too, so that it no longer waits."""
    ledger, reason = store.ledger, storable(reason or NO_REASON)[:1000]
    with ledger.database.durable_transaction():
        effect = _find(ledger, reference)
        run = store.runs[effect.run]
        record = run.read()
        is_waiting = effect.state == "awaiting-approval" and _is_current(effect, record)
        is_in_outbox = (effect.kind, effect.state) == ("deferred", "held")
        is_left_over = is_in_outbox or (record is None and effect.state in NOT_STARTED)
        if not (is_waiting or (is_left_over and not approves)):
            raise Error(f"{effect.title} is not awaiting approval. See: agent-ctl effects {effect.run}")
        denied = replace(effect, state="failed", note=f"denied by {actor}: {reason}")
        ledger.put(effect := replace(effect, state="approved", approved_by=actor) if approves else denied)
    code = "approved" if approves else "denied"
    log_about(store, effect, record, "approval", code, f"{effect.title} was {code}: {reason}", actor=actor)
    run.wake()
    return effect


def resolve(store: Store, reference: str, result: str, actor: str) -> Effect:
    """A person has found out what became of an unknown one."""
    ledger = store.ledger
    with ledger.database.durable_transaction():
        effect = _find(ledger, reference)
        record = store.runs[effect.run].read()
        if effect.state != "unknown" and (effect.state != "started" or _is_current(effect, record)):
            raise Error(f"{effect.title} is not unknown. See: agent-ctl effects {effect.run}")
        ledger.put(effect := replace(effect, state=result, note=f"resolved by {actor}"))
    log_about(store, effect, record, "effect-resolved", result, f"{effect.title} is {result}", actor=actor)
    return effect


def log_about(
    store: Store, effect: Effect, record: Record | None, kind: str, code: str, reason: str, /, **more: object
) -> None:
    """A run's last event stays its last, so what comes later names it in `for_run`."""
    run_id, life = (effect.run, record.identity.life) if record else (None, "")
    logged = event(kind, run_id, code, reason, **{"effect": effect.id, "for_run": effect.run, **more})
    store.log(logged, run_id, life)
