"""The frontend of a run in the background: its output goes to a log of bounded size."""

import contextlib
import os

from agent_run._sandbox.posix import wire
from agent_run._state.history.output_log import OutputLog
from agent_run._state.store import Store
from agent_run._supervisor.frontends.base import Frontend
from agent_run._supervisor.frontends.writer import line_of, write_all
from agent_run._supervisor.run_state import RunState


class OutputToLog(Frontend):
    """Both output streams go into one pipe, which is emptied into the run's log."""

    has_started = False  # from then on the caller is not there to be told anything

    def log_output(self, store: Store, stdin: int) -> None:
        self._store, (self._reader, writer) = store, os.pipe()
        self._log: OutputLog | None = None
        self.streams = (stdin, writer, writer)
        os.set_blocking(self._reader, False)

    def connect(self, run: RunState) -> None:
        super().connect(run)
        self._log = OutputLog(self._store.output_log(run.identity.id))
        run.reactor.watch(self._reader, lambda _: self._copy())

    def say(self, text: str) -> None:
        if self._log and self.has_started:
            self._log.write(line_of(text))
        else:
            super().say(text)

    def _copy(self) -> bool:
        assert self._log is not None
        with contextlib.suppress(BlockingIOError):
            self._log.write(os.read(self._reader, 1 << 16))
            return True
        return False

    def on_attempt_over(self) -> float | None:
        while self._copy():
            pass
        return None

    def close(self) -> None:
        if self._log and not self.has_started:
            self._log.discard()


class Detached(OutputToLog):
    def __init__(self, store: Store, announcement: int) -> None:
        """The run's id is written to `announcement` once its command has started."""
        self._announcement = announcement
        self.log_output(store, os.open(os.devnull, os.O_RDONLY))

    def on_queued(self) -> None:
        self.on_started()

    def on_started(self) -> None:
        if not self.has_started:
            self.has_started = True
            # Whoever captures the caller's output waits for every holder of it to let go.
            with wire.closing([os.open(os.devnull, os.O_RDWR)]) as (quiet,):
                for stream in (0, 1, 2):
                    os.dup2(quiet, stream)
            os.chdir("/")
            write_all(self._announcement, self.run.identity.id.encode())
            os.close(self._announcement)
