"""Reading one JSON document that arrives in pieces, in bounded memory however long it is."""

import re
from typing import Any

import msgspec

_MAX_BYTES = 1 << 20  # a longer one is pruned
_MAX_PRUNED_BYTES, _MAX_STRING_BYTES = 8 << 20, 256
# Where the APIs put what a model wrote.
_TEXT_KEYS = (
    b"content text delta arguments partial_json thinking reasoning reasoning_content refusal transcript "
    b"completion response generated_text failed_generation"
).split()
_TEXT = re.compile(rb'"(?:%s)": ?"([^"\\]*(?:\\.[^"\\]*)*)' % b"|".join(_TEXT_KEYS))
_KEPT_WHOLE = (b"usage", b"usageMetadata", b"tool_usage", b"svg_usage")
_KEPT = (
    *_KEPT_WHOLE, b"", b"message", b"response", b"interaction", b"result", b"candidates", b"inlinedResponses",
    b"groundingMetadata", b"webSearchQueries",
)  # fmt: skip
_STRUCTURE = re.compile(rb'["{}\[\]]')
_IN_STRING = re.compile(rb'[^"\\]*(?:\\.[^"\\]*)*', re.DOTALL)


def decoded(text: bytes) -> Any:
    try:
        return msgspec.json.decode(text)
    except (ValueError, msgspec.DecodeError, RecursionError):
        return None


def text_bytes(data: bytes) -> int:
    """How much of this JSON is a model's words. A piece of a stream has at least one token of them."""
    return sum(max(len(text), 3) for text in _TEXT.findall(data) if text)


class Document:
    def __init__(self) -> None:
        self._pieces: list[bytes] = []
        self._size = 0
        self._pruner: _Pruner | None = None

    def feed(self, data: bytes) -> None:
        self._size += len(data)
        self._pieces.append(data)
        if self._size > _MAX_BYTES:
            self._pruner = self._pruner or _Pruner()
            self._pruner.feed(b"".join(self._pieces))
            self._pieces = []

    def value(self) -> Any:
        """None unless it is whole. The providers' figures survive pruning, and little else."""
        if self._pruner is None:
            if (value := decoded(data := b"".join(self._pieces))) is not None:
                return value
            # A model can write what a strict parser refuses, such as half a surrogate pair.
            self._pruner, self._pieces = _Pruner(), []
            self._pruner.feed(data)
        return decoded(bytes(self._pruner.kept))

    def text_bytes(self) -> int:
        return self._pruner.text_bytes if self._pruner else text_bytes(b"".join(self._pieces))


class _Pruner:
    """Copies JSON with its long or odd strings emptied, and null for each list or object of no interest."""

    def __init__(self) -> None:
        self.kept = bytearray()
        self.text_bytes = 0
        self._depth = 0
        self._dropped_at: int | None = None  # the depth of the value that is being left out
        self._whole_at: int | None = None  # and of the one that is being kept whole
        self._string: bytes | None = None  # the start of the one that is open
        self._last_string = self._key = self._left_over = b""

    def feed(self, data: bytes) -> None:
        data, self._left_over, at = self._left_over + data, b"", 0
        while at < len(data):
            at = self._outside(data, at) if self._string is None else self._in_string(data, at)

    def _keep(self, data: bytes) -> None:
        if self._dropped_at is None and len(self.kept) < _MAX_PRUNED_BYTES:
            self.kept += data

    def _outside(self, data: bytes, at: int) -> int:
        match = _STRUCTURE.search(data, at)
        between = data[at : match.start() if match else len(data)]
        self._keep(between.strip())
        if b"," in between:
            self._key = b""
        elif b":" in between:
            self._key = self._last_string
        if match is None:
            return len(data)
        if match[0] == b'"':
            self._string = b""
        elif match[0] in b"{[":
            self._open(match[0])
        else:
            self._keep(match[0])
            self._depth -= 1
            self._dropped_at = None if self._dropped_at == self._depth else self._dropped_at
            self._whole_at = None if self._whole_at == self._depth else self._whole_at
        return match.end()

    def _open(self, bracket: bytes) -> None:
        if self._dropped_at is None and self._whole_at is None:
            if self._key in _KEPT_WHOLE:
                self._whole_at = self._depth
            elif self._key not in _KEPT:
                self._keep(b"null")
                self._dropped_at = self._depth
        self._keep(bracket)
        self._depth, self._key = self._depth + 1, b""

    def _in_string(self, data: bytes, at: int) -> int:
        match = _IN_STRING.match(data, at)
        assert self._string is not None and match
        end = match.end()
        self.text_bytes += end - at if self._key in _TEXT_KEYS else 0
        self._string = (self._string + data[at : min(end, at + _MAX_STRING_BYTES)])[:_MAX_STRING_BYTES]
        if data[end : end + 1] == b'"':
            text, self._string = self._string, None
            is_simple = len(text) < _MAX_STRING_BYTES and text.isascii() and b"\\" not in text
            self._last_string = text if is_simple else b"?"
            self._keep(b'"%s"' % self._last_string)
        elif end < len(data):
            self._left_over = b"\\"
        return end + 1
