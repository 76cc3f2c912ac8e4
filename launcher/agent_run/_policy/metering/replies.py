"""Reading what a call used from its reply, as that streams by.

Figures are taken only from where the provider writes. Deeper lie a model's words, and echoes of the request.
"""

import re
from typing import Any, Literal

from agent_run._policy.metering.documents import Document, decoded, text_bytes
from agent_run._policy.metering.usage import MAX_MODEL_NAME, Usage, items, reported, table

# "results" has a line for each request of a batch.
Form = Literal["json", "events", "results", "text", "binary"]

_HOLDERS = ("message", "response", "interaction")
_FIGURES = ("usage", "usageMetadata", "tool_usage", "svg_usage")
_RUNNING = ("queued", "in_progress", "validating", "finalizing", "cancelling")
_WORTH_READING = re.compile(rb'"(?:(?:usage|usageMetadata|response|interaction)" ?: ?\{|finishReason")')
_FIRST_EVENTS = 8  # one of these names the model
_REPEATED = re.compile(rb'(?m)^data:[^\n]{0,80}?\.done"[^\n]*')
_NULL_USAGE = re.compile(rb', ?"usage": ?null|"usage": ?null, ?')
_MAX_FIGURES = 1000  # in one table, so that an endless stream cannot fill the memory
_MAX_HELD_BYTES = 64 << 10


def form_of(content_type: bytes) -> Form:
    kind = content_type.lower()
    if b"event-stream" in kind:
        return "events"
    if kind.startswith((b"audio/", b"image/", b"video/")):
        return "binary"
    return "text" if kind.startswith(b"text/") else "json"


