"""Budgets: reading them, and deciding when one is spent."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from msgspec import Struct

from agent_run.errors import PolicyError
from agent_run.policy.terms import Budget
from agent_run.text import quoted, suggestion

METERED = ("requests", "tokens", "usd")
KEYS = METERED
_SCALES = {"": 1, "k": 1e3, "m": 1e6}
MAX_AMOUNT = 1e15


class Tally(Struct, omit_defaults=True):
    """What a run and its sub-agents have spent."""

    metered: dict[str, float] = {}  # by the proxy
    pending: dict[str, float] = {}  # estimates for calls under way, which count if the proxy is killed
    refused: str | None = None  # the key of a budget that has turned something away

    def spent(self) -> dict[str, float]:
        return {key: round(value, 9) if key == "usd" else round(value) for key, value in self.metered.items()}


def add(amounts: dict[str, float], more: Mapping[str, float], sign: int = 1) -> None:
    for key, value in more.items():
        amounts[key] = min(max(0, amounts.get(key, 0) + sign * value), MAX_AMOUNT)


def parse_budget(text: str, what: str) -> Budget:
    key, equals, amount = (part.strip() for part in text.partition("="))
    if not equals:
        raise PolicyError(f"{what}: {quoted(text)} has no amount. Write it like tokens=500k or usd=2.50")
    if (key := key.lower()) not in KEYS:
        raise PolicyError(f"{what}: {quoted(key)} is not a budget. Did you mean {suggestion(key, KEYS)}?")
    match = re.fullmatch(r"\$?([0-9][0-9_]{0,19}(?:\.[0-9]{1,9})?|\.[0-9]{1,9})\s*([km]?)", amount.lower())
    limit = float(match[1].replace("_", "")) * _SCALES[match[2]] if match else -1
    if not 0 <= limit < MAX_AMOUNT or (key != "usd" and abs(limit - round(limit)) > 1e-6):
        raise PolicyError(
            f"{what}: {quoted(amount)} will not do for {key}. Write it like 200, 500k or usd=2.50"
        )
    return Budget(key, limit if key == "usd" else round(limit))


def spell(budget: Budget) -> str:
    return f"{budget.key}={budget.limit:.9f}".rstrip("0").rstrip(".")


def used_up(budgets: Sequence[Budget], tally: Tally, keys: Sequence[str]) -> Budget | None:
    """One of these with nothing left."""
    spent = tally.spent()
    return next((b for b in budgets if b.key in keys and spent.get(b.key, 0) >= b.limit), None)


def exceeded(budgets: Sequence[Budget], tally: Tally) -> Budget | None:
    """To spend a budget exactly is allowed. To ask for more is not."""
    spent = tally.spent()
    return next((b for b in budgets if b.key == tally.refused or spent.get(b.key, 0) > b.limit), None)
