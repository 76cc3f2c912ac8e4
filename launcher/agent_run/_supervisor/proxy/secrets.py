"""A call on a secret's route: the stand-in goes out as the real value, which never comes back."""

import re
import threading
import time
from collections.abc import Callable, Sequence
from urllib.parse import unquote

import h11

from agent_run._policy import budgets, routes
from agent_run._state import slots
from agent_run._state.live import spending
from agent_run._supervisor.proxy import metering
from agent_run._supervisor.proxy.config import Config, Secret
from agent_run._supervisor.proxy.http import Headers, Refusal, end_to_end, header

_tallies = threading.Lock()
_ASSUMED_REPLY_BYTES = 4096 * metering.BYTES_PER_TOKEN
_RECHECK_SECONDS = 0.02
_NO_RETRY = [(b"x-should-retry", b"false")]


def route_of(path: str, secrets: Sequence[Secret]) -> tuple[Secret, routes.Url, str]:
    """Also returns the upstream, and the path to ask it for."""
    name, rest = (re.split(r"(?=[/?])", path[1:], maxsplit=1) + [""])[:2]  # noqa: RUF005
    secret = next((secret for secret in secrets if secret.route.name == name), None)
    if secret is None:
        raise Refusal(404, "this is the run's proxy. Use it as $HTTPS_PROXY, or through a secret's base URL")
    upstream = routes.parse_url(secret.route.upstream or "")
    assert upstream is not None
    target = upstream.path + rest
    return secret, upstream, target if target.startswith("/") else f"/{target}"


def headers_for(request: h11.Request, secret: Secret, target: str) -> Headers:
    """The value goes in its one header. Put wherever the stand-in is, it could be stored and read back."""
    if ".." in re.split(r"[/\\;]", unquote(unquote(target.partition("?")[0]))):
        raise Refusal(400, "the path must not lead out of the secret's upstream")
    placeholder = secret.placeholder.encode()
    if not any(placeholder in value for _, value in request.headers):
        raise Refusal(
            401, f"send the value of ${secret.route.name} as the credential. It changes with each attempt"
        )
    if request.method == b"TRACE":
        raise Refusal(405, "TRACE would echo the secret")
    name, _, template = (secret.route.header or "").partition(":")
    kept = end_to_end(request, b"host", b"accept-encoding", b"range", name.lower().encode())
    return [
        *((key, value) for key, value in kept if placeholder not in value),
        (b"Accept-Encoding", b"identity"),
        (name.encode(), template.strip().replace("{}", secret.value).encode()),
    ]


class Scrubber:
    """Masks the value in a stream, so it holds back the end of an unfinished line.

    How much must not depend on the value, or the pieces' sizes would give it away letter by letter.
    """

    def __init__(self, value: str) -> None:
        self._value = value.encode() if len(value) >= routes.MIN_GUARDED_LENGTH else b""
        self.held = b""

    def whole(self, data: bytes) -> bytes:
        return data.replace(self._value, b"*" * len(self._value)) if self._value else data

    def piece(self, data: bytes) -> bytes:
        data = self.whole(self.held + data)
        at = max(data.rfind(b"\n") + 1, len(data) - len(self._value) + 1)
        data, self.held = data[:at], data[at:]
        return data


class Call:
    """Its cost is on the books before the agent has the reply, so that the next call finds it there."""

    def __init__(
        self, config: Config, secret: Secret, request: h11.Request, log_refusal: Callable[[str, str], None]
    ) -> None:
        """Raises a Refusal if a budget has no room for it."""
        self._config, self._scrubber = config, Scrubber(secret.value)
        self._meter: metering.Meter | None = None
        self.sent, self._received = int(header(request, b"content-length") or 0), 0
        self._charged: dict[str, float] = {}
        self._pending = self._estimate()
        self._reserved = metering.charge_for(None, self.sent, _ASSUMED_REPLY_BYTES, config.prices)
        try:
            while not self._admit(log_refusal):
                time.sleep(_RECHECK_SECONDS)
        except (OSError, slots.Damaged):
            raise Refusal(403, "the run's spending cannot be recorded", _NO_RETRY) from None

    def _admit(self, log_refusal: Callable[[str, str], None]) -> bool:
        """Near a budget's end, calls go one at a time."""
        quotas = self._config.quotas
        with _tallies, spending.changing(quotas) as tallies:
            if not (budget := spending.refusal(quotas, tallies, budgets.METERED)):
                if any(map(budgets.is_reserved, (quota.budgets for quota in quotas), tallies)):
                    return False
                spending.charge(tallies, {"requests": 1})
                spending.reserve(tallies, self._reserved)
                budgets.add(tallies[0].pending, self._pending)
                return True
            # Logged before the tally is written, which makes the supervisor end the run and this process.
            log_refusal("budget", reason := f"the budget {budgets.spell(budget)} is spent")
        raise Refusal(403, reason, _NO_RETRY)

    def _estimate(self) -> dict[str, float]:
        return metering.charge_for(self._meter, self.sent, self._received, self._config.prices)

    def on_sent(self, size: int) -> None:
        """For a body whose length was not announced."""
        if size > self.sent:
            self.sent = size
            self._book(self._charged, self._estimate())

    def on_head(self, response: h11.Response, headers: Headers) -> Headers:
        if header(response, b"content-encoding").lower() not in (b"", b"identity"):
            raise Refusal(
                502, "the upstream compressed its reply unasked, so that cannot be checked for the secret"
            )
        self._meter = metering.Meter(is_event_stream=b"event-stream" in header(response, b"content-type"))
        return [(self._scrubber.whole(name), self._scrubber.whole(value)) for name, value in headers]

    def on_data(self, data: bytes) -> bytes:
        assert self._meter is not None
        self._received += len(data)
        counts = self._meter.counts
        self._meter.feed(data)
        if self._meter.is_final and counts != self._meter.counts and self._meter.model:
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
