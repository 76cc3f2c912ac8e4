"""One call's entries in the tallies and the standing budgets."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence

from agent_run._policy import budgets
from agent_run._state import slots
from agent_run._state.live import spending
from agent_run._state.live.spending import Quota

_tallies = threading.Lock()
_RECHECK_SECONDS = 0.02
_UNRECORDED = "the run's spending cannot be recorded"


class Refused(Exception):
    """The call must not be made. Its text says why."""


class Booking:
    def __init__(self, quotas: Sequence[Quota]) -> None:
        self._quotas = quotas
        self._charged_at = 0.0
        self._charged: Mapping[str, float] = {}
        self._pending: Mapping[str, float] = {}
        self._reserved: Mapping[str, float] = {}

    def limits(self) -> set[str]:
        """Which of `tokens` and `usd` a budget limits. A standing one may be set at any time."""
        own = (budget for quota in self._quotas for budget in quota.budgets)
        standing = spending.standing_budgets(self._quotas[0]) if self._quotas else ()
        return {budget.key for budget in (*own, *standing) if budget.key in budgets.BILLED}

    def room(self) -> dict[str, float]:
        """What is left of each of those, less what is reserved. Raises Refused."""
        try:
            with _tallies, spending.changing(self._quotas) as tallies:
                return {
                    key: left
                    for key, left in spending.room(self._quotas, tallies).items()
                    if key in budgets.BILLED
                }
        except (OSError, slots.Damaged):
            raise Refused(_UNRECORDED) from None

    def admit(
        self,
        keys: Sequence[str],
        pending: Mapping[str, float],
        reserved: Mapping[str, float],
        on_refusal: Callable[[str], None],
    ) -> None:
        """Count a request, once the budgets with these keys have room for it. Raises Refused.

        `pending` is charged if the proxy is killed, and `reserved` is what the call may yet cost.
        """
        try:
            while not self._try_to_admit(keys, pending, reserved, on_refusal):
                time.sleep(_RECHECK_SECONDS)
        except (OSError, slots.Damaged):
            raise Refused(_UNRECORDED) from None
        self._pending, self._reserved = pending, reserved

    def _try_to_admit(
        self,
        keys: Sequence[str],
        pending: Mapping[str, float],
        reserved: Mapping[str, float],
        on_refusal: Callable[[str], None],
    ) -> bool:
        """Near a budget's end, calls go one at a time."""
        with _tallies, spending.changing(self._quotas) as tallies:
            if not (budget := spending.refusal(self._quotas, tallies, keys)):
                if reserved and spending.is_reserved(self._quotas, tallies):
                    return False
                spending.charge(tallies, {"requests": 1})
                spending.reserve(tallies, reserved)
                budgets.add(tallies[0].pending, pending)
                return True
            # Before the tally is written, which makes the supervisor end the run and this process.
            on_refusal(reason := budgets.refusal(budget))
        raise Refused(reason)

    def book(self, charged: Mapping[str, float], pending: Mapping[str, float]) -> None:
        """The call's totals so far, in place of the last ones. With nothing pending, it is settled."""
        if (charged, pending) == (self._charged, self._pending) and (pending or not self._reserved):
            return
        self._charged_at = self._charged_at if self._charged else time.time()
        with _tallies, spending.changing(self._quotas, self._charged_at) as tallies:
            for tally in tallies:
                budgets.add(tally.metered, self._charged, -1)
            spending.charge(tallies, charged)
            budgets.add(tallies[0].pending, self._pending, -1)
            budgets.add(tallies[0].pending, pending)
            if not pending:
                spending.reserve(tallies, self._reserved, -1)
                self._reserved = {}
        self._charged, self._pending = charged, pending
