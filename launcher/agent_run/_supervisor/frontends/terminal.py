"""Relays between the caller's terminal and the run's own. The run never holds the caller's."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import termios
import time
from typing import TYPE_CHECKING, Any

from agent_run._sandbox.posix import wire
from agent_run._sandbox.posix.reactor import Reactor
from agent_run._state.live.run import LiveRun
from agent_run._supervisor.terminal import keys as key_codes
from agent_run._supervisor.terminal import notices
from agent_run._supervisor.terminal.display import Display

if TYPE_CHECKING:
    from agent_run._supervisor.frontends.output_copy import OutputCopy

_INPUT, _OUTPUT, _LOCAL, _KEYS = 0, 1, 3, 6
_DISABLED = b"\0"
_SCREEN_SECONDS = 0.5  # how long the supervisor waits for a screen that may be stalled
_SIGNAL_KEYS = {termios.VINTR: signal.SIGINT, termios.VSUSP: signal.SIGTSTP}


class Terminal:
    def __init__(self, streams: list[int], reactor: Reactor, run: LiveRun, copy: OutputCopy | None) -> None:
        """`streams` are those of 0, 1 and 2 that are terminals."""
        self._streams, self._reactor, self._run = streams, reactor, run
        self._keyboard = streams[0]
        # In a pipeline others use the terminal too, so the run gets the keyboard only once it asks.
        self.is_interactive = streams[:2] == [0, 1]
        self.interrupted_at: float | None = None
        self.was_told_to_suspend = False
        self._saved: list[Any] | None = None
        self._master: int | None = None
        self._unsent = b""
        self._pause: list[str] | None = None
        self._display = Display(run.id, next((stream for stream in streams if stream), 0))
        self._copy = copy
        self._display.on_copy = copy.write if copy else None
        self._loop = self._display.loop

    @property
    def is_taken(self) -> bool:
        return self._saved is not None

    @property
    def last_words(self) -> bytes:
        return self._display.last_words

    def is_foreground(self) -> bool:
        try:
            return os.tcgetpgrp(self._keyboard) == os.getpgrp()
        except OSError:
            return True  # not our controlling terminal, so job control does not apply

    def spec(self) -> wire.TerminalSpec | None:
        try:
            attributes, size = termios.tcgetattr(self._keyboard), termios.tcgetwinsize(self._keyboard)
        except termios.error:
            return None  # hung up, so of no use to anyone
        if not self.is_interactive:
            attributes[_OUTPUT] &= ~termios.OPOST  # the caller's terminal goes on doing that
        if not self.is_foreground():
            # These are the settings of a shell that is editing its prompt.
            attributes[_LOCAL] |= termios.ICANON | termios.ECHO
            attributes[_INPUT] |= termios.ICRNL
        foreground = self.is_interactive and self.is_foreground()
        return {"streams": self._streams, "attributes": attributes, "size": size, "foreground": foreground}

    def attach(self, master: int) -> None:
        os.set_blocking(master, False)
        self._master, self.interrupted_at = master, None
        self._note_size()
        output = os.dup(master)
        self._loop.call(lambda: self._display.start(output))

    def detach(self) -> None:
        """The attempt is over. Its output is let through, if the screen takes it, before cooked mode."""
        self._loop.call(self._display.finish, wait=_SCREEN_SECONDS)
        self.give_back()
        if self._master is not None:
            os.close(self._master)
        self._master = None

    def close(self) -> None:
        self._loop.call(self._display.finish)
        self._loop.close()

    def say(self, text: str) -> None:
        self._loop.tell(lambda: self._display.say(text))

    def alert(self, text: str) -> None:
        self._loop.tell(lambda: self._display.alert(text))

    def call_off_alert(self) -> None:
        self._loop.call(self._display.call_off_alert)

    def show_pause(self, notice: str | None, *, is_leaving: bool) -> None:
        """`notice` is None while the run is not paused. `is_leaving` says that the program is ending."""
        lines = [notice] if notice else None
        if lines and self.is_taken:
            lines.append("Until then keys are ignored. Ctrl-C ends the run, and Ctrl-Z suspends it")
        if lines != self._pause:
            self._pause = lines
            is_ours = self.is_taken or (1 in self._streams and self.is_foreground())
            self._loop.call(lambda: self._display.show_pause(lines, may_cover=is_ours, is_leaving=is_leaving))

    def step_aside(self) -> None:
        """Leave the terminal fit for the caller's shell."""
        self._pause = None
        self._loop.call(self._display.step_aside, wait=4 * _SCREEN_SECONDS)
        self.give_back()

    def come_back(self) -> None:
        self._loop.call(self._display.come_back)

    def take(self) -> None:
        """Pass every key through unprocessed, for the run's own terminal to interpret."""
        if self._master is None:
            return
        with contextlib.suppress(termios.error):
            self._saved = self._saved or termios.tcgetattr(self._keyboard)
            raw: list[Any] = [*self._saved[:_KEYS], list(self._saved[_KEYS])]
            raw[_INPUT] &= ~(termios.ICRNL | termios.INLCR | termios.IGNCR | termios.IXON | termios.ISTRIP)
            raw[_LOCAL] &= ~(termios.ICANON | termios.ECHO | termios.ISIG | termios.IEXTEN)
            raw[_KEYS][termios.VMIN], raw[_KEYS][termios.VTIME] = 1, 0
            if self.is_interactive:
                raw[_OUTPUT] &= ~termios.OPOST
            self._unsent += self._lines_typed_ahead(self._saved)
            termios.tcsetattr(self._keyboard, termios.TCSANOW, raw)
            self._copy_size()
            self._send_keys(b"")

    def _lines_typed_ahead(self, attributes: list[Any]) -> bytes:
        """Read while still in line mode, since the switch would turn a waiting Ctrl-D into a NUL."""
        typed = b""
        is_line_mode = termios.tcgetattr(self._keyboard)[_LOCAL] & termios.ICANON
        with contextlib.suppress(OSError):
            while is_line_mode and len(typed) < 4096 and select.select([self._keyboard], [], [], 0)[0]:
                line = os.read(self._keyboard, 4096)
                typed += line if line.endswith(b"\n") else line + attributes[_KEYS][termios.VEOF]
        return typed

    def give_back(self) -> None:
        self._stop_reading()
        if self._saved is not None and self.is_foreground():
            with contextlib.suppress(termios.error):
                termios.tcsetattr(self._keyboard, termios.TCSANOW, self._saved)
        self._saved, self._unsent = None, b""

    def on_resize(self) -> None:
        self._loop.call(self._display.on_resize)
        self._copy_size()
        self._note_size()

    def _note_size(self) -> None:
        if self._copy and self.is_interactive:  # otherwise its newlines are logged as they are in a pipe
            self._copy.log.note_size(*notices.size_of(self._keyboard))

    def _copy_size(self) -> None:
        if self._master is not None:
            with contextlib.suppress(termios.error):
                termios.tcsetwinsize(self._master, termios.tcgetwinsize(self._keyboard))

    def _stop_reading(self) -> None:
        self._reactor.forget(self._keyboard)
        if self._master is not None:
            self._reactor.forget(self._master)

    def _on_keys(self, _: int) -> None:
        try:
            keys = os.read(self._keyboard, 4096)
        except BlockingIOError:
            return
        except OSError:
            keys = b""
        if not keys:
            self._stop_reading()
        elif self._pause and self._run.is_paused():
            self._on_keys_while_paused(keys)
        else:
            self._send_keys(keys)

    def _on_keys_while_paused(self, keys: bytes) -> None:
        """They are dropped: typed blind, they could answer whatever the program asks next."""
        assert self._saved is not None
        for index, number in _SIGNAL_KEYS.items():
            if (key := self._saved[_KEYS][index]) != _DISABLED and key in keys:
                signal.raise_signal(number)
        self._send_keys(key_codes.replies_in(keys))

    def _send_keys(self, keys: bytes) -> None:
        """Reads no more from the keyboard than the run takes."""
        assert self._master is not None and self._saved is not None
        self._stop_reading()
        interrupts = {self._saved[_KEYS][termios.VINTR], self._saved[_KEYS][termios.VQUIT]} - {_DISABLED}
        if key_codes.is_interrupt(keys, tuple(interrupts)):
            self.interrupted_at = time.monotonic()
        self.was_told_to_suspend |= self._saved[_KEYS][termios.VSUSP] in keys
        self._unsent += keys
        try:
            self._unsent = self._unsent[os.write(self._master, self._unsent) :]
        except BlockingIOError:
            pass
        except OSError:
            return
        if self._unsent:
            self._reactor.watch(self._master, lambda _: self._send_keys(b""), select.POLLOUT)
        else:
            self._reactor.watch(self._keyboard, self._on_keys)
