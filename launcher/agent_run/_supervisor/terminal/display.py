"""Shows the output of a run in the foreground on its caller's terminal."""

from __future__ import annotations

import contextlib
import os
import termios
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from agent_run._supervisor.terminal import notices, sequences
from agent_run._supervisor.terminal.modes import Modes
from agent_run._supervisor.terminal.relay import Relay
from agent_run._supervisor.terminal.writer import write_all

if TYPE_CHECKING:
    from agent_run._supervisor.terminal.grid import Grid

_OUTPUT = 1
_RECORDED_BYTES = 256 << 10
_LAST_BYTES = 2048
_NUDGE_SECONDS = 0.2  # long enough for a program to see both sizes


class Display(Relay):
    """A model of the screen would slow all output down, so it makes one from a recording when needed."""

    def __init__(self, run_id: str, screen: int) -> None:
        self._screen = screen
        self._recording = bytearray()  # since the program last entered the alternate screen
        self._is_recording_whole = True
        self._put_aside: Modes | None = None  # the program's modes, while the caller's shell has the terminal
        self._pause: list[str] | None = None
        self._uncover = b""
        self.last_words = b""  # the end of the last attempt's output
        self.on_copy: Callable[[bytes], None] | None = None
        super().__init__(run_id)

    def on_output(self, data: bytes) -> None:
        was_alternate, begun = self.modes.is_on_alternate_screen, self.modes.unfinished
        if self.on_copy:
            self.on_copy(data)
        self.show(data)
        if self._put_aside:
            self._put_aside.feed(data)
        if self.modes.is_on_alternate_screen and not was_alternate:
            self._recording[:] = begun
            self._is_recording_whole = True
        self._recording += data
        if len(self._recording) > _RECORDED_BYTES:
            del self._recording[:-_RECORDED_BYTES]
            self._is_recording_whole = False

    def show(self, data: bytes) -> None:
        write_all(self._screen, data)
        self.modes.feed(data)

    def print_line(self, line: bytes) -> None:
        terminal = 2 if os.isatty(2) else self._screen  # a pause is shown even if messages go to a file
        with contextlib.suppress(termios.error):
            if not termios.tcgetattr(terminal)[_OUTPUT] & termios.OPOST:
                line = line.replace(b"\n", b"\r\n")
        write_all(terminal, line)

    def finish(self) -> None:
        self._remove_cover()
        super().finish()
        self._put_aside = None
        self.last_words = bytes(self._recording[-_LAST_BYTES:]) or self.last_words
        self._recording.clear()

    def on_resize(self) -> None:
        self.modes.on_resize()
        if self.is_covered and self._pause:
            self._remove_cover()
            self._cover(self._pause)

    def step_aside(self) -> None:
        """The caller's shell is about to get the terminal back, and needs it in its usual modes."""
        self._pause = None
        self._remove_cover()
        self.drain()
        write_all(self._screen, self.modes.undo())
        self._put_aside, self.modes = self._put_aside or self.modes, Modes()

    def come_back(self) -> None:
        if self._put_aside is None:
            return
        modes, self._put_aside = self._put_aside, None
        steps = [self.modes.undo(), modes.redo_screen()]
        if modes.is_on_alternate_screen:  # which is empty now
            grid = self._replay()
            steps += [grid.paint(range(grid.lines)), modes.redo_rest(), grid.place_cursor()]
        else:
            steps.append(modes.redo_rest())
        write_all(self._screen, b"".join([*steps, modes.unfinished]))
        self.modes = modes
        self._ask_for_redraw()

    def show_pause(self, lines: list[str] | None, *, may_cover: bool, is_leaving: bool) -> None:
        """`lines` is None once the pause is over. `is_leaving` says that the program is ending."""
        was_told_in_a_line = self._pause is not None and not self.is_covered
        self._pause = lines
        if self.is_covered:
            self._remove_cover()
            self._ask_for_redraw()
        if lines is None:
            if was_told_in_a_line and not is_leaving and not self.is_drawing():
                self.print_now("the run goes on")
            return
        self.drain()
        is_raw = self.master is not None and notices.is_raw(self.master)
        can_draw = os.environ.get("TERM") != "dumb"
        if may_cover and can_draw and (is_raw or self.modes.is_on_alternate_screen):
            self._cover(lines)
        else:
            for line in lines:
                self.print_now(line)

    def _cover(self, lines: list[str]) -> None:
        """Put the notice over the bottom rows, and work out how to take it away again.

        The main screen holds more than the program wrote, so it is left alone, and a copy is shown on the
        alternate one.
        """
        grid = self._replay()
        banner, rows = notices.banner([f"agent-run: {line}" for line in lines], grid.lines, grid.columns)
        if self.modes.is_on_alternate_screen:
            enter, picture, leave = sequences.SAVE_CURSOR, b"", sequences.RESTORE_CURSOR
        else:
            enter, leave = sequences.ENTER_ALTERNATE, sequences.LEAVE_ALTERNATE
            picture = grid.paint(range(grid.lines))
        absolute_positions = b"\x1b[?6l"  # restoring the cursor undoes this
        write_all(self._screen, self.modes.undo_in_place() + enter + absolute_positions + picture + banner)
        self._uncover = grid.paint(rows) + grid.place_cursor() + leave
        self.is_covered = True
        self.stop_listening()

    def _remove_cover(self) -> None:
        if self.is_covered:
            write_all(self._screen, self._uncover + self.modes.redo_in_place())
            self.is_covered = False
            self.listen()

    def _replay(self) -> Grid:
        from agent_run._supervisor.terminal.screen import Screen

        screen = Screen(*notices.size_of(self._screen))
        screen.feed(bytes(self._recording[: len(self._recording) - len(self.modes.unfinished)]))
        return screen.current

    def _ask_for_redraw(self) -> None:
        """For when the recording lacks its start. Many programs draw again only if the size has changed."""
        if self.modes.is_on_alternate_screen and not self._is_recording_whole:
            self._copy_size(less=1)
            self.loop.reactor.call_at(time.monotonic() + _NUDGE_SECONDS, self._copy_size)

    def _copy_size(self, less: int = 0) -> None:
        if self.master is not None:
            rows, columns = notices.size_of(self._screen)
            with contextlib.suppress(termios.error):
                termios.tcsetwinsize(self.master, (rows, columns - less))
