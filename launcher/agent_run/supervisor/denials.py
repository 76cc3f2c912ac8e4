"""Answers the system calls that seccomp hands over, and explains each kind once."""

from __future__ import annotations

from collections.abc import Callable

from agent_run.lifecycle.model import Log
from agent_run.linux import processes, seccomp
from agent_run.policy.syscalls import explain_denial

# A program chooses its own name, so it could otherwise fill the log.
MAX_EXPLAINED = 20


class Denials:
    def __init__(self, log: Callable[[Log], None]) -> None:
        self._log = log
        self._explained: set[tuple[str, str]] = set()

    def answer(self, listener: int, syscall_names: dict[int, str]) -> None:
        if (call := seccomp.receive(listener)) is None:
            return
        call_id, thread, number, first_argument = call
        try:
            if len(self._explained) < MAX_EXPLAINED:
                self._explain(thread, syscall_names.get(number, str(number)), first_argument)
        finally:
            seccomp.deny(listener, call_id)

    def _explain(self, thread: int, syscall: str, first_argument: int) -> None:
        found = processes.status(thread)
        program = found.name if found else "a program"
        denial = explain_denial(program, syscall, first_argument)
        if (program, denial.code) not in self._explained:
            self._explained.add((program, denial.code))
            fields = {"program": program, "syscall": syscall, "grant": denial.grant}
            self._log(Log("denied", denial.code, denial.reason, fields))
