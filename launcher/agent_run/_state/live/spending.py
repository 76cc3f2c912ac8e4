"""What runs have spent. Each tally is a file, so a budget holds even while its supervisor is wedged."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from msgspec import Struct

from agent_run._policy import budgets
from agent_run._policy.budgets import Tally
from agent_run._policy.policy import Budget
from agent_run._state import slots
from agent_run._state.live.registry import LiveRuns
from agent_run._state.switch import Scope

if TYPE_CHECKING:
    from agent_run._state.standing import Held

_SLOT_BYTES = 8192
_LOCK_SECONDS = 2.0  # its holder may be a proxy that is paused
_MAX_DOLLARS, _MAX_COUNT = 1e7, budgets.MAX_AMOUNT / 10  # that a resumed run's meter starts from


class Quota(Struct, frozen=True):
    tally: str
    fifo: str  # wakes its supervisor
    budgets: tuple[Budget, ...]
    standing: str = ""  # the directory of the standing budgets
    agents: tuple[str, ...] = ()
    tenant: str | None = None
    family: str = ""  # the id of its run, or of that one's highest ancestor


class Tallies(list[Tally]):
    """A run's own, then its ancestors'."""

    standing: Held | None = None  # if any standing budget is set


def create(path: str, so_far: dict[str, float]) -> None:
    """`so_far` may be what an agent reported, and calls added to a huge float would leave no trace."""
    metered = {key: min(n, _MAX_DOLLARS if key == "usd" else _MAX_COUNT) for key, n in so_far.items()}
    slots.create(path, slots.encode(Tally(metered, so_far), _SLOT_BYTES))


def _read(descriptor: int) -> Tally:
    return (
        slots.read_steadily(lambda: slots.decode(os.pread(descriptor, _SLOT_BYTES, 0), _SLOT_BYTES, Tally))
        or Tally()
    )


def read(path: str) -> Tally:
    with slots.opened(path, os.O_RDONLY) as descriptor:
        return _read(descriptor)


def spent(path: str) -> dict[str, float]:
    try:
        return read(path).spent()
    except (OSError, slots.Damaged):
        return {}


def standing_budgets(quota: Quota) -> list[Budget]:
    """Those that cover its run now."""
    if not slots.has_entries(quota.standing):
        return []
    from agent_run._state.standing import StandingBudgets

    return StandingBudgets(quota.standing).limits(quota.agents, quota.tenant)


@contextlib.contextmanager
def changing(quotas: Sequence[Quota], charged_at: float = 0.0) -> Iterator[Tallies]:
    """What the tallies gain is charged to the run's standing budgets too. Raises OSError or Damaged.

    Locks are always taken in this order: the run's tally, its ancestors', and the standing budgets.
    `charged_at` is for a change that may lower an earlier charge.
    """
    with contextlib.ExitStack() as stack:
        descriptors = []
        for quota in quotas:
            descriptors.append(descriptor := os.open(quota.tally, os.O_RDWR | os.O_NONBLOCK))
            stack.callback(os.close, descriptor)
            slots.try_lock(descriptor, _LOCK_SECONDS)
        tallies = Tallies(map(_read, descriptors))
        warnings = list(map(_count_warnings, quotas, tallies))
        with _charging_standing(quotas, tallies, stack, charged_at):
            yield tallies
        for descriptor, tally in zip(descriptors, tallies, strict=True):
            slots.write(descriptor, 0, _SLOT_BYTES, tally)
    if tallies.standing and tallies.standing.has_news:
        state = os.path.dirname(quotas[0].standing)
        LiveRuns(f"{state}/live", state).wake_all()
    for quota, tally, earlier in zip(quotas, tallies, warnings, strict=True):
        if budgets.exceeded(quota.budgets, tally) or _count_warnings(quota, tally) > earlier:
            _wake(quota)


def _count_warnings(quota: Quota, tally: Tally) -> int:
    if not quota.budgets:
        return 0
    return len(budgets.nearly_spent(quota.budgets, {b.key: tally.spent_of(b.key) for b in quota.budgets}))


def _wake(quota: Quota) -> None:
    with contextlib.suppress(OSError), slots.opened(quota.fifo, os.O_WRONLY) as fifo:
        os.write(fifo, b"!")


@contextlib.contextmanager
def _charging_standing(
    quotas: Sequence[Quota], tallies: Tallies, stack: contextlib.ExitStack, charged_at: float
) -> Iterator[None]:
    """They are written before the tallies, so a kill in between can count a call twice but never lose it."""
    if not (quotas and slots.has_entries(quotas[0].standing)):
        yield
        return
    from agent_run._policy.standing import newly_spent
    from agent_run._state.standing import Held, StandingBudgets

    own = quotas[0]
    held = tallies.standing = Held(StandingBudgets(own.standing), own.agents, own.tenant, own.family)
    held.lock(stack)
    if held.is_damaged:
        _wake(own)
    before = [(dict(tally.metered), dict(tally.reported)) for tally in tallies]
    yield
    gains = [newly_spent(tally, *earlier) for tally, earlier in zip(tallies, before, strict=True)]
    held.book({scope: gains[_outermost(quotas, scope)] for scope, _ in held.accounts()}, charged_at)


def _outermost(quotas: Sequence[Quota], scope: Scope) -> int:
    """A scope counts a family by its highest member, since one may report what was metered for another."""
    return max(index for index, quota in enumerate(quotas) if scope.covers(quota.agents, quota.tenant))


def refusal(quotas: Sequence[Quota], tallies: Tallies, keys: Sequence[str]) -> Budget | None:
    """The budget, if any, that has no room for one more of these. Its run then ends."""
    for quota, tally in zip(quotas, tallies, strict=True):
        if budget := budgets.exceeded(quota.budgets, tally) or budgets.used_up(quota.budgets, tally, keys):
            tally.refused = budget.key
            return budget
    if tallies.standing and tallies.standing.is_damaged:
        raise slots.Damaged
    return tallies.standing.refusal(keys) if tallies.standing else None


def is_reserved(quotas: Sequence[Quota], tallies: Tallies) -> bool:
    """Whether this family's calls under way could use up what is left of a budget.

    Other runs' calls are left out, so that a paused run cannot hold up its whole scope.
    """
    for scope, account in tallies.standing.accounts() if tallies.standing else ():
        if account.is_reserved(tallies[_outermost(quotas, scope)], time.time()):
            return True
    return any(map(budgets.is_reserved, (quota.budgets for quota in quotas), tallies))


def room(quotas: Sequence[Quota], tallies: Tallies) -> dict[str, float]:
    """For each key, the least that any budget has left once the family's calls under way are paid for."""
    limits = [
        (budget.key, budget.limit - tally.spent().get(budget.key, 0), tally)
        for quota, tally in zip(quotas, tallies, strict=True)
        for budget in quota.budgets
    ]
    for scope, account in tallies.standing.accounts() if tallies.standing else ():
        limits.append(
            (account.key, account.limit - account.spent(time.time()), tallies[_outermost(quotas, scope)])
        )
    least: dict[str, float] = {}
    for key, left, tally in limits:
        least[key] = max(0, min(left - tally.reserved.get(key, 0), least.get(key, left)))
    return least


