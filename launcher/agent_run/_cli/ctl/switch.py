"""agent-ctl off, on and status."""

from __future__ import annotations

import contextlib
import os
import time
from typing import Any

import click
from msgspec.structs import replace

from agent_run._cli import output
from agent_run._cli.ctl.common import (
    completer,
    json_option,
    open_state,
    others_note,
    print_report,
    report_fields,
    uninterrupted,
    warn,
)
from agent_run._control import lookup, switching
from agent_run._sandbox.host.account import actor
from agent_run._state.actions.finishing import catch_up
from agent_run._state.history.events import timestamp
from agent_run._state.history.history import History
from agent_run._state.live.run import LiveRun
from agent_run._state.store import Store
from agent_run._state.switch import GLOBAL, Flip, Scope, Switch, new_flip, scope_of
from agent_run._text import plural
from agent_run.errors import Error

_agent = click.option(
    "--agent", metavar="TYPE", help="Only this agent type.", shell_complete=completer("agent")
)
_tenant = click.option("--tenant", metavar="T", help="Only this tenant.", shell_complete=completer("tenant"))
_reason = click.option("--reason", metavar="TEXT", help="Why, for the log and for whoever is refused.")


def _reach(state: Store) -> dict[str, str]:
    return {"account": actor().rpartition(" as ")[2], "host": os.uname().nodename, "directory": state.root}


def _reach_line(state: Store) -> str:
    return "This covers the account {account} on {host} ({directory}), and no other.".format(**_reach(state))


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
        standing, report = switching.turn_off(state, journal, wanted)
    if as_json:
        flip = standing.fields() if standing else {"scope": str(wanted.scope), "state": "on"}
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
@click.option("--resume", is_flag=True, help="Bring back the detached runs that the switch killed.")
@click.option(
    "--fleet", is_flag=True, help="Clear what the fleet or its lease set here, as when the broker is gone."
)
@json_option
def on(
    agent: str | None, tenant: str | None, reason: str | None, resume: bool, fleet: bool, as_json: bool
) -> int:
    """Allow launches again, and release parked claims. Other scopes stay off.

    Nothing that a person stopped comes back, even with --resume.

    \b
    Examples:
      agent-ctl on
      agent-ctl on --agent crawler --resume
    """
    from agent_run._control import followups

    scope = scope_of(agent, tenant)
    state, journal = open_state()
    scopes = [replace(scope, origin=origin) for origin in ("fleet", "lease")] if fleet else [scope]
    changed = (
        sum(switching.turn_on(state, journal, new_flip(one, "on", actor(), reason)) for one in scopes) > 0
    )
    catch_up(state, journal)
    settled = followups.settle_all(state, journal, scope, actor(), warn)
    resumed, failed = _resume_all(state, journal, scope) if resume else ([], [])
    still_off = Switch(state.switch).flips()
    if as_json:
        fields = {
            "scope": str(scope),
            "state": "on",
            "changed": changed,
            "resumed": resumed,
            "failed": failed,
        }
        fields["receipts"] = [effect.receipt for effect in settled]
        output.document(fields | {"switches": [flip.fields() for flip in still_off]})
        return int(bool(failed))
    output.line(f"{scopes[0].title} is {'' if changed else 'already '}on.")
    for flip in still_off:
        output.line(f"But {_flip_line(flip)}. To clear that: {flip.scope.remedy}")
    for line in (*map(followups.summary, settled), *(f"resumed {run_id}" for run_id in resumed)):
        output.line(line)
    if resume and not (resumed or failed):
        output.line("no detached run was left to resume.")
    return int(bool(failed))


def _resume_all(state: Store, journal: History, scope: Scope) -> tuple[list[str], list[str]]:
    from agent_run._control import resuming

    resumed, failed = [], []
    for run_id in resuming.ended_by_the_switch(journal, scope):
        try:
            if resuming.resume(state, journal, run_id, actor(), warn, only_if_toggled=True):
                resumed.append(run_id)
        except Error as error:
            warn(f"run {run_id} was not resumed: {error}. Then: agent-ctl resume {run_id}")
            failed.append(run_id)
    return resumed, failed


def _waiting_on_people(state: Store, journal: History) -> dict[str, Any]:
    """The switch must be readable without history, so these are left out if that is not."""
    from agent_run._control import effects
    from agent_run._state.history.ledger import Ledger

    found: dict[str, Any] = {"breakers": [], "awaiting_approval": [], "claims_owed": [], "outbox_owed": []}
    with contextlib.suppress(Error, OSError):
        if os.path.exists(journal.path):
            ledger = Ledger(journal.for_reading())
            found["breakers"] = [
                {"tool": name, "tenant": tenant, "state": "open" if one.is_open(time.time()) else "half-open"}
                | {"failures": one.failures, "retry_at": timestamp(one.retry_at)}
                for tenant, name, one in ledger.tripped_breakers()
            ]
            found["awaiting_approval"] = [effect.id for effect in effects.awaiting_approval(state, journal)]
            for owed in (e for e in ledger.in_state("held") if not LiveRun(state, e.run).exists()):
                if owed.kind == "claim":
                    found["claims_owed"].append(owed.id)
                elif lookup.find_ended(owed.run, journal).outcome == "exited":
                    found["outbox_owed"].append(owed.id)
    return found


@click.command(short_help="What is off, since when, by whom, and why.")
@json_option
def status(as_json: bool) -> None:
    """Show what is off, since when, by whom, and why."""
    state, journal = open_state()
    flips = Switch(state.switch).flips()
    live = len(catch_up(state, journal))
    states = {flip.state for flip in flips if flip.scope.value is None}
    overall = next((name for name in ("off", "draining") if name in states), "on")
    waiting = _waiting_on_people(state, journal)
    if as_json:
        switches = [flip.fields() for flip in flips]
        output.document(
            {"state": overall, "switches": switches, "live_runs": live, "reach": _reach(state)} | waiting
        )
        return
    if overall == "on":
        output.line("the master switch is on")
    for flip in flips:
        output.line(_flip_line(flip))
    for one in waiting["breakers"]:
        whose = f" of tenant {one['tenant']}" if one["tenant"] else ""
        until = f"until {one['retry_at'][:19]}Z" if one["state"] == "open" else "and lets one call try"
        output.line(
            f"the breaker for {one['tool']}{whose} is {one['state']} {until}, after "
            f"{plural(one['failures'], 'failure')}"
        )
    if count := len(waiting["awaiting_approval"]):
        output.line(f"{plural(count, 'effect')} awaiting approval. See: agent-ctl effects")
    if count := len(waiting["claims_owed"]):
        output.line(f"{plural(count, 'claim')} of ended runs not yet released. That is done by: agent-ctl on")
    if count := len(waiting["outbox_owed"]):
        output.line(f"{plural(count, 'deferred command')} of ended runs will run at: agent-ctl on")
    output.line(f"{plural(live, 'live run')}. {_reach_line(state)}")


COMMANDS = (off, on, status)
