"""Turning usage into the amounts that budgets count."""

import importlib
import threading
from collections.abc import Sequence

from msgspec import Struct

from agent_run._policy.metering import charges
from agent_run._policy.metering.usage import Usage
from agent_run._policy.policy import Price
from agent_run._state.live.booking import Booking
from agent_run._supervisor.proxy.config import Config


def load_table_early(config: Config) -> None:
    """While the agent starts, so that its first call need not wait. A profile's prices may be enough."""
    if config.secrets and not config.prices and "usd" in Booking(config.quotas).limits():
        table = "agent_run._supervisor.proxy.price_table"
        threading.Thread(target=importlib.import_module, args=(table,), daemon=True).start()


def dollars_for(
    prices: Sequence[Price], model: str, *, input: int, cache_read: int, cache_write: int, output: int
) -> float:
    """For a call that did not pass through the proxy. `input` is without the cache's tokens."""
    counts = {"input_tokens": input + cache_read + cache_write, "output_tokens": output}
    counts |= {"cache_read_tokens": cache_read, "cache_write_tokens": cache_write}
    return Pricing(prices, "", True).amounts([Usage(model, counts)], is_estimate=False)["usd"]


class Pricing(Struct, frozen=True):
    own: Sequence[Price]  # the profile's
    upstream: str
    uses_table: bool
    is_image: bool = False
    is_for_model: bool = True  # false where nothing shows that a model is involved

    def amounts(self, parts: Sequence[Usage], *, is_estimate: bool) -> dict[str, float]:
        amounts = charges.token_amounts(parts)
        if parts and (self.own or self.uses_table):
            amounts["usd"], is_guess = self._dollars(parts)
            is_estimate |= is_guess
        return amounts | {"estimated": 1} if is_estimate else amounts

    def must_guess(self, model: str) -> bool:
        if self.own or not self.uses_table:
            return False
        from agent_run._supervisor.proxy import price_table

        return not price_table.has(model, self.upstream)

    def _dollars(self, parts: Sequence[Usage]) -> tuple[float, bool]:
        """And whether a price had to be guessed."""
        own = [charges.own_price(self.own, part.model) for part in parts]
        billed = [part.cost for part in parts if part.cost is not None]
        if billed and not any(own):
            return sum(billed), False
        costs = [self._cost(part, price) for part, price in zip(parts, own, strict=True)]
        return sum(cost for cost, _ in costs), any(is_guess for _, is_guess in costs)

    def _cost(self, usage: Usage, price: Price | None) -> tuple[float, bool]:
        if price and usage.tokens:
            return charges.at_dearest([price], usage), False
        if self.uses_table:
            from agent_run._supervisor.proxy import price_table

            if (listed := price_table.listed(usage, self.upstream)) is not None:
                return listed, False
            if not self.own:
                is_priced = self.is_for_model or usage.model
                return price_table.guessed(
                    usage, self.upstream, is_image=self.is_image
                ) if is_priced else 0, True
        return charges.at_dearest(self.own, usage), False
