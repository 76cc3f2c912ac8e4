"""agent-ctl fleet: the group, its switch, and what concerns whole machines."""

from __future__ import annotations

import datetime
import shlex
import time
from typing import TYPE_CHECKING, Any

import click
import msgspec

from agent_run._cli import output, streams
from agent_run._cli.ctl import common, fleet_join, fleet_runs
from agent_run._cli.ctl.acting import say, warn
from agent_run._cli.ctl.fleet_common import (
    NONE_JOINED,
    Answer,
    is_whole,
    report,
    row,
    switches,
    timeout_option,
    with_fleet,
)
from agent_run._cli.ctl.runs import check_types, event_line, state_cell
from agent_run._policy.values import parse_duration
from agent_run._sandbox.host.extras import require_extra
from agent_run._state.history.events import RunView
from agent_run._state.switch import Scope, scope_of
from agent_run._text import plural, shorten

if TYPE_CHECKING:
    from agent_run._remote.fleet.client import Fleet
    from agent_run._remote.fleet.switching import Flipped


@click.group(
    commands=[fleet_join.join, fleet_join.unit, *fleet_runs.COMMANDS],
    short_help="One switch for many machines.",
)
def fleet() -> None:
    """Act on every machine that has joined a NATS broker.

    Each machine's own `agent-ctl off` needs none of this.
    """


def _print_flip(scope: Scope, flipped: Flipped, as_json: bool) -> int:
    state, here, answers = flipped.state, flipped.here, flipped.machines

    def confirmed(answer: Answer) -> str:
        if state == "on":
            resumed = f", resumed {', '.join(answer['resumed']) or 'nothing'}" if "resumed" in answer else ""
            return (f"on, but {', '.join(still)}" if (still := switches(answer)) else "on") + resumed
        word = "verified stopped" if state == "off" else "draining"
        return f"{word}, {plural(len(answer['stopped']), 'run')} ended"

    is_done = is_whole(answers) and (here is None or here["status"] == "confirmed")
    if as_json:
        fields = {"scope": str(scope), "state": state, "confirmed": is_done, "machines": answers}
        output.document(fields | {"here": here, "problem": flipped.problem})
    else:
        output.table(row(answer, confirmed) for answer in ([here] if here else []) + answers)
    if flipped.problem:
        if here and here["status"] == "confirmed":
            say(f"only this machine is {state}, and the others may NOT be: {flipped.problem}")
        else:
            say(f"this machine and the others may NOT be {state}: {flipped.problem}")
    elif not answers:
        say(NONE_JOINED)
    elif any(answer["status"] == "unreachable" for answer in answers):
        say("the order is stored, and a machine that is away obeys it when it reconnects")
    return int(not is_done)


@fleet.command(short_help="Block launches and kill what runs, on every machine.")
@common.agent_option
@common.tenant_option
@click.option("--drain", is_flag=True, help="Let what is running finish.")
@common.reason_option
@timeout_option
@common.json_option
def off(agent: str | None, tenant: str | None, timeout: str, as_json: bool, **options: Any) -> int:
    """Pull the switch here, and then on every machine.

    Exits 0 only if each has confirmed that every process is gone.
    """
    import asyncio

    from agent_run._remote.fleet import switching

    scope, seconds = scope_of(agent, tenant), parse_duration(timeout, "--timeout")
    streams.output_is_only_a_receipt()
    return _print_flip(scope, asyncio.run(switching.turn_off(scope, seconds=seconds, **options)), as_json)


@fleet.command(short_help="Clear the fleet's switch.")
@common.agent_option
@common.tenant_option
@common.reason_option
@click.option("--resume", is_flag=True, help="Bring back the detached runs that the switch killed.")
@timeout_option
@common.json_option
def on(agent: str | None, tenant: str | None, timeout: str, as_json: bool, **options: Any) -> int:
    """Clear the fleet's switch for one scope. A machine that was turned off locally stays off."""
    import asyncio

    from agent_run._remote.fleet import switching

    scope, seconds = scope_of(agent, tenant), parse_duration(timeout, "--timeout")
    streams.output_is_only_a_receipt()
    return _print_flip(scope, asyncio.run(switching.turn_on(scope, seconds=seconds, **options)), as_json)


@fleet.command(short_help="List every machine's live runs.")
@timeout_option
@common.json_option
def ps(timeout: str, as_json: bool) -> int:
    """List every machine's live runs. Exits 1 if one did not answer."""
    seconds = parse_duration(timeout, "--timeout")

    async def gather(opened: Fleet) -> list[Answer]:
        from agent_run._remote.fleet.protocol import Snapshot

        return await opened.each(lambda host: opened.ask(host, Snapshot(), seconds))

    def summary(answer: Answer) -> str:
        return ", ".join([plural(len(answer["runs"]) + answer["omitted"], "run"), *switches(answer)])

    answers = with_fleet(gather)
    status = report(answers, as_json, summary)
    runs = [
        (
            f"{run['account']}@{one['host']}" if "account" in run else one["host"],
            msgspec.convert(run, RunView),
        )
        for one in answers
        for run in one.get("runs", ())
    ]
    if runs and not as_json:
        rows = [
            (h, v.id, v.name, v.agent, v.tenant, state_cell(v), shorten(shlex.join(v.command), 60))
            for h, v in runs
        ]
        output.line()
        output.table([("HOST", "ID", "NAME", "AGENT", "TENANT", "STATE", "COMMAND"), *rows])
    return status


@fleet.command(short_help="Print every machine's audit log.")
@click.option("--host", metavar="NAME", help="Only this machine's.")
@click.option("--run", metavar="ID", help="Only this run's.")
@click.option("--type", "types", metavar="TYPE", multiple=True, help="Only this type; may be repeated.")
@click.option("--since", metavar="DURATION", help="Only the last while, like 10m.")
@click.option("-f", "--follow", is_flag=True, help="Keep printing what comes.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON Lines.")
def events(
    host: str | None, run: str | None, types: tuple[str, ...], since: str | None, follow: bool, as_json: bool
) -> None:
    """Print the events that have reached the broker, in the order that they did."""
    require_extra("fleet", "nats")
    from agent_run._remote.fleet import broker, client

    check_types(types)
    seconds = None if since is None else parse_duration(since, "--since")
    seen = client.Deduplicator()
    place: datetime.datetime | None = None

    async def show(opened: Fleet) -> None:
        nonlocal place
        async for reached, event in opened.events(seconds, follow=follow, after=place):
            place = reached
            is_wanted = host in (None, event["host"]) and run in (None, event["run"])
            if seen.is_new(event) and is_wanted and (not types or event["type"] in types):
                line = f"{event['host']}  {event_line(event)}"
                output.document(event, indent=None) if as_json else output.line(line)

    while True:
        try:
            return with_fleet(show)
        except broker.Unreachable as error:
            if not (follow and place):
                raise
            warn(f"{error}. Trying again")
            time.sleep(1)


@fleet.command(short_help="Drop a machine that is gone for good.")
@click.argument("host")
def forget(host: str) -> None:
    """Stop expecting answers from a machine. Stop its relay first."""
    streams.output_is_only_a_receipt()
    with_fleet(lambda opened: opened.forget(host))
    output.line(f"{host} is forgotten.")
