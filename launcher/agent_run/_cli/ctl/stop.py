"""agent-ctl stop, kill, pause and unpause."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import click

from agent_run._cli import output
from agent_run._cli.ctl.common import (
    complete_run,
    completer,
    json_option,
    open_settled_state,
    open_state,
    others_note,
    print_report,
    report_fields,
    uninterrupted,
    warn,
)
from agent_run._control import lookup
from agent_run._policy.grants import Grant, parse_grants
from agent_run._policy.settings import parse_label
from agent_run._policy.units import parse_duration
from agent_run._sandbox.host.account import actor
from agent_run._sandbox.host.files import trace
from agent_run._sandbox.host.resolve import absolute, current_directory
from agent_run._state.actions import pausing, stopping
from agent_run._state.actions.finishing import settle
from agent_run._state.history.history import History
from agent_run._state.live.record import Record
from agent_run._state.live.run import LiveRun, scan
from agent_run._state.store import Store
from agent_run._text import duration, plural
from agent_run.errors import Error, PolicyError

_SELECTORS = (
    click.argument("runs", nargs=-1, metavar="[RUN]...", shell_complete=complete_run),
    click.option(
        "--agent", metavar="TYPE", help="Runs of this agent type.", shell_complete=completer("agent")
    ),
    click.option("--tenant", metavar="T", help="Runs of this tenant.", shell_complete=completer("tenant")),
    click.option("--grant", "grants", metavar="GRANT", multiple=True, help="Runs that hold this grant."),
    click.option("--all", "everything", is_flag=True, help="Every run."),
    json_option,
)
_reason = click.option("--reason", metavar="TEXT", help="Why, for the log.")


def _selecting(function: Callable[..., int]) -> Callable[..., int]:
    for decorate in reversed(_SELECTORS):
        function = decorate(function)
    return function


def _selection(
    runs: Sequence[str], agent: str | None, tenant: str | None, grants: Sequence[str], everything: bool
) -> lookup.Selection:
    if bool(runs or grants or agent is not None or tenant is not None) == everything:
        raise PolicyError("say which runs, with either RUN..., --agent, --tenant and --grant, or --all")
    wanted = [
        Grant(grant.kind, grant.path and trace(absolute(grant.path, current_directory()))[0], grant.target)
        for text in grants
        for grant in parse_grants(text)
    ]
    agent = agent if agent is None else parse_label(agent, "--agent")
    return lookup.Selection(
        runs, agent, tenant if tenant is None else parse_label(tenant, "--tenant"), wanted
    )


def _choose(
    selection: lookup.Selection,
    opener: Callable[[], tuple[Store, History]] = open_state,
    *,
    is_stop: bool = False,
) -> tuple[Store, History, list[Record]]:
    """The selection is made first, since on macOS opening the state changes the working directory."""
    state, journal = opener()
    records, ended = lookup.select(selection, state, journal)
    for view in ended:
        warn(f"run {view.id} has already ended: {view.outcome}")
        if is_stop:
            with contextlib.suppress(Error, OSError):
                journal.open().dismiss(view.id)
    if not records and not ended:
        warn(f"no live run matches{others_note(state)}")
    return state, journal, records


def _conclude(
    state: Store,
    journal: History,
    selection: lookup.Selection,
    report: stopping.Report,
    verb: str,
    as_json: bool,
) -> int:
    stopping.end_damaged(scan(state)[1], report)
    report.problems += settle(state, journal, report.stopped)
    if dismissed := lookup.dismiss(selection, journal):
        warn(f"`on --resume` will now pass over {plural(len(dismissed), 'run')} that the switch had killed")
    if as_json:
        output.document(report_fields(report, journal))
    return print_report(report, verb, as_json=as_json)


def _countdown(waiting: Sequence[Record], seconds: float) -> None:
    who = waiting[0].identity.label if len(waiting) == 1 else plural(len(waiting), "run")
    warn(f"asked to stop; killing {who} in {duration(math.ceil(seconds - 0.05))}")


@click.command(short_help="Stop runs cleanly: SIGTERM, a countdown, then the kill.")
@_selecting
@click.option("--grace", metavar="DURATION", help="How long they get. Default: each run's own --grace.")
@_reason
def stop(grace: str | None, reason: str | None, as_json: bool, **selectors: Any) -> int:
    """Send SIGTERM to every process of the runs, count down, then kill what is left.

    Exits 0 only once every process is seen to be gone. A stopped run is never restarted.

    \b
    Examples:
      agent-ctl stop nightly
      agent-ctl stop --agent crawler --grace 30s --reason "deploying"
    """
    seconds = None if grace is None else parse_duration(grace, "--grace", allow_zero=True)
    state, journal, records = _choose(selection := _selection(**selectors), is_stop=True)
    cause = stopping.user_cause("clean", actor(), reason)
    report = stopping.stop_runs(state, journal, records, cause, seconds, _countdown)
    return _conclude(state, journal, selection, report, "stopped", as_json)


@click.command(short_help="Freeze and kill runs at once.")
@_selecting
@_reason
def kill(reason: str | None, as_json: bool, **selectors: Any) -> int:
    """Freeze and kill runs at once. New launches are still allowed; `off` blocks those too.

    Exits 0 only once every process is seen to be gone.

    \b
    Examples:
      agent-ctl kill 3f9c
      agent-ctl kill --grant network --reason "leak suspected"
    """
    state, journal, records = _choose(selection := _selection(**selectors), is_stop=True)
    with uninterrupted():
        report = stopping.kill_runs(state, records, stopping.user_cause("emergency", actor(), reason))
        return _conclude(state, journal, selection, report, "killed", as_json)


@click.command(short_help="Freeze runs where they are.")
@_selecting
def pause(as_json: bool, **selectors: Any) -> int:
    """Freeze runs where they are. Their timeouts stand still, and they are not restarted meanwhile.

    \b
    Example:
      agent-ctl pause --tenant acme
    """
    state, journal, records = _choose(_selection(**selectors))
    paused, left = [], []
    for record in records:
        label, tree = record.identity.label, record.status.tree
        if record.is_stopping:
            warn(f"{label} is being stopped, so it was not paused")
            left.append(record)
        elif pausing.pause(LiveRun(state, record.identity.id), journal, actor()):
            paused.append(record)
            if tree.init and not tree.cgroup_path:
                warn(f"{label} has no cgroup, so it is held by SIGSTOP, which a hostile program can undo")
        else:
            warn(f"{label} has not wholly come to rest. To end it: agent-ctl kill {record.identity.id}")
            left.append(record)
    _print_changed("paused", paused, left, as_json)
    return 1 if left else 0


@click.command(short_help="Let paused runs go on.")
@_selecting
def unpause(as_json: bool, **selectors: Any) -> int:
    """Let paused runs go on.

    \b
    Example:
      agent-ctl unpause --all
    """
    state, journal, chosen = _choose(_selection(**selectors), open_settled_state)
    records = [record for record in chosen if record.pause]
    for record in records:
        pausing.unpause(LiveRun(state, record.identity.id), journal, actor())
    _print_changed("unpaused", records, [], as_json)
    return 0


def _print_changed(verb: str, changed: list[Record], left: list[Record], as_json: bool) -> None:
    if as_json:
        output.document({verb: [r.identity.id for r in changed], "failed": [r.identity.id for r in left]})
        return
    for record in changed:
        output.line(f"{verb} {record.identity.label}")


COMMANDS = (stop, kill, pause, unpause)