def charge(tallies: Sequence[Tally], amounts: Mapping[str, float]) -> None:
    for tally in tallies:
        budgets.add(tally.metered, amounts)


def reserve(tallies: Sequence[Tally], amounts: Mapping[str, float], sign: int = 1) -> None:
    for reserved in (*(tally.reserved for tally in tallies), tallies[0].own_reserved):
        budgets.add(reserved, amounts, sign)


def report(quotas: Sequence[Quota], amounts: Mapping[str, float]) -> None:
    with changing(quotas) as tallies:
        add_report(quotas, tallies, amounts)


def add_report(quotas: Sequence[Quota], tallies: Tallies, amounts: Mapping[str, float]) -> None:
    for quota, tally in zip(quotas, tallies, strict=True):
        budgets.report(quota.budgets, tally, amounts, time.time())


def use(quotas: Sequence[Quota], key: str) -> Budget | None:
    """One call of a tool, which is counted only where it has a budget. Returns one that refuses it."""
    with changing(quotas) as tallies:
        if not (refused := refusal(quotas, tallies, [key])):
            accounts = tallies.standing.accounts() if tallies.standing else ()
            counting = {_outermost(quotas, scope) for scope, account in accounts if account.key == key}
            counting |= {at for at, quota in enumerate(quotas) if any(b.key == key for b in quota.budgets)}
            charge([tallies[at] for at in counting], {key: 1})
    return refused


def charge_unfinished(quotas: Sequence[Quota]) -> None:
    """For once a proxy has gone. Calls that it did not see to their end are not free."""
    with contextlib.suppress(OSError, slots.Damaged):
        own = read(quotas[0].tally)
        if any(own.pending.values()) or any(own.own_reserved.values()):  # or a stop would wait for locks
            with changing(quotas) as tallies:
                charge(tallies, {key: amount for key, amount in tallies[0].pending.items() if amount > 1e-9})
                reserve(tallies, dict(tallies[0].own_reserved), -1)
                tallies[0].pending = {}
