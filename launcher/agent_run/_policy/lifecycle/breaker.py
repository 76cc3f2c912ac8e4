"""A circuit breaker for one tool. Times are seconds since 1970, as it outlasts reboots."""

from __future__ import annotations

from msgspec import Struct


class Breaker(Struct, frozen=True):
    failures: int = 0  # in a row
    retry_at: float | None = None  # set once it has opened

    def is_open(self, now: float) -> bool:
        return self.retry_at is not None and now < self.retry_at

    def on_start(self, now: float, cooldown: float) -> Breaker:
        """After a cool-down one call goes through, and the others wait for its result."""
        return self if self.retry_at is None else Breaker(self.failures, now + cooldown)

    def on_failure(self, now: float, threshold: int, cooldown: float) -> Breaker:
        opens = self.failures + 1 >= threshold or self.retry_at is not None
        return Breaker(self.failures + 1, now + cooldown if opens else None)
