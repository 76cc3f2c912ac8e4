"""The relay's part in the switch: reading the wanted state, and bringing this machine to it."""

import asyncio
import contextlib
from collections.abc import Callable

import msgspec
from nats.js import JetStreamContext
from nats.js.errors import APIError

from agent_run._remote import local
from agent_run._remote.fleet import issued, order_log, protocol
from agent_run._remote.fleet.protocol import Order
from agent_run._remote.local import Answer
from agent_run._state.membership import Progress
from agent_run._state.store import Store


class Orders:
    def __init__(self, progress: Progress, save: Callable[[], None], say: Callable[[str], None]) -> None:
        self._progress, self._save, self._say = progress, save, say
        self._turn, self._reading = asyncio.Lock(), asyncio.Lock()
        self._applied: dict[str, tuple[int, Answer]] = {}
        self._log: order_log.OrderLog | None = None

    def _held(self) -> dict[str, Order]:
        return protocol.read_orders(self._progress.orders.values())

    def _standing(self) -> list[Order]:
        """An `off` that was given here holds, even if it never reached the broker."""
        orders = self._held()
        for key, own in issued.load(Store()).items():
            known = orders.get(key)
            if order_log.outranks(own, known) and not (known and known.state == "off"):
                orders[key] = own
        return list(orders.values())

    def reconnected(self) -> None:
        self._log = None

    async def read(self, streams: JetStreamContext) -> None:
        async with self._reading:
            progress, log = self._progress, self._log or order_log.OrderLog()
            if not await log.read(streams) and self._log:
                return
            self._log = None  # so that a failure below is tried again
            made = str((await streams.stream_info(order_log.STREAM)).created)
            held = order_log.merged(self._held(), log.orders, is_new_bucket=made != progress.orders_stream)
            progress.orders = {key: msgspec.json.encode(order).decode() for key, order in held.items()}
            progress.orders_stream, self._log = made, log
            self._save()

    async def put_back(self, streams: JetStreamContext) -> None:
        """Give the broker the orders that it has lost. Of the machines that try, the first one does."""
        if not (log := self._log):
            return
        for key, order in self._held().items():
            if order_log.outranks(order, log.orders.get(key)):
                headers = {"Nats-Expected-Last-Subject-Sequence": str(log.revisions.get(key, 0))}
                subject = protocol.subject_of_order(key)
                with contextlib.suppress(APIError, TimeoutError):  # or it may not write there
                    await streams.publish(subject, msgspec.json.encode(order), headers=headers)

    async def obey(self, again: str | None = None) -> None:
        """Off before on, so that nothing starts in between. `again` names one to verify anew."""
        async with self._turn:
            for order in sorted(self._standing(), key=lambda order: order.state == "on"):
                serial, earlier = self._applied.get(order.key, (None, {}))
                is_in_force = order.state == "on" or local.is_held(order.scope)
                if serial == order.serial and earlier["verified"] and is_in_force and order.key != again:
                    continue
                with issued.in_turn(Store()) if order.state == "on" else contextlib.nullcontext():
                    if order not in self._standing():  # one was given here while another was carried out
                        continue
                    answer = await local.flip(order.scope, order.state, order.actor, order.reason)
                if serial == order.serial and "stopped" in answer:
                    answer["stopped"] = earlier["stopped"] + answer["stopped"]
                self._applied[order.key] = order.serial, answer
                if serial != order.serial:
                    self._say(f"{order.scope.title} is {order.state}, set by {order.actor}")

    async def confirm(self, streams: JetStreamContext, key: str, serial: int) -> Answer:
        await self.read(streams)
        await self.obey(again=key)
        applied, answer = self._applied.get(key, (None, {}))
        if applied != serial:
            problem = "it holds another order. If that is no newer, check the clocks"
            return {"verified": False, "problems": [problem]}
        return answer
