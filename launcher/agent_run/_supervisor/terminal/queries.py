"""Answers what a program asks of a background run's terminal.

No question is passed on to those who have joined. There may be none of them, or several, or one that is
stuck, and the next may sit at another kind of terminal. So the program sees a plain one, as under tmux.
"""

import re

from agent_run._supervisor.terminal.modes import Modes
from agent_run._supervisor.terminal.screen import Screen

_QUERIES = (
    rb"\[\??[0-9;]*n",  # the cursor's position, and other kinds of status
    rb"\[[>=]?[0-9]*c|Z|\[>[0-9]*q",  # what kind of terminal it is
    rb"\[\?u|\[\?[0-9]*m",  # the keyboard protocols
    rb"\[\??[0-9]*\$p|P[$+]q[^\x1b]*\x1b\\",  # a mode, a setting or a capability
    rb"\[(?:1[1-9]|2[01])(?:;[0-9])?t",  # the window
    rb"\][0-9]+;(?:[^\x07\x1b]*;)?\?(?:\x07|\x1b\\)",  # a colour, or the clipboard
    rb"\[\?[0-9;]*S|_G(?:[^;\x1b]{0,200},)?a=q[^\x1b]*\x1b\\",  # images
)
QUERY = re.compile(rb"(\x1b(?:%b))" % b"|".join(_QUERIES))
_IDENTITY = b"\x1b[?62;22c"  # a VT220 with colours
_FIXED = {
    b"\x1b[c": _IDENTITY,
    b"\x1b[0c": _IDENTITY,
    b"\x1bZ": _IDENTITY,
    b"\x1b[>c": b"\x1b[>1;0;0c",
    b"\x1b[>0c": b"\x1b[>1;0;0c",
    b"\x1b[>q": b"\x1bP>|agent-run\x1b\\",
    b"\x1b[>0q": b"\x1bP>|agent-run\x1b\\",
    b"\x1b[5n": b"\x1b[0n",
}
_MODE_QUERY = re.compile(rb"\x1b\[(\??)([0-9]{1,9})\$p")
_COMMON_MODES = (1, 7, 25, 1000, 1002, 1003, 1004, 1006, 1049, 2004)


def answer(query: bytes, screen: Screen, modes: Modes) -> bytes:
    """Empty for a feature that a plain terminal lacks, which is how such a terminal says so."""
    if query in (b"\x1b[6n", b"\x1b[?6n"):
        row, column = screen.current.position()
        return b"%b%d;%dR" % (query[:-2], row + 1, column + 1)
    if query == b"\x1b[18t":
        return b"\x1b[8;%d;%dt" % screen.size
    if asked := _MODE_QUERY.fullmatch(query):
        marker, number = asked[1], int(asked[2])
        is_known = bool(marker) and number in _COMMON_MODES
        state = (1 if modes.is_set(number) else 2) if is_known else 0
        return b"\x1b[%b%d;%d$y" % (marker, number, state)
    return _FIXED.get(query, b"")
