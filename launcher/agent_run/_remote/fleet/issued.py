"""The orders to stop that were given at this machine. Its relay lets no earlier `on` undo them."""

import contextlib
from collections.abc import Iterator

import msgspec

from agent_run._remote.fleet.protocol import Order, read_order, read_orders
from agent_run._state import membership
from agent_run._state.membership import Issued, Progress
from agent_run._state.store import Store
from agent_run.errors import Error

_LOCK_SECONDS = 0.5


def load(store: Store) -> dict[str, Order]:
    with contextlib.suppress(Error, OSError):
        stored = membership.load(store, Issued) or Issued()
        return read_orders(stored.orders)
    return {}


def last_serial(store: Store, key: str) -> int:
    """Of those given or heard here. One that was heard may come from a clock that is ahead."""
    orders = [load(store).get(key)]
    with contextlib.suppress(Error, OSError):
        orders.append(read_order((membership.load(store, Progress) or Progress()).orders.get(key)))
    return max((order.serial for order in orders if order), default=0)


@contextlib.contextmanager
def in_turn(store: Store) -> Iterator[None]:
    """So that no `off` is given here between a look at these orders and the clearing of a switch."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # an `off` must not wait long for it, or depend on it
            stack.enter_context(store.lock("\0issued", _LOCK_SECONDS))
        yield


def remember(store: Store, order: Order) -> None:
    """An `on` takes its scope's order away."""
    with contextlib.suppress(OSError), in_turn(store):  # a full disk must not hold up an `off`
        orders = (load(store) | {order.key: order}).values()
        texts = [msgspec.json.encode(one).decode() for one in orders if one.state != "on"]
        membership.save(store, Issued(orders=texts))
