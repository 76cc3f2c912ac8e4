"""A model of what a terminal shows, from which it can be drawn again.

pyte's parser is left out. It knows no alternate screen, and takes several of today's sequences for text.
"""

import re

from agent_run._supervisor.terminal.grid import Grid
from agent_run._supervisor.terminal.sequences import SEQUENCE, numbers

_PIECE = re.compile(SEQUENCE + rb"|[\x00-\x1f\x7f]|[^\x00-\x1f\x7f]+")
_CONTROL_SEQUENCE = re.compile(rb"\x1b\[(\??)([0-9;:]{0,200})([@-~])")
_STYLE = re.compile(rb"\x1b\[([0-9;:]{0,200})m")
_MORE_THAN_LINES = re.compile(rb"\x1b(?!\[[0-9;:]{0,200}[mK])|[\x0e\x0f]")
_BACKLOG_BYTES = 64 << 10

_WITHOUT_ARGUMENTS = {
    b"\b": "backspace", b"\t": "tab", b"\n": "linefeed", b"\v": "linefeed", b"\f": "linefeed",
    b"\r": "carriage_return", b"\x0e": "shift_out", b"\x0f": "shift_in", b"\x1bD": "index",
    b"\x1bM": "reverse_index", b"\x1bH": "set_tab_stop", b"\x1b7": "save_cursor", b"\x1b8": "restore_cursor",
    b"\x1b[s": "save_cursor", b"\x1b[u": "restore_cursor",
}  # fmt: skip
_WITH_A_NUMBER = {
    b"@": "insert_characters", b"A": "cursor_up", b"B": "cursor_down", b"C": "cursor_forward",
    b"D": "cursor_back", b"E": "cursor_down1", b"F": "cursor_up1", b"G": "cursor_to_column",
    b"`": "cursor_to_column", b"P": "delete_characters", b"a": "cursor_forward", b"b": "repeat",
    b"e": "cursor_down", b"g": "clear_tab_stop", b"Z": "tab_back",
}  # fmt: skip
_ALTERNATE_SCREENS = (47, 1047, 1049)
_MODES_THAT_DRAW = {b"": (4, 20), b"?": (6, 7)}  # insert and new line; origin and wrapping


class Screen:
    """The model is slow, so output waits until the screen is asked for, or until there is much of it."""

    def __init__(self, rows: int, columns: int) -> None:
        self._main = self._current = Grid(columns, rows)
        self._backlog = bytearray()

    @property
    def size(self) -> tuple[int, int]:
        return self._main.lines, self._main.columns

    @property
    def main(self) -> Grid:
        self._catch_up()
        return self._main

    @property
    def current(self) -> Grid:
        """The alternate screen while the program is on it, and otherwise the main one."""
        self._catch_up()
        return self._current

    def feed(self, data: bytes) -> None:
        self._backlog += data
        if len(self._backlog) > _BACKLOG_BYTES:
            self._catch_up()

    def resize(self, rows: int, columns: int) -> None:
        if (rows, columns) != self.size:
            for grid in {self.main, self.current}:
                grid.fit(rows, columns)

    def _catch_up(self) -> None:
        data = bytes(self._backlog)
        self._backlog.clear()
        # Of a long stretch of plain lines, only the last ones stay on the screen.
        done = start = 0
        for end in (*(found.start() for found in _MORE_THAN_LINES.finditer(data)), len(data)):
            if data.count(b"\r\n", start, end) > 4 * self._main.lines:
                self._apply(data[done:start])
                self._apply_lines(data[start:end])
                done = end
            start = end
        self._apply(data[done:])

    def _apply_lines(self, data: bytes) -> None:
        """After the first line, these are text, styles and erasures within a line, and nothing else."""
        first, rest = data.split(b"\r\n", 1)
        self._apply(first + b"\r\n")
        if self._current.margins is None:
            skipped = rest.rsplit(b"\r\n", 2 * self._main.lines + 1)[0]
            for parameters in _STYLE.findall(skipped, max(0, skipped.rfind(b"\x1b[0m"))):
                self._current.restyle(parameters.decode())
            rest = rest[len(skipped) :]
        self._apply(rest)

    def _apply(self, data: bytes) -> None:
        for piece in _PIECE.findall(data):
            grid = self._current
            if piece[0] >= 0x20 and piece != b"\x7f":
                grid.draw(piece.decode(errors="replace"))
            elif piece in _WITHOUT_ARGUMENTS:
                getattr(grid, _WITHOUT_ARGUMENTS[piece])()
            elif control := _CONTROL_SEQUENCE.fullmatch(piece):
                self._on_control(*control.groups())
            elif piece[:2] in (b"\x1b(", b"\x1b)"):
                grid.define_charset("0" if piece.endswith(b"0") else "B", chr(piece[1]))
            elif piece == b"\x1bE":
                grid.carriage_return()
                grid.index()
            elif piece == b"\x1bc":
                self._main = self._current = Grid(grid.columns, grid.lines)

    def _on_control(self, marker: bytes, parameters: bytes, final: bytes) -> None:
        grid, values = self._current, numbers(parameters)
        first, second = (*values, 0)[:2]
        if final in b"hl":
            for number in values:
                self._on_mode(marker, number, is_on=final == b"h")
        elif marker:
            return
        elif final == b"m":
            grid.restyle(parameters.decode())
        elif final in _WITH_A_NUMBER:
            getattr(grid, _WITH_A_NUMBER[final])(first)
        elif final in b"Hf":
            grid.cursor_position(first, second)
        elif final == b"d":
            grid.cursor_position(first, grid.cursor.x + 1)
        elif final == b"J":
            grid.erase(grid.erase_screen, first)
        elif final == b"K" and first <= 2:
            grid.erase(grid.erase_in_line, first)
        elif final == b"X":
            grid.erase(grid.erase_characters, first)
        elif final in b"ST":
            grid.scroll(max(first, 1) * (1 if final == b"S" else -1))
        elif final in b"ML":
            grid.scroll(max(first, 1) * (1 if final == b"M" else -1), grid.cursor.y)
        elif final == b"r":
            grid.set_region(first, second)

    def _on_mode(self, marker: bytes, number: int, *, is_on: bool) -> None:
        grid = self._current
        if number in _MODES_THAT_DRAW[marker]:
            (grid.set_mode if is_on else grid.reset_mode)(number, private=bool(marker))
        elif marker and number in _ALTERNATE_SCREENS and is_on == (grid is self._main):
            self._switch_to(Grid(grid.columns, grid.lines) if is_on else self._main)

    def _switch_to(self, grid: Grid) -> None:
        """The two screens share their modes. The main one's cursor waits where it was."""
        grid.mode, grid.margins = self._current.mode, self._current.margins
        if grid is not self._main:
            grid.cursor.x, grid.cursor.y = self._main.cursor.x, self._main.cursor.y
            grid.cursor.attrs = self._main.cursor.attrs
        self._current = grid
