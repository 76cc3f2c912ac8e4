"""Connecting to the broker, making what the fleet keeps there, and entering this machine in its list."""

import asyncio
import contextlib
import logging
import re
import ssl
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import msgspec
import nats
from msgspec.structs import replace
from nats.aio.client import Client
from nats.errors import NoRespondersError
from nats.js import JetStreamContext
from nats.js.errors import KeyNotFoundError, NotFoundError, ServiceUnavailableError

from agent_run._remote.fleet import protocol
from agent_run._state import membership
from agent_run._state.history.events import new_id
from agent_run._state.membership import Membership, Progress
from agent_run._state.store import Store
from agent_run.errors import Error, describe

FAILURES = (nats.errors.Error, OSError)  # a timeout is one of the latter
_TLS_FAILURES = (ssl.SSLError, nats.errors.SecureConnWantedError, nats.errors.SecureConnRequiredError)
TIMEOUT_SECONDS = 3.0
_ORDERS_KEPT = 64
_SEED = rb"\A\s*SU[A-Z2-7]{56}\s*\Z"
_CREDS = rb"(?s)BEGIN NATS USER JWT.*BEGIN USER NKEY SEED-*\nSU[A-Z2-7]{56}\n"
_EVENT_DAYS, _MOST_EVENTS = 30, 1_000_000


class Unreachable(Error):
    exit_status = 1


class Refused(Error):
    """Trying again will not help."""


def explain(error: BaseException, membership: Membership) -> Error:
    text, broker = describe(error), f"the broker at {membership.broker}"
    if "authoriz" in text.lower() or "authentic" in text.lower():
        return Refused(f"{broker} refused these credentials. Check them, and join again")
    if isinstance(error, _TLS_FAILURES):
        return Refused(f"TLS with {broker} failed ({text}). Check the URL's scheme, and --ca")
    if isinstance(error, ServiceUnavailableError | nats.errors.NoRespondersError):
        return Unreachable(f"{broker} has no JetStream, or not yet. Start it with: nats-server -js")
    return Unreachable(f"{broker} cannot be reached ({text}). `agent-ctl off` still works on each machine")


def _tls(membership: Membership) -> ssl.SSLContext | None:
    if not (membership.url.startswith("tls:") or membership.ca or membership.cert):
        return None
    context = ssl.create_default_context(cafile=membership.ca)
    if membership.cert:
        context.load_cert_chain(membership.cert, membership.key)
    return context


def _check_seeds(membership: Membership) -> None:
    """The library reads a credentials file that lacks a JWT for ever."""
    for option, path, shape in (("--creds", membership.creds, _CREDS), ("--nkey", membership.nkey, _SEED)):
        try:
            if path and not re.search(shape, Path(path).read_bytes()):
                raise Refused(f"{path} is not what {option} takes. Give the file that nsc or nk wrote")
        except OSError as error:
            raise Refused(f"the file for {option} cannot be read: {describe(error)}") from None


@contextlib.asynccontextmanager
async def connected(membership: Membership) -> AsyncIterator[Client]:
    """It does not reconnect: whoever uses it starts afresh, and so misses nothing."""
    logging.getLogger("nats").setLevel(logging.CRITICAL)
    client, errors = Client(), list[Exception]()

    async def note(error: Exception) -> None:
        errors[:] = [error]

    _check_seeds(membership)
    try:
        options: dict[str, Any] = {"tls": _tls(membership)}
        options |= {"user_credentials": membership.creds, "nkeys_seed": membership.nkey}
        options |= {"allow_reconnect": False, "max_reconnect_attempts": 1, "reconnect_time_wait": 0}
        async with asyncio.timeout(3 * TIMEOUT_SECONDS):
            await client.connect(membership.url.split(","), error_cb=note, name="agent-run", **options)
        yield client
    except BrokenPipeError:
        if client.is_connected:
            raise  # of our own output
        raise Unreachable(f"the connection to the broker at {membership.broker} broke") from None
    except FAILURES as error:
        raise explain(errors[0] if errors else error, membership) from None
    finally:
        with contextlib.suppress(Exception):
            async with asyncio.timeout(1):
                await client.close()


async def prepared(client: Client) -> JetStreamContext:
    """What exists is left as it is, so an operator can give it replicas or other limits."""
    streams = client.jetstream(timeout=TIMEOUT_SECONDS)
    for bucket, history in ((protocol.SWITCH_BUCKET, _ORDERS_KEPT), (protocol.MACHINES_BUCKET, 1)):
        try:
            await streams.key_value(bucket)
        except NotFoundError:
            await streams.create_key_value(bucket=bucket, history=history)
    try:
        await streams.stream_info(protocol.EVENTS_STREAM)
    except NotFoundError:
        limits = {"max_age": _EVENT_DAYS * 86400, "max_msgs": _MOST_EVENTS, "duplicate_window": 600}
        await streams.add_stream(name=protocol.EVENTS_STREAM, subjects=[f"{protocol.EVENTS}.*"], **limits)  # type: ignore[arg-type]
    return streams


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
    async with connected(own) as client:
        streams = await prepared(client)
        if has_relay and not await enrol(streams, own):
            raise Refused(
                f"another machine has joined as {own.host}. Choose a name with --host, or if that one is "
                "gone, run on a member: agent-ctl fleet forget HOST"
            )
        if has_relay and known and known.host != own.host and await enrol(streams, known):
            await (await streams.key_value(protocol.MACHINES_BUCKET)).delete(protocol.token(known.host))
    if known and known.broker != own.broker:  # one fleet's orders say nothing about another's
        membership.save(store, Progress())
    membership.save(store, own)
