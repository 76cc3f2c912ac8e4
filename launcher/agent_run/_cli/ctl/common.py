"""What the agent-ctl commands share."""

from __future__ import annotations

import contextlib
import functools
import signal
from collections.abc import Iterator
from typing import Any

import click

from agent_run._cli import output
from agent_run._cli.entry import complain
from agent_run._policy.lifecycle.state_machine import WAITING
from agent_run._state.actions.finishing import catch_up
from agent_run._state.actions.stopping import Report
from agent_run._state.history.history import History
from agent_run._state.live.run import live_records
from agent_run._state.store import Store
from agent_run._text import shorten
from agent_run.errors import Error

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def say(text: str) -> None:
    complain("agent-ctl", text)


warn = functools.lru_cache(maxsize=256)(say)  # each is said once


def require_extra(extra: str, *modules: str) -> None:
    import importlib.util

    if not all(map(importlib.util.find_spec, modules)):
        raise Error(f'this needs the {extra} extra. In a clone of agent-run, run: pip install ".[{extra}]"')


def open_state() -> tuple[Store, History]:
    """Needs no file, so that it cannot stand in the way of a stop."""
    state = Store()
    click.get_current_context().with_resource(state.held())
    return state, History(state.path, warn)


def open_settled_state() -> tuple[Store, History]:
    """For commands that look: a run that is over, or whose supervisor has died, is first logged as that."""
    state, journal = open_state()
    state.create()
    catch_up(state, journal)
    return state, journal


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """A dropped ssh connection or a second Ctrl-C must not leave a kill half done."""
    held = (signal.SIGINT, signal.SIGHUP, signal.SIGTERM, signal.SIGTSTP)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, held)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def report_fields(report: Report, journal: History) -> dict[str, Any]:
    problems = [*report.problems, *filter(None, [journal.problem])]
    return {"stopped": [r.identity.id for r in report.stopped], "left": report.left, "problems": problems}


def print_report(report: Report, verb: str, *, as_json: bool) -> int:
    if not as_json:
        for record in report.stopped:
            is_parked = record.status.lifecycle.phase in WAITING and not (record.stop or record.kill)
            output.line(f"{'parked' if is_parked else verb} {record.identity.label}")
    for problem in report.problems:
        warn(problem)
    for left in report.left:
        warn(f"run {left.run} is NOT gone. Left: {', '.join(left.processes) or 'its init'}")
    return 1 if report.left else 0


def others_note(state: Store) -> str:
    """So that a mistyped selector does not pass for a quiet machine."""
    identities = [record.identity for record in live_records(state) if not record.is_stopping]
    labels = {
        f"--{field} {value}"
        for one in identities
        for field in ("agent", "tenant")
        if (value := getattr(one, field))
    }
    return f"; still live: {shorten(', '.join(sorted(labels)), 300)}" if labels else ""


def completer(*fields: str) -> Any:
    """Completes from the live runs."""

    def complete(_context: click.Context, _parameter: click.Parameter, start: str) -> list[str]:
        try:
            identities = [record.identity for record in live_records(Store())]
        except Error:
            return []
        words = {getattr(identity, field) for identity in identities for field in fields}
        return sorted(word for word in words if word and word.startswith(start))

    return complete


complete_run = completer("id", "name")
