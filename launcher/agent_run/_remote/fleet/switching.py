"""Working the fleet's switch from this machine. An `off` acts here first, and needs no broker for that."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TYPE_CHECKING

from msgspec import Struct

from agent_run._remote import local
from agent_run._remote.fleet import issued, protocol
from agent_run._remote.fleet.protocol import Order
from agent_run._remote.local import Action, Answer
from agent_run._sandbox.host.extras import require_extra
from agent_run._state import membership, slots
from agent_run._state.store import Store
from agent_run._state.switch import Scope
from agent_run.errors import Error, describe

if TYPE_CHECKING:
    from agent_run._remote.fleet.client import Fleet

_ASKING_SECONDS = 10.0


class Flipped(Struct):
    state: str  # that stands: a drain never weakens an off
    machines: list[Answer] = []
    here: Answer | None = None  # this machine's answer, if it is not among those
    problem: str | None = None  # why the order did not reach the broker


@contextlib.asynccontextmanager
async def _opened(store: Store, patience: float) -> AsyncIterator[Fleet]:
    own = membership.required(store)
    require_extra("fleet", "nats")
    from agent_run._remote.fleet import client

    async with client.opened(own, patience) as fleet:
        yield fleet


def _order(store: Store, scope: Scope, state: str, reason: str | None) -> Order:
    name = "this machine"
    with contextlib.suppress(Error, OSError):  # a damaged file is reported once this machine is off
        name = membership.required(store).host
    serial = max(time.time_ns() // 1000, issued.last_serial(store, protocol.key_of(scope)) + 1)
    return protocol.new_order(serial, scope, state, protocol.actor_on(name), reason and slots.clip(reason))


async def turn_off(
    scope: Scope,
    *,
    drain: bool = False,
    reason: str | None,
    seconds: float,
    on_acted_here: Callable[[], object] = lambda: None,
) -> Flipped:
    store = Store()
    if not store.is_in_a_fleet():
        membership.required(store)
    order = _order(store, scope, "draining" if drain else "off", reason)
    issued.remember(store, order)
    killing = asyncio.create_task(_carry_out(order))
    killing.add_done_callback(lambda _: on_acted_here())
    await asyncio.sleep(0)  # its thread starts before anything of NATS is imported
    try:
        async with _opened(store, seconds) as fleet:
            await fleet.store_order(stored := await fleet.ranked(order))
            if stored.state != order.state:  # an off stands, which this machine may not have heard
                killing = asyncio.create_task(_carry_out_after(killing, stored))
            answers = await fleet.confirm(stored, seconds)
    except (Error, OSError) as error:
        return Flipped(order.state, here=await killing, problem=describe(error))
    finally:
        await asyncio.shield(killing)  # Ctrl-C must not leave it half done
    return _with_own_answer(stored, answers, fleet.own_host, killing.result())


async def turn_on(scope: Scope, *, reason: str | None, seconds: float, resume: bool = False) -> Flipped:
    """Unlike an `off`, it changes nothing here unless the broker has taken the order."""
    store = Store()
    order = _order(store, scope, "on", reason)
    earlier = issued.load(store).get(order.key)

    def yield_to_later_off() -> None:
        if issued.load(store).get(order.key) not in (earlier, None):
            raise Error(f"{order.scope.title} was turned off here meanwhile, so it stays off")

    async with _opened(store, seconds) as fleet:
        order = await fleet.ranked(order)
        yield_to_later_off()
        await fleet.store_order(order)
        yield_to_later_off()
        issued.remember(store, order)
        here, answers = await asyncio.gather(_carry_out(order), fleet.confirm(order, seconds))
        flipped = _with_own_answer(order, answers, fleet.own_host, here)
        if resume:
            told = filter(None, [*flipped.machines, flipped.here])
            await asyncio.gather(*(_resume(fleet, one, order, is_here=one is flipped.here) for one in told))
    return flipped


async def _carry_out(order: Order) -> Answer:
    return await local.answered(
        local.flip(order.scope, order.state, order.actor, order.reason), "this machine"
    )


async def _carry_out_after(earlier: Awaitable[Answer], order: Order) -> Answer:
    stopped = (await earlier).get("stopped", [])
    answer = await _carry_out(order)
    return answer | {"stopped": [*stopped, *answer.get("stopped", ())]}


def _with_own_answer(order: Order, answers: list[Answer], own_host: str | None, here: Answer) -> Flipped:
    """This machine has acted by itself, whatever its relay has said."""

    def combined(relayed: Answer) -> Answer:
        answer = here | {"host": own_host}
        if relayed["status"] == "unreachable":
            notes = [f"{one}, so it would miss orders from other machines" for one in relayed["problems"]]
            return answer | {"problems": [*here.get("problems", ()), *notes]}
        for name in ("stopped", "problems", "unknown_effects"):
            if name in relayed:
                answer[name] = list(dict.fromkeys([*here.get(name, ()), *relayed[name]]))
        return answer if relayed["status"] == "confirmed" else answer | relayed

    machines = [combined(one) if one["host"] == own_host else one for one in answers]
    return Flipped(order.state, machines, None if own_host else here)


async def _resume(fleet: Fleet, answer: Answer, order: Order, *, is_here: bool) -> None:
    """Adds its result to the machine's answer."""
    if answer["status"] == "confirmed":
        agent, tenant = (order.value if order.kind == kind else None for kind in ("agent", "tenant"))
        action = Action(verb="resume-all", agent=agent, tenant=tenant)
        if is_here:
            resumed = await fleet.act_here(answer["host"], action)
        else:
            resumed = await fleet.act(answer["host"], action, local.SLOW_ACTION_SECONDS)
        answer |= resumed | {"problems": [*answer.get("problems", ()), *resumed.get("problems", ())]}


async def check_may_clear(store: Store, scope: Scope) -> None:
    """For `agent-ctl on --fleet`, which is for a machine whose broker is gone or holds no such order."""
    order = None
    with contextlib.suppress(Error, OSError):
        async with _opened(store, _ASKING_SECONDS) as fleet:
            order = (await fleet.orders()).get(protocol.key_of(scope))
    if order and order.state != "on":
        raise Error(
            f"{order.scope.title} is {order.state}, set by {order.actor}, and the broker can be reached. "
            f"To allow launches on every machine: {order.scope.remedy}"
        )
    issued.remember(store, _order(store, scope, "on", None))
