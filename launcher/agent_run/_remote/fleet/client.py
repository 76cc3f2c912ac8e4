"""An operator's side of the fleet. Every machine is asked by itself, and all at once."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import msgspec
from nats.aio.client import Client
from nats.errors import NoRespondersError
from nats.js import JetStreamContext
from nats.js.api import ConsumerConfig, DeliverPolicy
from nats.js.errors import KeyNotFoundError

from agent_run._remote.fleet import broker, protocol
from agent_run._remote.local import Action, Answer
from agent_run._sandbox.host.account import actor
from agent_run._state import slots
from agent_run._state.history.events import timestamp
from agent_run._state.membership import Membership
from agent_run._state.switch import Scope
from agent_run._text import duration, quoted, shorten
from agent_run.errors import Error

_ABSENT_SECONDS = 1.0  # a relay that is reconnecting gets this long


@contextlib.asynccontextmanager
async def opened(membership: Membership) -> AsyncIterator[Fleet]:
    async with broker.connected(membership) as client:
        yield Fleet(client, await broker.prepared(client), membership)


class Fleet:
    """Each machine's answer has a `status`: confirmed, failed or unreachable."""

    def __init__(self, client: Client, streams: JetStreamContext, own: Membership) -> None:
        self.client, self._streams = client, streams
        self._actor = shorten(f"{actor()} on {own.host}", 128)
        self._own, self.includes_this_machine = own, False  # as of the last look at the members

    async def _values(self, bucket: str) -> list[bytes]:
        """Not with the library's watcher, which can report the end before any entry has arrived."""
        store, prefix = await self._streams.key_value(bucket), f"$KV.{bucket}."

        async def value(subject: str) -> bytes | None:
            with contextlib.suppress(KeyNotFoundError):
                return (await store.get(subject.removeprefix(prefix))).value
            return None

        subjects = (await self._streams.stream_info(f"KV_{bucket}", f"{prefix}>")).state.subjects or {}
        return list(filter(None, await asyncio.gather(*map(value, subjects))))

    async def hosts(self) -> list[str]:
        return [member.host for member in await self.members()]

    async def members(self) -> list[protocol.Member]:
        entries = await self._values(protocol.MACHINES_BUCKET)
        try:
            members = [msgspec.json.decode(entry, type=protocol.Member) for entry in entries]
        except msgspec.DecodeError:
            raise Error(
                f"the bucket {protocol.MACHINES_BUCKET} holds an entry that is no machine's. Delete it"
            ) from None
        self.includes_this_machine = any(member.machine == self._own.machine for member in members)
        return sorted(members, key=lambda member: member.host)

    async def wanted(self) -> list[protocol.Order]:
        orders = filter(None, map(protocol.read_order, await self._values(protocol.SWITCH_BUCKET)))
        return [order for order in orders if order.state != "on"]

    async def check_host(self, host: str) -> None:
        if host not in await self.hosts():
            raise Error(f"no machine has joined as {quoted(host)}. List them with: agent-ctl fleet ps")

    async def forget(self, host: str) -> None:
        await self.check_host(host)
        if await broker.is_answering(self.client, host):
            raise Error(f"{quoted(host)} is still connected. Stop its relay first")
        await (await self._streams.key_value(protocol.MACHINES_BUCKET)).delete(protocol.token(host))

    async def ask(self, host: str, question: protocol.Question, seconds: float) -> Answer:
        start, subject, message = time.monotonic(), protocol.subject_of(host), msgspec.json.encode(question)
        while True:
            try:
                reply = await self.client.request(subject, message, seconds)
                answer = msgspec.json.decode(reply.data, type=dict[str, Any])
                status = "confirmed" if answer.get("verified") is True else "failed"
                return answer | {"host": host, "status": status}
            except NoRespondersError:
                problem = "its relay is not connected"
                if time.monotonic() - start < min(seconds, _ABSENT_SECONDS):
                    await asyncio.sleep(0.2)
                    continue
            except TimeoutError:
                problem = f"it did not answer in {duration(seconds)}"
            except msgspec.DecodeError:
                problem = "its answer is not understood"
            return {"host": host, "status": "unreachable", "verified": False, "problems": [problem]}

    async def each(self, job: Callable[[str], Awaitable[Answer]]) -> list[Answer]:
        return list(await asyncio.gather(*map(job, await self.hosts())))

    async def flip(
        self, scope: Scope, state: str, reason: str | None, seconds: float
    ) -> tuple[str, list[Answer]]:
        """Also returns the state that stands: a drain never weakens an off."""
        bucket = await self._streams.key_value(protocol.SWITCH_BUCKET)
        key, earlier = protocol.key_of(scope), None
        with contextlib.suppress(KeyNotFoundError):
            earlier = protocol.read_order((await bucket.get(key)).value)
        state = "off" if state == "draining" and earlier and earlier.state == "off" else state
        serial = max(time.time_ns() // 1000, earlier.serial + 1 if earlier else 0)
        fields = {"serial": serial, "kind": scope.kind, "value": scope.value, "state": state}
        fields |= {"actor": self._actor, "reason": reason and slots.clip(reason)}
        order = msgspec.convert(fields, protocol.Order)
        await bucket.put(key, msgspec.json.encode(order))
        return state, await self.each(lambda host: self.ask(host, protocol.Confirm(key, serial), seconds))

    async def act(self, host: str, action: Action, seconds: float) -> Answer:
        first = await self.ask(host, protocol.Ticket(), min(seconds, broker.TIMEOUT_SECONDS))
        if first["status"] != "confirmed":
            return first
        return await self.ask(host, protocol.Act(str(first.get("ticket")), action, self._actor), seconds)

    async def events(
        self, since: float | None, *, follow: bool, after: int = 0
    ) -> AsyncIterator[tuple[int, Answer]]:
        """With their places in the stream. A relay may send one twice."""
        policy = DeliverPolicy.BY_START_SEQUENCE if after else DeliverPolicy.ALL
        config = ConsumerConfig(deliver_policy=policy, opt_start_seq=after + 1 if after else None)
        start = "" if since is None else timestamp(time.time() - since)
        last = (await self._streams.stream_info(protocol.EVENTS_STREAM)).state
        if not follow and not last.messages:
            return
        subject = f"{protocol.EVENTS}.*"
        subscription = await self._streams.subscribe(subject, ordered_consumer=True, config=config)
        while follow or after < last.last_seq:
            try:
                message = await subscription.next_msg(broker.TIMEOUT_SECONDS)
            except TimeoutError:
                if not follow:
                    raise
                await self.client.flush(int(broker.TIMEOUT_SECONDS))
                continue
            after = message.metadata.sequence.stream
            with contextlib.suppress(msgspec.DecodeError):
                msgspec.json.decode(message.data, type=_Event)
                if (event := msgspec.json.decode(message.data))["time"] >= start:
                    yield after, event


class _Event(msgspec.Struct):
    host: str
    seq: int
    time: str
    type: str
    run: str | None
    reason: str


class Deduplicator:
    """By host and seq.

    A host's come in order; its seq starts again only in a new history, at a later time.
    """

    def __init__(self) -> None:
        self._newest: dict[str, tuple[int, str]] = {}

    def is_new(self, event: Answer) -> bool:
        seq, latest = self._newest.get(event["host"], (0, ""))
        if is_new := event["seq"] > seq or event["time"] > latest:
            self._newest[event["host"]] = event["seq"], max(latest, event["time"])
        return bool(is_new)
