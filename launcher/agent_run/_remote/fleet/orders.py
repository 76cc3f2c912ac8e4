"""The relay's part in the switch: reading the wanted state, and bringing this machine to it."""

import asyncio
import contextlib
from collections.abc import Callable

from nats.js import JetStreamContext
from nats.js.errors import KeyWrongLastSequenceError, NotFoundError

from agent_run._remote import local
from agent_run._remote.fleet import protocol
from agent_run._remote.fleet.protocol import Order, read_order
from agent_run._remote.local import Answer
from agent_run._state.membership import Progress
from agent_run._state.store import Store

_STREAM = f"KV_{protocol.SWITCH_BUCKET}"


class Orders:
    def __init__(self, progress: Progress, save: Callable[[], None], say: Callable[[str], None]) -> None:
        self._progress, self._save, self._say = progress, save, say
        self._turn = asyncio.Lock()
        self._applied: dict[str, tuple[int, Answer]] = {}

    def standing(self, key: str) -> Order | None:
        return read_order(self._progress.orders.get(key))

    async def read(self, streams: JetStreamContext) -> None:
        """Every entry, not only each key's last, which could be an old one that was sent again."""
        progress, info = self._progress, await streams.stream_info(_STREAM)
        if progress.orders_stream != str(info.created) or info.state.last_seq < progress.orders_read:
            await self._put_back(streams)
            progress.orders_stream, progress.orders_read = str(info.created), 0
            info = await streams.stream_info(_STREAM)
        for seq in range(max(progress.orders_read + 1, info.state.first_seq, 1), info.state.last_seq + 1):
            with contextlib.suppress(NotFoundError):
                data = (await streams.get_msg(_STREAM, seq)).data
                if data and (order := read_order(data)):
                    earlier = self.standing(order.key)
                    if earlier is None or order.serial > earlier.serial:
                        progress.orders[order.key] = data.decode()
            progress.orders_read = max(seq, progress.orders_read)
            if seq == info.state.last_seq:
                self._save()

    async def _put_back(self, streams: JetStreamContext) -> None:
        """Into a bucket that is new to us.

        Where it has an order already, no `on` of ours may outrank that.
        """
        bucket = await streams.key_value(protocol.SWITCH_BUCKET)
        for key, data in list(self._progress.orders.items()):
            with contextlib.suppress(KeyWrongLastSequenceError):
                await bucket.create(key, data.encode())
            if (order := self.standing(key)) and order.state == "on":
                del self._progress.orders[key]

    async def obey(self, again: str | None = None) -> None:
        """Off before on, so that nothing starts in between. `again` names one to verify anew."""
        async with self._turn:
            orders = filter(None, map(self.standing, list(self._progress.orders)))
            held = {flip.scope for flip in Store().switch.flips()}
            for order in sorted(orders, key=lambda order: order.state == "on"):
                serial, earlier = self._applied.get(order.key, (None, {}))
                is_in_force = order.state == "on" or order.scope in held
                if serial == order.serial and earlier["verified"] and is_in_force and order.key != again:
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
