"""The frontend of a run in the background: its output goes to a log of bounded size."""

from __future__ import annotations

import contextlib
import os

from agent_run._sandbox.posix import wire
from agent_run._state.history.output_log import OutputLog
from agent_run._state.store import Store
from agent_run._supervisor.frontends.base import Frontend
from agent_run._supervisor.frontends.writer import line_of, write_all
from agent_run._supervisor.run_state import RunState


class LoggedOutput:
    """A pipe for both output streams, emptied into the run's log."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._log: OutputLog | None = None
        self._reader, self.writer = os.pipe()
        os.set_blocking(self._reader, False)

    def connect(self, run: RunState) -> None:
        self._log = OutputLog(self._store.output_log(run.identity.id))
        run.reactor.watch(self._reader, lambda _: self._copy())

    def note(self, text: str) -> None:
        assert self._log is not None
        self._log.write(line_of(text))

    def _copy(self) -> bool:
        assert self._log is not None
        with contextlib.suppress(BlockingIOError):
            self._log.write(os.read(self._reader, 1 << 16))
            return True
        return False

    def flush(self) -> None:
        while self._copy():
            pass

    def discard(self) -> None:
        if self._log:
            self._log.discard()


class Detached(Frontend):
    def __init__(self, store: Store, announcement: int) -> None:
        """The run's id is written to `announcement` once its command has started."""
        self._announcement: int | None = announcement
        self._output = LoggedOutput(store)
        self.streams = (os.open(os.devnull, os.O_RDONLY), self._output.writer, self._output.writer)

    def say(self, text: str) -> None:
        if self._announcement is None:
            self._output.note(text)
        else:
            write_all(2, line_of(text))

    def connect(self, run: RunState) -> None:
        super().connect(run)
        self._output.connect(run)

    def on_queued(self) -> None:
        self.on_started()

    def on_started(self) -> None:
        if self._announcement is not None:
            # Whoever captures the caller's output waits for every holder of it to let go.
            with wire.closing([os.open(os.devnull, os.O_RDWR)]) as (quiet,):
                for stream in (0, 1, 2):
                    os.dup2(quiet, stream)
            os.chdir("/")
            write_all(self._announcement, self.run.identity.id.encode())
            os.close(self._announcement)
            self._announcement = None

    def on_attempt_over(self) -> float | None:
        self._output.flush()
        return None

    def close(self) -> None:
        if self._announcement is not None:
            self._output.discard()
