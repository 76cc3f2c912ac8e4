"""An operator's side of the fleet. Every machine is asked by itself, and all at once."""

from __future__ import annotations

import asyncio
import contextlib
import datetime
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace
from nats.aio.client import Client
from nats.errors import NoRespondersError
from nats.js import JetStreamContext
from nats.js.api import ConsumerConfig, DeliverPolicy
from nats.js.errors import KeyNotFoundError

from agent_run._remote import local
from agent_run._remote.fleet import broker, protocol
from agent_run._remote.fleet.order_log import OrderLog
from agent_run._remote.local import Action, Answer
from agent_run._remote.looking import Query
from agent_run._state.history.events import timestamp
from agent_run._state.membership import Membership
from agent_run._text import duration, quoted
from agent_run.errors import Error

T = TypeVar("T")
_ABSENT_SECONDS = 1.0  # a relay that is reconnecting gets this long
_MOST_ANSWER_BYTES = 32 << 20
_LONGEST_STOP_SECONDS = 1e9
_NOT_CONNECTED = "its relay is not connected"
_OVERLAP = datetime.timedelta(minutes=1)  # the servers of a cluster each have a clock


@contextlib.asynccontextmanager
async def opened(membership: Membership, patience: float = 0) -> AsyncIterator[Fleet]:
    """`patience` is how long a cluster may take to elect a leader."""
    async with broker.connected(membership) as client:
        streams = await broker.patiently(client, patience, lambda: broker.prepared(client))
        yield Fleet(client, streams, membership, patience)


