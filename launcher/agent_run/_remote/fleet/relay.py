"""The relay: it dials out, obeys the fleet's switch, answers questions, and forwards events."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn

import msgspec
import nats
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.js import JetStreamContext

from agent_run._remote import local, looking
from agent_run._remote.fleet import broker, protocol
from agent_run._remote.fleet.forwarding import Forwarder
from agent_run._remote.fleet.orders import Orders
from agent_run._remote.local import Answer
from agent_run._state import membership
from agent_run._state.membership import Membership, Progress
from agent_run._state.store import Store
from agent_run._state.switch import Scope
from agent_run._supervisor.client.waiting import in_thread, start_task
from agent_run._text import duration, printable
from agent_run.errors import Error, describe

_SYNC_SECONDS, _FORWARD_SECONDS, _LONGEST_RETRY_SECONDS = 1.0, 0.25, 2.0
_ENROL_SECONDS = 10.0
LEASE = Scope(origin="lease")
_TICKET_SECONDS, _MOST_TICKETS = 60.0, 1000
_MOST_LARGE_ANSWERS = 16


class Relay:
    def __init__(self, store: Store, member: Membership, say: Callable[[str], None]) -> None:
        self._store, self._member, self._say = store, member, say
        self._progress = membership.load(store, Progress) or Progress()
        self._orders = Orders(self._progress, self._save, say)
        self._tickets: dict[str, float] = {}
        self._large_answers: dict[str, bytes] = {}
        self._last_contact = time.time()  # not the monotonic clock, which stands still while a laptop sleeps
        self._last_problem: str | None = None

    def _save(self) -> None:
        with contextlib.suppress(OSError):  # a full disk must not keep an order from being obeyed
            membership.save(self._store, self._progress)

    async def run(self) -> None:
        if self._member.lease:
            start_task(self._watch_lease(self._member.lease))
        retry = 0.1
        while True:
            try:
                await self._serve()
            except Exception as error:  # whatever it is, the lease must go on
                if (problem := describe(error)) != self._last_problem:
                    self._last_problem, retry = problem, 0.1
                    self._say(f"{problem}. Trying again")
            await asyncio.sleep(retry := min(2 * retry, _LONGEST_RETRY_SECONDS))

    async def _serve(self) -> None:
        async with broker.connected(self._member) as client:
            streams = await broker.prepared(client)
            self._orders.reconnected()
            if await broker.is_answering(client, self._member.host):
                self._take_another_name()
            await self._enrol(streams)
            self._last_problem = None
            forwarder = Forwarder(self._store, self._member.host, self._progress, self._save, self._say)

            async def on_question(message: Msg) -> None:
                start_task(self._answer(client, streams, message))

            await client.subscribe(protocol.subject_of(self._member.host), cb=on_question)
            await self._sync(streams)
            if denied := broker.denial(client.last_error):  # it still reads the switch
                self._say(f"the broker refused a request: {denied}")
            for name in await broker.unreplicated(streams):
                fix = f"nats stream edit {name} --replicas 3"
                self._say(f"the cluster keeps {name} on one server only, which it must not lose. Run: {fix}")
            self._say(f"joined {self._member.broker} as {self._member.host}")
            jobs = [
                asyncio.create_task(_every(_SYNC_SECONDS, lambda: self._sync(streams))),
                asyncio.create_task(_every(_FORWARD_SECONDS, lambda: forwarder.send_new(client, streams))),
                asyncio.create_task(_every(_SYNC_SECONDS, lambda: self._orders.put_back(streams))),
                asyncio.create_task(_every(_ENROL_SECONDS, lambda: self._enrol(streams))),
            ]
            if lease := self._member.lease:
                jobs.append(asyncio.create_task(_every(lease / 4, lambda: self._touch(streams))))
            try:
                await next(asyncio.as_completed(jobs))
            finally:
                for job in jobs:
                    job.cancel()
                await asyncio.gather(*jobs, return_exceptions=True)

    async def _enrol(self, streams: JetStreamContext) -> None:
        if not await broker.enrol(streams, self._member):
            self._take_another_name()

    def _take_another_name(self) -> NoReturn:
        taken, self._member = self._member.host, broker.renamed(self._member)
        membership.save(self._store, self._member)
        raise Error(f"another machine is {taken} too, so this one is now {self._member.host}")

    async def _touch(self, streams: JetStreamContext) -> None:
        """Apart from obeying, which can be slow."""
        await self._orders.read(streams)
        self._last_contact = time.time()

    async def _sync(self, streams: JetStreamContext) -> None:
        await self._touch(streams)
        await self._orders.obey()
        if local.is_held(LEASE) and time.time() - self._last_contact < (self._member.lease or float("inf")):
            await local.flip(LEASE, "on", "the relay", "the broker is back")
            self._say("the broker is back, so the lease's switch is on")

    async def _watch_lease(self, lease: float) -> None:
        acted_for = None
        while True:
            await asyncio.sleep(min(lease / 10, 1))
            is_due = time.time() - self._last_contact > lease
            if is_due and acted_for != self._last_contact:
                reason = f"this machine has not reached its broker for {duration(lease)}"
                with contextlib.suppress(Error, OSError):
                    if (await local.flip(LEASE, "off", "the relay", reason))["verified"]:
                        acted_for = self._last_contact
                        self._say(f"{reason}, so it is off")

    async def _answer(self, client: Client, streams: JetStreamContext, message: Msg) -> None:
        try:
            question = msgspec.json.decode(message.data, type=protocol.Question)
            if isinstance(question, protocol.Part):
                data = self._part(question, client.max_payload)
            else:
                data = self._fitted(await self._carry_out(question, streams), client.max_payload)
        except Exception as error:  # no message may end the relay
            failure = local.failure(error) | {"lost_broker": isinstance(error, nats.errors.Error)}
            data = self._fitted(failure, client.max_payload)
        with contextlib.suppress(*broker.FAILURES):
            if message.reply:
                await client.publish(message.reply, data)

    def _fitted(self, answer: Answer, room: int) -> bytes:
        if len(data := msgspec.json.encode(answer)) <= room:
            return data
        self._large_answers = dict(list(self._large_answers.items())[-_MOST_LARGE_ANSWERS:])
        self._large_answers[name := os.urandom(8).hex()] = data
        problem = "its answer is too large to send"  # for an older agent-ctl
        return msgspec.json.encode({"verified": False, "problems": [problem], "in_parts": name})

    def _part(self, asked: protocol.Part, room: int) -> bytes:
        if not (data := self._large_answers.get(asked.answer, b"")[asked.offset : asked.offset + room]):
            self._large_answers.pop(asked.answer, None)
        return data

    async def _carry_out(self, question: protocol.WholeQuestion, streams: JetStreamContext) -> Answer:
        match question:
            case protocol.Confirm(key, serial):
                return await self._orders.confirm(streams, key, serial)
            case protocol.Snapshot(with_history):
                return {"verified": True, **await in_thread(looking.snapshot, with_history=with_history)}
            case protocol.Output(run):
                return {"verified": True, **await in_thread(looking.plain_output, run)}
            case protocol.Look(query):
                return {"verified": True, **await in_thread(looking.answer, query)}
            case protocol.Ticket():
                self._tickets = dict(list(self._tickets.items())[-_MOST_TICKETS:])
                self._tickets[ticket := os.urandom(16).hex()] = time.monotonic() + _TICKET_SECONDS
                return {"verified": True, "ticket": ticket}
            case protocol.Act(ticket, action, actor):
                if self._tickets.pop(ticket, 0) < time.monotonic():
                    raise Error("this request is old, or has been carried out already")
                return await local.act_in_thread(action, printable(actor))


async def _every(seconds: float, job: Callable[[], Coroutine[Any, Any, None]]) -> None:
    while True:
        await job()
        await asyncio.sleep(seconds)
