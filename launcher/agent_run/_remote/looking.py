"""Reading this machine for the fleet and the dashboard. Every call opens what it needs."""

import base64
import collections
import itertools
import re
import shlex
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from agent_run._control import effects, key_rules, lookup, resuming, token_list
from agent_run._control.operator import Operator
from agent_run._control.status import awaiting_hosts
from agent_run._policy import budgets, widening
from agent_run._remote.local import Answer
from agent_run._state import membership
from agent_run._state.actions.finishing import finish_ended_runs
from agent_run._state.history import output_log
from agent_run._state.history.events import RunView
from agent_run._state.store import Store
from agent_run._state.switch import GLOBAL, Scope
from agent_run._supervisor.client.launching import warn
from agent_run._text import printable, shorten, storable
from agent_run.errors import Error, describe

_MOST_RUNS, _ENDED_RUNS, _EVENTS, _APPROVALS, _FOUND, _DETAILS = 500, 12, 40, 50, 50, 500
_OUTPUT_BYTES, _PLAIN_OUTPUT_BYTES, _PATCH_BYTES = 256 << 10, 32 << 10, 512 << 10
_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")


class Query(Struct, frozen=True, kw_only=True):
    about: Literal["run", "details", "output", "changes", "search", "approvals", "tokens"]
    run: str = ""  # a whole id, or a name
    text: Annotated[str, Meta(max_length=500)] = ""  # to search for
    skip: Annotated[int, Meta(ge=0, le=1 << 30)] = 0  # so many of the runs that are found
    cursor: str = ""  # in the output
    backlog: Annotated[int, Meta(ge=0)] | None = None


def answer(query: Query) -> Answer:
    """A query about a run that is not on this machine gets `found: false`."""
    with Store(warn=warn) as store:
        operator = Operator(store, "")
        operator.look()
        match query.about:
            case "search":
                return _search(store, query)
            case "approvals":
                return {"effects": msgspec.to_builtins(effects.awaiting_approval(store))}
            case "tokens":
                return {"tokens": token_list.known(store)}
        if (view := lookup.find_exactly(query.run, store)) is None:
            return {"found": False}
        match query.about:
            case "run":
                return {"found": True, "run": key_rules.with_rules(store, view)}
            case "output":
                return {"found": True, **_output(store, view, query)}
            case "changes":
                return {"found": True, **_changes(operator, view)}
        return {"found": True, **_details(store, view)}


def snapshot(*, with_history: bool) -> Answer:
    """Without history it still has the switch and the live runs."""
    with Store(warn=warn) as store:
        store.create()
        records = finish_ended_runs(store)
        live = [msgspec.to_builtins(lookup.view_with_spending(record, store)) for record in records]
        live += _other_accounts_runs(store, {run["id"] for run in live})
        found: Answer = {"switches": [flip.fields() for flip in store.switch.flips()]}
        found |= {"runs": live[:_MOST_RUNS], "omitted": len(live[_MOST_RUNS:])}
        asked = awaiting_hosts(records)[:_APPROVALS]
        asked = [one | {"shown": widening.shown(one["host"], one["port"])} for one in asked]
        found |= {"approvals": [], "events": [], "awaiting_hosts": asked}
        try:
            if with_history:
                _add_history(store, found)
        except (Error, OSError) as error:
            found["problem"] = describe(error)
    return found | {"runs": list(map(_shortened, found["runs"]))}


def _other_accounts_runs(store: Store, own: set[str]) -> list[Answer]:
    if not membership.serves_all_accounts(store):
        return []
    return [run for run in Operator(store, "").runs_of_all_accounts().runs if run["id"] not in own]


def _add_history(store: Store, found: Answer) -> None:
    found["budgets"] = [_standing(one.fields()) for one in store.budgets.all()] if store.has_budgets() else []
    database, ids = store.history.for_reading(), {run["id"] for run in found["runs"]}
    found["runs"] += [
        msgspec.to_builtins(v) for v in database.latest_ended_runs(_ENDED_RUNS) if v.id not in ids
    ]
    found["events"] = list(map(_brief, database.events(after=database.last_seq() - _EVENTS)))
    found["approvals"] = [
        {name: getattr(effect, name) for name in ("id", "run", "name", "key", "detail", "time")}
        for effect in effects.awaiting_approval(store)[:_APPROVALS]
    ]
    found["resumable"] = _resumable(store, found["events"])


def _resumable(store: Store, events: list[Answer]) -> Answer | None:
    """What `on --resume` would bring back. The search is slow, so it is made only soon after an `on`."""
    last = next((event for event in reversed(events) if event["type"] == "sandbox-toggled"), None)
    if last is None or last["state"] != "on":
        return None
    kind, _, value = last["scope"].partition(":")
    views = (view for view, _ in resuming.switched_off(store, Scope(kind, value) if value else GLOBAL))
    names = [view.name or view.id for view in views if not store.switch.blocking((view.agent,), view.tenant)]
    selector = {kind: value} if value else {}
    return {"count": len(names), "names": names[:10], "selector": selector} if names else None


