"""A call with a secret: it is charged to the run's budgets, and the value never comes back."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING

import h11

from agent_run._policy import routes
from agent_run._policy.metering.replies import UsageRemover
from agent_run._state.live.booking import Booking, Refused
from agent_run._supervisor.proxy import inspection, jobs
from agent_run._supervisor.proxy.body import Body
from agent_run._supervisor.proxy.config import Config
from agent_run._supervisor.proxy.credentials import Outgoing
from agent_run._supervisor.proxy.dialer import Dialer
from agent_run._supervisor.proxy.http import Headers, Refusal, header
from agent_run._supervisor.proxy.metering import Meter
from agent_run._supervisor.proxy.pricing import Pricing

if TYPE_CHECKING:
    from agent_run._supervisor.proxy.ruling import Permit

_NO_RETRY = [(b"x-should-retry", b"false")]
_OF_THE_BODY = (b"content-length", b"transfer-encoding", b"content-encoding")
_KNOWN_TO_OFFER_USAGE = ("api.openai.com",)
_MAX_REMEMBERED = 100
# Upstreams, paths and models that have accepted the proxy's request for the usage.
_offering_usage: set[tuple[routes.Url, str, str]] = set()


@functools.cache
def _longest_first(values: tuple[str, ...]) -> list[bytes]:
    guarded = {value.encode() for value in values if len(value) >= routes.MIN_GUARDED_LENGTH}
    return sorted(guarded, key=len, reverse=True)


class Scrubber:
    """Masks values in a stream, so it holds back the end of an unfinished line.

    How much must not depend on their letters, or the pieces' sizes would give those away one by one.
    """

    def __init__(self, *values: str) -> None:
        self._values = _longest_first(values)
        self._longest = len(self._values[0]) if self._values else 1
        self.held = b""

    def whole(self, data: bytes) -> bytes:
        for value in self._values:
            data = data.replace(value, b"*" * len(value))
        return data

    def headers(self, headers: Headers) -> Headers:
        together = b"\n".join(itertools.chain.from_iterable(headers))
        if self.whole(together) == together:
            return headers
        return [(self.whole(name), self.whole(value)) for name, value in headers]

    def piece(self, data: bytes) -> bytes:
        data = self.whole(self.held + data)
        at = max(data.rfind(b"\n") + 1, len(data) - self._longest + 1)
        data, self.held = data[:at], data[at:]
        return data


class Call:
    def __init__(
        self, config: Config, dialer: Dialer, outgoing: Outgoing, log_refusal: Callable[[str, str], None]
    ) -> None:
        self._config, self._dialer, self._outgoing, self._log_refusal = config, dialer, outgoing, log_refusal
        self._scrubber, self._booking = Scrubber(*outgoing.masked), Booking(config.quotas)
        self._meter: Meter | None = None
        self._remover: UsageRemover | None = None
        self._is_limited = self._removes_usage = False
        self._offer = outgoing.upstream, "", ""
        self._body_as_asked: bytes | None = None  # while the one that is sent asks for the usage
        self.headers = self._headers_as_asked = outgoing.headers
        self.was_sent = False  # some of it may have reached the upstream
        self.permit: Permit | None = None  # where its secret has rules

    def prepare(self, request: h11.Request, body: Body) -> None:
        """Reads as much of the body as metering needs, and may change it. Raises a Refusal."""
        outgoing = self._outgoing
        if not outgoing.uses_tokens:
            return
        limits = self._booking.limits()
        try:
            found = inspection.inspect(request, outgoing, body, is_limited=bool(limits))
        except inspection.Unmeterable as error:
            raise self._refusal(str(error)) from None
        kind, url = found.endpoint.kind, outgoing.upstream
        upstream = f"https://{url.host}{url.path}"
        pricing = Pricing(self._config.prices, upstream, "usd" in limits, kind == "image", kind != "unknown")
        poller = jobs.Poller(self._config, self._dialer, outgoing) if limits else None
        self._meter = Meter(found, outgoing, self._booking, pricing, poller)
        self._is_limited = bool(limits) and not found.endpoint.is_free
        if found.body:
            self._send_instead(body, found.body)
        if found.body_asking_usage:
            self._offer = url, found.endpoint.path, found.asked.model
            self._ask_for_usage(body, found.body_asking_usage)

    def _ask_for_usage(self, body: Body, asking: bytes) -> None:
        """What a person has approved gets no second try, so it asks only where that is known to work."""
        if not (self.permit and self.permit.is_approved):
            self._body_as_asked, self._headers_as_asked = body.whole(), self.headers
        elif not self._is_limited or not (
            self._offer in _offering_usage or self._outgoing.upstream.host in _KNOWN_TO_OFFER_USAGE
        ):
            return
        self._removes_usage = True
        self._send_instead(body, asking)

    def _send_instead(self, body: Body, data: bytes) -> None:
        body.replace(data)
        self.headers = [pair for pair in self.headers if pair[0].lower() not in _OF_THE_BODY]
        self.headers.append((b"Content-Length", b"%d" % len(data)))

    def admit(self) -> None:
        """Waits for room in the budgets, or raises a Refusal."""

        def on_refusal(reason: str) -> None:
            self._log_refusal("budget", reason)

        try:
            if self._meter:
                self._meter.admit(on_refusal)
            else:
                self._booking.admit(("requests",), {}, {}, on_refusal)
        except inspection.Unmeterable as error:
            raise self._refusal(str(error)) from None
        except Refused as error:
            raise Refusal(403, str(error), _NO_RETRY) from None

    def _refusal(self, reason: str) -> Refusal:
        self._log_refusal("budget", reason)
        return Refusal(403, reason, _NO_RETRY)

    @property
    def needs_whole_reply(self) -> bool:
        """Or an agent could hang up just before the usage, and be charged only for what it has seen."""
        return self._is_limited

    @property
    def may_try_again(self) -> bool:
        """Without asking for the usage."""
        return self._body_as_asked is not None

    def stop_asking_for_usage(self, body: Body) -> None:
        assert self._body_as_asked is not None
        body.replace(self._body_as_asked)
        self.headers, self._body_as_asked = self._headers_as_asked, None
        self._removes_usage = False

    def on_sent(self, size: int) -> None:
        if self._meter:
            self._meter.on_sent(size)

    def on_head(self, response: h11.Response, headers: Headers) -> Headers:
        if self.permit:
            self.permit.on_reply(response.status_code)
        if self._meter:
            self._meter.on_head(response)
        if header(response, b"content-encoding").lower() not in (b"", b"identity"):
            raise Refusal(
                502, "the upstream compressed its reply unasked, so that cannot be checked for the secret"
            )
        if self._removes_usage and response.status_code == 200:
            if len(_offering_usage) < _MAX_REMEMBERED:
                _offering_usage.add(self._offer)
            self._remover = UsageRemover()
            headers = [pair for pair in headers if pair[0].lower() != b"content-length"]
        self._body_as_asked = None
        return self._scrubber.headers(headers)

    def on_data(self, data: bytes) -> bytes:
        if self._meter:
            self._meter.on_data(data)
        return self._scrubber.piece(self._remover.piece(data) if self._remover else data)

    def on_end(self) -> bytes:
        if self._meter:
            self._meter.on_end()
            self._warn_if_unlisted(self._meter.unlisted_model())
        rest = self._scrubber.piece(self._remover.held) if self._remover else b""
        return rest + self._scrubber.held

    def _warn_if_unlisted(self, model: str) -> None:
        if model:
            self._dialer.audit(
                "unpriced", "", 0, None, self._scrubber.whole(model.encode(errors="replace")).decode()
            )

    def settle(self) -> None:
        if self._meter:
            self._meter.settle(was_sent=self.was_sent)
