"""A call with a secret: it is charged to the run's budgets, and the value never comes back."""

import threading
import time
from collections.abc import Callable

import h11

from agent_run._policy import budgets, routes
from agent_run._state import slots
from agent_run._state.live import spending
from agent_run._supervisor.proxy import metering
from agent_run._supervisor.proxy.config import Config
from agent_run._supervisor.proxy.credentials import Outgoing
from agent_run._supervisor.proxy.http import Headers, Refusal, header

_tallies = threading.Lock()
_ASSUMED_REPLY_BYTES = 4096 * metering.BYTES_PER_TOKEN
_RECHECK_SECONDS = 0.02
_NO_RETRY = [(b"x-should-retry", b"false")]


class Scrubber:
    """Masks values in a stream, so it holds back the end of an unfinished line.

    How much must not depend on their letters, or the pieces' sizes would give those away one by one.
    """

    def __init__(self, *values: str) -> None:
        guarded = {value.encode() for value in values if len(value) >= routes.MIN_GUARDED_LENGTH}
        self._values = sorted(guarded, key=len, reverse=True)
        self._longest = max(map(len, guarded), default=1)
        self.held = b""

    def whole(self, data: bytes) -> bytes:
        for value in self._values:
            data = data.replace(value, b"*" * len(value))
        return data

    def piece(self, data: bytes) -> bytes:
        data = self.whole(self.held + data)
        at = max(data.rfind(b"\n") + 1, len(data) - self._longest + 1)
        data, self.held = data[:at], data[at:]
        return data


class Call:
    """Its cost is on the books before the agent has the reply, so that the next call finds it there."""

    def __init__(
        self,
        config: Config,
        outgoing: Outgoing,
        request: h11.Request,
        log_refusal: Callable[[str, str], None],
    ) -> None:
        """Raises a Refusal if a budget has no room for it."""
        self._config, self._scrubber = config, Scrubber(*outgoing.masked)
        self._uses_tokens = outgoing.uses_tokens
        self.was_sent = False  # some of it may have reached the upstream
        self.status: int | None = None
        self._meter: metering.Meter | None = None
        self.sent, self._received = int(header(request, b"content-length") or 0), 0
        self._charged: dict[str, float] = {}
        self._pending = self._estimate()
        self._reserved = self._cost(None, _ASSUMED_REPLY_BYTES)
        try:
            while not self._admit(log_refusal):
                time.sleep(_RECHECK_SECONDS)
        except (OSError, slots.Damaged):
            raise Refusal(403, "the run's spending cannot be recorded", _NO_RETRY) from None

    def _admit(self, log_refusal: Callable[[str, str], None]) -> bool:
        """Near a budget's end, calls go one at a time."""
        quotas = self._config.quotas
        keys = budgets.METERED if self._uses_tokens else ("requests",)
        with _tallies, spending.changing(quotas) as tallies:
            if not (budget := spending.refusal(quotas, tallies, keys)):
                is_reserved = any(map(budgets.is_reserved, (quota.budgets for quota in quotas), tallies))
                if is_reserved and self._uses_tokens:
                    return False
                spending.charge(tallies, {"requests": 1})
                spending.reserve(tallies, self._reserved)
                budgets.add(tallies[0].pending, self._pending)
                return True
            # Logged before the tally is written, which makes the supervisor end the run and this process.
            log_refusal("budget", reason := f"the budget {budgets.spell(budget)} is spent")
        raise Refusal(403, reason, _NO_RETRY)

    def _estimate(self) -> dict[str, float]:
        return self._cost(self._meter, self._received)

    def _cost(self, meter: metering.Meter | None, received: int) -> dict[str, float]:
        if not self._uses_tokens:
            return {}
        return metering.charge_for(meter, self.sent, received, self._config.prices)

    def on_sent(self, size: int) -> None:
        """For a body whose length was not announced."""
        if size > self.sent:
            self.sent = size
            self._book(self._charged, self._estimate())

    def on_head(self, response: h11.Response, headers: Headers) -> Headers:
        self.status = response.status_code
        if header(response, b"content-encoding").lower() not in (b"", b"identity"):
            raise Refusal(
                502, "the upstream compressed its reply unasked, so that cannot be checked for the secret"
            )
        self._meter = metering.Meter(is_event_stream=b"event-stream" in header(response, b"content-type"))
        return [(self._scrubber.whole(name), self._scrubber.whole(value)) for name, value in headers]

    def on_data(self, data: bytes) -> bytes:
        assert self._meter is not None
        self._received += len(data)
        meter, before = self._meter, (self._meter.counts, self._meter.is_final)
        if self._uses_tokens:
            meter.feed(data)
        if meter.is_final and meter.model and before != (meter.counts, meter.is_final):
            self.settle()
        return self._scrubber.piece(data)

    def on_end(self) -> bytes:
        self.settle()
        return self._scrubber.held

    def settle(self) -> None:
        self._book(self._estimate(), {})

    def _book(self, charged: dict[str, float], pending: dict[str, float]) -> None:
        if (charged, pending) == (self._charged, self._pending):
            return
        with _tallies, spending.changing(self._config.quotas) as tallies:
            for tally in tallies:
                budgets.add(tally.metered, self._charged, -1)
            spending.charge(tallies, charged)
            budgets.add(tallies[0].pending, self._pending, -1)
            budgets.add(tallies[0].pending, pending)
            if not pending:
                spending.reserve(tallies, self._reserved, -1)
                self._reserved = {}
        self._charged, self._pending = charged, pending
