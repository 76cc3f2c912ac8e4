"""Reading what a call used from its reply, as that streams by. Pure."""

import fnmatch
import re
from collections.abc import Sequence

import msgspec

from agent_run._policy.policy import Price

BYTES_PER_TOKEN = 3  # for a reply that does not say
_MAX_VALUE_BYTES = 16 << 10
_STRUCTURE = re.compile(rb'["{}\[\]\n]')
_IN_STRING = re.compile(rb'[^"\\\n]*(?:\\.[^"\\\n]*)*')
# Only where the provider writes: deeper lie a model's words, and echoes of the request.
_HOLDERS: tuple[list[bytes], ...] = ([], [b"message"], [b"response"])


class Meter:
    """Takes JSON, or server-sent events of it, in pieces of any size, and keeps a bounded amount."""

    def __init__(self, *, is_event_stream: bool) -> None:
        self.counts: dict[str, int] = {}
        self.model = ""
        self.is_final = False
        self._is_event_stream = is_event_stream
        self._reset()

    def _reset(self) -> None:
        self._depth, self._keys = 0, list[bytes]()  # the keys of the first few levels
        self._string: bytes | None = None  # the start of the one that is open
        self._last_string = self._key = self._left_over = b""
        self._usage: bytes | None = None
        self._usage_depth = 0

    def feed(self, data: bytes) -> None:
        data, self._left_over = self._left_over + data, b""
        at = 0
        if self._is_event_stream and b'"usage"' not in data and self._is_between_events:
            at = data.rfind(b"\n") + 1  # most events need no reading
        while at < len(data):
            start, at = at, self._in_string(data, at) if self._string is not None else self._outside(data, at)
            if self._usage is not None:
                self._gather(data[start:at] if self._usage else b"{")

    @property
    def _is_between_events(self) -> bool:
        return self._depth == 0 and self._string is None

    def _in_string(self, data: bytes, at: int) -> int:
        match = _IN_STRING.match(data, at)
        assert self._string is not None and match
        end = match.end()
        self._string = (self._string + data[at : min(end, at + 128)])[:128]
        if data[end : end + 1] == b'"':
            self._key, self._last_string, self._string = self._last_string, self._string, None
            if self._key == b"model" and self._is_in_holder(self._depth):
                self.model = self._last_string.decode(errors="replace")
        elif data[end:] == b"\\":
            self._left_over = b"\\"
        elif end < len(data):
            self._reset()
        return end + 1

    def _outside(self, data: bytes, at: int) -> int:
        if not (match := _STRUCTURE.search(data, at)):
            return len(data)
        if match[0] == b'"':
            self._string = b""
            return self._in_string(data, match.end())
        elif match[0] == b"\n":
            if self._is_event_stream:
                self._reset()
        elif match[0] in b"{[":
            if match[0] == b"{" and self._last_string == b"usage" and self._is_in_holder(self._depth):
                self._usage, self._usage_depth = b"", self._depth
            self._keys += [self._last_string] if 0 < self._depth < 4 else []
            self._depth, self._last_string = self._depth + 1, b""
        else:
            self._depth, self._last_string = max(0, self._depth - 1), b""
            del self._keys[max(0, self._depth - 1) :]
        return match.end()

    def _is_in_holder(self, depth: int) -> bool:
        return depth > 0 and self._keys in _HOLDERS

    def _gather(self, piece: bytes) -> None:
        assert self._usage is not None
        self._usage += piece[: len(piece) - len(self._left_over)]
        if len(self._usage) > _MAX_VALUE_BYTES:
            self._usage = None
        elif self._depth == self._usage_depth:
            text, self._usage = self._usage, None
            if counts := _counts(text):
                self.counts = {kind: max(count, self.counts.get(kind, 0)) for kind, count in counts.items()}
                self.is_final = self._keys != [b"message"]  # that one opens a stream


def _counts(text: bytes) -> dict[str, int]:
    try:
        usage = msgspec.json.decode(text)
    except (ValueError, msgspec.DecodeError, RecursionError):
        return {}

    def number(*names: str, holder: object = usage) -> int:
        found = [holder.get(name) for name in names] if isinstance(holder, dict) else []
        return max([0, *(min(value, 10**12) for value in found if type(value) is int)])

    # OpenAI counts cached tokens among the input, and Anthropic beside it.
    details = (usage.get(name) for name in ("prompt_tokens_details", "input_tokens_details"))
    given = number("input_tokens", "prompt_tokens")
    cached = min(given, max(number("cached_tokens", holder=holder) for holder in details))
    counts = {
        "input": given - cached,
        "output": max(number("output_tokens", "completion_tokens"), number("total_tokens") - given),
        "cache_read": cached + number("cache_read_input_tokens"),
        "cache_write": number("cache_creation_input_tokens"),
    }
    return counts if any(counts.values()) else {}


def charge_for(meter: Meter | None, sent: int, received: int, prices: Sequence[Price]) -> dict[str, float]:
    """Without final figures, the bytes that passed stand in for them."""
    counts, amounts = dict(meter.counts if meter else {}), dict[str, float]()
    if not (meter and meter.is_final):
        counts["input"] = counts["input"] if counts else -(-sent // BYTES_PER_TOKEN) or 1
        counts["output"] = max(counts.get("output", 0), -(-received // BYTES_PER_TOKEN))
        amounts["estimated"] = 1
    amounts["tokens"] = sum(counts.values())
    if prices:
        model = meter.model if meter else ""
        own = [price for price in prices if fnmatch.fnmatchcase(model, price.model)]
        exact = [price for price in own if price.model == model]
        candidates = (exact or own)[-1:] or prices  # a model with no price costs as much as the dearest
        dearest = {kind: max(getattr(price, kind) for price in candidates) for kind in counts}
        amounts["usd"] = sum(count * dearest[kind] for kind, count in counts.items()) / 1e6
    return amounts
