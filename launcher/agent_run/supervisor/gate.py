"""The supervisor's end of one command's process, from its fork until its last child has gone."""

from __future__ import annotations

import errno
import os
import select
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from agent_run import errors
from agent_run.control import slots
from agent_run.lifecycle.model import Cause
from agent_run.linux import process_table, processes, seccomp, wire
from agent_run.linux.polling import is_readable
from agent_run.policy.grants import PLAIN
from agent_run.policy.syscalls import Denial, explain_denial
from agent_run.supervisor.reactor import Reactor
from agent_run.text import quoted

if TYPE_CHECKING:
    from agent_run.linux.wire import CommandSpec

# A program chooses its own name, so it could otherwise fill the log.
MAX_EXPLAINED = 20


def launch_failure(code: str, reason: str, exit_status: int = errors.LAUNCHER_FAILED) -> Cause:
    return Cause("crashed", code, slots.clip(reason), exit_status)


class Gate:
    """Only the launcher's code speaks on its channel, which no command inherits."""

    def __init__(self, reactor: Reactor, syscall_names: dict[int, str], on_denial: Callable[[Denial], None]):
        self.is_ready = self.stays_behind = False
        self.failure: Cause | None = None
        self.errno: int | None = None
        self.denials: list[Denial] = []
        self.on_ready: Callable[[], object] = lambda: None
        self.on_started: Callable[[], object] = lambda: None
        self.on_done: Callable[[int, bool], object] = lambda status, is_as_new: None
        self._reactor, self._syscall_names, self._on_denial = reactor, syscall_names, on_denial
        self._spec: CommandSpec | None = None
        self._listener: int | None = None
        self._own: tuple[int, int] | None = None  # the pidfd and pid of a process that stays behind
        self._channel, self.other_end = wire.channel_pair()
        reactor.watch(self._channel.fileno(), lambda _: self._hear())

    @property
    def is_closed(self) -> bool:
        return self._listener is None and self._channel.fileno() < 0

    def forget_last_command(self) -> None:
        self.failure, self.errno, self.denials = None, None, []

    def release(self, spec: CommandSpec, streams: Sequence[int]) -> None:
        self._spec = spec
        if self._channel.fileno() >= 0:
            self._channel.send_value(spec, streams)

    def hear_the_rest(self) -> None:
        """For when the process has exited."""
        while self._channel.fileno() >= 0 and is_readable(self._channel.fileno()):
            self._hear()

    def dismiss(self) -> None:
        """A process that waits for a command exits. What it has started goes on."""
        self._reactor.forget(self._channel.fileno())
        self._channel.close()

    def close(self) -> None:
        self.dismiss()
        self._close_listener()

    def _hear(self) -> None:
        word, detail, descriptors = self._channel.receive()
        if word == "ready":
            if descriptors:
                self._listener = descriptors[0]
                self._reactor.watch(self._listener, self._answer_denial)
            self.stays_behind = len(descriptors) == 2
            if self.stays_behind:
                self._own = descriptors[1], processes.pid_of(descriptors[1])
            self.is_ready = True
            self.on_ready()
        elif word == "done":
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

    def _answer_denial(self, events: int) -> None:
        assert self._listener is not None
        if not events & select.POLLIN:
            self._close_listener()
        elif call := seccomp.receive(self._listener):
            call_id, thread, number, first_argument = call
            # While the pidfd is not readable that process lives, so no other can have its pid.
            is_ours = self._own is not None and thread == self._own[1] and not is_readable(self._own[0])
            try:
                if not is_ours and len(self.denials) < MAX_EXPLAINED:
                    self._explain(thread, self._syscall_names.get(number, str(number)), first_argument)
            finally:
                seccomp.answer(self._listener, call_id, allow=is_ours)

    def _explain(self, thread: int, syscall: str, first_argument: int) -> None:
        found = process_table.status(thread)
        denial = explain_denial(found.name if found else "a program", syscall, first_argument)
        if all(denial.kind != known.kind for known in self.denials):
            self.denials.append(denial)
            self._on_denial(denial)

    def _close_listener(self) -> None:
        if self._listener is not None:
            self._reactor.forget(self._listener)
            os.close(self._listener)
            self._listener = None
        if self._own is not None:
            os.close(self._own[0])
            self._own = None


def _failure(step: str, number: int, spec: CommandSpec | None) -> Cause:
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
