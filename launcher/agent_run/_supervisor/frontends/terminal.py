"""Relays between the caller's terminal and the run's own. The run never holds the caller's."""

from __future__ import annotations

import contextlib
import os
import re
import select
import termios
import time
from typing import Any

from agent_run._sandbox.posix import wire
from agent_run._sandbox.posix.reactor import Reactor
from agent_run._supervisor.frontends.writer import Writer, write_all

_INPUT, _OUTPUT, _LOCAL, _KEYS = 0, 1, 3, 6
# Alternate screen, mouse and focus reports, bracketed paste, application cursor keys, and the cursor.
_MODE_SWITCH = rb"\x1b\[\?(1|25|47|100[0-6]|1047|1049|2004)([hl])"
# Ctrl-C and Ctrl-\ as a terminal sends them once a program has asked for kitty's or xterm's extended keys.
_ENCODED_CTRL_C = rb"\x1b\[((\d+:\d*:)?9[92](:\d*)*;(5|69|133|197)(:[12])?u|27;5;9[92]~)"
_DISABLED = b"\0"


class Terminal:
    def __init__(self, streams: list[int], reactor: Reactor) -> None:
        """`streams` are those of 0, 1 and 2 that are terminals."""
        self._streams, self._reactor = streams, reactor
        self._keyboard = streams[0]
        self._screen = next((stream for stream in streams if stream), 0)
        # In a pipeline others use the terminal too, so the run gets the keyboard only once it asks.
        self.is_interactive = streams[:2] == [0, 1]
        self.interrupted_at: float | None = None
        self.was_told_to_suspend = False
        self._saved: list[Any] | None = None
        self._master: int | None = None
        self._unsent = b""
        self._modes: dict[bytes, bytes] = {}
        self._writer = Writer()

    @property
    def is_taken(self) -> bool:
        return self._saved is not None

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
        output = os.dup(master)
        self._writer.submit(lambda: self._relay_output(output))

    def detach(self) -> None:
        """The attempt is over. Its output is let through, if the screen takes it, before cooked mode."""
        self._writer.wait(0.5)
        self.give_back()
        if self._master is not None:
            os.close(self._master)
        self._master = None

    def close(self) -> None:
        self._writer.wait()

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
            self.resize()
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

    def resize(self) -> None:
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
        if keys:
            self._send_keys(keys)
        else:
            self._stop_reading()

    def _send_keys(self, keys: bytes) -> None:
        """Reads no more from the keyboard than the run takes."""
        assert self._master is not None and self._saved is not None
        self._stop_reading()
        interrupts = {self._saved[_KEYS][termios.VINTR], self._saved[_KEYS][termios.VQUIT]} - {_DISABLED}
        if any(key in keys for key in interrupts) or re.search(_ENCODED_CTRL_C, keys):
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

    def _relay_output(self, master: int) -> None:
        while True:
            select.select([master], [], [])
            try:
                data = os.read(master, 1 << 16)
            except BlockingIOError:
                continue
            except OSError:
                break
            if not data:
                break
            write_all(self._screen, data)
            if b"\x1b[?" in data:
                self._modes.update(re.findall(_MODE_SWITCH, data))
        os.close(master)
        # A full-screen program that was killed had no chance to undo its modes.
        for mode, setting in self._modes.items():
            usual = b"h" if mode == b"25" else b"l"
            if setting != usual:
                write_all(self._screen, b"\x1b[?" + mode + usual)
        self._modes.clear()
