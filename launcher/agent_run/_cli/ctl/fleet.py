"""agent-ctl fleet. Nothing of NATS is imported until one of its commands runs."""

from __future__ import annotations

import shlex
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click
import msgspec

from agent_run._cli import output, streams
from agent_run._cli.ctl import common, fleet_join
from agent_run._cli.ctl.common import say, warn
from agent_run._cli.ctl.runs import check_types, event_line, state_cell
from agent_run._control.lookup import parse_selection
from agent_run._policy.grants import parse_grants
from agent_run._policy.values import parse_duration
from agent_run._state.history.events import RunView
from agent_run._state.store import Store
from agent_run._state.switch import scope_of
from agent_run._text import plural, quoted, shorten, storable

if TYPE_CHECKING:
    from agent_run._remote.fleet.client import Fleet

T = TypeVar("T")
Answer = dict[str, Any]
_timeout = click.option(
    "--timeout", metavar="DURATION", default="15s", help="For each machine's answer. Default: 15s."
)


@click.group(commands=[fleet_join.join, fleet_join.unit], short_help="One switch for many machines.")
def fleet() -> None:
    """Act on every machine that has joined a NATS broker.

    Each machine's own `agent-ctl off` needs none of this.
    """


def _with_fleet(job: Callable[[Fleet], Awaitable[T]]) -> T:
    common.require_extra("fleet", "nats")
    import asyncio

    from agent_run._remote.fleet import client
    from agent_run._state import membership

    async def main() -> T:
        async with client.opened(membership.required(Store())) as opened:
            return await job(opened)

    return asyncio.run(main())


def _report(
    answers: list[Answer], as_json: bool, confirmed: Callable[[Answer], str], **fields: object
) -> int:
    def told(answer: Answer) -> tuple[str, str, str]:
        left = [f"run {one['run']} is NOT gone" for one in answer.get("left", ())]
        notes = "; ".join([*left, *answer.get("problems", ())])
        state = confirmed(answer) if answer["status"] == "confirmed" else answer["status"].upper()
        return answer["host"], state, notes

    is_whole = bool(answers) and all(answer["status"] == "confirmed" for answer in answers)
    if as_json:
        output.document({**fields, "confirmed": is_whole, "machines": answers})
    else:
        output.table(map(told, answers))
    if not answers:
        say("no machine has joined. On each, run: agent-ctl fleet join URL")
    return int(not is_whole)


def _switches(answer: Answer) -> list[str]:
    return [f"{one['origin'] or 'local'} {one['scope']} is {one['state']}" for one in answer["switches"]]


def _flip(
    state: str, agent: str | None, tenant: str | None, reason: str | None, timeout: str, as_json: bool
) -> int:
    scope, seconds = scope_of(agent, tenant), parse_duration(timeout, "--timeout")
    streams.output_is_only_a_receipt()

    async def tell(opened: Fleet) -> tuple[str, list[Answer]]:
        told = await opened.flip(scope, state, reason, seconds)
        if state != "on" and not opened.includes_this_machine:
            say("this machine has no relay, so it is left as it is. To stop it too: agent-ctl off")
        return told

    state, answers = _with_fleet(tell)

    def confirmed(answer: Answer) -> str:
        if state == "on":
            still = _switches(answer)
            return f"on, but {', '.join(still)}" if still else "on"
        word = "verified stopped" if state == "off" else "draining"
        return f"{word}, {plural(len(answer['stopped']), 'run')} ended"

    status = _report(answers, as_json, confirmed, scope=str(scope), state=state)
    if any(answer["status"] == "unreachable" for answer in answers):
        say("the order is stored, and a machine that is away obeys it when it reconnects")
    return status


@fleet.command(short_help="Block launches and kill what runs, on every machine.")
@common.agent_option
@common.tenant_option
@click.option("--drain", is_flag=True, help="Let what is running finish.")
@common.reason_option
@_timeout
@common.json_option
def off(drain: bool, **options: Any) -> int:
    """Pull the switch on every machine. Exits 0 only if each has confirmed that every process is gone."""
    return _flip("draining" if drain else "off", **options)


@fleet.command(short_help="Clear the fleet's switch.")
@common.agent_option
@common.tenant_option
@common.reason_option
@_timeout
@common.json_option
def on(**options: Any) -> int:
    """Clear the fleet's switch for one scope. A machine that was turned off locally stays off."""
    return _flip("on", **options)


@fleet.command(short_help="List every machine's live runs.")
@_timeout
@common.json_option
def ps(timeout: str, as_json: bool) -> int:
    """List every machine's live runs. Exits 1 if one did not answer."""
    seconds = parse_duration(timeout, "--timeout")

    async def gather(opened: Fleet) -> list[Answer]:
        from agent_run._remote.fleet.protocol import Snapshot

        return await opened.each(lambda host: opened.ask(host, Snapshot(), seconds))

    def summary(answer: Answer) -> str:
        return ", ".join([plural(len(answer["runs"]) + answer["omitted"], "run"), *_switches(answer)])

    answers = _with_fleet(gather)
    status = _report(answers, as_json, summary)
    runs = [(one["host"], msgspec.convert(run, RunView)) for one in answers for run in one.get("runs", ())]
    if runs and not as_json:
        rows = [
            (h, v.id, v.name, v.agent, v.tenant, state_cell(v), shorten(shlex.join(v.command), 60))
            for h, v in runs
        ]
        output.line()
        output.table([("HOST", "ID", "NAME", "AGENT", "TENANT", "STATE", "COMMAND"), *rows])
    return status


@fleet.command(short_help="Stop runs cleanly, wherever they are.")
@common.selecting
@click.option("--host", metavar="NAME", help="Only on this machine.")
@common.grace_option
@common.reason_option
@click.option("--timeout", metavar="DURATION", default="1m", help="Counted after --grace. Default: 1m.")
def stop(
    host: str | None, grace: str | None, reason: str | None, timeout: str, as_json: bool, **chosen: Any
) -> int:
    """Stop runs on every machine. RUN is a whole id or a name. A machine that is away is not told later."""
    from agent_run._remote.local import Action

    parse_selection(**chosen, cwd="/")  # so that a mistake is named once, and not by each machine
    streams.output_is_only_a_receipt()
    chosen["grants"] = tuple(str(grant) for text in chosen["grants"] for grant in parse_grants(text))
    seconds = None if grace is None else parse_duration(grace, "--grace", allow_zero=True)
    action = Action(verb="stop", grace=seconds, reason=reason and storable(reason), **chosen)
    answer_time = parse_duration(timeout, "--timeout") + (seconds or 0)

    async def tell(opened: Fleet) -> list[Answer]:
        if host:
            await opened.check_host(host)
            return [await opened.act(host, action, answer_time)]
        return await opened.each(lambda one: opened.act(one, action, answer_time))

    answers = _with_fleet(tell)
    status = _report(answers, as_json, lambda answer: f"stopped {', '.join(answer['stopped']) or 'nothing'}")
    matched = {name for answer in answers for name in answer.get("matched", ())}
    for name in (unmatched := [name for name in action.runs if name not in matched]):
        say(f"no machine answered for a run {quoted(name)}. Give its whole id, or its name")
    return status or int(bool(unmatched))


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
    common.require_extra("fleet", "nats")
    from agent_run._remote.fleet import broker, client

    check_types(types)
    seconds = None if since is None else parse_duration(since, "--since")
    seen, place = client.Deduplicator(), 0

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
            return _with_fleet(show)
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
    _with_fleet(lambda opened: opened.forget(host))
    output.line(f"{host} is forgotten.")
