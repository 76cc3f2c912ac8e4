"""Cuts what the MCP server has to say into pages that every common client passes on whole."""

import codecs
import json
import re
from bisect import bisect_right

from agent_run._supervisor.terminal.sequences import SEQUENCE, Splitter

# With some models Codex cuts any result at 10,000 bytes, and Claude Code cuts an error at about as many
# characters. Their other limits, and Gemini CLI's, are higher. This leaves room for a client's own heading.
PAGE_BYTES = 9_500

KEPT_HEAD_BYTES, KEPT_TAIL_BYTES = 256 << 10, 768 << 10
_LONGEST_SEQUENCE = 4096
_SEQUENCE = re.compile(SEQUENCE)


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def size(value: object) -> int:
    """Clients measure the JSON, where a control character takes six bytes."""
    return len(as_json(value).encode(errors="replace"))


def start_of(text: str, room: int) -> str:
    """As much of its start as fits."""
    return text[: bisect_right(range(1, min(len(text), room) + 1), room, key=lambda end: size(text[:end]))]


def end_of(text: str, room: int) -> str:
    return start_of(text[-max(room, 1) :][::-1], room)[::-1]


def clip(text: str, room: int = PAGE_BYTES) -> str:
    """For a message that may quote a long argument, and so has its point at either end."""
    return text if size(text) <= room else f"{start_of(text, room // 2)}...{end_of(text, room // 2 - 3)}"


def file_page(text: str, offset: int) -> str:
    def more(end: int) -> str:
        return f"\n[{len(text) - end} more characters: read again with offset={end}]"

    page = start_of(text[offset : offset + PAGE_BYTES], PAGE_BYTES - 2 * size(more(0)))
    end = offset + len(page)
    return page + more(end) if end < len(text) else page


class Transcript:
    """One stream of a command's output, as valid UTF-8, and how far the model has read it.

    It keeps the start and the end of a long one.
    """

    def __init__(self, *, is_terminal: bool = False) -> None:
        self._head, self._tail = bytearray(), bytearray()
        self._length = self._position = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._splitter = Splitter(_LONGEST_SEQUENCE) if is_terminal else None
        self._held_return = b""

    @property
    def unread(self) -> int:
        return self._length - self._position

    def add(self, data: bytes, *, is_last: bool = False) -> None:
        if self._splitter:
            data = self._held_return + _SEQUENCE.sub(b"", self._splitter.whole(data))
            self._held_return = b"\r" if data.endswith(b"\r") and not is_last else b""
            data = data.removesuffix(self._held_return).replace(b"\r\n", b"\n")
        text = self._decoder.decode(data, is_last).encode()
        (self._head if len(self._head) < KEPT_HEAD_BYTES else self._tail).extend(text)
        del self._tail[:-KEPT_TAIL_BYTES]
        self._length += len(text)

    @property
    def _tail_start(self) -> int:
        return self._length - len(self._tail)

    def _text(self, start: int, count: int) -> tuple[int, str]:
        """The whole characters among these bytes, up to a gap, and where they begin. A gap is skipped."""
        if start >= len(self._head):
            start = max(start, self._tail_start)
            data = self._tail[start - self._tail_start :][:count]
        else:
            has_gap = self._tail_start > len(self._head)
            data = (self._head[start : start + count] + (b"" if has_gap else self._tail[:count]))[:count]
        whole = data.lstrip(bytes(range(0x80, 0xC0)))
        return start + len(data) - len(whole), whole.decode(errors="ignore")

    def _end(self, room: int) -> str:
        start = max(self._position, self._length - room)
        return end_of(self._text(start, room)[1], room)

    def need(self) -> int:
        """The room that all of the unread output would take, or more than a page."""
        return size(self._text(self._position, self.unread)[1]) if self.unread <= PAGE_BYTES else PAGE_BYTES

    def next_page(self, room: int) -> str:
        start, text = self._text(self._position, room)
        note = f"[{start - self._position} bytes were not kept]\n" if start > self._position else ""
        page = start_of(text, room - size(note) if note else room)
        self._position = start + len(page.encode())
        return note + page

    def last_page(self, room: int) -> str:
        """What comes before it counts as read."""
        note = "[{} bytes skipped]\n"
        page = self._end(room if self.need() <= room else room - size(note.format(self.unread)))
        skipped, self._position = self.unread - len(page.encode()), self._length
        return note.format(skipped) + page if skipped else page

    def both_ends(self, room: int, command_id: int) -> str:
        """What follows the first part stays unread."""
        if self.need() <= room:
            return self.next_page(room)
        note = f"\n[{{}} bytes left out. To go on from here, call read_output with id={command_id}]\n"
        half = (room - size(note.format(self.unread))) // 2
        first, last = self.next_page(half), self._end(half)
        return first + note.format(self.unread - len(last.encode())) + last


def shares(room: int, first: Transcript, second: Transcript) -> tuple[int, int]:
    """Each gets half of the room, and whatever the other does not need."""
    for_first = min(first.need(), max(room // 2, room - second.need()))
    return for_first, room - for_first
