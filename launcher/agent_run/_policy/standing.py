"""Standing budgets: what a scope may spend within a window of time that moves with the clock."""

import bisect
import contextlib
import math
import operator
from collections.abc import Mapping

from msgspec import Struct

from agent_run._policy import budgets
from agent_run._policy.budgets import Tally
from agent_run._policy.policy import Budget
from agent_run._policy.values import parse_duration
from agent_run._text import duration, quoted
from agent_run.errors import PolicyError

MAX_IN_SCOPE = 12
# Charges are kept in this many steps of a window, so that an account stays small. A step leaves the window
# with its latest charge: nothing frees early, and nothing more than a step late.
STEPS = 60
_SHORTEST_WINDOW = 1.0
_TIME, _AMOUNT = operator.itemgetter(0), operator.itemgetter(1)  # of a charge


class Account(Struct):
    """One standing budget, and what has been spent against it. This is stored."""

    key: str
    limit: float
    window: float
    since: float = 0.0  # when it was set
    charges: list[tuple[float, float]] = []  # seconds since 1970 and an amount, oldest first
    last_spender: str | None = None  # a run's id. None once something was turned away, or the limit was set

    @property
    def budget(self) -> Budget:
        return Budget(self.key, self.limit, self.window)

    def is_named(self, key: str, window: float | None) -> bool:
        """Windows are compared as they are shown."""
        return self.key == key and (window is None or duration(window) == duration(self.window))

    def recent(self, now: float) -> list[tuple[float, float]]:
        return self.charges[bisect.bisect_right(self.charges, now - self.window, key=_TIME) :]

    def spent(self, now: float) -> float:
        return budgets.rounded(self.key, sum(map(_AMOUNT, self.recent(now))))

    def is_used_up(self, now: float) -> bool:
        """Nothing is left, so nothing new may begin."""
        return self.spent(now) >= self.limit

    def is_exceeded(self, now: float) -> bool:
        """More was spent or asked for than it holds. To spend it exactly is allowed."""
        return self.spent(now) > self.limit if self.last_spender else self.is_used_up(now)

    def ends(self, run_id: str, now: float, *, is_calling: bool) -> bool:
        """If it was spent exactly, the run that took the last of it may finish, as may calls under way."""
        is_spared = is_calling or run_id == self.last_spender
        return self.is_exceeded(now) if is_spared else self.is_used_up(now)

    def is_nearly_spent(self, now: float) -> bool:
        return budgets.is_nearly_all(self.spent(now), self.limit)

    def is_reserved(self, tally: Tally, now: float) -> bool:
        """Whether that run's calls under way could use up what is left."""
        is_calling = self.key in ("tokens", "usd") and bool(tally.reserved.get("tokens"))
        return is_calling and self.spent(now) + tally.reserved.get(self.key, 0) >= self.limit

    def frees_at(self, now: float) -> float | None:
        """When it has room again, if nothing more is spent. None if it has now, or if it never will."""
        recent = self.recent(now) if self.is_used_up(now) else []
        for index, (time, _) in enumerate(recent):
            if budgets.rounded(self.key, sum(map(_AMOUNT, recent[index + 1 :]))) < self.limit:
                return math.ceil(time + self.window)
        return None

    def charge(self, amount: float, now: float) -> None:
        step, stamp = self.window / STEPS, math.ceil(now * 1000) / 1000
        self.charges = self.recent(now)
        # The latest step also takes in those that lie ahead of it because the clock was set back.
        while self.charges and self.charges[-1][0] // step >= stamp // step:
            amount += self.charges.pop()[1]
        self.charges.append((stamp, round(min(amount, budgets.MAX_AMOUNT), 12)))

    def refund(self, amount: float, charged_at: float, now: float) -> None:
        """Correct an estimate. If it no longer counts, or never did, no other charge may shrink."""
        if charged_at < max(self.since, now - self.window):
            return
        for index, (time, held) in enumerate(self.charges):
            taken = min(held, amount) if time >= charged_at else 0
            self.charges[index], amount = (time, round(held - taken, 12)), amount - taken


def parse_standing(text: str) -> Budget:
    """KEY=N/WINDOW."""
    name, equals, rest = text.rpartition("=")
    amount, slash, window = rest.partition("/")
    budget = budgets.parse_budget(name + equals + amount, "the budget")
    if not slash:
        example = f"{budgets.spell(budget)}/1d"
        raise PolicyError(f"the budget {quoted(text)} has no window. Write it like {example}")
    return Budget(budget.key, budget.limit, _parse_window(window))


def parse_name(text: str) -> tuple[str, float | None]:
    """A key, which means all its windows; KEY/WINDOW; or a budget as it was set."""
    if "=" not in text and "/" in text and not text.lower().startswith("tool:"):
        text = text.replace("/", "=0/", 1)
    if "=" not in text:
        return budgets.parse_budget(f"{text}=0", "the budget").key, None
    budget = parse_standing(text)
    return budget.key, budget.window


def _parse_window(text: str) -> float:
    text = text.strip()
    with contextlib.suppress(PolicyError):
        if (seconds := parse_duration(f"1{text}" if text.isalpha() else text, "")) >= _SHORTEST_WINDOW:
            return seconds
    problem = f"the budget's window {quoted(text)} is not a duration between a second and ten years"
    raise PolicyError(f"{problem}. Write it like 10m, 1h, 1d or 30d")


def newly_spent(
    tally: Tally, metered: Mapping[str, float], reported: Mapping[str, float]
) -> dict[str, float]:
    """What a tally has gained since it held these. It updates `tally.unreported`.

    An agent may report the calls that the proxy has metered, and they must count once. What is metered
    always counts, and a report counts beyond that. So no earlier report can make a later call free.
    """
    gained = {}
    for key in tally.metered | tally.reported:
        measured = tally.metered.get(key, 0) - metered.get(key, 0)
        told = tally.reported.get(key, 0) - reported.get(key, 0)
        unreported = max(0, tally.unreported.get(key, 0) + measured)
        if amount := measured + max(0, told - unreported):
            gained[key] = amount
        if key in budgets.METERED and (measured or told):
            tally.unreported[key] = max(0, unreported - told)
    return gained
