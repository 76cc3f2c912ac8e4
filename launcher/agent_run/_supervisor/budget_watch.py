"""Ends a run whose budget, or whose scope's standing budget, is spent, and warns before that."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from agent_run._policy import budgets
from agent_run._policy.lifecycle.model import Cause, Log
from agent_run._state import slots
from agent_run._state.live import spending
from agent_run._state.live.spending import Quota
from agent_run.errors import LIMIT_EXCEEDED

if TYPE_CHECKING:
    from agent_run._policy.standing import Account

# Whoever exceeds a standing budget wakes the other runs. This is for one that is killed before it can,
# for a run that was spared during a call, and for a file that is damaged while no run spends.
_RECHECK_SECONDS = 5.0


def _cause(reason: str) -> Cause:
    return Cause("limit-exceeded", "budget", slots.clip(reason), LIMIT_EXCEEDED)


class BudgetWatch:
    def __init__(self, quota: Quota, so_far: dict[str, float], *, is_followup: bool) -> None:
        """`so_far` is what it had spent before it was resumed. It was warned of that then."""
        self._quota, self._is_followup = quota, is_followup
        self._warned = {("run", budgets.spell(b)) for b in budgets.nearly_spent(quota.budgets, so_far)}
        self._due: dict[tuple[str, str], Log] = {}
        self.is_under_standing = False

    def look(self, *, is_running: bool) -> Cause | None:
        """Why the run must end, if it must. To begin an attempt, it needs room in the standing budgets."""
        self._due = {}
        return self._look_at_own() or self._look_at_standing(is_running)

    def next_look(self) -> float | None:
        return time.monotonic() + _RECHECK_SECONDS if self.is_under_standing else None

    def new_warnings(self) -> list[Log]:
        """Those of the last look that the run has not had yet."""
        new = [log for subject, log in self._due.items() if subject not in self._warned]
        self._warned.update(self._due)
        return [] if self._is_followup else new

    def _note(self, scope: str, budget: str, spent: float, reason: str) -> None:
        fields = {"scope": scope, "budget": budget, "spent": spent}
        self._due[scope, budget] = Log("budget-warning", "budget", reason, fields)

    def _look_at_own(self) -> Cause | None:
        if not (own := self._quota.budgets):
            return None
        try:
            tally = spending.read(self._quota.tally)
        except (OSError, slots.Damaged):
            return _cause("what it has spent can no longer be read")
        spent = tally.spent()
        if budget := budgets.exceeded(own, tally):
            return _cause(budgets.ending(budget, spent))
        for budget in budgets.nearly_spent(own, spent):
            reason = f"the budget {budgets.spell(budget)} is nearly spent: {budgets.use(budget.key, spent)}"
            self._note("run", budgets.spell(budget), spent[budget.key], reason)
        return None

    def _look_at_standing(self, is_running: bool) -> Cause | None:
        """A follow-up may go on, or a claim would stay held until the window frees. Its calls are refused."""
        quota, self.is_under_standing = self._quota, False
        if not slots.has_entries(quota.standing):
            return None
        from agent_run._state.standing import StandingBudgets, Unreadable

        for found in StandingBudgets(quota.standing).covering(quota.agents, quota.tenant):
            self.is_under_standing = True
            if self._is_followup:
                return None
            if isinstance(found, Unreadable):
                return _cause(found.refusal())
            account = found.account
            if account.is_used_up(found.now) and not (is_running and self._is_spared(account, found.now)):
                return _cause(found.refusal(self._share(account.key)))
            is_parents = len(quota.agents) > 1 and found.scope.covers(quota.agents[1:], quota.tenant)
            if account.is_nearly_spent(found.now) and not is_parents:
                reason = f"{found.title} is nearly spent: {found.use}"
                self._note(str(found.scope), budgets.spell(account.budget), account.spent(found.now), reason)
        return None

    def _is_spared(self, account: Account, now: float) -> bool:
        try:
            is_calling = bool(spending.read(self._quota.tally).reserved.get("tokens"))
        except (OSError, slots.Damaged):
            is_calling = False
        return not account.ends(self._quota.family, now, is_calling=is_calling)

    def _share(self, key: str) -> str:
        spent = spending.spent(self._quota.tally)
        return f" This run has used {budgets.use(key, spent)}." if spent.get(key) else ""
