"""Budgets: reading them, and deciding when one is spent."""

import re
from collections.abc import Mapping, Sequence

from msgspec import Struct

from agent_run._policy.policy import Budget
from agent_run._policy.values import parse_duration, parse_texts
from agent_run._text import duration, quoted, shell_word, suggestion
from agent_run.errors import PolicyError

BILLED = ("tokens", "usd")
METERED = ("requests", *BILLED)
KEYS = (*METERED, "turns", "errors", "tool:NAME")
TOKEN_KINDS = ("input", "cached", "output")  # together they are the tokens
_SCALES = {"": 1, "k": 1e3, "m": 1e6}
MAX_AMOUNT = 1e15
MAX_BUDGETS = 32
MAX_IN_WINDOW = 100
MAX_TOOL_NAME = 128


class Tally(Struct, omit_defaults=True):
    """What a run and its sub-agents have spent."""

    metered: dict[str, float] = {}  # by the proxy, and by the ledger
    reported: dict[str, float] = {}  # by the agent
    pending: dict[str, float] = {}  # estimates for calls under way, which count if the proxy is killed
    reserved: dict[str, float] = {}  # what calls under way may yet cost
    own_reserved: dict[str, float] = {}  # the same, without its sub-agents'
    unreported: dict[str, float] = {}  # metered under a standing budget, and not reported since
    error_times: list[float] = []  # those within the window
    refused: str | None = None  # the key of a budget that has turned something away

    def spent_of(self, key: str) -> float:
        return rounded(key, max(self.metered.get(key, 0), self.reported.get(key, 0)))

    def spent(self) -> dict[str, float]:
        return {key: self.spent_of(key) for key in self.metered | self.reported}


def rounded(key: str, value: float) -> float:
    return round(value, 9) if key == "usd" else round(value)


def add(amounts: dict[str, float], more: Mapping[str, float], sign: int = 1) -> None:
    for key, value in more.items():
        total = amounts.get(key, 0) + sign * value
        amounts[key] = total if 0 < total < MAX_AMOUNT else MAX_AMOUNT if total > 0 else 0


def report(budgets: Sequence[Budget], tally: Tally, amounts: Mapping[str, float], now: float) -> None:
    add(tally.reported, amounts)
    for budget in budgets:
        if budget.window and (count := min(int(amounts.get("errors", 0)), MAX_IN_WINDOW + 1)):
            recent = [time for time in tally.error_times if now - time < budget.window]
            recent += [round(now, 2)] * count
            tally.error_times = recent[-MAX_IN_WINDOW:]
            tally.refused = budget.key if len(recent) > budget.limit else tally.refused


def parse_budgets(value: object, what: str) -> tuple[Budget, ...]:
    if isinstance(value, Mapping):
        value = [f"{key}={n:.9f}" if type(n) is float else f"{key}={n}" for key, n in value.items()]
    if len(texts := parse_texts(value, what)) > MAX_BUDGETS:
        raise PolicyError(f"{what} is over the limit of {MAX_BUDGETS} entries. Use fewer")
    return tuple(parse_budget(text, what) for text in texts)


def parse_budget(text: str, what: str) -> Budget:
    written, equals, amount = (part.strip() for part in text.rpartition("="))
    if not equals:
        raise PolicyError(f"{what}: {quoted(text)} has no amount. Write it like tokens=500k or usd=2.50")
    key, _, tool = written.partition(":")
    is_name = tool.isascii() and tool.isprintable() and 0 < len(tool) <= MAX_TOOL_NAME
    is_tool = key.lower() == "tool" and is_name
    if (key := f"tool:{tool.strip()}" if is_tool else written.lower()) not in KEYS and not is_tool:
        raise PolicyError(f"{what}: {quoted(key)} is not a budget. Did you mean {suggestion(key, KEYS)}?")
    number, slash, window = amount.partition("/") if key == "errors" else (amount, "", "")
    if key != "errors" and "/" in amount:
        fix = f"agent-ctl budget set {shell_word(f'{key}={amount}')}"
        raise PolicyError(f"{what}: only errors takes a window here. For a limit across launches: {fix}")
    if re.fullmatch(r"\$?[1-9][0-9]{0,2}(,[0-9]{3})+([^0-9,][^,]*)?", number):  # but 1,50 is not 150
        number = number.replace(",", "")
    match = re.fullmatch(r"\$?([0-9][0-9_]{0,19}(?:\.[0-9]{1,9})?|\.[0-9]{1,9})\s*([km]?)\s*", number.lower())
    limit = float(match[1].replace("_", "")) * _SCALES[match[2]] if match else -1
    if not 0 <= limit < MAX_AMOUNT or (key != "usd" and abs(limit - round(limit)) > 1e-6):
        examples = "200, 500k, usd=2.50 or errors=5/1m"
        raise PolicyError(f"{what}: {quoted(amount)} will not do for {key}. Write it like {examples}")
    if slash and limit > MAX_IN_WINDOW:
        raise PolicyError(f"{what}: a window holds at most {MAX_IN_WINDOW} errors. Choose a shorter one")
    seconds = parse_duration(window, what) if slash else None
    return Budget(key, limit if key == "usd" else round(limit), seconds)


