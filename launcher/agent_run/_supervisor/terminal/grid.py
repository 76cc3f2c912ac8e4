"""The cells of one screen. This is pyte's, with what today's programs use and pyte lacks."""

from collections.abc import Callable

import pyte
from pyte.screens import Char, Margins, StaticDefaultDict
from wcwidth import wcwidth

from agent_run._supervisor.terminal import styles
from agent_run._supervisor.terminal.sequences import PLAIN_STYLE, SAVE_CURSOR, move_to

_BLANK = Char(" ", "")
_LONGEST_CELL = 16  # a character and the marks that combine with it


class Grid(pyte.Screen):
    """A cell's whole style is kept in its `fg`.

    No short sequence may take a step for each cell of the screen, or a little output would take minutes.
    """

    _last_drawn = " "

    @property
    def default_char(self) -> Char:
        return _BLANK

    def reset(self) -> None:
        super().reset()
        self.cursor.attrs = _BLANK
        self.g1_charset = self.g0_charset

    def restyle(self, parameters: str) -> None:
        self.cursor.attrs = Char(" ", styles.changed(self.cursor.attrs.fg, parameters))

    def draw(self, data: str) -> None:
        self._last_drawn = data[-1]
        if pyte.modes.IRM in self.mode:
            self._insert(data)
            return
        if data.isascii():
            super().draw(data)
            return
        for character in data:
            width = wcwidth(character)
            if width == 0:
                self._combine(character)
            elif 0 < width <= self.columns:
                if width == 2 and self.cursor.x == self.columns - 1:
                    self.cursor.x += 1  # it does not fit, and so goes on the next line
                super().draw(character)

    def _insert(self, data: str) -> None:
        """pyte would shift the rest of the row once for each character."""
        if width := sum(max(0, wcwidth(character)) for character in data):
            self.insert_characters(width)
        self.mode.remove(pyte.modes.IRM)
        self.draw(data)
        self.mode.add(pyte.modes.IRM)

    def tab_back(self, count: int) -> None:
        stops = sorted(stop for stop in self.tabstops if stop < self.cursor.x)
        steps = count or 1
        self.cursor.x = stops[-steps] if steps <= len(stops) else 0

    def _combine(self, mark: str) -> None:
        line, column = self.buffer[self.cursor.y], self.cursor.x - 1
        if column > 0 and not line[column].data:  # the right half of a wide character
            column -= 1
        if column >= 0 and len(line[column].data) < _LONGEST_CELL:
            line[column] = line[column]._replace(data=line[column].data + mark)

    def repeat(self, count: int) -> None:
        self.draw(self._last_drawn * min(count or 1, self.columns))

    def erase(self, how: Callable[[int], None], argument: int) -> None:
        """Erased cells take only the background of the current style."""
        style = self.cursor.attrs
        self.cursor.attrs = Char(" ", styles.background(style.fg))
        how(argument)
        self.cursor.attrs = style

    def erase_screen(self, part: int) -> None:
        """pyte would leave out the cells that were never drawn, which matters if there is a background."""
        row = self.cursor.y
        rows = {0: range(row + 1, self.lines), 1: range(row), 2: range(self.lines)}.get(part, range(0))
        for erased in rows:
            self.buffer[erased] = StaticDefaultDict(self.cursor.attrs)
        if part in (0, 1):
            self.erase_in_line(part)

    def scroll(self, count: int, first: int | None = None) -> None:
        """Move the rows of the scroll region, from `first` on, up by `count`, or down if it is negative."""
        top, bottom = self.margins or Margins(0, self.lines - 1)
        if first is not None and not top <= first <= bottom:
            return
        rows = range(top if first is None else first, bottom + 1)
        moved = {row - count: self.buffer.pop(row) for row in rows if row in self.buffer}
        self.buffer.update({row: line for row, line in moved.items() if row in rows})

    def index(self) -> None:
        bottom = self.margins.bottom if self.margins else self.lines - 1
        if self.cursor.y == bottom:
            self.scroll(1)
        else:
            self.cursor.y = min(self.cursor.y + 1, self.lines - 1)

    def reverse_index(self) -> None:
        if self.cursor.y == (self.margins.top if self.margins else 0):
            self.scroll(-1)
        else:
            self.cursor.y = max(self.cursor.y - 1, 0)

    def set_region(self, top: int, bottom: int) -> None:
        region = Margins(max(top, 1) - 1, min(bottom or self.lines, self.lines) - 1)
        if region.top < region.bottom:
            self.margins = None if region == (0, self.lines - 1) else region
            self.cursor_position()

    def save_cursor(self) -> None:
        """A terminal has one saved cursor, where pyte has a stack."""
        self.savepoints.clear()
        super().save_cursor()

    def restore_cursor(self) -> None:
        if not self.savepoints:
            self.cursor_position()
            return
        region, self.margins = self.margins, None  # pyte would move the cursor into it
        super().restore_cursor()
        self.margins = region
        self.save_cursor()

    def fit(self, rows: int, columns: int) -> None:
        """Rows go from the bottom, and from the top only as far as it takes to keep the cursor's."""
        self.margins = None
        excess = max(0, self.cursor.y + 1 - rows)
        self.scroll(excess)
        self.cursor.y -= excess
        for row in range(rows, self.lines):
            self.buffer.pop(row, None)
        self.lines = rows
        self.resize(rows, columns)
        self.cursor.x = min(self.cursor.x, columns - 1)
        self.tabstops = set(range(8, columns, 8))

    def paint(self, rows: range) -> bytes:
        """Draws these rows on a real terminal."""
        return b"".join(move_to(row) + b"\x1b[0m\x1b[2K" + self._text_of(row) for row in rows) + PLAIN_STYLE

    def _text_of(self, row: int) -> bytes:
        cells = [self.buffer[row][column] for column in range(self.columns)]
        while cells and cells[-1] == _BLANK:
            cells.pop()
        pieces, style, is_covered = [], "", False
        for column, cell in enumerate(cells):
            if is_covered and not cell.data:
                is_covered = False
                continue
            if cell.fg != style:
                style = cell.fg
                pieces.append(styles.select(style))
            text = cell.data or " "
            is_covered = wcwidth(text[0]) == 2
            if is_covered and (column + 1 == self.columns or self.buffer[row][column + 1].data):
                text, is_covered = " ", False  # its right half was overwritten
            pieces.append(text.encode())
        return b"".join(pieces)

    def place_cursor(self) -> bytes:
        """Gives a real terminal's cursor the position and style of this one."""
        return move_to(*self.position()) + styles.select(self.cursor.attrs.fg)

    def place_saved_cursor(self) -> bytes:
        cursors = (saved.cursor for saved in self.savepoints)
        return b"".join(move_to(one.y, one.x) + styles.select(one.attrs.fg) + SAVE_CURSOR for one in cursors)

    def position(self) -> tuple[int, int]:
        """The cursor's row and column, as a program would address them."""
        is_relative = pyte.modes.DECOM in self.mode
        top = self.margins.top if self.margins and is_relative else 0
        return max(0, self.cursor.y - top), min(self.cursor.x, self.columns - 1)
