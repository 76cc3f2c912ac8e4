"""Reads what a program writes to its terminal, and fits the launcher's messages in between."""

import os
import re
import time

from agent_run._supervisor.terminal import notices
from agent_run._supervisor.terminal.loop import Loop
from agent_run._supervisor.terminal.modes import Modes
from agent_run._supervisor.terminal.sequences import SEQUENCE
from agent_run._text import plural, printable
from agent_run.errors import describe

MAX_HELD = 50
_RECHECK_SECONDS = 0.1  # nothing announces that a terminal has left raw mode
_READS_TO_DRAIN = 64  # more than a terminal holds
_INVISIBLE = re.compile(SEQUENCE + rb"|[\x00-\x09\x0e-\x1f]")


class Relay:
    """A subclass says where the output goes. Every method runs in the thread of `loop`."""

    def __init__(self, run_id: str) -> None:
        self.run_id = run_id
        self.modes = Modes()
        self.master: int | None = None
        self.is_covered = False  # the notice of a pause is on the screen
        self.alarm: str | None = None  # what the window's title says
        self._held: list[str] = []
        self._left_out = 0
        self._last_output = b""
        self._has_faulted = False
        self.loop = Loop(self._on_fault)

    def on_output(self, data: bytes) -> None:
        """The program has written this."""
        self.show(data)

    def show(self, data: bytes) -> None:
        """Send it to the screen, and feed it to `modes`."""
        raise NotImplementedError

    def print_line(self, line: bytes) -> None:
        """One of the launcher's own. It holds plain newlines."""
        raise NotImplementedError

    def start(self, master: int) -> None:
        """An attempt begins. The descriptor is now the relay's."""
        self.master = master
        self.listen()

    def listen(self) -> None:
        if self.master is not None:
            self.loop.reactor.watch(self.master, lambda _: self._read())

    def stop_listening(self) -> None:
        if self.master is not None:
            self.loop.reactor.forget(self.master)

    def finish(self) -> None:
        """The attempt is over. A program that was killed had no chance to undo its modes."""
        if self.master is None:
            return
        self.drain()
        self.stop_listening()
        # A program that draws on the main screen may have its cursor in the middle of its picture.
        is_amid_drawing = self.is_drawing() and not self.modes.is_on_alternate_screen
        os.close(self.master)
        self.master = None
        undo = self.modes.undo()
        if undo and is_amid_drawing:
            undo += b"\r\n\x1b[J"
        if undo and (is_amid_drawing or self.modes.is_on_alternate_screen):
            self._last_output = b""
        self.show(undo)
        self.modes, self.alarm = Modes(), None
        self.print_held()

    def drain(self) -> None:
        for _ in range(_READS_TO_DRAIN):
            if self.is_covered or not self._read():
                return

    def _read(self) -> bool:
        if self.master is None:
            return False
        try:
            data = os.read(self.master, 1 << 16)
        except BlockingIOError:
            return False
        except OSError:
            data = b""
        if not data:
            self.stop_listening()
            return False
        self._last_output = (self._last_output + data)[-256:]
        self.on_output(data)
        self.print_held()
        return True

    def is_drawing(self) -> bool:
        return self.master is not None and notices.is_drawing(self.master, self.modes)

    def say(self, text: str) -> None:
        """Print it now, or else once the screen is free."""
        self.drain()
        if len(self._held) < MAX_HELD:
            self._held.append(text)
        else:
            self._left_out += 1
        self.print_held()

    def alert(self, text: str) -> None:
        """For a message that somebody waits on. If it has to be held, it gets attention in other ways."""
        self.say(text)
        if self._held:
            self.call_off_alert()
            self.alarm = text
            self._between_sequences(notices.alarm(text))

    def call_off_alert(self) -> None:
        if self.alarm:
            self.alarm = None
            self._between_sequences(notices.RESTORE_TITLE)

    def _between_sequences(self, data: bytes) -> None:
        """If the program is in the middle of a sequence, that is begun again afterwards."""
        unfinished = self.modes.unfinished
        self.show(b"\x18" * bool(unfinished) + data + unfinished)

    def print_held(self) -> None:
        if not self._held:
            return
        if self.is_covered or self.is_drawing() or self.modes.unfinished:
            self.loop.reactor.call_at(time.monotonic() + _RECHECK_SECONDS, self._recheck)
            return
        held, self._held = self._held, []
        if self._left_out:
            count, self._left_out = plural(self._left_out, "more message"), 0
            held.append(f"and {count}. See: agent-ctl events --run {self.run_id}")
        self.call_off_alert()
        for text in held:
            self.print_now(text)

    def _recheck(self) -> None:
        self.drain()
        self.print_held()

    def print_now(self, text: str) -> None:
        self.print_line(self.fresh_line() + f"agent-run: {printable(text)}\n".encode())

    def fresh_line(self) -> bytes:
        """A newline, if the program's last line is not finished."""
        visible, self._last_output = _INVISIBLE.sub(b"", self._last_output), b""
        return b"\n" if visible.rstrip(b"\r")[-1:] not in (b"", b"\n") else b""

    def _on_fault(self, error: Exception) -> None:
        if not self._has_faulted:
            self._has_faulted = True
            self._held.append(f"some output may not have been shown ({describe(error)})")
            self.loop.reactor.call_at(time.monotonic(), self._recheck)
