"""What stands between a run and whoever started it."""

from __future__ import annotations

from agent_run._policy.lifecycle.model import Log
from agent_run._policy.syscalls import Denial
from agent_run._supervisor.attempt import Attempt, CommandStreams
from agent_run._supervisor.frontends.messages import messages_for
from agent_run._supervisor.preparation import Prepared
from agent_run._supervisor.run_state import RunState


class Frontend(CommandStreams):
    """The supervisor's calls. Most frontends need only a few."""

    is_watched = False  # someone reads this process's standard error for as long as the run lasts
    attempt: Attempt | None = None  # the one that is under way
    prepared: Prepared | None = None  # the last attempt's

    def connect(self, run: RunState) -> None:
        self.run = run

    def say(self, text: str) -> None:
        """Pass on the launcher's own words, without ever blocking for long."""
        raise NotImplementedError

    def on_logged(self, logs: list[Log]) -> None:
        for line in messages_for(logs):
            self.say(line)

    def on_state_changed(self) -> None:
        """The lifecycle has taken a step."""

    def on_queued(self) -> None:
        """The run has to wait its turn."""

    def on_command_exit(self, number: int, status: int) -> None:
        """One of a sandbox's commands has exited."""

    def on_host_denied(self, denial: Denial) -> None:
        """The proxy has refused a connection. It cannot say which command asked."""

    def on_attempt_over(self) -> float | None:
        """Returns when the last Ctrl-C was passed on to it, if any was."""
        return None

    def on_signal(self, number: int) -> None:
        """The supervisor got a job control or window signal."""

    def close(self) -> None:
        """The run has ended, and is in history. Deliver what is left of its output."""
