"""A poll loop in a thread of its own, since a stalled screen or a slow model must not hold up a timeout."""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable

from agent_run._sandbox.posix.reactor import Reactor
from agent_run._supervisor.terminal.writer import start_thread

_MESSAGE_SECONDS = 0.1


class Loop:
    """Only its own thread may touch the reactor. The supervisor's thread hands it jobs, done in order."""

    def __init__(self, on_fault: Callable[[Exception], object]) -> None:
        self.reactor = Reactor()
        self._on_fault = on_fault
        self._jobs: deque[Callable[[], object]] = deque()
        self._reader, self._writer = os.pipe()
        os.set_blocking(self._writer, False)
        self.reactor.watch(self._reader, lambda _: self._do_jobs())
        self._is_over = False
        self._last_message: threading.Event | None = None
        self._thread = start_thread(self._serve)

    def call(self, job: Callable[[], object], *, wait: float = 0.0) -> threading.Event:
        """Waits at most `wait` seconds for the job to be done. The event is set when it is."""
        is_done = threading.Event()
        self._jobs.extend((job, is_done.set))
        with contextlib.suppress(BlockingIOError):
            os.write(self._writer, b"!")
        is_done.wait(wait)
        return is_done

    def tell(self, job: Callable[[], object]) -> None:
        """For a message, which should be out before what follows it. A run can cause many, so only the first
        waits for a thread that is stuck.
        """
        is_stuck = self._last_message is not None and not self._last_message.is_set()
        self._last_message = self.call(job, wait=0.0 if is_stuck else _MESSAGE_SECONDS)

    def close(self) -> None:
        """Returns once every job is done."""
        self.call(self._end)
        self._thread.join()
        os.close(self._reader)
        os.close(self._writer)

    def _end(self) -> None:
        self._is_over = True

    def _serve(self) -> None:
        while not self._is_over:
            self._attempt(self.reactor.turn)

    def _do_jobs(self) -> None:
        os.read(self._reader, 4096)
        while self._jobs:
            self._attempt(self._jobs.popleft())

    def _attempt(self, job: Callable[[], object]) -> None:
        """Were the thread to end, the program would wait for ever on its output."""
        try:
            job()
        except Exception as error:
            self._on_fault(error)
