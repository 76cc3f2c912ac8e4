"""Writes that may block for ever happen in a thread: a stalled reader must not hold up a timeout."""

from __future__ import annotations

import os
import select
import signal
from collections.abc import Callable
from typing import TYPE_CHECKING

from agent_run._text import printable

if TYPE_CHECKING:
    from threading import Thread

_MESSAGE_SECONDS = 0.1


def line_of(text: str) -> bytes:
    return f"agent-run: {printable(text)}\n".encode()


def write_all(descriptor: int, data: bytes) -> bool:
    """False if the reader has gone."""
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:
            select.select([], [descriptor], [])
        except OSError:
            return False
    return True


def start_thread(target: Callable[..., object], *arguments: object) -> Thread:
    """A daemon that leaves every signal to the main thread."""
    import threading

    thread = threading.Thread(target=target, args=arguments, daemon=True)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # which the thread inherits
    try:
        thread.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return thread


class Writer:
    """Does its jobs in order."""

    def __init__(self) -> None:
        self._last: Thread | None = None

    def submit(self, job: Callable[[], object]) -> None:
        """Waits a moment for it to be done, unless an earlier job is still stuck."""
        is_stuck = self._last is not None and self._last.is_alive()

        def work(before: Thread | None) -> None:
            if before:
                before.join()
            job()

        self._last = start_thread(work, self._last)
        self._last.join(0.0 if is_stuck else _MESSAGE_SECONDS)

    def wait(self) -> None:
        if self._last:
            self._last.join()
