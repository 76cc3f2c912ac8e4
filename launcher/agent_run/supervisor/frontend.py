"""What stands between a run and whoever started it."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from agent_run.linux.wire import TerminalSpec
    from agent_run.supervisor.supervisor import Supervisor


class Frontend:
    """The supervisor's calls, in the order of an attempt. Most frontends need only a few."""

    streams: tuple[int, int, int] = (0, 1, 2)

    def say(self, text: str) -> None:
        """Pass on the launcher's own words, without ever blocking for long."""
        raise NotImplementedError

    def connect(self, supervisor: Supervisor) -> None:
        self.supervisor = supervisor

    def terminal_spec(self) -> TerminalSpec | None:
        return None

    def on_terminal(self, master: int) -> None:
        """The attempt's terminal exists. The descriptor is now the frontend's."""

    def on_release(self) -> None:
        """The command is about to be executed."""

    def on_started(self) -> None:
        """It has been."""

    def on_command_suspended(self, number: int) -> None:
        """It was stopped by this signal."""

    def on_attempt_over(self) -> bool:
        """Returns whether a Ctrl-C was relayed to it."""
        return False

    def on_signal(self, number: int) -> None:
        """The supervisor got a job control or window signal."""

    def close(self) -> None:
        """The run has ended, and is in history. Deliver what is left of its output."""
