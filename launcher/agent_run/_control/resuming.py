"""Starting an ended run again, with its id, its policy, its checkpoint and its spent budgets."""

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from agent_run._control import followups, widening
from agent_run._control.ended_run import EndedRun, MayDiffer, locked
from agent_run._control.reports import ResumeReport
from agent_run._policy import budgets
from agent_run._policy.grants import Grant
from agent_run._policy.hosts import authority
from agent_run._policy.lifecycle.model import Usage
from agent_run._policy.widening import parse_typed
from agent_run._sandbox.host.on_stop_command import check_hook
from agent_run._state.actions.entries import description, refusal
from agent_run._state.history.events import RunView
from agent_run._state.store import Store
from agent_run._state.switch import Scope
from agent_run._supervisor.request import Relaunch
from agent_run._text import storable
from agent_run.errors import BudgetSpent, Error, LaunchError, PolicyError, SwitchedOff

Event = dict[str, Any]


def resume(
    store: Store,
    run_id: str,
    actor: str,
    notes: list[str],
    may_differ: MayDiffer,
    *,
    if_left: bool = False,
    grants: Sequence[str] = (),
) -> bool:
    """Returns once its command has started, or it is queued. With `if_left`, a person's stop wins."""
    more = [grant for text in grants for grant in parse_typed(text)]
    with locked(store, run_id, may_differ=may_differ) as ended:
        view, as_it_was = ended.view, ended
        if if_left and not _was_left_to_the_switch(store, view):
            return False
        try:
            ended = _with_grants(ended, more) if more and ended.stored.is_resumable else ended
            _check(ended)
        except LaunchError as error:
            store.log(refusal(error.code, str(error), **description(view), actor=actor, for_run=run_id))
            raise
        if may_differ == "variables":
            notes += [f"${name} is not the value that the run had" for name in ended.changed_credentials()]
        done = followups.carry_out(as_it_was, followups.pending(as_it_was), actor)
        notes += [followups.summary(effect) for effect in done if effect.has_bad_receipt]
        policy, has_ledger = replace(ended.stored.policy, detach=True), bool(store.ledger.open_in(run_id))
        attempts, usage = _last_ending(store, run_id)["attempt"], view.usage or Usage()
        relaunch = Relaunch(policy, run_id, actor, attempts, usage, view.spent, has_ledger)
        added = tuple(storable(str(g)) for g in policy.grants if g not in as_it_was.stored.policy.grants)
        launched = ended.launch(replace(relaunch, granted=added, refused=_refused_hosts(store, run_id)))
        launched.worker.close()
    if (first := launched.address)["type"] != "started":
        raise Error(f"run {run_id} ended again before it started: {first['reason']}")
    return True


def switched_off(store: Store, scope: Scope) -> Iterator[tuple[RunView, bool]]:
    """The detached runs that the switch killed, and that this scope's last `off` kept down.

    With each comes whether it was this scope that killed it.
    """
    database = store.history.for_reading()
    flips = in_order(list(database.events(types=["sandbox-toggled"])))
    own = [flip["toggle_id"] for flip in flips if flip["scope"] == str(scope) and flip["state"] != "on"]
    for view in sorted(database.runs_that_could_go_on(()), key=lambda view: view.started) if own else ():
        if _was_left_to_the_switch(store, view):
            killed_by = _last_ending(store, view.id).get("toggle_id")
            if own[-1] in outage(flips, view.agent, view.tenant, killed_by):
                yield view, killed_by in own


def resume_all(store: Store, scope: Scope, actor: str, report: ResumeReport, may_differ: MayDiffer) -> None:
    for view, is_scopes_own in switched_off(store, scope):
        if flip := store.switch.blocking((view.agent,), view.tenant):
            remedy = f"{replace(flip.scope, origin=None).remedy} --resume"
            report.notes.append(f"run {view.id} waits for {flip.scope.title}. Once that is clear: {remedy}")
            report.failed += [view.id] if is_scopes_own else []
            continue
        try:
            if resume(store, view.id, actor, report.notes, may_differ, if_left=True):
                report.resumed.append(view.id)
        except Error as error:
            report.notes.append(f"run {view.id} was not resumed: {error}. Then: agent-ctl resume {view.id}")
            report.failed.append(view.id)


def in_order(flips: list[Event]) -> list[Event]:
    """An `on` of root's is logged late, when the account next looks. Its time says where it belongs."""
    ordered: list[Event] = []
    for flip in flips:
        place = len(ordered)
        if flip["state"] == "on" and (flip.get("origin") or "").startswith("machine"):
            place = next((index for index, one in enumerate(ordered) if one["time"] > flip["time"]), place)
        ordered.insert(place, flip)
    return ordered


def outage(flips: Sequence[Event], agent: str, tenant: str | None, killed_by: str | None) -> set[str]:
    """The ids of the flips that kept a run down with no break, around the one that killed it."""
    covering = {"global", f"agent:{agent}", *([f"tenant:{tenant}"] if tenant else [])}
    off, ids = set[tuple[str, str | None]](), set[str]()
    for flip in (flip for flip in flips if flip["scope"] in covering):
        if flip["state"] != "on":
            off.add((flip["scope"], flip.get("origin")))
            ids.add(flip["toggle_id"])
            continue
        off.discard((flip["scope"], flip.get("origin")))
        if not off and killed_by in ids:
            break
        ids = ids if off else set()
    return ids if killed_by in ids else set()


def _last_ending(store: Store, run_id: str) -> Event:
    return list(store.history.for_reading().events(run=run_id, types=["ended"]))[-1]


def _refused_hosts(store: Store, run_id: str) -> tuple[str, ...]:
    denials = store.history.for_reading().events(run=run_id, types=["denied"])
    return tuple(authority(one["host"], one["port"]) for one in denials if one["code"] == "refused")


def _with_grants(ended: EndedRun, grants: Sequence[Grant]) -> EndedRun:
    policy = widening.checked(ended.store, ended.view, ended.stored.policy, grants)
    return replace(ended, stored=replace(ended.stored, policy=policy))


def _check(ended: EndedRun) -> None:
    policy, run_id = ended.stored.policy, ended.view.id
    if not ended.stored.is_resumable:
        raise PolicyError(f"run {run_id} is a sandbox or a sub-agent. Whoever started it must start another")
    if flip := ended.blocking():
        raise SwitchedOff(flip.refusal())
    store = ended.store
    if store.has_budgets() and (reason := store.budgets.why_blocked(policy.agents, policy.tenant)):
        raise BudgetSpent(reason)
    if any(effect.kind == "effect" and effect.receipt for effect in ended.store.ledger.of_run(run_id)):
        raise PolicyError(f"run {run_id} was compensated, so its checkpoint is stale. Launch it anew")
    if budget := budgets.exceeded(policy.budgets, budgets.Tally(ended.view.spent)):
        raise PolicyError(f"run {run_id} has spent its budget {budgets.spell(budget)}. Launch it anew")
    ended.with_values(policy)
    if policy.on_stop:
        check_hook(policy.on_stop, policy)


def awaits_on(store: Store, view: RunView) -> bool:
    """Whether only a switch that is still off keeps it from being resumed."""
    return _was_left_to_the_switch(store, view) and bool(store.switch.blocking((view.agent,), view.tenant))


def _was_left_to_the_switch(store: Store, view: RunView) -> bool:
    if view.outcome != "toggle-killed" or not view.detached or view.sandbox:
        return False
    database = store.history.for_reading()
    holds = [event["type"] for event in database.events(run=view.id, types=("paused", "unpaused", "resumed"))]
    return holds[-1:] != ["paused"] and not database.is_dismissed(view.id)
