"""agent-ctl stop, kill, pause and unpause."""

import math
from collections.abc import Sequence
from typing import Any

import click

from agent_run._cli import output
from agent_run._cli.ctl import acting, common
from agent_run._cli.ctl.acting import warn
from agent_run._control.lookup import Selection, parse_selection
from agent_run._control.reports import PauseReport, StopReport
from agent_run._policy.values import parse_duration
from agent_run._sandbox.host.files import current_directory
from agent_run._state.history.events import RunView
from agent_run._state.live.record import Record
from agent_run._state.store import Store
from agent_run._text import duration, plural


def _selection(selectors: dict[str, Any]) -> Selection:
    """To be made before the store is opened, which on macOS changes the working directory."""
    has_paths = any(":" in grant for grant in selectors["grants"])  # a stop must work in a deleted directory
    return parse_selection(**selectors, cwd=current_directory() if has_paths else "/")


def _say_what_was_not_found(store: Store, ended: list[RunView], has_found: bool) -> None:
    for view in ended:
        warn(f"run {view.id} has already ended: {view.outcome}")
    if not (ended or has_found):
        warn(f"no live run matches{acting.others_note(store)}")


def _print_stop(store: Store, report: StopReport, verb: str, as_json: bool) -> int:
    _say_what_was_not_found(store, report.already_ended, bool(report.stopped or report.left))
    if report.dismissed:
        count = plural(len(report.dismissed), "run")
        warn(f"`on --resume` will now pass over {count} that the switch had killed")
    return acting.print_report(store, report, verb, as_json)


def _print_pause(store: Store, report: PauseReport, verb: str, as_json: bool) -> int:
    _say_what_was_not_found(store, report.already_ended, report.has_found)
    for note in report.notes:
        warn(note)
    if as_json:
        changed, failed = ([one.identity.id for one in some] for some in (report.changed, report.failed))
        output.document({verb: changed, "failed": failed})
    else:
        output.lines(f"{verb} {record.identity.label}" for record in report.changed)
    return 1 if report.failed else 0


def _countdown(waiting: Sequence[Record], seconds: float) -> None:
    who = waiting[0].identity.label if len(waiting) == 1 else plural(len(waiting), "run")
    warn(f"asked to stop; killing {who} in {duration(math.ceil(seconds - 0.05))}")


@click.command(short_help="Stop runs cleanly: SIGTERM, a countdown, then the kill.")
@common.selecting
@common.grace_option
@common.reason_option
def stop(grace: str | None, reason: str | None, as_json: bool, **selectors: Any) -> int:
    """Send SIGTERM to every process of the runs, count down, then kill what is left.

    Exits 0 only once every process is seen to be gone. A stopped run is never restarted.

    \b
    Examples:
      agent-ctl stop nightly
      agent-ctl stop --agent crawler --grace 30s --reason "deploying"
    """
    seconds = None if grace is None else parse_duration(grace, "--grace", allow_zero=True)
    selection, operator = _selection(selectors), acting.operator()
    report = operator.stop(selection, grace=seconds, reason=reason, countdown=_countdown)
    return _print_stop(operator.store, report, "stopped", as_json)


@click.command(short_help="Freeze and kill runs at once.")
@common.selecting
@common.reason_option
def kill(reason: str | None, as_json: bool, **selectors: Any) -> int:
    """Freeze and kill runs at once. New launches are still allowed; `off` blocks those too.

    Exits 0 only once every process is seen to be gone.

    \b
    Examples:
      agent-ctl kill 3f9c
      agent-ctl kill --grant network --reason "leak suspected"
    """
    selection, operator = _selection(selectors), acting.operator()
    with acting.uninterrupted():
        return _print_stop(operator.store, operator.kill(selection, reason=reason), "killed", as_json)


@click.command(short_help="Freeze runs where they are.")
@common.selecting
def pause(as_json: bool, **selectors: Any) -> int:
    """Freeze runs where they are. Their timeouts stand still, and they are not restarted meanwhile.

    \b
    Example:
      agent-ctl pause --tenant acme
    """
    selection, operator = _selection(selectors), acting.operator()
    return _print_pause(operator.store, operator.pause(selection), "paused", as_json)


@click.command(short_help="Let paused runs go on.")
@common.selecting
def unpause(as_json: bool, **selectors: Any) -> int:
    """Let paused runs go on.

    \b
    Example:
      agent-ctl unpause --all
    """
    selection, operator = _selection(selectors), acting.operator()
    return _print_pause(operator.store, operator.unpause(selection), "unpaused", as_json)
