"""Connecting to the broker, and making what the fleet keeps there."""

import asyncio
import contextlib
import logging
import re
import ssl
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import nats
from nats.aio.client import Client
from nats.js import JetStreamContext
from nats.js.errors import NotFoundError, ServiceUnavailableError

from agent_run._remote.fleet import protocol
from agent_run._state.membership import Membership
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
