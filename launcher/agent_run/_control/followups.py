"""Running the commands that an agent left.

Each is a run of its own, with no more than that agent's grants.
"""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from collections.abc import Callable, Iterator

import msgspec
from msgspec.structs import replace

from agent_run._control import effects, lookup
from agent_run._control.ended_run import EndedRun, taken
from agent_run._policy.budgets import METERED
from agent_run._policy.policy import Policy
from agent_run._sandbox.host import account
from agent_run._state.history.events import timestamp
from agent_run._state.history.history import History
from agent_run._state.history.ledger import Effect, Ledger, Receipt
from agent_run._state.live.run import LiveRun
from agent_run._state.store import Store
from agent_run._state.switch import GLOBAL, Scope, Switch
from agent_run._supervisor.client import replies
from agent_run._supervisor.client.waiting import block
from agent_run._supervisor.request import Relaunch
from agent_run._text import printable
from agent_run.errors import Error, LaunchError, SwitchedOff, describe

TIMEOUT_SECONDS = {"claim": 60.0, "deferred": 300.0, "effect": 300.0}
_IF_NOT_DONE = {
    "claim": "the claim may still be held",
    "deferred": "the command may have done part of its work",
}
_STOPPED = ("user-killed", "toggle-killed", "revoked")


def debts(ended: EndedRun, *, retry: bool = False) -> list[Effect]:
    """The outbox in its order, if the run ended well. Then the claims, newest first."""
    states = ("held", "failed", "unknown") if retry else ("held",)
    found = ended.ledger.of_run(ended.view.id)
    outbox = [e for e in found if (e.kind, e.state, ended.view.outcome) == ("deferred", "held", "exited")]
    return outbox + [
        effect for effect in reversed(found) if effect.kind == "claim" and effect.state in states
    ]


def to_undo(ended: EndedRun, *, retry: bool) -> list[Effect]:
    """Newest first. An unknown effect may have happened, so it is among them."""
    found = (effect for effect in reversed(ended.ledger.of_run(ended.view.id)) if effect.kind == "effect")
    return [
        effect
        for effect in found
        if effect.state in ("done", "started", "unknown")
        and (effect.receipt is None or (retry and effect.receipt.result in ("failed", "unknown")))
    ]


def carry_out(
    ended: EndedRun, wanted: list[Effect], actor: str, *, while_off: bool = False
) -> Iterator[Effect]:
    """Yields each with its receipt. A stop of one is taken to mean the rest of its kind too."""
    flips = Switch(ended.state.switch).flips() if while_off else []
    relaunch = Relaunch(ended.view.id, actor, despite=tuple(flip.toggle_id for flip in flips))
    spent: Counter[str] = Counter(ended.view.spent)
    for earlier in ended.ledger.of_run(ended.view.id):
        spent.update(earlier.receipt.spent if earlier.receipt else {})
    for effect in wanted:
        is_deferred = effect.kind == "deferred"
        if is_deferred and (why := _why_withdrawn(ended)):
            withdraw_outbox(ended, why)
        if is_deferred and ended.ledger.get(effect.id) != effect:  # withdrawn, or denied meanwhile
            continue
        own = replace(relaunch, ancestors=ended.recipe.ancestors) if is_deferred else relaunch
        done, outcome = _carry_out(ended, effect, own, spent)
        assert done.receipt is not None
        spent.update(done.receipt.spent)
        fields = msgspec.structs.asdict(done.receipt) | {"actor": actor}
        fields["carried_out_by"] = fields.pop("run")
        del fields["time"]
        effects.log_about(ended.journal, done, None, "receipt", done.receipt.result, summary(done), **fields)
        yield done
        if is_deferred and outcome == "user-killed":
            withdraw_outbox(ended, "an earlier command of the outbox was stopped")
        elif outcome in _STOPPED:
            raise SwitchedOff("that command was stopped, so the rest wait")


def _why_withdrawn(ended: EndedRun) -> str | None:
    if ended.journal.open().is_dismissed(ended.view.id):
        return "a person stopped its run"
    ancestors = (LiveRun(ended.state, ancestor).read() for ancestor in ended.recipe.ancestors)
    return "its parent ended first" if any(one is None or one.is_stopping for one in ancestors) else None


