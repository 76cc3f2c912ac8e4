"""Starting an ended run again, with its id, its policy, its checkpoint and its spent budgets."""

from __future__ import annotations

import os
from collections.abc import Callable

from msgspec.structs import replace

from agent_run._control import followups, lookup
from agent_run._control.ended_run import EndedRun, taken
from agent_run._policy import budgets
from agent_run._policy.lifecycle.usage import Usage
from agent_run._sandbox.host.on_stop_command import check_hook
from agent_run._state.history import stored_policy
from agent_run._state.history.history import History
from agent_run._state.store import Store
from agent_run._state.switch import Scope
from agent_run._supervisor.request import Relaunch
from agent_run.errors import Error, PolicyError, SwitchedOff

_HOLDS_AND_RELEASES = ("paused", "unpaused", "resumed")


def resume(
    state: Store,
    journal: History,
    run_id: str,
    actor: str,
    warn: Callable[[str], None],
    *,
    only_if_toggled: bool = False,
) -> bool:
    """In the background. Returns once its command has started, or it is queued."""
    with taken(state, journal, run_id) as ended:
        if only_if_toggled and not _was_left_to_the_switch(journal, run_id):
            return False
        _check(ended)
        for effect in followups.carry_out(ended, followups.debts(ended), actor):
            if followups.is_unsuccessful(effect):
                warn(followups.summary(effect))
        *_, last = journal.for_reading().events(run=run_id, types=["ended"])
        view, has_ledger = ended.view, bool(ended.ledger.open_in(run_id))
        relaunch = Relaunch(run_id, actor, last["attempt"], view.usage or Usage(), view.spent, has_ledger)
        launched = ended.launch(replace(ended.recipe.policy, detach=True), relaunch)
        launched.worker.close()
    if (first := launched.address)["type"] != "started":
        raise Error(f"run {run_id} ended again before it started: {first['reason']}")
    return True


def _check(ended: EndedRun) -> None:
    policy, run_id = ended.recipe.policy, ended.view.id
    if not ended.recipe.is_resumable:
        raise PolicyError(f"run {run_id} is a sandbox or a sub-agent. Whoever started it must start another")
    if flip := ended.blocking():
        raise SwitchedOff(flip.refusal())
    if any(effect.kind == "effect" and effect.receipt for effect in ended.ledger.of_run(run_id)):
        raise PolicyError(
            f"run {run_id} was compensated, so its checkpoint is no longer true. Launch it anew"
        )
    if budget := budgets.exceeded(policy.budgets, budgets.Tally(ended.view.spent)):
        raise PolicyError(f"run {run_id} has spent its budget {budgets.spell(budget)}. Launch it anew")
    stored_policy.with_values(policy, os.environ)
    if policy.on_stop:
        check_hook(policy.on_stop, policy)


def _was_left_to_the_switch(journal: History, run_id: str) -> bool:
    view = lookup.find_ended(run_id, journal)
    holds = [e["type"] for e in journal.for_reading().events(run=run_id, types=_HOLDS_AND_RELEASES)]
    return (
        view.detached
        and holds[-1:] != ["paused"]
        and not view.sandbox
        and view.outcome == "toggle-killed"
        and not journal.open().is_dismissed(run_id)
    )


def ended_by_the_switch(journal: History, scope: Scope) -> list[str]:
    """The detached runs that this scope's last time off has ended, and that no person has stopped."""
    database, spell, is_on = journal.for_reading(), list[dict[str, str]](), True
    for flip in (
        event for event in database.events(types=["sandbox-toggled"]) if event["scope"] == str(scope)
    ):
        if flip["state"] != "on":
            spell = [flip] if is_on else [*spell, flip]
        is_on = flip["state"] == "on"
    toggles = {flip["toggle_id"] for flip in spell}
    endings = (
        {event["run"]: event for event in database.events(types=["ended"], since=spell[0]["time"])}
        if spell
        else {}
    )
    found = [run for run, ending in endings.items() if ending.get("toggle_id") in toggles]
    return sorted(
        filter(lambda run: _was_left_to_the_switch(journal, run), found),
        key=lambda run: lookup.find_ended(run, journal).started,
    )
