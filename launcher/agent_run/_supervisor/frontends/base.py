"""What stands between a run and whoever started it."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from agent_run._policy.lifecycle.model import Log
from agent_run._supervisor.frontends.messages import messages_for

if TYPE_CHECKING:
    from agent_run._policy.syscalls import Denial
    from agent_run._sandbox.posix.wire import TerminalSpec
    from agent_run._supervisor.supervisor import Supervisor


class Frontend:
    """The supervisor's calls. Most frontends need only a few."""

    streams: tuple[int, ...] = (0, 1, 2)
    is_sandbox = False  # the run has no command of its own, and takes them from the frontend
    is_watched = False  # someone reads this process's standard error for as long as the run lasts

    def umask(self) -> int:
        os.umask(mask := os.umask(0o077))
        return mask

    def on_logged(self, logs: list[Log]) -> None:
        for line in messages_for(logs):
            self.say(line)

    def on_state_changed(self) -> None:
        """The lifecycle has taken a step."""

    def say(self, text: str) -> None:
        """Pass on the launcher's own words, without ever blocking for long."""
        raise NotImplementedError

    def connect(self, supervisor: Supervisor) -> None:
        self.supervisor = supervisor

    def terminal_spec(self) -> TerminalSpec | None:
        return None

    def on_terminal(self, master: int) -> None:
        """The attempt's terminal exists. The descriptor is now the frontend's."""

    def on_queued(self) -> None:
        """It has to wait its turn."""

    def on_release(self) -> None:
        """The command is about to be executed."""

    def on_started(self) -> None:
        """It has been."""

    def on_command_suspended(self, number: int) -> None:
        """It was stopped by this signal."""

    def on_command_exit(self, number: int, status: int) -> None:
        """One of a sandbox's commands has exited."""

    def on_host_denied(self, denial: Denial) -> None:
        """The proxy has refused a connection. It cannot say which command asked."""

    def on_attempt_over(self) -> bool:
        """Returns whether a Ctrl-C was relayed to it."""
        return False

    def on_signal(self, number: int) -> None:
        """The supervisor got a job control or window signal."""

    def close(self) -> None:
        """The run has ended, and is in history. Deliver what is left of its output."""
