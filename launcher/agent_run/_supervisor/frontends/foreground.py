"""The frontend of a run in the foreground: streams pass through, and job control works as outside."""

from __future__ import annotations

import os
import signal
import time
from typing import TYPE_CHECKING

from agent_run._policy.lifecycle.model import Log
from agent_run._sandbox.host.account import actor
from agent_run._sandbox.posix import wire
from agent_run._supervisor.frontends.base import Frontend
from agent_run._supervisor.run_state import RunState
from agent_run._supervisor.terminal.writer import Writer, line_of, write_all

if TYPE_CHECKING:
    from agent_run._supervisor.frontends.denied_hosts import DeniedHosts
    from agent_run._supervisor.frontends.terminal import Terminal

_SIGNS_OF_A_DENIAL = (
    b"no such file", b"permission denied", b"read-only file system", b"enoent", b"eacces", b"erofs",
    b"can't cd", b"directory nonexistent",
)  # fmt: skip
_POINTER = "if the sandbox kept it from a file, run it again with --trace to see which"
_TMP_POINTER = "this run could not use /tmp. If that is why it failed, add: --private-tmp"
_RECHECK_SECONDS = 0.2
_WANTS_THE_TERMINAL = (signal.SIGTTIN, signal.SIGTTOU)


class Foreground(Frontend):
    is_watched = True

    def __init__(self) -> None:
        self._terminal: Terminal | None = None
        self._writer = Writer()
        self._can_suspend = True
        self._is_resume_owed = False
        self._has_asked_for_terminal = False
        self._denied_hosts: DeniedHosts | None = None

    def say(self, text: str) -> None:
        if self._terminal and os.isatty(2):
            self._terminal.say(text)
        else:
            self._writer.submit(lambda: write_all(2, line_of(text)))

    def on_logged(self, logs: list[Log]) -> None:
        super().on_logged(logs)
        for log in logs:
            if (log.type, log.code) == ("denied", "host") and not self._is_expected(log):
                from agent_run._supervisor.frontends.denied_hosts import DeniedHosts

                self._denied_hosts = self._denied_hosts or DeniedHosts()
                self._denied_hosts.note(log)
            elif log.type == "ended" and self._denied_hosts:
                for line in self._denied_hosts.summary(self.run.policy, self.run.identity.id):
                    self.say(line)
            elif log.type == "ended" and self._could_a_tmp_help():
                self.say(_TMP_POINTER)
            elif log.type == "ended" and self._could_a_trace_help():
                self.say(_POINTER)

    def _could_a_tmp_help(self) -> bool:
        """Without a terminal we see none of its output, and have only its command to go by."""
        run, cause = self.run, self.run.lifecycle.cause
        if not (cause and cause.code == "exit" and cause.exit_status):
            return False
        from agent_run._policy.denial_advice import names_tmp, trees_beside_closed_tmp

        granted = trees_beside_closed_tmp(run.policy, can_serve=run.launch.backend.planner.can_serve_tmp)
        last_words = self._terminal.last_words.decode(errors="replace") if self._terminal else ""
        return granted is not None and names_tmp(" ".join([*run.policy.command, last_words]), granted)

    def _could_a_trace_help(self) -> bool:
        """Only a person at a terminal is told, and only if the command's last words suggest a denied file."""
        run, cause = self.run, self.run.lifecycle.cause
        if not (self._terminal and os.isatty(2) and cause and cause.code == "exit" and cause.exit_status):
            return False
        if run.policy.trace or run.denials or not run.launch.backend.can_trace:
            return False
        return any(sign in self._terminal.last_words.lower() for sign in _SIGNS_OF_A_DENIAL)

    def alert(self, text: str) -> None:
        if self._terminal and os.isatty(2):
            self._terminal.alert(text)
            self.watch_approvals()
        else:
            self.say(text)

    def call_off_alert(self) -> None:
        if self._terminal:
            self._terminal.call_off_alert()

    def on_state_changed(self) -> None:
        if self._terminal:
            self._terminal.show_pause(self.pause_notice(), is_leaving=self.run.lifecycle.cause is not None)
        if self._is_resume_owed and self.run.lifecycle.paused_at is None:
            self._resume()

    def connect(self, run: RunState) -> None:
        super().connect(run)
        self.copy_output()
        if streams := [stream for stream in self.streams if os.isatty(stream)]:
            from agent_run._supervisor.frontends.terminal import Terminal

            self._terminal = Terminal(streams, run.reactor, run.registration.run, self.copy)

    def terminal_spec(self) -> wire.TerminalSpec | None:
        return self._terminal.spec() if self._terminal else None

    def on_terminal(self, master: int) -> None:
        assert self._terminal is not None
        self._terminal.attach(master)
        self._has_asked_for_terminal = False

    def on_release(self) -> None:
        if self._terminal and self._terminal.is_interactive and self._terminal.is_foreground():
            self._terminal.take()

    def on_attempt_over(self) -> float | None:
        super().on_attempt_over()
        if self._terminal is None:
            return None
        self._terminal.detach()
        return self._terminal.interrupted_at

    def close(self) -> None:
        if self._terminal:
            terminal, self._terminal = self._terminal, None
            terminal.give_back()
            terminal.close()
        super().close()
        self._writer.wait()

    def on_signal(self, number: int) -> None:
        if number == signal.SIGTSTP:
            self._suspend(number)
            self._resume()
        elif number == signal.SIGCONT:
            self._resume()
        elif self._terminal:
            self._terminal.on_resize()

    def on_command_suspended(self, number: int) -> None:
        terminal, attempt = self._terminal, self.attempt
        if terminal is None or attempt is None:
            return
        # A command can stop itself, and wake itself again unless it is frozen. It must not thereby put
        # to sleep the supervisor that enforces its timeout.
        is_safe = attempt.tree.cgroup_path or self.run.lifecycle.rules.timeout is None
        if number not in _WANTS_THE_TERMINAL:
            if is_safe or terminal.was_told_to_suspend:
                self._suspend(signal.SIGTSTP)
            terminal.was_told_to_suspend = False
        else:
            self._has_asked_for_terminal = True
            if not terminal.is_foreground() and not (is_safe and self._suspend(number)):
                self._wait_for_terminal()
                return
        self._resume()

    def _wait_for_terminal(self) -> None:
        """A shell tells a job that it is in the foreground again only if that job had stopped."""
        if self._terminal and self._terminal.is_foreground():
            self._resume()
        else:
            self.run.reactor.call_at(time.monotonic() + _RECHECK_SECONDS, self._wait_for_terminal)

    def _suspend(self, number: int) -> bool:
        """Stop as a job would, with the run paused, as nobody will watch its limits. False if we cannot."""
        from agent_run._state.actions import pausing

        run = self.run
        if not self._can_suspend or run.lifecycle.cause:
            return False
        if self._terminal:
            self._terminal.step_aside()
        pausing.pause(run.store, run.registration.run, actor(), "job-control")
        run.refresh()
        self._can_suspend = _stop_ourselves(number)
        run.refresh()  # tells the proxy of hosts that were allowed meanwhile, which unpause waits for
        pausing.unpause(run.store, run.registration.run, actor(), "job-control")
        run.refresh()
        return self._can_suspend

    def _resume(self) -> None:
        terminal, attempt, lifecycle = self._terminal, self.attempt, self.run.lifecycle
        if terminal is None or attempt is None or not lifecycle.released:
            return
        is_ours = terminal.is_foreground() and (terminal.is_interactive or self._has_asked_for_terminal)
        if is_ours:
            terminal.take()
        else:
            terminal.give_back()
        if terminal.is_foreground():
            terminal.come_back()
        terminal.show_pause(self.pause_notice(), is_leaving=lifecycle.cause is not None)
        # Without a cgroup, init would continue the command, and so undo an operator's pause.
        self._is_resume_owed = lifecycle.paused_at is not None and attempt.tree.cgroup_path is None
        if not self._is_resume_owed:
            attempt.tell_init("foreground" if is_ours else "background")


def _stop_ourselves(number: int) -> bool:
    """Returns when continued. The kernel ignores the request if no shell controls our job."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCONT])
    handler = signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
    signal.signal(number, handler)
    if was_continued := signal.SIGCONT in signal.sigpending():
        signal.sigwait([signal.SIGCONT])
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return was_continued
