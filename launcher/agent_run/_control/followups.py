"""Follow-ups: the commands that an agent left to be run after it.

They are releases of claims, deferred commands and counter-actions. Each is a run of its own, with no more
than that agent's grants.
"""

import contextlib
import os
from collections import Counter
from collections.abc import Callable, Iterator

import msgspec
from msgspec.structs import replace

from agent_run._control import effects, lookup
from agent_run._control.ended_run import EndedRun, MayDiffer, locked
from agent_run._policy.budgets import METERED
from agent_run._policy.policy import Policy
from agent_run._state.history.events import timestamp
from agent_run._state.history.ledger import Effect, Ledger, Receipt
from agent_run._state.store import Store
from agent_run._state.switch import GLOBAL, Scope
from agent_run._supervisor.client.waiting import block
from agent_run._supervisor.request import Relaunch
from agent_run._text import printable
from agent_run.errors import Error, LaunchError, SwitchedOff, describe

TIMEOUT_SECONDS = {"claim": 60.0, "deferred": 300.0, "effect": 300.0}
_IF_NOT_DONE = {
    "claim": "the claim may still be held",
    "deferred": "the command may have done part of its work",
}
_COMMANDS = {"effect": "the counter-action for", "claim": "the release of", "deferred": "the command"}
_RESULTS = {"done": "succeeded", "failed": "FAILED", "unknown": "has an UNKNOWN result"}
_STOPPED = ("user-killed", "toggle-killed", "revoked")


def pending(ended: EndedRun, *, retry: bool = False) -> list[Effect]:
    """The outbox in its order, if the run ended well. Then the claims, newest first."""
    states = ("held", "failed", "unknown") if retry else ("held",)
    found = ended.store.ledger.of_run(ended.view.id)
    outbox = [e for e in found if (e.kind, e.state, ended.view.outcome) == ("deferred", "held", "exited")]
    return outbox + [e for e in reversed(found) if e.kind == "claim" and e.state in states]


def to_undo(ended: EndedRun, *, retry: bool) -> list[Effect]:
    """Newest first. An unknown effect may have happened, so it is among them."""
    found = reversed(ended.store.ledger.of_run(ended.view.id))
    begun = (e for e in found if e.kind == "effect" and e.state in ("done", "started", "unknown"))
    return [e for e in begun if e.receipt is None or (retry and e.has_bad_receipt)]


def compensate(
    ended: EndedRun, actor: str, on_receipt: Callable[[Effect, bool], object], *, while_off: bool, retry: bool
) -> list[Effect]:
    if not while_off and (flip := ended.blocking()):
        raise SwitchedOff(f"{flip.refusal()}. To run the agent's commands all the same, add: --while-off")
    ledger, run_id = ended.store.ledger, ended.view.id
    ledger.withdraw_outbox(run_id, "its run was compensated")
    wanted = to_undo(ended, retry=retry) + [e for e in pending(ended, retry=retry) if e.kind == "claim"]
    for effect in reversed(ledger.of_run(run_id)):
        if effect.receipt and effect not in wanted:
            on_receipt(effect, False)
    for effect in carry_out(ended, wanted, actor, while_off=while_off):
        on_receipt(effect, True)
    return [effect for effect in reversed(ledger.of_run(run_id)) if effect.receipt]


def carry_out(
    ended: EndedRun, wanted: list[Effect], actor: str, *, while_off: bool = False
) -> Iterator[Effect]:
    """Yields each with its receipt. A stop of one is taken to mean the rest of its kind too."""
    store, run_id = ended.store, ended.view.id
    despite = tuple(flip.toggle_id for flip in store.switch.flips()) if while_off else ()
    spent: Counter[str] = Counter(ended.view.spent)
    for earlier in store.ledger.of_run(run_id):
        spent.update(earlier.receipt.spent if earlier.receipt else {})
    for effect in wanted:
        is_deferred = effect.kind == "deferred"
        if is_deferred and (why := _why_withdrawn(ended)):
            store.ledger.withdraw_outbox(run_id, why)
        if is_deferred and store.ledger.get(effect.id) != effect:  # withdrawn, or denied meanwhile
            continue
        relaunch = Relaunch(_policy_for(ended.stored.policy, effect, spent), run_id, actor, despite=despite)
        if is_deferred:
            relaunch = replace(relaunch, is_deferred=True, ancestors=ended.stored.ancestors)
        done, outcome = _carry_out(ended, effect, relaunch)
        assert done.receipt is not None
        spent.update(done.receipt.spent)
        fields = msgspec.structs.asdict(done.receipt) | {"actor": actor}
        fields["carried_out_by"] = fields.pop("run")
        del fields["time"]
        effects.log_about(store, done, None, "receipt", done.receipt.result, summary(done), **fields)
        yield done
        if is_deferred and outcome == "user-killed":
            store.ledger.withdraw_outbox(run_id, "an earlier command of the outbox was stopped")
        elif outcome in _STOPPED:
            raise SwitchedOff("that command was stopped, so the rest wait")


