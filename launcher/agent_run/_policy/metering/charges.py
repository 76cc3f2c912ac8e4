"""What is put on the books for a call."""

import fnmatch
from collections.abc import Sequence

from msgspec.structs import replace

from agent_run._policy.metering.requests import Asked
from agent_run._policy.metering.usage import Usage
from agent_run._policy.policy import Price

_BUSY = (503, 529)
_TIMEOUTS = (408, 499)
_INVALID = (400, 422)  # also said of what a model has written, by filters and schema checks
_CHECKING_SECONDS = 5.0


def did_work(status: int, seconds: float, text_bytes: int) -> bool:
    """Whether a model may have run, for a reply that has no figures."""
    if status in _INVALID:
        return text_bytes > 0 or seconds > _CHECKING_SECONDS
    return status < 300 or status in _TIMEOUTS or (status >= 500 and status not in _BUSY)


def estimate(asked: Asked, so_far: Sequence[Usage], model: str, output_tokens: float) -> list[Usage]:
    """The text stands in for the figures that the provider has not given."""
    first, *others = so_far or [Usage(model or asked.model, asked.counts)]
    counts = dict(first.counts)
    counts["input_tokens"] = first.count("input_tokens") or asked.counts.get("input_tokens") or 1
    counts["output_tokens"] = max(first.count("output_tokens"), output_tokens)
    return [replace(first, counts=counts, cost=None), *others]


def token_amounts(parts: Sequence[Usage]) -> dict[str, float]:
    given = cached = made = 0.0
    for part in parts:
        given += part.count("input_tokens")
        cached += part.count("cache_read_tokens")
        made += part.count("output_tokens")
    amounts = {"tokens": given + made, "input": given - cached, "cached": cached, "output": made}
    return {key: amount for key, amount in amounts.items() if amount}


def own_price(prices: Sequence[Price], model: str) -> Price | None:
    matching = [price for price in prices if fnmatch.fnmatchcase(model, price.model)]
    exact = [price for price in matching if price.model == model]
    return (exact or matching)[-1] if matching else None


def at_dearest(prices: Sequence[Price], usage: Usage) -> float:
    """In dollars, with each kind of token at the highest of these prices."""
    read, written = usage.count("cache_read_tokens"), usage.count("cache_write_tokens")
    counts = {
        "input": usage.count("input_tokens") - read - written,
        "output": usage.count("output_tokens"),
        "cache_read": read,
        "cache_write": written,
    }
    dollars: float = sum(n * max(getattr(price, kind) for price in prices) for kind, n in counts.items())
    return dollars / 1e6
