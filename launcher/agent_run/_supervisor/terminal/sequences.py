"""Escape sequences in a stream of bytes, which a read may cut anywhere."""

import re

# A control sequence, a string (a title, an image, a request), or a short escape.
SEQUENCE = (
    rb"\x1b(?:\[[0-?]*[ -/]*[@-~]"
    rb"|\][^\x07\x18\x1a\x1b]*(?:\x07|\x1b\\)?"
    rb"|[PX^_k][^\x18\x1a\x1b]*(?:\x1b\\)?"
    rb"|[ -/]*[0-~])"
)
# Makes a terminal give up the sequence that it is reading. Some heed the first half, and some the second.
CANCEL = b"\x18\x1b\\"
SAVE_CURSOR, RESTORE_CURSOR = b"\x1b7", b"\x1b8"
PLAIN_STYLE = b"\x1b[0m"
ENTER_ALTERNATE, LEAVE_ALTERNATE = b"\x1b[?1049h", b"\x1b[?1049l"

_UNFINISHED_SEQUENCE = re.compile(
    rb"\x1b(?:\[[0-?]*[ -/]*|\][^\x07\x18\x1a\x1b]*\x1b?|[PX^_k][^\x18\x1a\x1b]*\x1b?|[ -/]*)\Z"
)
_UNFINISHED_CHARACTER = re.compile(rb"(?:[\xc2-\xdf]|[\xe0-\xef][\x80-\xbf]?|[\xf0-\xf4][\x80-\xbf]{0,2})\Z")


class Splitter:
    """Hands on a stream in pieces that end between characters and sequences."""

    def __init__(self, longest: int) -> None:
        """A sequence of more than `longest` bytes loses its middle."""
        self.unfinished = b""
        self._longest = longest

    def whole(self, data: bytes) -> bytes:
        data = self.unfinished + data
        # The last escape may begin the terminator of a string, which the one before it opened.
        last = data.rfind(b"\x1b")
        earliest = max(0, data.rfind(b"\x1b", 0, max(0, last)))
        found = _UNFINISHED_SEQUENCE.search(data, earliest) if last >= 0 else None
        found = found or _UNFINISHED_CHARACTER.search(data, max(0, len(data) - 3))
        end = found.start() if found else len(data)
        self.unfinished = data[end:]
        if len(self.unfinished) > self._longest:
            self.unfinished = self.unfinished[: self._longest - 1] + self.unfinished[-1:]
        return data[:end]


def numbers(parameters: bytes) -> list[int]:
    """The parameters of a control sequence. One that is left out, or is no plain number, counts as 0."""
    return [int(part) if part.isdigit() and len(part) < 10 else 0 for part in parameters.split(b";")]


def move_to(row: int, column: int = 0) -> bytes:
    """Both count from 0."""
    return b"\x1b[%d;%dH" % (row + 1, column + 1)
