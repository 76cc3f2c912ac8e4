"""The frontend of a run in the background: its output goes to a log of bounded size."""

from __future__ import annotations

import contextlib
import os
from typing import TYPE_CHECKING

from agent_run._sandbox.posix import wire
from agent_run._state.history.output_log import OutputLog
from agent_run._state.store import Store
from agent_run._supervisor.frontends.base import Frontend
from agent_run._supervisor.run_state import RunState
from agent_run._supervisor.terminal.writer import line_of, write_all

if TYPE_CHECKING:
    from agent_run._supervisor.frontends.shared_terminal import SharedTerminal


class OutputToLog(Frontend):
    """Both output streams go into one pipe, which is emptied into the run's log.

    With --tty they go to a terminal that people can join, and from there into the log.
    """

    has_started = False  # from then on the caller is not there to be told anything
    _terminal: SharedTerminal | None = None
    _is_suspended = False

    def log_output(self, store: Store, stdin: int) -> None:
        self._store, (self._reader, writer) = store, os.pipe()
        self._log: OutputLog | None = None
        self.streams = (stdin, writer, writer)
        os.set_blocking(self._reader, False)

    def connect(self, run: RunState) -> None:
        super().connect(run)
        self._log = OutputLog(self._store.output_log(run.identity.id))
        run.reactor.watch(self._reader, lambda _: self._copy())
        if run.policy.tty:
            from agent_run._supervisor.frontends.shared_terminal import SharedTerminal

            self._terminal = SharedTerminal(run.registration.run, self._log)

    def say(self, text: str) -> None:
        if not (self._log and self.has_started):
            super().say(text)
            return
        self._write(line_of(text))
        if self._terminal and self.run.lifecycle.phase != "ended":  # those who have joined read the ending
            self._terminal.say(text)

    def alert(self, text: str) -> None:
        if self._terminal:
            self._write(line_of(text))
            self._terminal.alert(text)
            self.watch_approvals()
        else:
            self.say(text)

    def call_off_alert(self) -> None:
        if self._terminal:
            self._terminal.call_off_alert()

    def _write(self, data: bytes) -> None:
        assert self._log is not None
        if self._terminal:
            self._terminal.log(data)
        else:
            self._log.write(data)

    def _copy(self) -> bool:
        with contextlib.suppress(BlockingIOError):
            self._write(os.read(self._reader, 1 << 16))
            return True
        return False

    def terminal_spec(self) -> wire.TerminalSpec | None:
        return self._terminal.spec() if self._terminal else None

    def on_terminal(self, master: int) -> None:
        assert self._terminal is not None
        self._terminal.attach(master)

    def on_command_suspended(self, number: int) -> None:
        """There is no shell that could bring it back, so it goes on as soon as the run is not paused."""
        self._is_suspended = True
        self.on_state_changed()

    def on_state_changed(self) -> None:
        if self._terminal and self.run.lifecycle.phase == "ended":
            self._terminal.hang_up()
        elif self._terminal:
            self._terminal.show_pause(self.pause_notice(), is_leaving=self.run.lifecycle.cause is not None)
        if self._is_suspended and self.attempt and self.run.lifecycle.paused_at is None:
            self._is_suspended = False
            self.attempt.tell_init("foreground")

    def on_attempt_over(self) -> float | None:
        while self._copy():
            pass
        return self._terminal.detach() if self._terminal else None

    def close(self) -> None:
        if self._terminal:
            terminal, self._terminal = self._terminal, None
            terminal.close()
        if self._log and not self.has_started:
            self._log.discard()


class Detached(OutputToLog):
    def __init__(self, store: Store, announcement: int) -> None:
        """The run's id is written to `announcement` once its command has started."""
        self._announcement = announcement
        self.log_output(store, os.open(os.devnull, os.O_RDONLY))

    def caller_watches(self) -> tuple[int, ...]:
        """Until it has the id, nobody could find the run. A pipe that has lost its reader polls as ready."""
        return () if self.has_started else (self._announcement,)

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
