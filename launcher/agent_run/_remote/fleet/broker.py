"""Connecting to the broker, making what the fleet keeps there, and entering this machine in its list."""

import asyncio
import contextlib
import functools
import logging
import re
import ssl
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import nats
from msgspec.structs import replace
from nats.aio.client import Client
from nats.errors import NoRespondersError
from nats.js import JetStreamContext
from nats.js.api import StreamInfo
from nats.js.errors import (
    APIError,
    KeyNotFoundError,
    NoStreamResponseError,
    NotFoundError,
    ServiceUnavailableError,
)

from agent_run._remote.fleet import protocol
from agent_run._state import membership
from agent_run._state.history.events import new_id
from agent_run._state.membership import Issued, Membership, Progress
from agent_run._state.store import Store
from agent_run.errors import Error, describe

T = TypeVar("T")
FAILURES = (nats.errors.Error, OSError)  # a timeout is one of the latter
_TLS_FAILURES = (ssl.SSLError, nats.errors.SecureConnWantedError, nats.errors.SecureConnRequiredError)
TIMEOUT_SECONDS = 3.0
_JOINING_SECONDS = 15.0
_ORDERS_KEPT = 64
_SEED = rb"\A\s*SU[A-Z2-7]{56}\s*\Z"
_CREDS = rb"(?s)BEGIN NATS USER JWT.*BEGIN USER NKEY SEED-*\nSU[A-Z2-7]{56}\n"
_EVENT_DAYS, _MOST_EVENTS = 30, 1_000_000
_BUCKET_BYTES, _EVENT_BYTES = 16 << 20, 64 << 20  # only where the account insists on a size
_REPLICAS = 3
# JetStream's error codes.
_HAS_NO_LEADER, _NEEDS_MAX_BYTES = 10008, 10113
_LACKS_SERVERS = (10005, 10023, 10074)


class Unreachable(Error):
    exit_status = 1


class Refused(Error):
    """Trying again will not help."""


class WrongCredentials(Refused):
    pass


def denial(error: BaseException | None) -> str | None:
    """The broker sends no reply to what its user may not do, so the request only times out."""
    if found := re.search(r'(?i)permissions violation for (publish|subscription) to "([^"]*)"', str(error)):
        verb = "publish" if found[1].lower() == "publish" else "subscribe"
        return f"its user lacks the permission to {verb} to {found[2]}. docs/fleet.md lists what it needs"
    return None


def explain(error: BaseException, membership: Membership) -> Error:
    text, broker = describe(error), f"the broker at {membership.broker}"
    if denied := denial(error):
        return Refused(f"{broker} refused a request: {denied}")
    if isinstance(error, APIError) and error.err_code == _HAS_NO_LEADER:
        return Unreachable(f"{broker} has no leader. Most of a cluster's servers must be up")
    if isinstance(error, APIError) and error.description:
        return Refused(f"{broker} refused a request: {error.description}. Change that on the broker")
    if "authoriz" in text.lower() or "authentic" in text.lower():
        return WrongCredentials(f"{broker} refused these credentials. Check them, and join again")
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
        options: dict[str, Any] = {"tls": _tls(membership), **membership.login}
        options |= {"user_credentials": membership.creds, "nkeys_seed": membership.nkey}
        options |= {"allow_reconnect": False, "max_reconnect_attempts": 1, "reconnect_time_wait": 0}
        async with asyncio.timeout(3 * TIMEOUT_SECONDS):
            await client.connect(membership.url.split(","), error_cb=note, name="agent-run", **options)
        errors.clear()  # of the servers that were tried first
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


def is_cluster(client: Client) -> bool:
    return len(client.servers) > 1


async def patiently(client: Client, seconds: float, request: Callable[[], Awaitable[T]]) -> T:
    """Repeats a request while a cluster that has lost a server elects another leader."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            return await request()
        except (TimeoutError, NoStreamResponseError, ServiceUnavailableError):
            if not is_cluster(client) or denial(client.last_error) or time.monotonic() > deadline:
                raise
            await asyncio.sleep(0.25)


async def prepared(client: Client) -> JetStreamContext:
    """What exists is left as it is, so an operator can give it other limits."""
    streams = client.jetstream(timeout=TIMEOUT_SECONDS)
    for bucket, history in ((protocol.SWITCH_BUCKET, _ORDERS_KEPT), (protocol.MACHINES_BUCKET, 1)):
        try:
            await streams.key_value(bucket)
        except NotFoundError:
            create = functools.partial(streams.create_key_value, bucket=bucket, history=history)
            await _create(create, "replicas", _BUCKET_BYTES)
    return streams


async def prepare_events(streams: JetStreamContext) -> StreamInfo:
    """Apart from the buckets, since the switch must not depend on it."""
    try:
        return await streams.stream_info(protocol.EVENTS_STREAM)
    except NotFoundError:
        config: dict[str, Any] = {"name": protocol.EVENTS_STREAM, "subjects": [f"{protocol.EVENTS}.*"]}
        config |= {"max_age": _EVENT_DAYS * 86400, "max_msgs": _MOST_EVENTS, "duplicate_window": 600}
        return await _create(functools.partial(streams.add_stream, **config), "num_replicas", _EVENT_BYTES)


async def _create(create: Callable[..., Awaitable[T]], replicas_key: str, max_bytes: int) -> T:
    """On three servers if there are that many, so that the switch outlasts one."""
    options = {replicas_key: _REPLICAS}
    while True:
        try:
            return await create(**options)
        except APIError as error:
            if error.err_code in _LACKS_SERVERS and options[replicas_key] > 1:
                options[replicas_key] = 1
            elif error.err_code == _NEEDS_MAX_BYTES and "max_bytes" not in options:
                options["max_bytes"] = max_bytes
            else:
                raise


async def unreplicated(streams: JetStreamContext) -> list[str]:
    """The buckets that a cluster keeps on one server only."""
    names = (f"KV_{bucket}" for bucket in (protocol.SWITCH_BUCKET, protocol.MACHINES_BUCKET))
    found = {name: await streams.stream_info(name) for name in names}
    return [
        n for n, one in found.items() if one.cluster and one.cluster.name and one.config.num_replicas == 1
    ]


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


async def join(store: Store, own: Membership, known: Membership | None) -> Membership:
    """A membership is remembered only once it has worked."""
    try:
        await _enter(own, known)
    except WrongCredentials:
        if not own.is_percent_encoded:
            raise
        await _enter(own := replace(own, is_percent_encoded=False), known)  # the password may hold a real %
    if known and known.broker != own.broker:  # one fleet's orders say nothing about another's
        membership.save(store, Progress())
        membership.save(store, Issued())
    membership.save(store, own)
    return own


async def _enter(own: Membership, known: Membership | None) -> None:
    async with connected(own) as client:
        streams = await patiently(client, _JOINING_SECONDS, lambda: prepared(client))
        await patiently(client, _JOINING_SECONDS, lambda: prepare_events(streams))
        if own.has_relay and not await enrol(streams, own):
            raise Refused(
                f"another machine has joined as {own.host}. Choose a name with --host, or if that one is "
                "gone, run on a member: agent-ctl fleet forget HOST"
            )
        if own.has_relay and known and known.host != own.host and await enrol(streams, known):
            await (await streams.key_value(protocol.MACHINES_BUCKET)).delete(protocol.token(known.host))
