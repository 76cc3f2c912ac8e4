"""Acting on this machine for the fleet and the dashboard: JSON in, the Operator, and JSON out.

Every call opens what it needs, so any thread may make one.
"""

import asyncio
import re
from collections.abc import Awaitable
from concurrent.futures import Future
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from agent_run._control.accounts.verbs import MachineReport
from agent_run._control.lookup import Selection, parse_selection
from agent_run._control.operator import Operator
from agent_run._control.reports import OnReport, ResumeReport, StopReport, unknown_notes
from agent_run._state import membership
from agent_run._state.store import Store
from agent_run._state.switch import Scope, scope_of
from agent_run._supervisor.client.launching import warn
from agent_run._supervisor.client.waiting import in_thread, start_task
from agent_run._text import storable
from agent_run.errors import Error, describe

Answer = dict[str, Any]
SLOW_ACTION_SECONDS = 600.0  # a resume first runs follow-ups, and an undo copies files


class Action(Struct, frozen=True, kw_only=True):
    """On the runs that match all that is given. `everything` is for when nothing is."""

    verb: Literal[
        "stop", "kill", "pause", "unpause", "approve", "deny", "allow", "refuse",
        "resume", "resume-all", "undo", "revoke",
    ]  # fmt: skip
    runs: tuple[str, ...] = ()
    agent: str | None = None
    tenant: str | None = None
    grants: tuple[str, ...] = ()  # for allow and refuse, the ones to add or to refuse
    everything: bool = False
    effect: str = ""
    token: str = ""  # its id
    grace: Annotated[float, Meta(ge=0, le=1e9)] | None = None
    reason: str | None = None


def with_status(answer: Answer, host: str) -> Answer:
    return answer | {"host": host, "status": "confirmed" if answer.get("verified") is True else "failed"}


def failure(error: BaseException) -> Answer:
    return {"verified": False, "problems": [describe(error)]}


async def answered(work: Awaitable[Answer], host: str) -> Answer:
    """As a relay would answer for it."""
    try:
        return with_status(await work, host)
    except (Error, OSError) as error:
        return with_status(failure(error), host)


def _outcome(report: StopReport) -> Answer:
    return _with_verdict(report) | {"problems": report.notes}


def _with_verdict(report: StopReport | MachineReport) -> Answer:
    left = [{"run": one.run, "processes": one.processes[:20]} for one in report.left]
    return report.fields() | {"verified": not left, "left": left}


def is_for_all_accounts(store: Store, scope: Scope) -> bool:
    """What the fleet sets holds for every account, if root has joined with --all-accounts."""
    return bool(scope.origin) and membership.serves_all_accounts(store)


def is_held(scope: Scope) -> bool:
    store = Store()
    wanted = scope.for_all_accounts() if is_for_all_accounts(store, scope) else scope
    return any(flip.scope == wanted for flip in store.switch.flips())


async def flip(scope: Scope, state: str, actor: str, reason: str | None) -> Answer:
    """An `on` is answered once launches are allowed, since its follow-ups can take minutes."""
    if state != "on":
        return await in_thread(_turn_off, scope, state == "draining", actor, reason)
    cleared: Future[OnReport] = Future()
    cleared.set_running_or_notify_cancel()
    start_task(in_thread(_turn_on, scope, actor, reason, cleared))
    report = await asyncio.wrap_future(cleared)
    return {"verified": True, "switches": [one.fields() for one in report.still_off]}


def _turn_off(scope: Scope, drain: bool, actor: str, reason: str | None) -> Answer:
    with Store(warn=warn) as store:
        operator = Operator(store, actor)
        if is_for_all_accounts(store, scope):
            whole = operator.off_for_all_accounts(scope, drain=drain, reason=reason)
            return _with_verdict(whole) | ({} if whole.flip else {"verified": False})
        report = operator.off(scope, drain=drain, reason=reason)
    return _outcome(report) | ({} if report.flip else {"verified": False})


def _turn_on(scope: Scope, actor: str, reason: str | None, cleared: Future[OnReport]) -> None:
    try:
        with Store(warn=warn) as store:
            operator = Operator(store, actor)
            if is_for_all_accounts(store, scope):
                operator.on_for_all_accounts(scope, reason=reason)
            for note in operator.on(scope, reason=reason, on_cleared=cleared.set_result).notes:
                warn(note)
    except Exception as error:
        warn(describe(error)) if cleared.done() else cleared.set_exception(error)