def spell(budget: Budget) -> str:
    limit = f"{budget.limit:.9f}".rstrip("0").rstrip(".")
    return f"{budget.key}={limit}" + (f"/{duration(budget.window)}" if budget.window else "")


def amount(key: str, value: float) -> str:
    """For a person: $1.25, or 52,000 tokens."""
    if key == "usd":
        dollars, _, fraction = f"{value:,.6f}".partition(".")
        return f"${dollars}.{fraction.rstrip('0').ljust(2, '0')}"
    noun = "calls" if key.startswith("tool:") else key
    return f"{round(value):,} {noun.removesuffix('s') if round(value) == 1 else noun}"


def use(key: str, spent: Mapping[str, float]) -> str:
    """What is spent of one key. Cached input counts in full, so its share of the tokens is shown."""
    text = amount(key, spent.get(key, 0))
    if key not in BILLED or not any(spent.get(kind) for kind in TOKEN_KINDS):
        return text
    parts = {kind: round(spent.get(kind, 0)) for kind in TOKEN_KINDS}
    if (other := round(spent.get("tokens", 0)) - sum(parts.values())) > 0:
        parts["other"] = other  # reported by the agent as plain tokens
    kinds = ", ".join(f"{kind} {count:,}" for kind, count in parts.items())
    return f"{text} ({kinds})" if key == "tokens" else f"{text} for {use('tokens', spent)}"


def beside_limit(spelt: str, spent: Mapping[str, float]) -> str:
    """A budget as `spell` gave it, and what is used of it."""
    return f"{spelt}, used {use(spelt.rpartition('=')[0], spent)}"


def refusal(budget: Budget) -> str:
    return f"the budget {spell(budget)} is spent"


def ending(budget: Budget, spent: Mapping[str, float]) -> str:
    """Why its run ends."""
    has_figures = budget.key in BILLED
    return f"{refusal(budget)}: {use(budget.key, spent)}" if has_figures else refusal(budget)


def is_nearly_all(spent: float, limit: float) -> bool:
    """Four fifths of it."""
    return spent > 0 and round(spent * 5, 9) >= round(limit * 4, 9)


def nearly_spent(budgets: Sequence[Budget], spent: Mapping[str, float]) -> list[Budget]:
    return [b for b in budgets if not b.window and is_nearly_all(spent.get(b.key, 0), b.limit)]


def used_up(budgets: Sequence[Budget], tally: Tally, keys: Sequence[str]) -> Budget | None:
    """One of these with nothing left."""
    return next((b for b in budgets if b.key in keys and tally.spent_of(b.key) >= b.limit), None)


def is_reserved(budgets: Sequence[Budget], tally: Tally) -> bool:
    """Whether calls under way could use up what is left."""
    if not (budgets and tally.reserved.get("tokens")):
        return False
    costs = (budget for budget in budgets if budget.key in BILLED)
    return any(tally.spent_of(b.key) + tally.reserved.get(b.key, 0) >= b.limit for b in costs)


def exceeded(budgets: Sequence[Budget], tally: Tally) -> Budget | None:
    """To spend a budget exactly is allowed. To ask for more is not."""
    over = (
        b for b in budgets if b.key == tally.refused or (not b.window and tally.spent_of(b.key) > b.limit)
    )
    return next(over, None)