class Fleet:
    """Each machine's answer has a `status`: confirmed, failed or unreachable."""

    def __init__(self, client: Client, streams: JetStreamContext, own: Membership, patience: float) -> None:
        self.client, self._streams, self._patience = client, streams, patience
        self._own, self._actor = own, protocol.actor_on(own.host)
        self._log = OrderLog()
        self.own_host: str | None = None  # if this machine was a member at the last look

    async def _patiently(self, request: Callable[[], Awaitable[T]]) -> T:
        return await broker.patiently(self.client, self._patience, request)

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
        entries = await self._patiently(lambda: self._values(protocol.MACHINES_BUCKET))
        try:
            members = [msgspec.json.decode(entry, type=protocol.Member) for entry in entries]
        except protocol.UNREADABLE:
            raise Error(
                f"the bucket {protocol.MACHINES_BUCKET} holds an entry that is no machine's. Delete it"
            ) from None
        own = (self._own.host, self._own.machine)
        self.own_host = next((one.host for one in members if (one.host, one.machine) == own), None)
        return sorted(members, key=lambda member: member.host)

    async def orders(self) -> dict[str, protocol.Order]:
        await self._patiently(lambda: self._log.read(self._streams))
        return self._log.orders

    async def check_host(self, host: str) -> None:
        if host not in await self.hosts():
            raise Error(f"no machine has joined as {quoted(host)}. List them with: agent-ctl fleet ps")

    async def forget(self, host: str) -> None:
        await self.check_host(host)
        if await broker.is_answering(self.client, host):
            raise Error(f"{quoted(host)} is still connected. Stop its relay first")
        await (await self._streams.key_value(protocol.MACHINES_BUCKET)).delete(protocol.token(host))

    async def ask(self, host: str, question: protocol.Question, seconds: float) -> Answer:
        start = time.monotonic()
        while True:
            try:
                return local.with_status(await self._whole_answer(host, question, seconds), host)
            except NoRespondersError:
                problem = _NOT_CONNECTED
                if time.monotonic() - start < min(seconds, _ABSENT_SECONDS):
                    await asyncio.sleep(0.2)
                    continue
            except TimeoutError:
                problem = _silence(seconds)
                if denied := broker.denial(self.client.last_error):
                    problem = f"the broker did not pass the question on: {denied}"
            except protocol.UNREADABLE:
                problem = "its answer is not understood"
            return _unreachable(host, problem)

    async def _whole_answer(self, host: str, question: protocol.Question, seconds: float) -> Answer:
        async def request(asked: protocol.Question, seconds: float) -> bytes:
            reply = await self.client.request(protocol.subject_of(host), msgspec.json.encode(asked), seconds)
            return reply.data

        answer = msgspec.json.decode(await request(question, seconds), type=dict[str, Any])
        if "in_parts" not in answer:
            return answer
        data = bytearray()
        while len(data) < _MOST_ANSWER_BYTES and (
            part := await request(protocol.Part(answer["in_parts"], len(data)), broker.TIMEOUT_SECONDS)
        ):
            data += part
        return msgspec.json.decode(data, type=dict[str, Any])

    async def look(self, host: str, query: Query, seconds: float) -> Answer:
        return _explained(await self.ask(host, protocol.Look(query), seconds))

    async def each(self, job: Callable[[str], Awaitable[Answer]], only: str | None = None) -> list[Answer]:
        if only:
            await self.check_host(only)
        return list(await asyncio.gather(*map(job, [only] if only else await self.hosts())))

    async def ranked(self, order: protocol.Order) -> protocol.Order:
        """As it must be stored: above the last one, and never a drain in place of an off."""
        if earlier := (await self.orders()).get(order.key):
            state = "off" if (order.state, earlier.state) == ("draining", "off") else order.state
            order = replace(order, state=state, serial=max(order.serial, earlier.serial + 1))
        return order

    async def store_order(self, order: protocol.Order) -> None:
        subject, data = protocol.subject_of_order(order.key), msgspec.json.encode(order)
        await self._patiently(lambda: self._streams.publish(subject, data))

    async def confirm(self, order: protocol.Order, seconds: float) -> list[Answer]:
        """It asks again while a relay may be between two servers of a cluster."""

        async def confirmed(host: str) -> Answer:
            deadline = time.monotonic() + seconds
            while True:
                left = max(deadline - time.monotonic(), 0.1)
                answer = await self.ask(host, protocol.Confirm(order.key, order.serial), left)
                if answer.get("problems") == [_silence(left)]:
                    return _unreachable(host, _silence(seconds))
                is_passing = answer.get("problems") == [_NOT_CONNECTED] or answer.get("lost_broker")
                if not (is_passing and broker.is_cluster(self.client)) or time.monotonic() > deadline:
                    return answer
                await asyncio.sleep(0.25)

        return await self.each(confirmed)

    async def act(self, host: str, action: Action, seconds: float) -> Answer:
        """This machine needs no relay. A stop's time counts from the end of the runs' grace."""
        if host == self.own_host:
            return await self.act_here(host, action)
        first = await self.ask(host, protocol.Ticket(), min(seconds, broker.TIMEOUT_SECONDS))
        if first["status"] != "confirmed":
            return first
        question = protocol.Act(str(first.get("ticket")), action, self._actor)
        if action.verb != "stop":
            return _explained(await self.ask(host, question, seconds))
        stopping, is_in_grace = asyncio.create_task(self.ask(host, question, _LONGEST_STOP_SECONDS)), False
        try:
            while not (await asyncio.wait([stopping], timeout=seconds))[0]:
                was_in_grace, is_in_grace = is_in_grace, await self._is_stopping(host, action)
                if not (was_in_grace or is_in_grace):  # the answer may be on its way
                    await asyncio.wait([stopping], timeout=min(seconds, broker.TIMEOUT_SECONDS))
                    return stopping.result() if stopping.done() else _unreachable(host, _silence(seconds))
            return stopping.result()
        finally:
            stopping.cancel()

    async def _is_stopping(self, host: str, action: Action) -> bool:
        runs = (await self.ask(host, protocol.Snapshot(), broker.TIMEOUT_SECONDS)).get("runs", ())
        in_grace = (run for run in runs if run["state"] == "grace")
        return any(not action.runs or {run["id"], run["name"]} & set(action.runs) for run in in_grace)

    async def act_here(self, host: str, action: Action) -> Answer:
        return await local.answered(local.act_in_thread(action, self._actor), host)

    async def events(
        self, since: float | None, *, follow: bool, after: datetime.datetime | None = None
    ) -> AsyncIterator[tuple[datetime.datetime, Answer]]:
        """With the times at which they reached the broker. One may come twice."""
        policy = DeliverPolicy.BY_START_TIME if after else DeliverPolicy.ALL
        config = ConsumerConfig(deliver_policy=policy, opt_start_time=after - _OVERLAP if after else None)
        start, place = "" if since is None else timestamp(time.time() - since), 0
        last = (await self._patiently(lambda: broker.prepare_events(self._streams))).state
        if not follow and not last.messages:
            return
        subscription = await self._streams.subscribe(
            f"{protocol.EVENTS}.*", stream=protocol.EVENTS_STREAM, ordered_consumer=True, config=config
        )
        while follow or place < last.last_seq:
            try:
                message = await subscription.next_msg(broker.TIMEOUT_SECONDS)
            except TimeoutError:
                if not follow or (await broker.prepare_events(self._streams)).state.last_seq < place:
                    raise
                continue
            place = message.metadata.sequence.stream
            with contextlib.suppress(*protocol.UNREADABLE):
                msgspec.json.decode(message.data, type=_Event)
                if (event := msgspec.json.decode(message.data))["time"] >= start:
                    yield message.metadata.timestamp, event


def _silence(seconds: float) -> str:
    return f"it did not answer in {duration(seconds)}"


def _unreachable(host: str, problem: str) -> Answer:
    return {"host": host, "status": "unreachable", "verified": False, "problems": [problem]}


def _explained(answer: Answer) -> Answer:
    """An older relay can only say that it could not decode the question."""
    if any("Invalid " in problem and " - at `$" in problem for problem in answer.get("problems", ())):
        problem = "its agent-run does not know this request. Upgrade it there"
        return answer | {"problems": [problem], "is_outdated": True}
    return answer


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