def _why_withdrawn(ended: EndedRun) -> str | None:
    if ended.store.history.open().is_dismissed(ended.view.id):
        return "a person stopped its run"
    ancestors = (ended.store.runs[ancestor].read() for ancestor in ended.stored.ancestors)
    return "its parent ended first" if any(one is None or one.is_stopping for one in ancestors) else None


def _carry_out(ended: EndedRun, effect: Effect, relaunch: Relaunch) -> tuple[Effect, str | None]:
    """Its receipt says `unknown` before it starts, so that an interruption can never make it run twice."""
    may = "" if effect.state == "done" else ", if it happened"
    remains = _IF_NOT_DONE.get(effect.kind, f"all or part of {effect.name} may remain")
    receipt = Receipt(
        effect=effect.id,
        action=effect.command,
        authorised_by=relaunch.actor,
        result="unknown",
        residue=remains,
        time=timestamp(),
    )
    if not effect.command:
        residue = f"{effect.name} remains{may}: it has no counter-action"
        return _write(ended.store.ledger, effect, replace(receipt, result="none", residue=residue)), None
    _write(ended.store.ledger, effect, receipt)
    try:
        launched = ended.launch(relaunch)
    except LaunchError:
        ended.store.ledger.commit(effect)
        raise
    result = block(launched.follow())
    word = "done" if result.outcome == "exited" else "failed" if result.outcome == "crashed" else "unknown"
    receipt = replace(receipt, result=word, run=result.run_id, exit_code=result.exit_code, time=timestamp())
    receipt = replace(receipt, residue=effect.residue if word == "done" else remains)
    output = printable((result.stdout + result.stderr).decode(errors="replace").strip())
    own = lookup.find_ended(result.run_id, ended.store).spent if ended.stored.policy.routes else {}
    receipt = replace(receipt, output=output[-500:], spent=own)
    return _write(ended.store.ledger, effect, receipt), result.outcome


def _write(ledger: Ledger, effect: Effect, receipt: Receipt) -> Effect:
    state = effect.state if effect.kind == "effect" else receipt.result
    ledger.commit(written := replace(effect, receipt=receipt, state=state))
    return written


def _policy_for(policy: Policy, effect: Effect, spent: Counter[str]) -> Policy:
    left = (replace(b, limit=max(0, b.limit - spent[b.key])) for b in policy.budgets if b.key in METERED)
    return replace(
        policy,
        followup=effect.command,
        grants=tuple(grant for grant in policy.grants if grant.kind != "delegate"),
        budgets=tuple(left),
        timeout=TIMEOUT_SECONDS[effect.kind],
        name=None,
        restart=False,
        detach=False,
        publish=(),
        on_stop=(),
        lease=None,
        health_cmd=None,
        max_concurrent=None,
        snapshot=False,
    )


def summary(effect: Effect) -> str:
    assert effect.receipt is not None
    left = f". Residue: {effect.receipt.residue}" if effect.receipt.residue else ""
    result = _RESULTS.get(effect.receipt.result, "does not exist")
    return f"{_COMMANDS[effect.kind]} {effect.name} ({effect.id}) {result}{left}"


def run_all_pending(
    store: Store, scope: Scope, actor: str, notes: list[str], may_differ: MayDiffer
) -> list[Effect]:
    """Release the claims and send the outboxes of that scope's ended runs, where the switch now allows it."""
    try:
        held = store.ledger.in_state("held") if os.path.exists(store.history.path) else []
    except (Error, OSError) as error:
        notes.append(f"parked claims cannot be looked for: {describe(error)}")
        return []
    done = list[Effect]()
    for run_id in dict.fromkeys(effect.run for effect in held):
        if not store.runs[run_id].exists():
            lock = locked(store, run_id, may_differ=may_differ)
            done += run_pending(store, run_id, lock, actor, notes.append, scope)
    return done


def run_pending(
    store: Store,
    run_id: str,
    lock: contextlib.AbstractContextManager[EndedRun],
    actor: str,
    warn: Callable[[str], None],
    scope: Scope = GLOBAL,
) -> Iterator[Effect]:
    try:
        with lock as ended:
            if scope.covers(ended.stored.policy.agents, ended.view.tenant) and not ended.blocking():
                for effect in carry_out(ended, pending(ended), actor):
                    if effect.has_bad_receipt:
                        warn(summary(effect))
                    yield effect
    except (Error, OSError) as error:
        if not store.runs[run_id].exists():  # or it has been resumed
            problem = describe(error)
            warn(f"run {run_id} still has claims or deferred commands, until `agent-ctl on`: {problem}")
