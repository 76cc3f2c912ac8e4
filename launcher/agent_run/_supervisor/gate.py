"""The supervisor's end of one command's process, from its fork until its last child has gone."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable, Sequence

from agent_run import errors
from agent_run._policy.grants import PLAIN
from agent_run._policy.lifecycle.model import Cause
from agent_run._policy.syscalls import Denial, explain_denial
from agent_run._sandbox.posix import wire
from agent_run._sandbox.posix.polling import is_readable
from agent_run._sandbox.posix.reactor import Reactor
from agent_run._state import slots
from agent_run._text import quoted

# A program chooses its own name, so it could otherwise fill the log.
MAX_EXPLAINED = 20
_MAX_REPORTS_AT_ONCE = 300  # more than the channel holds


def launch_failure(code: str, reason: str, exit_status: int = errors.LAUNCHER_FAILED) -> Cause:
    return Cause("crashed", code, slots.clip(reason), exit_status)


class Gate:
    """Only the launcher's code speaks on its channel, which no command inherits."""

    def __init__(self, reactor: Reactor, on_denial: Callable[[Denial], None]) -> None:
        self.is_ready = self.stays_behind = False
        self.failure: Cause | None = None
        self.errno: int | None = None
        self.denials: list[Denial] = []
        self.on_ready: Callable[[], object] = lambda: None
        self.on_started: Callable[[], object] = lambda: None
        self.on_done: Callable[[int, bool], object] = lambda status, is_as_new: None
        self._reactor, self._on_denial = reactor, on_denial
        self._spec: wire.CommandSpec | None = None
        # One for the process itself, and one on which init reports what it and its children are denied.
        (self._channel, for_process), (self._reports, for_init) = wire.channel_pair(), wire.channel_pair()
        self.other_ends = [for_process, for_init]
        reactor.watch(self._channel.fileno(), lambda _: self._read_message())
        reactor.watch(self._reports.fileno(), lambda _: self._read_denials())

    @property
    def is_closed(self) -> bool:
        return self._reports.fileno() < 0 and self._channel.fileno() < 0

    def forget_last_command(self) -> None:
        self.failure, self.errno, self.denials = None, None, []

    def release(self, spec: wire.CommandSpec, streams: Sequence[int]) -> None:
        self._spec = spec
        if self._channel.fileno() >= 0:
            self._channel.send_value(spec, streams)

    def read_remaining(self) -> None:
        """For when the process has exited."""
        while self._channel.fileno() >= 0 and is_readable(self._channel.fileno()):
            self._read_message()
        self._read_denials()

    def dismiss(self) -> None:
        """A process that waits for a command exits. What it has started goes on."""
        self._reactor.forget(self._channel.fileno())
        self._channel.close()

    def close(self) -> None:
        self.dismiss()
        self._close_reports()

    def _read_message(self) -> None:
        word, detail, _ = self._channel.receive()
        if word == "ready":
            self.is_ready, self.stays_behind = True, detail == "1"
            self.on_ready()
        elif word == "done":
            self._read_denials()
            status, is_as_new = map(int, detail.split())
            self.on_done(status, bool(is_as_new))
        elif word == "cannot":
            step, number = detail.split()
            self.errno = int(number)
            self.failure = _failure(step, self.errno, self._spec)
        elif word == "failed":
            self.failure = launch_failure("unenforceable", f"the command could not be confined ({detail})")
        else:
            self.dismiss()
            if self._spec is not None and self.failure is None:
                self.on_started()

    def _read_denials(self) -> None:
        for _ in range(_MAX_REPORTS_AT_ONCE):
            if self._reports.fileno() < 0 or not is_readable(self._reports.fileno()):
                return
            word, detail, _descriptors = self._reports.receive()
            if not word:
                self._close_reports()
                return
            syscall, first_argument, program = detail.split(" ", 2)
            denial = explain_denial(program, syscall, int(first_argument))
            if len(self.denials) < MAX_EXPLAINED and all(denial.kind != known.kind for known in self.denials):
                self.denials.append(denial)
                self._on_denial(denial)

    def _close_reports(self) -> None:
        self._reactor.forget(self._reports.fileno())
        self._reports.close()


def _failure(step: str, number: int, spec: wire.CommandSpec | None) -> Cause:
    problem = os.strerror(number)
    if spec is None:
        fix = "End some of the run's processes, or raise --pids and --memory"
        return launch_failure("launcher-failed", f"no process could be started: {problem}. {fix}")
    if step == "chdir":
        reason = f"the directory {quoted(spec['cwd'])} cannot be entered in the run: {problem}"
        return launch_failure("bad-directory", reason, errors.NOT_EXECUTABLE)
    program = spec["words"][0]
    if step != "exec":
        return launch_failure("file-error", f"{quoted(program)}: {problem}", 1)
    if number in (errno.ENOENT, errno.ENOTDIR):
        fix = "Check the spelling and PATH, or add: --grant read:DIRECTORY"
        if "/" not in program and ("=" in program or " " in program):
            fix = "It is not read by a shell: use --env NAME=VALUE, or sh -c '...'"
        elif program.lower().replace("-", "_") in PLAIN:
            fix = f"For the grant, write: --grant {program}"
        reason = f"{quoted(program)}, or the interpreter on its #! line, was not found in the run. {fix}"
        return launch_failure("not-found", reason, errors.NOT_FOUND)
    fixes = {errno.ENOEXEC: "Give it a #! line", errno.E2BIG: "Pass long text as input, or in a file"}
    fix = fixes.get(number, "Check that it is a program, and its mode")
    reason = f"{quoted(program)} cannot be executed: {problem}. {fix}"
    return launch_failure("not-executable", reason, errors.NOT_EXECUTABLE)
