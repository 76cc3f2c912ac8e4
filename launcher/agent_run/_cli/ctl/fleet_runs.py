"""The commands of agent-ctl fleet that act on runs, effects and tokens, wherever they are."""

from __future__ import annotations

import base64
from typing import TYPE_CHECKING, Any

import click

from agent_run._cli import output, streams
from agent_run._cli.ctl import common
from agent_run._cli.ctl.acting import say
from agent_run._cli.ctl.fleet_common import (
    Answer,
    host_option,
    is_whole,
    notes_of,
    report,
    timeout_option,
    with_fleet,
)
from agent_run._cli.ctl.runs import OutputPrinter, print_run
from agent_run._control.lookup import parse_selection
from agent_run._policy.grants import parse_grants
from agent_run._policy.values import parse_duration
from agent_run._text import plural, quoted, storable
from agent_run.errors import Error

if TYPE_CHECKING:
    from agent_run._remote.fleet.client import Fleet

_FOLLOW_SECONDS = 0.25
_run = click.argument("run")


class _NotAnswered(Error):
    exit_status = 1


def _act(host: str | None, seconds: float, reason: str | None = None, **fields: Any) -> list[Answer]:
    from agent_run._remote.local import Action

    streams.output_is_only_a_receipt()
    action = Action(**fields, reason=reason and storable(reason))
    return with_fleet(lambda opened: opened.each(lambda one: opened.act(one, action, seconds), host))


def _act_on_selected(verb: str, seconds: float, host: str | None, as_json: bool, **fields: Any) -> int:
    selectors = {name: fields[name] for name in ("runs", "agent", "tenant", "grants", "everything")}
    parse_selection(**selectors, cwd="/")  # so that a mistake is named once, and not by each machine
    fields["grants"] = tuple(str(grant) for text in fields["grants"] for grant in parse_grants(text))
    answers = _act(host, seconds, verb=verb, **fields)
    past = {"stop": "stopped", "kill": "killed"}.get(verb, f"{verb}d")

    def done(answer: Answer) -> str:
        if "matched" not in answer:  # a pause by 759fade
            return f"{past} any that match, which its agent-run is too old to list"
        ids = answer.get("stopped", []) + answer.get("changed", [])
        return f"{past} {', '.join(ids) or 'nothing'}"

    status = report(answers, as_json, done)
    matched = {name for answer in answers for name in answer.get("matched", ())}
    for name in (unmatched := [name for name in fields["runs"] if name not in matched]):
        say(f"no machine answered for a run {quoted(name)}. Give its whole id, or its name")
    return status or int(bool(unmatched))


@click.command(short_help="Stop runs cleanly, wherever they are.")
@common.selecting
@host_option
@common.grace_option
@common.reason_option
@click.option("--timeout", metavar="DURATION", default="1m", help="Counted after the grace. Default: 1m.")
def stop(grace: str | None, timeout: str, **options: Any) -> int:
    """Stop runs on every machine. RUN is a whole id or a name. A machine that is away is not told later."""
    seconds = None if grace is None else parse_duration(grace, "--grace", allow_zero=True)
    return _act_on_selected("stop", parse_duration(timeout, "--timeout"), grace=seconds, **options)


@click.command(short_help="Freeze and kill runs at once, wherever they are.")
@common.selecting
@host_option
@common.reason_option
@timeout_option
def kill(timeout: str, **options: Any) -> int:
    """Kill runs on every machine. RUN is a whole id or a name. A machine that is away is not told later."""
    return _act_on_selected("kill", parse_duration(timeout, "--timeout"), **options)


@click.command(short_help="Freeze runs, wherever they are.")
@common.selecting
@host_option
@timeout_option
def pause(timeout: str, **options: Any) -> int:
    """Freeze runs on every machine. RUN is a whole id or a name."""
    return _act_on_selected("pause", parse_duration(timeout, "--timeout"), **options)


