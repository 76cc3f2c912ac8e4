"""Reading what a call used from its reply, as that streams by. Pure."""

import fnmatch
import re
from collections.abc import Mapping, Sequence

import msgspec

from agent_run._policy.policy import Price

BYTES_PER_TOKEN = 3  # for a reply that does not say
_MAX_VALUE_BYTES = 16 << 10
_STRUCTURE = re.compile(rb'["{}\[\]\n]')
_IN_STRING = re.compile(rb'[^"\\\n]*(?:\\.[^"\\\n]*)*')
# Only where the provider writes: deeper lie a model's words, and echoes of the request.
_HOLDERS: tuple[list[bytes], ...] = ([], [b"message"], [b"response"])
_GEMINI_HOLDERS: tuple[list[bytes], ...] = ([], [b""], [b"response"])  # its stream may be one JSON list
_USAGE = {b"usage": _HOLDERS, b"usageMetadata": _GEMINI_HOLDERS}
_MODEL = {b"model": _HOLDERS, b"modelVersion": _GEMINI_HOLDERS}
_FINISH = {b"finishReason": tuple([*keys, b"candidates", b""] for keys in _GEMINI_HOLDERS)}
_WORTH_READING = re.compile(rb'"usage|"finishReason"')


class Meter:
    """Takes JSON, or server-sent events of it, in pieces of any size, and keeps a bounded amount."""

    def __init__(self, *, is_event_stream: bool) -> None:
        self.counts: dict[str, int] = {}
        self.model = ""
        self.is_final = False
        self._is_event_stream = is_event_stream
        self._has_finished = False
        self._reset()

    def _reset(self) -> None:
        self._depth, self._keys = 0, list[bytes]()  # the keys of the first few levels
        self._string: bytes | None = None  # the start of the one that is open
        self._last_string = self._key = self._left_over = b""
        self._usage: bytes | None = None
        self._usage_depth, self._usage_key = 0, b""

    def feed(self, data: bytes) -> None:
        data, self._left_over = self._left_over + data, b""
        at = 0
        if self._is_event_stream and self._is_between_events and not _WORTH_READING.search(data):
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
            if self._is_at(self._key, _MODEL):
                self.model = self._last_string.decode(errors="replace")
            elif self._is_at(self._key, _FINISH) and self._depth == len(self._keys) + 1:
                self._has_finished, self.is_final = True, bool(self.counts)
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
            if match[0] == b"{" and self._is_at(self._last_string, _USAGE):
                self._usage, self._usage_depth, self._usage_key = b"", self._depth, self._last_string
            self._keys += [self._last_string] if 0 < self._depth < 4 else []
            self._depth, self._last_string = self._depth + 1, b""
        else:
            self._depth, self._last_string = max(0, self._depth - 1), b""
            del self._keys[max(0, self._depth - 1) :]
        return match.end()

    def _is_at(self, key: bytes, places: Mapping[bytes, Sequence[list[bytes]]]) -> bool:
        return self._depth > 0 and self._keys in places.get(key, ())

    def _gather(self, piece: bytes) -> None:
        assert self._usage is not None
        self._usage += piece[: len(piece) - len(self._left_over)]
        if len(self._usage) > _MAX_VALUE_BYTES:
            self._usage = None
        elif self._depth == self._usage_depth:
            text, self._usage = self._usage, None
            self._take(_decoded(text))

    def _take(self, usage: object) -> None:
        if self._usage_key == b"usage":
            if any((counts := _counts(usage)).values()):
                self.counts = {kind: max(count, self.counts.get(kind, 0)) for kind, count in counts.items()}
                self.is_final = self._keys != [b"message"]  # that one opens a stream
        elif any((counts := _gemini_counts(usage)).values()):
            # Each piece of a stream has the figures so far.
            is_whole_reply = not self._is_event_stream and self._keys != [b""]
            self.counts, self.is_final = counts, self._has_finished or is_whole_reply


def _decoded(text: bytes) -> object:
    try:
        return msgspec.json.decode(text)
    except (ValueError, msgspec.DecodeError, RecursionError):
        return None


def _number(holder: object, *names: str) -> int:
    found = [holder.get(name) for name in names] if isinstance(holder, dict) else []
    return max([0, *(min(value, 10**12) for value in found if type(value) is int)])


def _counts(usage: object) -> dict[str, int]:
    if not isinstance(usage, dict):
        return {}
    # OpenAI counts cached tokens among the input, and Anthropic beside it.
    details = (usage.get(name) for name in ("prompt_tokens_details", "input_tokens_details"))
    given = _number(usage, "input_tokens", "prompt_tokens")
    cached = min(given, max(_number(holder, "cached_tokens") for holder in details))
    written = _number(usage, "output_tokens", "completion_tokens")
    return {
        "input": given - cached,
        "output": max(written, _number(usage, "total_tokens") - given),
        "cache_read": cached + _number(usage, "cache_read_input_tokens"),
        "cache_write": _number(usage, "cache_creation_input_tokens"),
    }


def _gemini_counts(usage: object) -> dict[str, int]:
    """Thoughts are paid for as output, and what its own tools fetched as input."""
    given = _number(usage, "promptTokenCount") + _number(usage, "toolUsePromptTokenCount")
    cached = min(given, _number(usage, "cachedContentTokenCount"))
    written = _number(usage, "candidatesTokenCount") + _number(usage, "thoughtsTokenCount")
    return {
        "input": given - cached,
        "output": max(written, _number(usage, "totalTokenCount") - given),
        "cache_read": cached,
        "cache_write": 0,
    }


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
