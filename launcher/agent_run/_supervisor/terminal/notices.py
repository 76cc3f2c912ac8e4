"""How the launcher gets a word to a person whose screen belongs to a program."""

from __future__ import annotations

import termios
from typing import TYPE_CHECKING

from agent_run._supervisor.terminal.sequences import PLAIN_STYLE, move_to
from agent_run._text import printable

if TYPE_CHECKING:
    from agent_run._supervisor.terminal.modes import Modes

RESTORE_TITLE = b"\x1b[23;0t"
_LOCAL, _KEYS = 3, 6
_DISABLED_KEYS = (b"\0", b"\xff")  # on Linux, and on macOS
_LONGEST_TITLE = 250


def size_of(terminal: int) -> tuple[int, int]:
    """Its rows and columns. A terminal that does not know them gets the usual ones."""
    try:
        rows, columns = termios.tcgetwinsize(terminal)
    except termios.error:
        rows = columns = 0
    return rows or 24, columns or 80


def is_raw(master: int) -> bool:
    try:
        return not termios.tcgetattr(master)[_LOCAL] & termios.ICANON
    except termios.error:
        return False


def is_drawing(master: int, modes: Modes) -> bool:
    """Whether the program has taken over the screen, so that a line of ours would damage it."""
    if modes.is_on_alternate_screen:
        return True
    return is_raw(master) and not _is_at_a_prompt(master, modes)


def _is_at_a_prompt(master: int, modes: Modes) -> bool:
    """A shell's child is often gone by the time its denial is told, and the shell reads a line in raw mode.

    Line editors leave the signal keys on, and take Ctrl-V for themselves. So does a pager, but that one
    also takes the keypad.
    """
    try:
        attributes = termios.tcgetattr(master)
    except termios.error:
        return False
    edits_a_line = attributes[_LOCAL] & termios.ISIG and attributes[_KEYS][termios.VLNEXT] in _DISABLED_KEYS
    return bool(edits_a_line) and not modes.has_application_keypad


def alarm(text: str) -> bytes:
    """Changes no cell of the screen: a window title, a desktop notification and the bell."""
    words = f"agent-run: {printable(text)[-_LONGEST_TITLE:]}".encode()
    return b"\x1b[22;0t\x1b]2;%b\x07\x1b]9;%b\x07\x07" % (words, words)


def banner(lines: list[str], rows: int, columns: int) -> tuple[bytes, range]:
    """Draws the lines across the bottom of the screen. Also returns the rows that it covers."""
    import textwrap

    wrapped = [part for line in lines for part in textwrap.wrap(printable(line), columns)][:rows]
    covered = range(rows - len(wrapped), rows)
    drawn = [
        move_to(row) + b"\x1b[0;7m" + line.ljust(columns).encode()
        for row, line in zip(covered, wrapped, strict=True)
    ]
    return b"".join(drawn) + PLAIN_STYLE, covered
