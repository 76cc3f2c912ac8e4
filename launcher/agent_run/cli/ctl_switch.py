"""agent-ctl off, on and status."""

from __future__ import annotations

import os
from typing import Any

import click

from agent_run.cli import output
from agent_run.cli.ctl_common import (
    completer,
    json_option,
    open_state,
    others_note,
    print_report,
    report_fields,
    uninterrupted,
)
from agent_run.control import flipping
from agent_run.control.settling import catch_up
from agent_run.control.state_directory import StateDirectory
from agent_run.control.switch import GLOBAL, Flip, Switch, new_flip, scope_of
from agent_run.host.account import actor
from agent_run.text import plural

_agent = click.option(
    "--agent", metavar="TYPE", help="Only this agent type.", shell_complete=completer("agent")
)
_tenant = click.option("--tenant", metavar="T", help="Only this tenant.", shell_complete=completer("tenant"))
_reason = click.option("--reason", metavar="TEXT", help="Why, for the log and for whoever is refused.")


def _reach(state: StateDirectory) -> dict[str, str]:
    return {"account": actor().rpartition(" as ")[2], "host": os.uname().nodename, "directory": state.root}


def _reach_line(state: StateDirectory) -> str:
    return "This covers the account {account} on {host} ({directory}), and no other.".format(**_reach(state))


def _flip_fields(flip: Flip) -> dict[str, Any]:
    fields = {"scope": str(flip.scope), "state": flip.state, "toggle_id": flip.toggle_id}
    return fields | {"since": flip.time, "actor": flip.actor, "reason": flip.reason}


def _flip_line(flip: Flip) -> str:
    by = f" since {flip.time[:19]}Z, by {flip.actor}" if flip.actor else ""
    return f"{flip.scope.title} is {flip.state}{by}: {flip.reason}"


@click.command(short_help="The master switch: block launches, and kill what runs.")
@_agent
@_tenant
@click.option("--drain", is_flag=True, help="Let what is running finish.")
@_reason
@json_option
def off(agent: str | None, tenant: str | None, drain: bool, reason: str | None, as_json: bool) -> int:
    """Block launches and restarts, and kill what runs. It stays off until `on`, across reboots.

    Exits 0 only once every process is seen to be gone.

    \b
    Examples:
      agent-ctl off --reason "bad prompt shipped"
      agent-ctl off --tenant acme --drain
    """
    wanted = new_flip(scope_of(agent, tenant), "draining" if drain else "off", actor(), reason)
    state, journal = open_state()
    with uninterrupted():
        standing, report = flipping.turn_off(state, journal, wanted)
    if as_json:
        flip = _flip_fields(standing) if standing else {"scope": str(wanted.scope), "state": "on"}
        output.document(flip | {"reach": _reach(state)} | report_fields(report, journal))
    status = print_report(report, "killed", as_json=as_json)
    if standing and not as_json:
        already = "" if standing is wanted else "already "
        count = plural(len(report.stopped), "run")
        others = others_note(state) if standing.scope != GLOBAL or drain else ""
        result = f"launches blocked, {count} ended{others}"
        output.line(f"{standing.scope.title} is {already}{standing.state}: {result}.")
        output.line(_reach_line(state))
    return status if standing else 1


@click.command(short_help="Allow launches again.")
@_agent
@_tenant
@_reason
@json_option
def on(agent: str | None, tenant: str | None, reason: str | None, as_json: bool) -> None:
    """Allow launches again. Nothing that was stopped comes back, and other scopes stay off.

    \b
    Examples:
      agent-ctl on
      agent-ctl on --agent crawler
    """
    scope = scope_of(agent, tenant)
    state, journal = open_state()
    changed = flipping.turn_on(state, journal, new_flip(scope, "on", actor(), reason))
    still_off = Switch(state.switch).flips()
    if as_json:
        fields = {"scope": str(scope), "state": "on", "changed": changed}
        output.document(fields | {"switches": [_flip_fields(flip) for flip in still_off]})
        return
    output.line(f"{scope.title} is {'' if changed else 'already '}on.")
    for flip in still_off:
        output.line(f"But {_flip_line(flip)}. To clear that: agent-ctl on{flip.scope.option}")


@click.command(short_help="What is off, since when, by whom, and why.")
@json_option
def status(as_json: bool) -> None:
    """Show what is off, since when, by whom, and why."""
    state, journal = open_state()
    flips = Switch(state.switch).flips()
    live = len(catch_up(state, journal))
    states = {flip.state for flip in flips if flip.scope == GLOBAL}
    overall = next((name for name in ("off", "draining") if name in states), "on")
    if as_json:
        switches = [_flip_fields(flip) for flip in flips]
        output.document({"state": overall, "switches": switches, "live_runs": live, "reach": _reach(state)})
        return
    if overall == "on":
        output.line("the master switch is on")
    for flip in flips:
        output.line(_flip_line(flip))
    output.line(f"{plural(live, 'live run')}. {_reach_line(state)}")


COMMANDS = (off, on, status)