async def act_in_thread(action: Action, actor: str) -> Answer:
    """With --all-accounts, other accounts' runs are stopped and killed too, and are named if left alone."""
    own = in_thread(act, action, actor)
    if action.verb not in ("stop", "kill", "pause", "unpause") or not membership.serves_all_accounts(Store()):
        return await own
    answer, others = await asyncio.gather(own, in_thread(_act_on_all_accounts, action, actor))
    for name in ("stopped", "matched", "problems", "left"):
        known = answer.get(name, [])
        answer[name] = [*known, *(one for one in others.get(name, ()) if one not in known)]
    return answer | {"verified": answer["verified"] and others["verified"]}


def _act_on_all_accounts(action: Action, actor: str) -> Answer:
    operator, selection = Operator(Store(), actor), _selection(action)
    if action.verb in ("stop", "kill"):
        is_clean = action.verb == "stop"
        report = operator.end_in_all_accounts(
            selection, is_clean=is_clean, grace=action.grace, reason=action.reason
        )
        answer = _with_verdict(report)
    else:
        report = operator.runs_of_all_accounts(selection)
        others = [run for run in report.runs if not operator.store.runs[run["id"]].exists()]
        notes = [f"only {run['account']} can {action.verb} run {run['id']}" for run in others]
        answer = {"verified": not others, "problems": notes}
    labels = {run[field] for run in report.runs for field in ("id", "name")}
    return answer | {"matched": [name for name in action.runs if name in labels]}


def act(action: Action, actor: str) -> Answer:
    with Store(warn=warn) as store:
        operator = Operator(store, actor)
        match action.verb:
            case "approve" | "deny":
                decide = operator.approve if action.verb == "approve" else operator.deny
                decide(action.effect, reason=action.reason)
                return {"verified": True}
            case "allow" | "refuse":
                return _answer_question(operator, action)
            case "pause" | "unpause":
                return _hold(operator, action)
            case "resume":
                return _resumed(operator.resume(_one_run(action)))
            case "resume-all":
                return _resumed(operator.resume_switched_off(scope_of(action.agent, action.tenant)))
            case "undo":
                return _undo(operator, action)
            case "revoke":
                revoked = operator.revoke_by_id(action.token, reason=action.reason)
                outcome = _outcome(revoked) | {"known": revoked.is_known}
                return outcome | {"verified": outcome["verified"] and revoked.is_recorded}
            case "stop":
                report = operator.stop(_selection(action), grace=action.grace, reason=action.reason)
            case "kill":
                report = operator.kill(_selection(action), reason=action.reason)
    return _outcome(report) | {"matched": [name for name in action.runs if name not in report.unmatched]}


def _one_run(action: Action) -> str:
    if len(action.runs) != 1 or not re.fullmatch("[0-9a-f]{12}", action.runs[0]):
        raise Error(f"{action.verb} takes one run's id")
    return action.runs[0]


def _hold(operator: Operator, action: Action) -> Answer:
    held = (operator.pause if action.verb == "pause" else operator.unpause)(_selection(action))
    answer = {"verified": not held.failed, "problems": held.notes if held.failed else []}
    matched = [name for name in action.runs if name not in held.unmatched]
    return answer | {"changed": [record.identity.id for record in held.changed], "matched": matched}


def _resumed(report: ResumeReport) -> Answer:
    notes = [*report.notes, *unknown_notes(report.unknown_effects)]
    return report.fields() | {"verified": not report.failed, "problems": notes}


def _undo(operator: Operator, action: Action) -> Answer:
    report = operator.undo(_one_run(action))
    refusals = [f"refused {report.found.name(one.path)}: {one.why}" for one in report.refused[:20]]
    answer = {"verified": not report.refused, "problems": list(map(storable, [*refusals, *report.notes]))}
    return answer | {"restored": len(report.rows), "undo": report.undo_id}


def _answer_question(operator: Operator, action: Action) -> Answer:
    if len(action.grants) != 1:
        raise Error(f"{action.verb} takes one grant")
    if action.verb == "refuse":
        operator.refuse(_one_run(action), action.grants[0])
        return {"verified": True}
    report = operator.allow(_one_run(action), action.grants)
    return {"verified": report.confirmed, "problems": [] if report.confirmed else report.notes}


def _selection(action: Action) -> Selection:
    """By whole id or name only: the start of an id could mean another run on each machine."""
    chosen = parse_selection(action.runs, action.agent, action.tenant, action.grants, action.everything, "/")
    return msgspec.structs.replace(chosen, is_exact=True)
