"""This machine, as the fleet's relay and the dashboard reach it: JSON in, the Operator, and JSON out.

Every call opens what it needs, so any thread may make one.
"""

import asyncio
import re
from concurrent.futures import Future
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from agent_run._control import effects
from agent_run._control.lookup import Selection, parse_selection
from agent_run._control.operator import Operator
from agent_run._control.reports import OnReport, StopReport
from agent_run._control.status import awaiting_hosts
from agent_run._policy import widening
from agent_run._state.actions.finishing import finish_ended_runs
from agent_run._state.history import output_log
from agent_run._state.history.events import RunView
from agent_run._state.live.record import view_of
from agent_run._state.store import Store
from agent_run._state.switch import Scope
from agent_run._supervisor.client.launching import warn
from agent_run._supervisor.client.waiting import in_thread, start_task
from agent_run._text import printable, shorten
from agent_run.errors import Error, describe

Answer = dict[str, Any]
_MOST_RUNS, _ENDED_RUNS, _EVENTS, _APPROVALS, _OUTPUT_BYTES = 500, 12, 40, 50, 32 << 10
_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")


class Action(Struct, frozen=True, kw_only=True):
    """On the runs that match all that is given. `everything` is for when nothing is."""

    verb: Literal["stop", "kill", "pause", "unpause", "approve", "deny", "allow", "refuse"]
    runs: tuple[str, ...] = ()
    agent: str | None = None
    tenant: str | None = None
    grants: tuple[str, ...] = ()  # for allow and refuse, the ones to add or to refuse
    everything: bool = False
    effect: str = ""
    grace: Annotated[float, Meta(ge=0, le=1e9)] | None = None
    reason: str | None = None


def snapshot(*, with_history: bool) -> Answer:
    """Without history it still has the switch and the live runs."""
    with Store(warn=warn) as store:
        store.create()
        records = finish_ended_runs(store)
        live = list(map(view_of, records))
        answer: Answer = {"switches": [flip.fields() for flip in store.switch.flips()]}
        answer |= {"runs": live[:_MOST_RUNS], "omitted": len(live[_MOST_RUNS:])}
        asked = awaiting_hosts(records)[:_APPROVALS]
        asked = [one | {"shown": widening.shown(one["host"], one["port"])} for one in asked]
        answer |= {"approvals": [], "events": [], "awaiting_hosts": asked}
        try:
            if with_history:
                database, ids = store.history.for_reading(), {view.id for view in live}
                ended = database.latest_ended_runs(_ENDED_RUNS)
                answer["runs"] += [view for view in ended if view.id not in ids]
                answer["events"] = list(map(_brief, database.events(after=database.last_seq() - _EVENTS)))
                answer["approvals"] = [
                    {name: getattr(effect, name) for name in ("id", "run", "name", "key", "detail", "time")}
                    for effect in effects.awaiting_approval(store)[:_APPROVALS]
                ]
        except (Error, OSError) as error:
            answer["problem"] = describe(error)
    return answer | {"runs": list(map(_shortened, answer["runs"]))}


def _brief(event: Answer) -> Answer:
    kept = {key: event.get(key) for key in ("seq", "time", "type", "run", "actor")}
    return kept | {"reason": shorten(event["reason"], 300)}


def _shortened(view: RunView) -> Answer:
    """A message to the broker is limited in size."""

    def cut(words: tuple[str, ...]) -> list[str]:
        return [shorten(word, 80) for word in words[:8]] + ["..."] * (len(words) > 8)

    fields: Answer = msgspec.to_builtins(view)
    return fields | {"command": cut(view.command), "grants": cut(view.grants)}


def output(run_id: str) -> Answer:
    """The end of a detached run's output, as text that a terminal would not act on."""
    if not re.fullmatch("[0-9a-f]{12}", run_id):
        raise Error("that is not a run's id")
    data = output_log.tail(Store().output_log(run_id), _OUTPUT_BYTES)
    lines = _ESCAPES.sub("", data.decode(errors="replace")).split("\n")
    shown = (line.rstrip("\r").rpartition("\r")[2].expandtabs() for line in lines)
    return {"text": "\n".join(map(printable, shown))}


def _outcome(report: StopReport) -> Answer:
    left = [{"run": one.run, "processes": one.processes[:20]} for one in report.left]
    return report.fields() | {"verified": not left, "left": left, "problems": report.notes}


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
        report = Operator(store, actor).off(scope, drain=drain, reason=reason)
    return _outcome(report) | ({} if report.flip else {"verified": False})


def _turn_on(scope: Scope, actor: str, reason: str | None, cleared: Future[OnReport]) -> None:
    try:
        with Store(warn=warn) as store:
            for note in Operator(store, actor).on(scope, reason=reason, on_cleared=cleared.set_result).notes:
                warn(note)
    except Exception as error:
        warn(describe(error)) if cleared.done() else cleared.set_exception(error)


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
                held = (operator.pause if action.verb == "pause" else operator.unpause)(_selection(action))
                return {"verified": not held.failed, "problems": held.notes if held.failed else []}
            case "stop":
                report = operator.stop(_selection(action), grace=action.grace, reason=action.reason)
            case "kill":
                report = operator.kill(_selection(action), reason=action.reason)
    return _outcome(report) | {"matched": [name for name in action.runs if name not in report.unmatched]}


def _answer_question(operator: Operator, action: Action) -> Answer:
    if len(action.runs) != 1 or len(action.grants) != 1 or not re.fullmatch("[0-9a-f]{12}", action.runs[0]):
        raise Error(f"{action.verb} takes one run's id and one grant")
    if action.verb == "refuse":
        operator.refuse(action.runs[0], action.grants[0])
        return {"verified": True}
    report = operator.allow(action.runs[0], action.grants)
    return {"verified": report.confirmed, "problems": [] if report.confirmed else report.notes}


def _selection(action: Action) -> Selection:
    """By whole id or name only: the start of an id could mean another run on each machine."""
    chosen = parse_selection(action.runs, action.agent, action.tenant, action.grants, action.everything, "/")
    return msgspec.structs.replace(chosen, is_exact=True)
