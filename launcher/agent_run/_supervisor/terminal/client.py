"""Joins this process's terminal to a background run's."""

import contextlib
import os
import signal
import socket
import termios
import time
import tty
from collections.abc import Iterator
from typing import Literal

from agent_run._sandbox.posix import wire
from agent_run._sandbox.posix.reactor import Reactor
from agent_run._sandbox.system.caller import short_path
from agent_run._supervisor.terminal import notices, protocol
from agent_run._supervisor.terminal.detach_keys import DetachKeys
from agent_run._supervisor.terminal.modes import Modes
from agent_run._supervisor.terminal.writer import write_all

# The person has left, the supervisor has hung up, or this signal came.
Ending = Literal["left", "closed"] | signal.Signals

_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGTSTP)


def join(path: str) -> Ending:
    """Raises OSError if nothing listens there. The terminal is as before when this returns."""
    while True:
        with socket.socket(socket.AF_UNIX) as connection:
            with short_path(path) as address:
                connection.connect(address)
            with _raw_mode(), _signal_pipe() as signals:
                ending = _Session(connection, signals).serve()
        if ending == signal.SIGTSTP:
            signal.raise_signal(signal.SIGTSTP)
        elif ending != signal.SIGCONT:  # after a stop, the screen may show anything
            return ending


@contextlib.contextmanager
def _raw_mode() -> Iterator[None]:
    termios.tcdrain(0)  # a job in the background stops here, and does not take its shell's modes for usual
    saved = termios.tcgetattr(0)
    tty.setraw(0, termios.TCSANOW)
    try:
        yield
    finally:
        with contextlib.suppress(termios.error):  # it has hung up
            termios.tcflush(0, termios.TCIFLUSH)  # reports that the program had asked for
            termios.tcsetattr(0, termios.TCSANOW, saved)


@contextlib.contextmanager
def _signal_pipe() -> Iterator[int]:
    with wire.closing(list(os.pipe())) as (reader, writer), contextlib.ExitStack() as cleanup:
        os.set_blocking(writer, False)
        cleanup.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer, warn_on_full_buffer=False))
        for number in (*_ENDING_SIGNALS, signal.SIGCONT, signal.SIGWINCH):
            cleanup.callback(signal.signal, number, signal.signal(number, lambda *_: None))
        yield reader


class _Session:
    """It follows the modes by itself, so that it can undo them even if the supervisor is dead or stuck."""

    def __init__(self, connection: socket.socket, signals: int) -> None:
        connection.setblocking(False)
        self._connection, self._signals = connection, signals
        self._reactor, self._modes, self._detach_keys = Reactor(), Modes(), DetachKeys()
        self._sender = protocol.Sender(self._reactor, connection.fileno())
        self._ending: Ending | None = None

    def serve(self) -> Ending:
        self._reactor.watch(self._signals, lambda _: self._on_signals())
        self._reactor.watch(0, lambda _: self._on_keys())
        self._reactor.watch(self._connection.fileno(), lambda _: self._on_output())
        self._send_size()
        try:
            while self._ending is None:
                self._reactor.turn()
        finally:
            self._sender.close()
            write_all(1, self._modes.undo() + b"\r\n\x1b[J")
        return self._ending

    def _end(self, ending: Ending) -> None:
        self._ending = self._ending or ending

    def _on_signals(self) -> None:
        for number in os.read(self._signals, 256):
            if number == signal.SIGWINCH:
                self._send_size()
            else:
                self._end(signal.Signals(number))

    def _send_size(self) -> None:
        size = protocol.ROWS_AND_COLUMNS.pack(*notices.size_of(1))
        self._sender.send(protocol.frame(protocol.SIZE, size))

    def _on_keys(self) -> None:
        if (typed := _read(0, 4096)) == b"":
            self._end(signal.SIGHUP)
        self._send_keys(self._detach_keys.feed(typed or b""))
        if self._detach_keys.were_typed:
            self._end("left")
        seconds = self._detach_keys.patience()
        self._reactor.call_at(seconds and time.monotonic() + seconds, self._send_held_keys)

    def _send_held_keys(self) -> None:
        self._send_keys(self._detach_keys.give_up())

    def _send_keys(self, keys: bytes) -> None:
        if keys:
            self._sender.send(protocol.frame(protocol.KEYS, keys))

    def _on_output(self) -> None:
        if data := _read(self._connection.fileno(), 1 << 14):
            write_all(1, data)
            self._modes.feed(data)
        elif data is not None:
            self._end("closed")


def _read(descriptor: int, size: int) -> bytes | None:
    """None if there is nothing yet, and empty if there never will be."""
    try:
        return os.read(descriptor, size)
    except BlockingIOError:
        return None
    except OSError:
        return b""
