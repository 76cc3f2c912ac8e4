"""What runs have spent. Each tally is a file, so a budget holds even while its supervisor is wedged."""

import contextlib
import os
import time
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct

from agent_run._policy import budgets
from agent_run._policy.budgets import Tally
from agent_run._policy.lifecycle.model import Cause
from agent_run._policy.policy import Budget
from agent_run._state import slots
from agent_run.errors import LIMIT_EXCEEDED

_SLOT_BYTES = 8192
_LOCK_SECONDS = 2.0  # its holder may be a proxy that is paused


class Quota(Struct, frozen=True):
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
def changing(quotas: Sequence[Quota]) -> Iterator[list[Tally]]:
    """A run's own, then its ancestors'. Always locked in that order. Raises OSError or Damaged."""
    with contextlib.ExitStack() as stack:
        descriptors = [stack.enter_context(slots.opened(quota.tally, os.O_RDWR)) for quota in quotas]
        for descriptor in descriptors:
            slots.try_lock(descriptor, _LOCK_SECONDS)
        tallies = [_read(descriptor) for descriptor in descriptors]
        yield tallies
        for descriptor, tally in zip(descriptors, tallies, strict=True):
            slots.write(descriptor, 0, _SLOT_BYTES, tally)
    for quota, tally in zip(quotas, tallies, strict=True):
        if budgets.exceeded(quota.budgets, tally):
            with contextlib.suppress(OSError), slots.opened(quota.fifo, os.O_WRONLY) as fifo:
                os.write(fifo, b"!")


def refusal(quotas: Sequence[Quota], tallies: Sequence[Tally], keys: Sequence[str]) -> Budget | None:
    """The budget, if any, that has no room for one more of these. Its run then ends."""
    for quota, tally in zip(quotas, tallies, strict=True):
        if budget := budgets.exceeded(quota.budgets, tally) or budgets.used_up(quota.budgets, tally, keys):
            tally.refused = budget.key
            return budget
    return None


def charge(tallies: Sequence[Tally], amounts: Mapping[str, float]) -> None:
    for tally in tallies:
        budgets.add(tally.metered, amounts)


def reserve(tallies: Sequence[Tally], amounts: Mapping[str, float], sign: int = 1) -> None:
    for reserved in (*(tally.reserved for tally in tallies), tallies[0].own_reserved):
        budgets.add(reserved, amounts, sign)


def report(quotas: Sequence[Quota], amounts: Mapping[str, float]) -> None:
    with changing(quotas) as tallies:
        for quota, tally in zip(quotas, tallies, strict=True):
            budgets.report(quota.budgets, tally, amounts, time.time())


def use(quotas: Sequence[Quota], key: str) -> Budget | None:
    """One call of a tool, which is counted only where it has a budget. Returns one that refuses it."""
    with changing(quotas) as tallies:
        if not (refused := refusal(quotas, tallies, [key])):
            budgeted = zip(quotas, tallies, strict=True)
            charge([tally for quota, tally in budgeted if any(b.key == key for b in quota.budgets)], {key: 1})
    return refused


def charge_unfinished(quotas: Sequence[Quota]) -> None:
    """For once a proxy has gone. Calls that it did not see to their end are not free."""
    with contextlib.suppress(OSError, slots.Damaged), changing(quotas) as tallies:
        charge(tallies, {key: amount for key, amount in tallies[0].pending.items() if amount > 1e-9})
        reserve(tallies, dict(tallies[0].own_reserved), -1)
        tallies[0].pending = {}


def overdrawn(quota: Quota) -> Cause | None:
    try:
        budget = budgets.exceeded(quota.budgets, read(quota.tally))
    except (OSError, slots.Damaged):
        return Cause("limit-exceeded", "budget", "what it has spent can no longer be read", LIMIT_EXCEEDED)
    if budget is None:
        return None
    return Cause("limit-exceeded", "budget", f"the budget {budgets.spell(budget)} is spent", LIMIT_EXCEEDED)