def _brief(event: Answer, limit: int = 300) -> Answer:
    kept = {
        key: event.get(key) for key in ("seq", "time", "type", "run", "actor", "state", "scope", "origin")
    }
    return kept | {"reason": shorten(event["reason"], limit)}


def _shortened(run: Answer) -> Answer:
    """A list needs no more, and a message to the broker is limited in size."""

    def cut(words: list[str]) -> list[str]:
        return [shorten(word, 80) for word in words[:8]] + ["..."] * (len(words) > 8)

    return run | {"command": cut(run["command"]), "grants": cut(run["grants"]), "left": _budgets_of(run)}


def _share(name: str, key: str, spent: float, limit: float) -> Answer:
    left = f"{budgets.amount(key, budgets.rounded(key, max(0.0, limit - spent)))} left"
    return {"name": name, "spent": spent, "limit": limit, "left": left}


def _standing(fields: Answer) -> Answer:
    if fields["key"] is None:
        return {"name": fields["reason"], "spent": 1, "limit": 1, "left": "unknown"}
    return _share(f"{fields['scope']} {fields['budget']}", fields["key"], fields["spent"], fields["limit"])


def _budgets_of(run: Answer) -> list[Answer]:
    """Not its rates, whose windows only its supervisor follows."""
    limits = (budgets.parse_budget(spelt, "its budget") for spelt in run["budgets"])
    return [
        _share(budgets.spell(b), b.key, run["spent"].get(b.key, 0), b.limit) for b in limits if not b.window
    ]


def _search(store: Store, query: Query) -> Answer:
    """Newest first, the runs in which every word occurs."""
    words = storable(query.text).casefold().split()

    def matches(view: RunView) -> bool:
        fields = (view.id, view.name, view.agent, view.tenant, view.outcome or view.state, view.reason)
        text = " ".join(filter(None, (*fields, view.workspace, *view.command, *view.grants))).casefold()
        return all(word in text for word in words)

    def views() -> Iterator[RunView]:
        live = {
            record.identity.id: lookup.view_with_spending(record, store) for record in store.runs.records()
        }
        yield from reversed(live.values())
        plain = [word for word in words if re.fullmatch(r"[a-z0-9_./:-]+", word)]  # these are so in JSON too
        yield from (
            view for view in store.history.for_reading().runs_holding(plain[:20]) if view.id not in live
        )

    found = list(itertools.islice(filter(matches, views()), query.skip, query.skip + _FOUND + 1))
    return {
        "runs": [_shortened(msgspec.to_builtins(view)) for view in found[:_FOUND]],
        "more": len(found) > _FOUND,
    }


def _details(store: Store, view: RunView) -> Answer:
    run, database = key_rules.with_rules(store, view), store.history.for_reading()
    events = collections.deque(database.events(run=view.id), _DETAILS)
    denials = itertools.islice(database.events(run=view.id, types=["denied"]), _DETAILS)
    fields = ("id", "kind", "name", "state", "detail", "note")
    done = effects.of_run(store, view)[-_DETAILS:]
    return {
        "run": run | {"line": shlex.join(view.command), "left": _budgets_of(run)},
        "spending": [
            f"{key}: {budgets.use(key, view.spent)}" for key in view.spent if key not in budgets.TOKEN_KINDS
        ],
        "denials": [event["reason"] for event in denials],
        "effects": [{name: getattr(effect, name) for name in fields} for effect in done],
        "events": [_brief(event, 4000) for event in events],
        "has_snapshot": view.id in store.snapshots.owners(),
    }


def _changes(operator: Operator, view: RunView) -> Answer:
    report, rows, room = operator.diff(view.id), list[dict[str, Any]](), _PATCH_BYTES
    for row, patch in itertools.islice(report.patches(is_raw=False), _DETAILS):
        text = patch.text.decode(errors="replace") if len(patch.text) <= room else None
        room -= len(text or "")
        rows.append(row.fields() | {"summary": patch.summary, "patch": text})
    return {
        "changes": rows,
        "omitted": len(report.rows) - len(rows),
        "notes": list(map(storable, report.notes)),
    }


def _output(store: Store, view: RunView, query: Query) -> Answer:
    path, is_live = lookup.output_log_of(view, store), store.runs[view.id].is_supervised()
    data, cursor = output_log.read_on(path, query.cursor, _OUTPUT_BYTES, backlog=query.backlog)
    size = output_log.terminal_size(path)
    found = {"id": view.id, "data": base64.b64encode(data).decode(), "cursor": cursor, "is_live": is_live}
    found["is_behind"] = len(data) == _OUTPUT_BYTES and bool(query.cursor)
    return found | {"size": [size.rows, size.columns] if size else None}


def plain_output(run_id: str) -> Answer:
    """The end of a run's output, as text that a terminal would not act on."""
    if not re.fullmatch("[0-9a-f]{12}", run_id):
        raise Error("that is not a run's id")
    data = output_log.tail(Store().output_log(run_id), _PLAIN_OUTPUT_BYTES)
    lines = _ESCAPES.sub("", data.decode(errors="replace")).split("\n")
    shown = (line.rstrip("\r").rpartition("\r")[2].expandtabs() for line in lines)
    return {"text": "\n".join(map(printable, shown))}
