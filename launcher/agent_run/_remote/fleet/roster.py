"""A machine's place in the list of those that must confirm."""

import contextlib

import msgspec
from msgspec.structs import replace
from nats.aio.client import Client
from nats.errors import NoRespondersError
from nats.js import JetStreamContext
from nats.js.errors import KeyNotFoundError

from agent_run._remote.fleet import broker, protocol
from agent_run._state import membership
from agent_run._state.history.events import new_id
from agent_run._state.membership import Membership, Progress
from agent_run._state.store import Store


async def enrol(streams: JetStreamContext, own: Membership) -> bool:
    """False if another machine has the name."""
    machines = await streams.key_value(protocol.MACHINES_BUCKET)
    entry = msgspec.json.encode(protocol.Member(own.host, own.machine))
    try:
        return (await machines.get(protocol.token(own.host))).value == entry
    except KeyNotFoundError:
        await machines.create(protocol.token(own.host), entry)
        return True


async def is_answering(client: Client, host: str) -> bool:
    with contextlib.suppress(NoRespondersError, TimeoutError):
        await client.request(protocol.subject_of(host), msgspec.json.encode(protocol.Ticket()), 2)
        return True
    return False


def renamed(own: Membership) -> Membership:
    """For a copy of a machine that has joined, whose answers would pass for the original's."""
    machine = new_id()
    return replace(own, host=f"{own.host[:50]}-{machine[:6]}", machine=machine)


async def join(store: Store, own: Membership, known: Membership | None, *, has_relay: bool) -> None:
    """A membership is remembered only once it has worked."""
    async with broker.connected(own) as client:
        streams = await broker.prepared(client)
        if has_relay and not await enrol(streams, own):
            raise broker.Refused(
                f"another machine has joined as {own.host}. Choose a name with --host, or if that one is "
                "gone, run on a member: agent-ctl fleet forget HOST"
            )
        if has_relay and known and known.host != own.host and await enrol(streams, known):
            await (await streams.key_value(protocol.MACHINES_BUCKET)).delete(protocol.token(known.host))
    if known and known.broker != own.broker:  # one fleet's orders say nothing about another's
        membership.save(store, Progress())
    membership.save(store, own)
