"""What runs have spent. Each tally is a file, so a budget holds even while its supervisor is wedged."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct

from agent_run._policy import budgets
from agent_run._policy.budgets import Tally
from agent_run._policy.lifecycle.model import Cause
from agent_run._policy.terms import Budget
from agent_run._state import slots
from agent_run.errors import LIMIT_EXCEEDED

_SLOT_BYTES = 8192
_LOCK_SECONDS = 2.0  # its holder may be a proxy that is paused


class Purse(Struct, frozen=True):
    tally: str
    fifo: str  # wakes its supervisor
    budgets: tuple[Budget, ...]


def create(path: str, so_far: dict[str, float]) -> None:
    slots.create(path, slots.encode(Tally(so_far, so_far), _SLOT_BYTES))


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


@contextlib.contextmanager
def changing(purses: Sequence[Purse]) -> Iterator[list[Tally]]:
    """A run's own, then its ancestors'. Always locked in that order. Raises OSError or Damaged."""
    with contextlib.ExitStack() as stack:
        descriptors = [stack.enter_context(slots.opened(purse.tally, os.O_RDWR)) for purse in purses]
        for descriptor in descriptors:
            slots.try_lock(descriptor, _LOCK_SECONDS)
        tallies = [_read(descriptor) for descriptor in descriptors]
        yield tallies
        for descriptor, tally in zip(descriptors, tallies, strict=True):
            slots.write(descriptor, 0, _SLOT_BYTES, tally)
    for purse, tally in zip(purses, tallies, strict=True):
        if budgets.exceeded(purse.budgets, tally):
            with contextlib.suppress(OSError), slots.opened(purse.fifo, os.O_WRONLY) as fifo:
                os.write(fifo, b"!")


def refusal(purses: Sequence[Purse], tallies: Sequence[Tally], keys: Sequence[str]) -> Budget | None:
    """The budget, if any, that has no room for one more of these. Its run then ends."""
    for purse, tally in zip(purses, tallies, strict=True):
        if budget := budgets.exceeded(purse.budgets, tally) or budgets.used_up(purse.budgets, tally, keys):
            tally.refused = budget.key
            return budget
    return None


def charge(tallies: Sequence[Tally], amounts: Mapping[str, float]) -> None:
    for tally in tallies:
        budgets.add(tally.metered, amounts)


def reserve(tallies: Sequence[Tally], amounts: Mapping[str, float], sign: int = 1) -> None:
    for reserved in (*(tally.reserved for tally in tallies), tallies[0].own_reserved):
        budgets.add(reserved, amounts, sign)


def report(purses: Sequence[Purse], amounts: Mapping[str, float]) -> None:
    with changing(purses) as tallies:
        for purse, tally in zip(purses, tallies, strict=True):
            budgets.report(purse.budgets, tally, amounts, time.time())


def use(purses: Sequence[Purse], key: str) -> Budget | None:
    """One call of a tool, which is counted only where it has a budget. Returns one that refuses it."""
    with changing(purses) as tallies:
        if not (refused := refusal(purses, tallies, [key])):
            budgeted = zip(purses, tallies, strict=True)
            charge([tally for purse, tally in budgeted if any(b.key == key for b in purse.budgets)], {key: 1})
    return refused


def charge_unfinished(purses: Sequence[Purse]) -> None:
    """For once a proxy has gone. Calls that it did not see to their end are not free."""
    with contextlib.suppress(OSError, slots.Damaged), changing(purses) as tallies:
        charge(tallies, {key: amount for key, amount in tallies[0].pending.items() if amount > 1e-9})
        reserve(tallies, dict(tallies[0].own_reserved), -1)
        tallies[0].pending = {}


def overdrawn(purse: Purse) -> Cause | None:
    try:
        budget = budgets.exceeded(purse.budgets, read(purse.tally))
    except (OSError, slots.Damaged):
        return Cause("limit-exceeded", "budget", "what it has spent can no longer be read", LIMIT_EXCEEDED)
    if budget is None:
        return None
    return Cause("limit-exceeded", "budget", f"the budget {budgets.spell(budget)} is spent", LIMIT_EXCEEDED)
