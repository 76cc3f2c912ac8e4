"""The orders that the broker holds.

A broker that is restored from a copy, or loses power, gives its sequence numbers out again. So they only
say where to read on, and only while the entry that was read last is still there.
"""

import contextlib
from collections.abc import Mapping

from nats.js import JetStreamContext
from nats.js.api import RawStreamMsg
from nats.js.errors import NotFoundError

from agent_run._remote.fleet import protocol
from agent_run._remote.fleet.protocol import Order

STREAM = f"KV_{protocol.SWITCH_BUCKET}"
_SUBJECTS = protocol.subject_of_order(">")


class OrderLog:
    def __init__(self) -> None:
        self.orders: dict[str, Order] = {}  # for each key, the highest serial
        self.revisions: dict[str, int] = {}  # of each key's last entry
        self._last: RawStreamMsg | None = None

    async def read(self, streams: JetStreamContext) -> bool:
        """Every entry, since a key's last could be an old one that was sent again. False if none is new."""
        newest = await _entry(streams, subject=_SUBJECTS)
        if newest == self._last:
            return False
        is_continued = self._last is not None and await _entry(streams, seq=self._last.seq) == self._last
        orders, revisions = (dict(self.orders), dict(self.revisions)) if is_continued else ({}, {})
        last = self._last if is_continued else None
        while newest and _place(last) < _place(newest):
            if not (entry := await _entry(streams, seq=_place(last) + 1, subject=_SUBJECTS, is_next=True)):
                break
            last, revisions[str(entry.subject).split(".", 2)[2]] = entry, _place(entry)
            if (order := protocol.read_order(entry.data)) and outranks(order, orders.get(order.key)):
                orders[order.key] = order
        self.orders, self.revisions, self._last = orders, revisions, last
        return True


def _place(entry: RawStreamMsg | None) -> int:
    return (entry and entry.seq) or 0


async def _entry(
    streams: JetStreamContext, *, seq: int | None = None, subject: str | None = None, is_next: bool = False
) -> RawStreamMsg | None:
    with contextlib.suppress(NotFoundError):
        return await streams.get_msg(STREAM, seq, subject, next=is_next)
    return None


def outranks(order: Order, other: Order | None) -> bool:
    return other is None or order.serial > other.serial


def merged(held: Mapping[str, Order], found: Mapping[str, Order], *, is_new_bucket: bool) -> dict[str, Order]:
    """What stands on a machine that held some orders, and finds others on the broker.

    A bucket that is new to it may be another fleet's, and no `on` of its own may outrank an order there.
    """
    standing = dict(held)
    for key, order in found.items():
        own = held.get(key)
        if outranks(order, own) or (is_new_bucket and own and own.state == "on"):
            standing[key] = order
    return standing
