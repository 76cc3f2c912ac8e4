"""What the commands of agent-ctl fleet share. Nothing of NATS is imported until one of them runs."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

from agent_run._cli import output
from agent_run._cli.ctl import acting
from agent_run._sandbox.host.extras import require_extra
from agent_run._state.store import Store

if TYPE_CHECKING:
    from agent_run._remote.fleet.client import Fleet

T = TypeVar("T")
Answer = dict[str, Any]
NONE_JOINED = "no machine has joined. On each, run: agent-ctl fleet join URL"
_ELECTION_SECONDS = 15.0
timeout_option = click.option(
    "--timeout", metavar="DURATION", default="15s", help="For each machine's answer. Default: 15s."
)
host_option = click.option("--host", metavar="NAME", help="Only on this machine.")


def with_fleet(job: Callable[[Fleet], Awaitable[T]]) -> T:
    require_extra("fleet", "nats")
    import asyncio

    from agent_run._remote.fleet import client
    from agent_run._state import membership

    async def main() -> T:
        async with client.opened(membership.required(Store()), _ELECTION_SECONDS) as opened:
            return await job(opened)

    return asyncio.run(main())


def notes_of(answer: Answer) -> str:
    left = [f"run {one['run']} is NOT gone" for one in answer.get("left", ())]
    return "; ".join([*left, *answer.get("problems", ())])


def row(answer: Answer, confirmed: Callable[[Answer], str]) -> tuple[str, str, str]:
    state = confirmed(answer) if answer["status"] == "confirmed" else answer["status"].upper()
    return answer["host"], state, notes_of(answer)


def is_whole(answers: list[Answer]) -> bool:
    return bool(answers) and all(answer["status"] == "confirmed" for answer in answers)


def report(answers: list[Answer], as_json: bool, confirmed: Callable[[Answer], str], **fields: object) -> int:
    """Returns the exit status."""
    if as_json:
        output.document({**fields, "confirmed": is_whole(answers), "machines": answers})
    else:
        output.table(row(answer, confirmed) for answer in answers)
    if not answers:
        acting.say(NONE_JOINED)
    return int(not is_whole(answers))


def switches(answer: Answer) -> list[str]:
    return [f"{one['origin'] or 'local'} {one['scope']} is {one['state']}" for one in answer["switches"]]
