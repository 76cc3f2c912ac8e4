"""The supervisor's end of one command's process, from its fork until its last child has gone."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence

from agent_run._policy.lifecycle.model import Cause
from agent_run._policy.syscalls import Denial, explain_denial
from agent_run._sandbox.posix import wire
from agent_run._sandbox.posix.polling import is_readable
from agent_run._sandbox.posix.reactor import Reactor
from agent_run._supervisor import messages
from agent_run._supervisor.launch_failures import command_failure, launch_failure

# A program chooses its own name, so it could otherwise fill the log.
MAX_EXPLAINED = 20
_MAX_REPORTS_AT_ONCE = 300  # more than the channel holds


class Gate:
    """Only the launcher's code speaks on its channel, which no command inherits."""

    def __init__(self, reactor: Reactor, on_denial: Callable[[Denial], None], *, has_proxy: bool) -> None:
        self.is_ready = self.stays_behind = False
        self.failure: Cause | None = None
        self.errno: int | None = None
        self.terminal: int | None = None  # the master, if the process has a terminal of its own
        self.denials: list[Denial] = []
        self.on_ready: Callable[[], object] = lambda: None
        self.on_release: Callable[[wire.CommandSpec], object] = lambda spec: None
        self.on_started: Callable[[], object] = lambda: None
        self.on_done: Callable[[int, bool], object] = lambda status, is_as_new: None
        self._reactor, self._on_denial, self._has_proxy = reactor, on_denial, has_proxy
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
        self.on_release(spec)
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
        self.close_terminal()

    def close_terminal(self) -> None:
        if self.terminal is not None:
            os.close(self.terminal)
        self.terminal = None

    def _read_message(self) -> None:
        word, detail, descriptors = messages.receive(self._channel)
        if word == "ready":
            self.is_ready, self.stays_behind = True, detail == "1"
            self.on_ready()
        elif word == "terminal":
            self.terminal = descriptors[0]
        elif word == "started":
            self.on_started()
        elif word == "done":
            self._read_denials()
            status, is_as_new = map(int, detail.split())
            self.on_done(status, bool(is_as_new))
        elif word == "cannot":
            step, number = detail.split()
            self.errno = int(number)
            self.failure = command_failure(step, self.errno, self._spec)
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
            word, detail, _descriptors = messages.receive(self._reports)
            if not word:
                self._close_reports()
                return
            if word != "denied":
                continue
            syscall, first_argument, program = detail.split(" ", 2)
            denial = explain_denial(program, syscall, int(first_argument), has_proxy=self._has_proxy)
            if len(self.denials) < MAX_EXPLAINED and all(denial.kind != known.kind for known in self.denials):
                self.denials.append(denial)
                self._on_denial(denial)

    def _close_reports(self) -> None:
        self._reactor.forget(self._reports.fileno())
        self._reports.close()
