"""Standing budgets: what a scope may spend within a window of time that moves with the clock."""

import bisect
import contextlib
import math
import operator
import re
from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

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
DOLLAR_HINT = "A shell turns $50 into 0, or into nothing, so leave out the dollar sign: usd=50/1d"
_TIME, _AMOUNT = operator.itemgetter(0), operator.itemgetter(1)  # of a charge

Charges = list[tuple[float, float]]  # each has seconds since 1970 and an amount, and the oldest is first


class Account(Struct):
    """One standing budget, and what has been spent against it. This is stored."""

    key: str
    limit: float
    window: float
    since: float = 0.0  # when it was set
    charges: Charges = []
    last_spender: str | None = None  # a run's id. None once something was turned away, or the limit was set
    # An agent can give its sub-agent any type. What that one can run up at no cost holds back only
    # sub-agents, or any agent could end the runs of another type.
    unbilled: Charges = []

    def for_subagents(self) -> "Account":
        if not self.unbilled:
            return self
        return replace(self, charges=sorted(self.charges + self.unbilled), unbilled=[])

    @property
    def budget(self) -> Budget:
        return Budget(self.key, self.limit, self.window)

    def is_named(self, key: str, window: float | None) -> bool:
        """Windows are compared as they are shown."""
        return self.key == key and (window is None or duration(window) == duration(self.window))

    def recent(self, now: float) -> Charges:
        return self._in_window(self.charges, now)

    def _in_window(self, charges: Charges, now: float) -> Charges:
        return charges[bisect.bisect_right(charges, now - self.window, key=_TIME) :]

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
        is_calling = self.key in budgets.BILLED and bool(tally.reserved.get("tokens"))
        return is_calling and self.spent(now) + tally.reserved.get(self.key, 0) >= self.limit

    def frees_at(self, now: float) -> float | None:
        """When it has room again, if nothing more is spent. None if it has now, or if it never will."""
        recent = self.recent(now) if self.is_used_up(now) else []
        for index, (time, _) in enumerate(recent):
            if budgets.rounded(self.key, sum(map(_AMOUNT, recent[index + 1 :]))) < self.limit:
                return math.ceil(time + self.window)
        return None

    def charge(self, amount: float, now: float) -> None:
        self.charges = self._with_charge(self.charges, amount, now)

    def charge_unbilled(self, amount: float, now: float) -> None:
        self.unbilled = self._with_charge(self.unbilled, amount, now)

    def _with_charge(self, earlier: Charges, amount: float, now: float) -> Charges:
        step, stamp = self.window / STEPS, math.ceil(now * 1000) / 1000
        charges = self._in_window(earlier, now)
        # The latest step also takes in those that lie ahead of it because the clock was set back.
        while charges and charges[-1][0] // step >= stamp // step:
            amount += charges.pop()[1]
        return [*charges, (stamp, round(min(amount, budgets.MAX_AMOUNT), 12))]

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
    if not equals:
        raise PolicyError(f"the budget {quoted(text)} is not KEY=N/WINDOW. Write it like usd=50/1d")
    if name.strip().lower() == "usd" and re.fullmatch(r"(0[0-9]|0?,[0-9]{3})[0-9,.]*|", amount.strip()):
        raise PolicyError(f"the budget {quoted(text)} has lost the start of its amount. {DOLLAR_HINT}")
    budget = budgets.parse_budget(name + equals + amount, "the budget")
    if not slash:
        example = f"{budgets.spell(budget)}/1d"
        raise PolicyError(f"the budget {quoted(text)} has no window. Write it like {example}")
    return Budget(budget.key, budget.limit, _parse_window(window))


def parse_name(text: str) -> tuple[str, float | None]:
    """A key, which means all its windows; KEY/WINDOW; or a budget as it was set."""
    key, slash, window = text.rpartition("/")
    if "=" in text:
        budget = parse_standing(text)
    elif slash and (_seconds_in(window) or not text.lower().startswith("tool:")):  # a name may have a slash
        budget = parse_standing(f"{key}=0/{window}")
    else:
        budget = budgets.parse_budget(f"{text}=0", "the budget")
    return budget.key, budget.window


def _seconds_in(text: str) -> float:
    """Zero for what is not a duration. A unit alone means one of it."""
    with contextlib.suppress(PolicyError):
        return parse_duration(f"1{text}" if text.isalpha() else text, "")
    return 0


def _parse_window(text: str) -> float:
    text = text.strip()
    if re.fullmatch(r"[0-9. ]*(M|(?i:mo|mon|months?|monthly))", text):  # 1M would be read as a minute
        raise PolicyError(f"a window of {quoted(text)} is unclear. Write 30d for a month, or 1m for a minute")
    if (seconds := _seconds_in(text)) >= _SHORTEST_WINDOW:
        return seconds
    problem = f"the budget's window {quoted(text)} is not a duration between a second and ten years"
    raise PolicyError(f"{problem}. Write it like 10m, 1h, 1d or 30d")


class Gain(Struct, frozen=True):
    total: float = 0
    unbilled: float = 0  # all but the tokens and dollars that the proxy measured


def newly_spent(tally: Tally, metered: Mapping[str, float], reported: Mapping[str, float]) -> dict[str, Gain]:
    """What a tally has gained since it held these. It updates `tally.unreported`.

    An agent may report the calls that the proxy has metered, and they must count once. What is metered
    always counts, and a report counts beyond that. So no earlier report can make a later call free.
    """
    gained = {}
    for key in tally.metered | tally.reported:
        measured = tally.metered.get(key, 0) - metered.get(key, 0)
        told = tally.reported.get(key, 0) - reported.get(key, 0)
        unreported = max(0, tally.unreported.get(key, 0) + measured)
        beyond = max(0, told - unreported)
        if total := measured + beyond:
            gained[key] = Gain(total, beyond if key in budgets.BILLED else total)
        if key in budgets.METERED and (measured or told):
            tally.unreported[key] = max(0, unreported - told)
    return gained
