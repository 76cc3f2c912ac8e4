"""This machine, as the relay and the dashboard see and work it: through the control plane, like agent-ctl.

Every call opens what it needs, so any thread may make one. Requests and answers are plain JSON values.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from agent_run._control import effects, followups, lookup, switching
from agent_run._policy.grants import parse_grants
from agent_run._state.actions import pausing, stopping
from agent_run._state.actions.finishing import catch_up, settle
from agent_run._state.history import output_log
from agent_run._state.history.events import RunView
from agent_run._state.history.history import History
from agent_run._state.live.record import Record, view_of
from agent_run._state.live.run import LiveRun, scan
from agent_run._state.store import Store
from agent_run._state.switch import Scope, Switch, new_flip
from agent_run._supervisor.client.replies import warn
from agent_run._text import printable, shorten
from agent_run.errors import Error, describe

Answer = dict[str, Any]
_MOST_RUNS, _ENDED_RUNS, _EVENTS, _APPROVALS, _OUTPUT_BYTES = 500, 12, 40, 50, 32 << 10
_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")


class Action(Struct, frozen=True, kw_only=True):
    """On the runs that match all that is given. `everything` is for when nothing is."""

    verb: Literal["stop", "kill", "pause", "unpause", "approve", "deny"]
    runs: tuple[str, ...] = ()
    agent: str | None = None
    tenant: str | None = None
    grants: tuple[str, ...] = ()
    everything: bool = False
    effect: str = ""
    grace: Annotated[float, Meta(ge=0, le=1e9)] | None = None
    reason: str | None = None


@contextlib.contextmanager
def _opened() -> Iterator[tuple[Store, History]]:
    state = Store()
    with state.held(), contextlib.closing(History(state.path, warn)) as journal:
        yield state, journal


def snapshot(*, with_history: bool) -> Answer:
    """Without history it still has the switch and the live runs."""
    with _opened() as (state, journal):
        state.create()
        live = [view_of(record) for record in catch_up(state, journal)]
        answer: Answer = {"switches": [flip.fields() for flip in Switch(state.switch).flips()]}
        answer |= {
            "runs": live[:_MOST_RUNS],
            "omitted": max(0, len(live) - _MOST_RUNS),
            "approvals": [],
            "events": [],
        }
        try:
            if with_history:
                database, ids = journal.for_reading(), {view.id for view in live}
                answer["runs"] += [
                    view for view in database.latest_ended_runs(_ENDED_RUNS) if view.id not in ids
                ]
                answer["events"] = list(map(_brief, database.events(after=database.last_seq() - _EVENTS)))
                answer["approvals"] = [
                    {name: getattr(effect, name) for name in ("id", "run", "name", "key", "detail", "time")}
                    for effect in effects.awaiting_approval(state, journal)[:_APPROVALS]
                ]
        except (Error, OSError) as error:
            answer["problem"] = describe(error)
    return answer | {"runs": list(map(_shortened, answer["runs"]))}


def _brief(event: Answer) -> Answer:
    return {key: event.get(key) for key in ("seq", "time", "type", "run", "actor")} | {
        "reason": shorten(event["reason"], 300)
    }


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
    return {
        "text": "\n".join(printable(line.rstrip("\r").rpartition("\r")[2].expandtabs()) for line in lines)
    }


def _outcome(report: stopping.Report) -> Answer:
    stopped = [record.identity.id for record in report.stopped]
    left = [{"run": one.run, "processes": one.processes[:20]} for one in report.left]
    return {"verified": not left, "stopped": stopped, "left": left, "problems": report.problems}


def flip(scope: Scope, wanted: str, actor: str, reason: str | None) -> Answer:
    """After `on`, call `settle_debts`."""
    with _opened() as (state, journal):
        if wanted == "on":
            switching.turn_on(state, journal, new_flip(scope, "on", actor, reason))
            return {"verified": True, "switches": [one.fields() for one in Switch(state.switch).flips()]}
        standing, report = switching.turn_off(state, journal, new_flip(scope, wanted, actor, reason))
    return _outcome(report) | ({} if standing else {"verified": False})


def settle_debts(scope: Scope) -> None:
    followups.settle_all_here(scope)


def act(action: Action, actor: str) -> Answer:
    with _opened() as (state, journal):
        if action.verb in ("approve", "deny"):
            effects.decide(
                state, journal, action.effect, actor, action.reason, approves=action.verb == "approve"
            )
            return {"verified": True}
        records, damaged = scan(state)
        records = _chosen(action, records)
        if action.verb in ("pause", "unpause"):
            return {"verified": all([_hold(state, journal, one, action.verb, actor) for one in records])}  # noqa: C419
        cause = stopping.user_cause("clean" if action.verb == "stop" else "emergency", actor, action.reason)
        if action.verb == "stop":
            report = stopping.stop_runs(state, journal, records, cause, action.grace, lambda *_: None)
        else:
            report = stopping.kill_runs(state, records, cause)
        stopping.end_damaged(damaged, report)
        report.problems += settle(state, journal, report.stopped)
        lookup.dismiss(_selection(action), journal)
    names = {name for record in records for name in (record.identity.id, record.identity.name)}
    return _outcome(report) | {"matched": [name for name in action.runs if name in names]}


def _chosen(action: Action, records: list[Record]) -> list[Record]:
    """By whole id or name only: the start of an id could mean another run on each machine."""
    if not (action.everything or action.runs or action.agent or action.tenant or action.grants):
        raise Error("no run was named")
    selection = _selection(action)
    named = [r for r in records if not action.runs or {r.identity.id, r.identity.name} & {*action.runs}]
    return [record for record in named if selection.admits(record.identity)]


def _selection(action: Action) -> lookup.Selection:
    grants = [grant for text in action.grants for grant in parse_grants(text)]
    return lookup.Selection(action.runs, action.agent, action.tenant, grants)


def _hold(state: Store, journal: History, record: Record, verb: str, actor: str) -> bool:
    run = LiveRun(state, record.identity.id)
    if verb == "unpause":
        pausing.unpause(run, journal, actor)
        return True
    return not record.is_stopping and pausing.pause(run, journal, actor)
