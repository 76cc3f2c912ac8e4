"""The frontend of a run in the background: its output goes to a log of bounded size."""

from __future__ import annotations

import contextlib
import os
from typing import TYPE_CHECKING

from agent_run.control.state_directory import StateDirectory
from agent_run.history.output_log import OutputLog
from agent_run.supervisor.frontend import Frontend
from agent_run.supervisor.writer import write_all
from agent_run.text import printable

if TYPE_CHECKING:
    from agent_run.supervisor.supervisor import Supervisor


class Detached(Frontend):
    def __init__(self, state: StateDirectory, announcement: int) -> None:
        """The run's id is written to `announcement` once its command has started."""
        self._state = state
        self._announcement: int | None = announcement
        self._log: OutputLog | None = None
        self._output, writer = os.pipe()
        os.set_blocking(self._output, False)
        self.streams = (os.open(os.devnull, os.O_RDONLY), writer, writer)

    def say(self, text: str) -> None:
        line = f"agent-run: {printable(text)}\n".encode()
        if self._announcement is None and self._log:
            self._log.write(line)
        else:
            write_all(2, line)

    def connect(self, supervisor: Supervisor) -> None:
        super().connect(supervisor)
        self._log = OutputLog(self._state.output_log(supervisor.identity.id))
        supervisor.reactor.watch(self._output, lambda _: self._copy_output())

    def _copy_output(self) -> bool:
        assert self._log is not None
        with contextlib.suppress(BlockingIOError):
            self._log.write(os.read(self._output, 1 << 16))
            return True
        return False

    def on_started(self) -> None:
        if self._announcement is not None:
            # Whoever captures the caller's output waits for every holder of it to let go.
            quiet = os.open(os.devnull, os.O_RDWR)
            for stream in (0, 1, 2):
                os.dup2(quiet, stream)
            os.close(quiet)
            os.chdir("/")
            write_all(self._announcement, self.supervisor.identity.id.encode())
            os.close(self._announcement)
            self._announcement = None

    def on_attempt_over(self) -> bool:
        while self._copy_output():
            pass
        return False

    def close(self) -> None:
        if self._announcement is not None and self._log:
            self._log.discard()