def withdraw_outbox(ended: EndedRun, why: str) -> None:
    ledger = ended.ledger
    with ledger.database.durable_transaction():
        for effect in ledger.open_in(ended.view.id):
            if (effect.kind, effect.state) == ("deferred", "held"):
                ledger.put(replace(effect, state="failed", note=f"it never started, as {why}"))


def _carry_out(
    ended: EndedRun, effect: Effect, relaunch: Relaunch, spent: Counter[str]
) -> tuple[Effect, str | None]:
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
        return _write(ended.ledger, effect, replace(receipt, result="none", residue=residue)), None
    _write(ended.ledger, effect, receipt)
    try:
        launched = ended.launch(_policy_for(ended.recipe.policy, effect, spent), relaunch)
    except LaunchError:
        with ended.ledger.database.durable_transaction():
            ended.ledger.put(effect)
        raise
    result = block(launched.follow())
    word = "done" if result.outcome == "exited" else "failed" if result.outcome == "crashed" else "unknown"
    receipt = replace(receipt, result=word, run=result.run_id, exit_code=result.exit_code, time=timestamp())
    receipt = replace(receipt, residue=effect.residue if word == "done" else remains)
    output = printable((result.stdout + result.stderr).decode(errors="replace").strip())
    own = lookup.find_ended(result.run_id, ended.journal).spent if ended.recipe.policy.routes else {}
    return _write(ended.ledger, effect, replace(receipt, output=output[-500:], spent=own)), result.outcome


def _write(ledger: Ledger, effect: Effect, receipt: Receipt) -> Effect:
    written = replace(
        effect, receipt=receipt, state=effect.state if effect.kind == "effect" else receipt.result
    )
    with ledger.database.durable_transaction():
        ledger.put(written)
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
    )


def summary(effect: Effect) -> str:
    assert effect.receipt is not None
    receipt = effect.receipt
    what = {"effect": "the counter-action for", "claim": "the release of", "deferred": "the command"}[
        effect.kind
    ]
    how = {
        "done": "succeeded",
        "failed": "FAILED",
        "unknown": "has an UNKNOWN result",
        "none": "does not exist",
    }
    left = f". Residue: {receipt.residue}" if receipt.residue else ""
    return f"{what} {effect.name} ({effect.id}) {how[receipt.result]}{left}"


def is_unsuccessful(effect: Effect) -> bool:
    return effect.receipt is not None and effect.receipt.result in ("failed", "unknown")


def settle_all_here(scope: Scope) -> None:
    state = Store()
    with contextlib.closing(History(state.path, replies.warn)) as journal:
        settle_all(state, journal, scope, account.actor(), replies.warn)


def settle_all(
    state: Store, journal: History, scope: Scope, actor: str, warn: Callable[[str], None]
) -> list[Effect]:
    """What that scope's ended runs still owe, where the switch now allows it."""
    done = list[Effect]()
    if not os.path.exists(journal.path):
        return done
    try:
        owing = dict.fromkeys(effect.run for effect in Ledger(journal.for_reading()).in_state("held"))
    except (Error, OSError) as error:
        warn(f"parked claims cannot be looked for: {describe(error)}")
        return done
    for run_id in (run_id for run_id in owing if not LiveRun(state, run_id).exists()):
        done += settle(state, journal, run_id, {}, actor, warn, scope)
    return done


def settle(
    state: Store,
    journal: History,
    run_id: str,
    given: dict[str, str],
    actor: str,
    warn: Callable[[str], None],
    scope: Scope = GLOBAL,
) -> list[Effect]:
    done = list[Effect]()
    try:
        with taken(state, journal, run_id, given) as ended:
            if scope.covers(ended.recipe.policy.agents, ended.view.tenant) and not ended.blocking():
                for effect in carry_out(ended, debts(ended), actor):
                    done.append(effect)
                    if is_unsuccessful(effect):
                        warn(summary(effect))
    except (Error, OSError) as error:
        if not LiveRun(state, run_id).exists():  # or it has been resumed
            warn(
                f"run {run_id} still has claims or deferred commands, until `agent-ctl on`: {describe(error)}"
            )
    return done