class Reply:
    def __init__(self, form: Form) -> None:
        self.form = form
        self.model = self.id = self.status = ""
        self.is_background = False
        self.is_final = False  # the figures cover all the work
        self.is_whole = False
        self.revision = 0  # goes up when the figures change
        self.results: list[list[Usage]] = []  # of a batch's requests
        self._fields: dict[str, Any] = {}
        self._document = Document()  # the reply, or a line of it that has begun
        self._is_in_line = self._is_only_opened = False
        self.size = self._text_bytes = self._events = 0

    @property
    def is_running(self) -> bool:
        return self.status in _RUNNING

    def usage(self, asked_model: str) -> list[Usage]:
        return reported(self._fields, self.model or asked_model) if self.revision else []

    def text_bytes(self) -> int:
        if self.form == "text":
            return self.size
        return self._text_bytes + (self._document.text_bytes() if self.form == "json" else 0)

    def feed(self, data: bytes) -> None:
        if not self.size and self.form in ("json", "text") and data.startswith((b"data:", b"event:", b":")):
            self.form = "events"  # whatever its content type says
        self.size += len(data)
        if self.form in ("json", "text"):
            self._document.feed(data)
        elif self.form != "binary":
            self._feed_lines(data)

    def end(self) -> None:
        """The upstream has sent it all."""
        self.is_whole = True
        if self.form in ("json", "text"):
            value = self._document.value()
            for piece in value if isinstance(value, list) else [value]:  # Gemini's stream may be one list
                self._take(table(piece))
        elif self._is_in_line:
            self._feed_lines(b"\n")
        self.is_final = not (self._is_only_opened or self.is_running)

    def _feed_lines(self, data: bytes) -> None:
        if self._is_in_line:
            rest, newline, data = data.partition(b"\n")
            self._document.feed(rest)
            if not newline:
                return
            self._take_line(self._document)
            self._is_in_line = False
        lines, _, begun = data.rpartition(b"\n")
        self._text_bytes += text_bytes(_REPEATED.sub(b"", lines) if b'.done"' in lines else lines)
        if self._wants(lines):
            for line in lines.split(b"\n"):
                if (
                    b"{" in line
                    and self._wants(line)
                    and (line.startswith(b"data:") or self.form == "results")
                ):
                    document = Document()
                    document.feed(line.removeprefix(b"data:"))
                    self._take_event(table(document.value()))
        if begun:
            self._document, self._is_in_line = _Line(), True
            self._document.feed(begun)

    def _wants(self, lines: bytes) -> bool:
        """Most events need no reading."""
        is_early = not self.model and self._events < _FIRST_EVENTS
        return is_early or self.form == "results" or bool(_WORTH_READING.search(lines))

    def _take_line(self, line: Document) -> None:
        if event := table(line.value()):
            self._text_bytes += 0 if _text(event, "type").endswith(".done") else line.text_bytes()
            self._take_event(event)

    def _take_event(self, event: dict[str, Any]) -> None:
        self._events += 1
        if self.form == "results":
            message = table(table(event.get("result")).get("message"))
            self.results += [reported(message, _text(message, "model"))] if event else []
        else:
            self._take(event)

    def _take(self, piece: dict[str, Any]) -> None:
        self._take_fields(piece, "")
        for name in _HOLDERS:
            if holder := table(piece.get(name)):
                self._take_fields(holder, name)
        if piece.get("done") is True:  # a batch of Gemini's
            inlined = table(table(piece.get("response")).get("inlinedResponses")).get("inlinedResponses")
            answers = (table(table(result).get("response")) for result in items(inlined))
            self.results = [reported(answer, _text(answer, "modelVersion")) for answer in answers]

    def _take_fields(self, holder: dict[str, Any], place: str) -> None:
        self.model = _text(holder, "model") or _text(holder, "modelVersion") or self.model
        self.id = self.id or _text(holder, "id") or _text(holder, "name")
        self.status = _text(holder, "status") or self.status
        self.is_background |= holder.get("background") is True
        if tier := _text(holder, "service_tier"):
            self._fields["service_tier"] = tier
        candidates = [table(candidate) for candidate in items(holder.get("candidates"))]
        for candidate in candidates:
            if queries := items(table(candidate.get("groundingMetadata")).get("webSearchQueries")):
                self._fields["web_searches"] = len(queries)
        figures = {name: found for name in _FIGURES if (found := table(holder.get(name)))}
        for name, found in figures.items():
            # A later event has the figures so far, but may leave out those that have not changed.
            known = self._fields.setdefault(name, {})
            for key, n in found.items():
                if n if key in known else len(known) < _MAX_FIGURES:
                    known[key] = n
        if figures:
            self.revision += 1
            self._is_only_opened = place == "message"
        if any(candidate.get("finishReason") for candidate in candidates):
            self.is_final, self.revision = True, self.revision + 1
        elif "usage" in figures:
            self.is_final = not (self._is_only_opened or self.is_running)


class _Line(Document):
    """One that came in several pieces. Whatever precedes its first brace is left out."""

    _has_begun = False

    def feed(self, data: bytes) -> None:
        if not self._has_begun:
            self._has_begun = b"{" in data
            data = data[data.find(b"{") :] if self._has_begun else b""
        super().feed(data)


def _text(holder: dict[str, Any], key: str) -> str:
    return value[:MAX_MODEL_NAME] if isinstance(value := holder.get(key), str) else ""


class UsageRemover:
    """Takes out of a chat stream what is there only because the proxy asked for the usage."""

    def __init__(self) -> None:
        self.held = b""
        self._drops_blank = False

    def piece(self, data: bytes) -> bytes:
        data = self.held + data
        end = data.rfind(b"\n") + 1
        if len(data) - end > _MAX_HELD_BYTES:
            end = len(data)
        data, self.held = _NULL_USAGE.sub(b"", data[:end]), data[end:]
        if not self._drops_blank and b'"usage"' not in data:
            return data
        return b"".join(line for line in data.splitlines(keepends=True) if not self._drops(line))

    def _drops(self, line: bytes) -> bool:
        if self._drops_blank and not line.strip():
            self._drops_blank = False
            return True
        has_usage = line.startswith(b"data:") and b'"usage"' in line
        event = table(decoded(line.removeprefix(b"data:"))) if has_usage else {}
        self._drops_blank = bool(event.get("usage")) and not event.get("choices") and "error" not in event
        return self._drops_blank