@click.command(short_help="Let paused runs go on, wherever they are.")
@common.selecting
@host_option
@timeout_option
def unpause(timeout: str, **options: Any) -> int:
    """Let paused runs go on, on every machine. RUN is a whole id or a name."""
    return _act_on_selected("unpause", parse_duration(timeout, "--timeout"), **options)


def _look(host: str | None, seconds: float, **fields: Any) -> list[Answer]:
    from agent_run._remote.looking import Query

    return with_fleet(
        lambda opened: opened.each(lambda one: opened.look(one, Query(**fields), seconds), host)
    )


def _the_one(answers: list[Answer], matches: list[Answer], what: str, fix: str, *, is_unique: bool) -> Answer:
    """Only an id is sure to mean nothing else on a machine that did not answer."""
    silent = "; ".join(f"{one['host']}: {notes_of(one)}" for one in answers if one["status"] != "confirmed")
    if len(matches) > 1:
        hosts = ", ".join(dict.fromkeys(one["host"] for one in matches))
        raise Error(f"there is more than one {what}, on {hosts}. Give a whole id, or add: --host NAME")
    if silent and not (matches and is_unique):
        raise _NotAnswered(
            f"the {what} may be on a machine that did not answer ({silent}). Try again, or add --host"
        )
    if not matches:
        raise Error(f"no machine has the {what}. {fix}")
    return matches[0]


def _find_run(reference: str, host: str | None, seconds: float) -> Answer:
    answers = _look(host, seconds, about="run", run=storable(reference))
    matches = [one for one in answers if one.get("found")]
    is_id = any(one["run"]["id"] == reference for one in matches)
    return _the_one(
        answers, matches, f"run {quoted(reference)}", "Give its whole id, or its name", is_unique=is_id
    )


@click.command(short_help="Show one run in full, wherever it is.")
@_run
@host_option
@timeout_option
@common.json_option
def show(run: str, host: str | None, timeout: str, as_json: bool) -> None:
    """Show one run, live or ended, in full. RUN is a whole id or a name."""
    found = _find_run(run, host, parse_duration(timeout, "--timeout"))
    print_run(found["run"], as_json, host=found["host"])


@click.command(short_help="Print a run's output, wherever it is.")
@_run
@host_option
@click.option("-f", "--follow", is_flag=True, help="Keep printing what comes.")
@timeout_option
def logs(run: str, host: str | None, follow: bool, timeout: str) -> None:
    """Print the output of a run that was launched with --detach or --log. RUN is a whole id or a name."""
    import asyncio

    from agent_run._remote.looking import Query

    seconds, printer = parse_duration(timeout, "--timeout"), OutputPrinter()
    found = _find_run(run, host, seconds)

    async def copy(opened: Fleet) -> None:
        cursor = ""
        while True:
            query = Query(about="output", run=found["run"]["id"], cursor=cursor)
            answer = await opened.look(found["host"], query, seconds)
            if "cursor" not in answer:
                raise _NotAnswered(f"{found['host']}: {notes_of(answer) or 'it has forgotten the run'}")
            printer.print(data := base64.b64decode(answer["data"]))
            cursor = answer["cursor"]
            if not data and not (follow and answer["is_live"]):
                return
            await asyncio.sleep(0 if data else _FOLLOW_SECONDS)

    with_fleet(copy)


@click.command(short_help="Start an ended run again, on its machine.")
@_run
@host_option
@timeout_option
@common.json_option
def resume(run: str, host: str | None, timeout: str, as_json: bool) -> int:
    """Start an ended run again in the background. Its variables come from its relay's environment."""
    from agent_run._remote.local import SLOW_ACTION_SECONDS

    found = _find_run(run, host, parse_duration(timeout, "--timeout"))
    answers = _act(found["host"], SLOW_ACTION_SECONDS, verb="resume", runs=(found["run"]["id"],))
    return report(answers, as_json, lambda answer: f"resumed {', '.join(answer['resumed'])}")


