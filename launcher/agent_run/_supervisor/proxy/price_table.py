"""The prices that come with genai-prices. It is slow to import, and its updater is never started."""

import contextlib
import functools
import itertools
import re
import warnings
from collections.abc import Iterator
from datetime import UTC, datetime

from genai_prices import data_snapshot, types

from agent_run._policy.metering.usage import Usage

_Entry = tuple[types.Provider, types.ModelInfo]
_MAKERS = ("openai", "anthropic", "google")
_BASIC = ("input_tokens", "output_tokens")
# Each unit comes before those that it is a part of.
_USUAL = {
    "cache_write_1h_tokens": ("cache_write_tokens", "input_tokens"),
    "cache_write_tokens": ("input_tokens",),
    "cache_read_tokens": ("input_tokens",),
    "output_reasoning_tokens": ("output_tokens",),
    "input_tokens": (),
    "output_tokens": (),
}
_IMAGE_MODEL = "gpt-image-1"
_snapshot = data_snapshot.get_snapshot()
warnings.filterwarnings("ignore", module=r"genai_prices\b")


def has(model: str, upstream: str) -> bool:
    return _find(model, upstream) is not None


def listed(usage: Usage, upstream: str) -> float | None:
    """In dollars. None if the table does not have the model."""
    entry = _find(usage.model, upstream)
    return entry and _cost(entry, usage)


def guessed(usage: Usage, upstream: str, *, is_image: bool) -> float:
    """For a model that is not listed: as the dearest of those whose names start most like its own."""
    entry = _find(_IMAGE_MODEL, "") if is_image else None
    return _cost(entry or _dearest_relative(usage.model.lower().rpartition("/")[2], upstream), usage)


@functools.lru_cache(256)
def _find(model: str, upstream: str) -> _Entry | None:
    """A gateway's prices are not known, so its models are looked up by their makers."""
    # A snapshot remembers each name that it was asked for, and an agent can make up any number.
    snapshot = data_snapshot.DataSnapshot(_snapshot.providers, from_auto_update=False)
    maker, _, name = model.rpartition("/")
    ways = (
        (model, None, upstream),
        (name, maker or None, None),
        (name, None, None),
        (model, "openrouter", None),
    )
    for reference, provider, url in (*ways, *((name, maker, None) for maker in _MAKERS)) if model else ():
        with contextlib.suppress(LookupError):
            return snapshot.find_provider_model(reference, None, provider, url)
    return None


def _cost(entry: _Entry, usage: Usage) -> float:
    provider, model = entry
    counts = {unit: n / usage.calls if usage.calls > 1 else n for unit, n in usage.counts.items() if n}
    if counts.keys() <= _USUAL.keys():
        terms = usage.terms if id(model) in _own_models(provider.id) else None
        if (dollars := _usual_cost(model.get_prices(datetime.now(UTC), terms), counts)) is not None:
            return dollars * usage.calls
    for attempt in _simplified(counts):
        with contextlib.suppress(ValueError):
            price = model.calc_price(types.Usage(**attempt), provider, price_context=usage.terms)
            return float(price.total_price) * usage.calls
    raise AssertionError(f"the table cannot price {model.id}")


@functools.cache
def _own_models(provider: str) -> set[int]:
    """The tiers and discounts of one that it only resells do not apply."""
    return {id(model) for model in _snapshot.find_provider(None, provider, None).models}


def _usual_cost(prices: types.ModelPrice, counts: dict[str, float]) -> float | None:
    """What the table's general way gives for text, in a tenth of the time. None leaves it to that."""
    rates, left, dollars = vars(prices), dict(counts), 0.0
    for unit, wholes in _USUAL.items():
        if (count := left.get(unit, 0)) < 0 or rates.get("requests_kcount"):
            return None
        if count and (rate := rates.get(unit.replace("_tokens", "_mtok"))) is not None:
            dollars += float(types.calc_unit_price(rate, count, counts.get("input_tokens", 0), 10**6))
            for whole in wholes:
                left[whole] = left.get(whole, 0) - count
    return dollars


def _simplified(counts: dict[str, float]) -> Iterator[dict[str, float]]:
    """The table refuses details that do not add up. The discounts go first."""
    yield counts
    yield {unit: n for unit, n in counts.items() if not unit.startswith("cache_") and "reasoning" not in unit}
    yield {unit: counts.get(unit, 0) for unit in _BASIC}


@functools.lru_cache(256)
def _dearest_relative(name: str, upstream: str) -> _Entry:
    providers = [p for p in _snapshot.providers if p.id in _MAKERS or re.match(p.api_pattern, upstream)]
    words, now = re.split(r"[-.]", name), datetime.now(UTC)

    def rank(entry: _Entry) -> tuple[bool, int, float]:
        prices = entry[1].get_prices(now)
        both = (prices.input_mtok, prices.output_mtok)
        rate = sum(float(p.base if isinstance(p, types.TieredPrices) else p or 0) for p in both)
        pairs = zip(words, re.split(r"[-.]", entry[1].id.rpartition("/")[2]), strict=False)
        shared = list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
        return bool(rate), len(shared), rate

    return max(((provider, model) for provider in providers for model in provider.models), key=rank)
