"""What stands between a run and whoever started it, and which events it mentions to them."""

from __future__ import annotations

import contextlib
import time
from typing import TYPE_CHECKING

from agent_run._policy.lifecycle.model import Log
from agent_run._policy.syscalls import Denial
from agent_run._supervisor.attempt import Attempt, CommandStreams
from agent_run._supervisor.preparation import Prepared
from agent_run._supervisor.run_state import RunState
from agent_run._supervisor.terminal.writer import line_of, write_all
from agent_run._text import duration
from agent_run.errors import Error

if TYPE_CHECKING:
    from agent_run._supervisor.frontends.output_copy import OutputCopy

_APPROVAL_RECHECK_SECONDS = 1.0


class Frontend(CommandStreams):
    """The supervisor's calls. Most frontends need only a few."""

    is_watched = False  # someone reads this process's standard error for as long as the run lasts
    attempt: Attempt | None = None  # the one that is under way
    prepared: Prepared | None = None  # the last attempt's
    copy: OutputCopy | None = None  # with --log

    def connect(self, run: RunState) -> None:
        self.run, run.alert = run, self.alert

    def copy_output(self) -> None:
        """For a frontend whose streams lead to the caller."""
        if self.run.identity.logged and not self.run.policy.detach:
            from agent_run._supervisor.frontends.output_copy import OutputCopy

            self.copy = OutputCopy(self.run.store.output_log(self.run.identity.id), self.streams)
            self.streams = self.copy.streams

    def say(self, text: str) -> None:
        """Pass on the launcher's own words, without ever blocking for long."""
        write_all(2, line_of(text))

    def alert(self, text: str) -> None:
        """Like `say`, for what the run is waiting on, and so must get a person's attention now."""
        self.say(text)

    def call_off_alert(self) -> None:
        """Nobody's attention is needed any more."""

    def on_logged(self, logs: list[Log]) -> None:
        logs = [log for log in logs if not self._is_expected(log)]
        for log in logs:
            if log.type == "approval-requested":
                self.alert(log.reason)
        for line in messages_for(logs):
            self.say(line)

    def _is_expected(self, log: Log) -> bool:
        if (log.type, log.code) != ("denied", "host") or not self.run.policy.expected_denials:
            return False
        from agent_run._policy.expected_denials import is_expected

        return is_expected(self.run.policy.expected_denials, log.fields.get("host"), log.fields.get("port"))

    def watch_approvals(self) -> None:
        """Calls the alert off once no effect and no host awaits an answer. Another process records that."""
        run, waiting = self.run, []
        with contextlib.suppress(Error):
            waiting = run.store.ledger.in_state("awaiting-approval")
        records = [run.registration.read(run.record)]
        with contextlib.suppress(Error):
            records += run.store.runs.descendants(records)
        is_asking = any(record.open_questions() for record in records)
        if is_asking or any(effect.run == run.identity.id for effect in waiting):
            run.reactor.call_at(time.monotonic() + _APPROVAL_RECHECK_SECONDS, self.watch_approvals)
        else:
            self.call_off_alert()

    def pause_notice(self) -> str | None:
        """None if the run is not paused, or if its caller's shell has already said so."""
        run = self.run
        if run.lifecycle.paused_at is None or run.lifecycle.cause:
            return None
        note = run.registration.read(run.record).pause
        if note is None or note.code == "job-control":
            return None
        return f"paused by {note.actor}. To go on: agent-ctl unpause {run.identity.id}"

    def caller_watches(self) -> tuple[int, ...]:
        """Descriptors that become readable once a caller that the run depends on has gone."""
        return ()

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
        if self.copy:
            self.copy.catch_up()
        return None

    def on_signal(self, number: int) -> None:
        """The supervisor got a job control or window signal."""

    def close(self) -> None:
        """The run has ended, and is in history. Deliver what is left of its output."""
        if self.copy:
            copy, self.copy = self.copy, None
            copy.close()


_SIGINT, _SIGPIPE = 2, 13
_AS_THEY_ARE = (
    "denied",
    "restart-scheduled",
    "gave-up",
    "protected-path-changed",
    "launch-refused",
    "queued",
    "effect-unknown",
    "breaker-opened",
    "budget-warning",
)


def messages_for(logs: list[Log]) -> list[str]:
    """A run that ends by itself, with a status of its own, needs no word from us."""
    is_retold = any(log.type in ("restart-scheduled", "gave-up") for log in logs)
    if logs and logs[-1].type == "ended":
        logs = [log for log in logs if log.type != "stop-requested"]
    return [line for log in logs if (line := _line(log, is_retold))]


def _line(log: Log, is_retold: bool) -> str | None:
    by = f" by {log.fields['actor']}" if log.fields.get("actor") else ""
    if log.type == "launch-refused" and log.code == "switch":
        return f"the master switch is off (set{by}: {log.reason}). See: agent-ctl status"
    if log.fields.get("repeat") or (log.type == "denied" and log.code in ("read", "write")):
        return None  # files are summed up at the end
    is_parked_effect = log.type == "parked" and "effect" in log.fields
    if log.type in _AS_THEY_ARE or is_parked_effect or (log.type, log.code) == ("on-stop", "failed"):
        return log.reason
    if log.type == "stop-requested" and log.fields["grace"]:
        return f"asked to stop{by} ({log.reason}). The kill follows in {duration(log.fields['grace'])}"
    if log.type == "crashed" and not is_retold and log.code != "exit":
        return None if log.fields["signal"] in (_SIGINT, _SIGPIPE) else log.reason
    if log.type != "ended" or log.code in ("interrupt", "wrapper-signal"):
        return None
    verb = {
        "user-killed": f"{'stopped' if log.fields.get('mode') == 'clean' else 'killed'}{by}",
        "toggle-killed": f"ended by the master switch (set{by or ' by a fault'})",
        "limit-exceeded": "ended",
        "revoked": f"ended{by}",
        "lost": "lost",
    }.get(log.fields["outcome"])
    return f"{verb}: {log.reason}" if verb else None