@click.command(short_help="List what awaits approval, on every machine.")
@host_option
@timeout_option
@common.json_option
def effects(host: str | None, timeout: str, as_json: bool) -> int:
    """List the effects that await approval. Exits 1 if a machine did not answer."""
    answers = _look(host, parse_duration(timeout, "--timeout"), about="approvals")
    status = report(answers, as_json, lambda answer: f"{plural(len(answer['effects']), 'effect')} waiting")
    rows = [
        (a["host"], e["id"], e["run"], e["name"], e["detail"]) for a in answers for e in a.get("effects", ())
    ]
    if rows and not as_json:
        output.line()
        output.table([("HOST", "ID", "RUN", "NAME", ""), *rows])
    return status


def _decide(verb: str, effect: str, host: str | None, reason: str | None, timeout: str, as_json: bool) -> int:
    """With --host, that machine finds the effect as it would for agent-ctl, even if it no longer waits."""
    seconds = parse_duration(timeout, "--timeout")
    if host is None:
        answers = _look(None, seconds, about="approvals")
        waiting = (one | {"host": answer["host"]} for answer in answers for one in answer.get("effects", ()))
        matches = [one for one in waiting if effect and one["id"].startswith(effect)]
        is_id, fix = any(one["id"] == effect for one in matches), "See: agent-ctl fleet effects"
        found = _the_one(answers, matches, f"waiting effect {quoted(effect)}", fix, is_unique=is_id)
        host, effect = found["host"], found["id"]
    answers = _act(host, seconds, verb=verb, effect=storable(effect), reason=reason)
    return report(answers, as_json, lambda _: f"{'approved' if verb == 'approve' else 'denied'} {effect}")


def _deciding(verb: str, about: str) -> click.Command:
    @click.command(verb, short_help=about, help=f"{about} `agent-ctl fleet effects` lists those that wait.")
    @click.argument("effect")
    @host_option
    @common.reason_option
    @timeout_option
    @common.json_option
    def command(**options: Any) -> int:
        return _decide(verb, **options)

    return command


@click.group(short_help="List and revoke every machine's tokens.")
def token() -> None:
    """A token is good only on the machine that minted it. These commands find that machine."""


@token.command("list", short_help="List every machine's tokens.")
@host_option
@timeout_option
@common.json_option
def list_tokens(host: str | None, timeout: str, as_json: bool) -> int:
    """List every machine's tokens. Exits 1 if one did not answer."""
    from agent_run._cli.ctl.token import LIST_HEADINGS, list_row

    answers = _look(host, parse_duration(timeout, "--timeout"), about="tokens")
    status = report(answers, as_json, lambda answer: plural(len(answer["tokens"]), "token"))
    rows = [(answer["host"], *list_row(one)) for answer in answers for one in answer.get("tokens", ())]
    if rows and not as_json:
        output.line()
        output.table([("HOST", *LIST_HEADINGS), *rows])
    return status


@token.command(short_help="Kill a token's runs, and refuse it from now on.")
@click.argument("token_id", metavar="ID")
@host_option
@common.reason_option
@timeout_option
@common.json_option
def revoke(token_id: str, host: str | None, reason: str | None, timeout: str, as_json: bool) -> int:
    """Revoke a token by its whole id, on every machine. A machine that is away is not told later."""
    from agent_run._control import token_list

    if not token_list.is_id(token_id) or len(token_id) != token_list.ID_LENGTH:
        raise Error("give the token's whole id. See: agent-ctl fleet token list")
    answers = _act(host, parse_duration(timeout, "--timeout"), verb="revoke", token=token_id, reason=reason)

    def done(answer: Answer) -> str:
        return (
            f"revoked, {plural(len(answer['stopped']), 'run')} ended" if answer["known"] else "not known here"
        )

    status = report(answers, as_json, done, token=token_id)
    if is_whole(answers) and not any(answer["known"] for answer in answers):
        say(f"no machine knows a token {token_id}, though each refuses it from now on")
        return 1
    return status


approve = _deciding("approve", "Let an irreversible effect go ahead, wherever it waits.")
deny = _deciding("deny", "Refuse an irreversible effect, wherever it waits.")
COMMANDS = (stop, kill, pause, unpause, show, logs, resume, effects, approve, deny, token)
