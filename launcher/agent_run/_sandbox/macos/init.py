"""Init on macOS. It stays outside the profile, where no command can signal it, so that it can sweep.

Orphans go to launchd, so only a sweep can say that a run is empty.
"""

from __future__ import annotations

import os
import signal
import time

from agent_run._sandbox.macos.exits import watch_exit
from agent_run._sandbox.macos.self_check import UnverifiedProcess, files_behind
from agent_run._sandbox.macos.sweep import Sweep, command_marker
from agent_run._sandbox.posix import wire
from agent_run._sandbox.posix.init import Init, send_signal
from agent_run._sandbox.posix.starting import close_all_but, raise_file_limit
from agent_run._sandbox.posix.wire import Channel
from agent_run.errors import Unenforceable, describe

_RECHECK_SECONDS = 0.05
_KILL_TIMEOUT_SECONDS = 5.0


def main() -> None:
    """The supervisor's channel is standard input."""
    close_all_but()
    supervisor = Channel(os.dup(0))
    os.dup2(1, 0)
    spec, streams = supervisor.receive_value()
    if spec is None:
        os._exit(1)
    try:
        with wire.closing(streams):
            spec["confinement"]["stream_files"] = files_behind(streams)
            os.chdir(spec["cwd"])
        os.chdir("/")
        os.umask(spec["umask"])
        raise_file_limit()
        supervisor_exit = watch_exit(spec["confinement"]["supervisor"])
        if spec["is_persistent"]:
            _try_profile(spec)
        # A process can stay behind only if it may fork, and can know what its command has left running.
        init = SeatbeltInit(supervisor, spec | {"stays_behind": False})
    except Exception as error:
        is_kept_out = isinstance(error, PermissionError) and error.filename == spec["cwd"]
        supervisor.send("no-entry" if is_kept_out else f"failed {describe(error)}")
        os._exit(1)
    init.serve(supervisor_exit)
    os._exit(0)


def _try_profile(spec: wire.SandboxSpec) -> None:
    """A sandbox that could run no command must not open."""
    candidate = UnverifiedProcess(spec, 0, None)
    has_spoken, problem = candidate.hear()
    if has_spoken:
        send_signal(candidate.pid, signal.SIGKILL)
    status = os.waitpid(candidate.pid, 0)[1]
    problem = problem if has_spoken else candidate.last_words(status)
    candidate.close()
    if problem:
        raise Unenforceable(problem)


class _Starting:
    """A process that does not have its gate yet."""

    def __init__(self, candidate: UnverifiedProcess, gate: Channel, terminal: int | None) -> None:
        self.candidate, self.gate, self.has_spoken = candidate, gate, False
        self.terminal = None if terminal is None else os.dup(terminal)


class SeatbeltInit(Init):
    def __init__(self, supervisor: Channel, spec: wire.SandboxSpec) -> None:
        super().__init__(supervisor, spec)
        self._marker: str = spec["confinement"]["marker"]
        self._starting: dict[int, _Starting] = {}

    def obey(self, word: str, argument: str, descriptors: list[int]) -> None:
        if word.startswith("fork"):
            self.supervisor.send("taken")
        super().obey(word, argument, descriptors)

    def start(self, number: int, descriptors: list[int], terminal: int | None) -> int:
        """Seatbelt reports its denials only to the system log, so the channel for them is not kept."""
        gate = Channel(os.dup(descriptors[0]))
        try:
            candidate = UnverifiedProcess(self.spec, number, terminal)
        except OSError:
            gate.close()
            raise
        self._starting[number] = _Starting(candidate, gate, terminal)
        self.reactor.watch(candidate.channel.fileno(), lambda _: self._read_message(number))
        return candidate.pid

    def _read_message(self, number: int) -> None:
        starting = self._starting[number]
        candidate = starting.candidate
        if starting.has_spoken:  # and now it has hung up
            self._let_go(number)
            return
        starting.has_spoken, problem = candidate.hear()
        if not starting.has_spoken:
            self.reactor.forget(candidate.channel.fileno())  # its exit will say more
        elif problem:
            starting.gate.send(f"failed {problem}")
            send_signal(candidate.pid, signal.SIGKILL)
        else:
            if number == wire.MAIN:
                self._give_terminal(candidate.pid)
            candidate.admit(starting.gate.fileno(), starting.terminal)

    def _give_terminal(self, pid: int) -> None:
        if self.terminal is not None and self.spec["terminal"] and self.spec["terminal"]["foreground"]:
            try:
                os.tcsetpgrp(self.terminal, pid)
            except OSError:
                return  # the terminal was hung up, or the process killed

    def _let_go(self, number: int) -> None:
        starting = self._starting.pop(number)
        self.reactor.forget(starting.candidate.channel.fileno())
        starting.candidate.close()
        starting.gate.close()
        if starting.terminal is not None:
            os.close(starting.terminal)

    def report_exit(self, number: int, status: int, *, wait: bool = True) -> None:
        if starting := self._starting.get(number):
            was_ended = self._is_stopping or os.waitstatus_to_exitcode(status) == -signal.SIGKILL
            if not (starting.has_spoken or was_ended):
                starting.gate.send(f"failed {starting.candidate.last_words(status)}")
            self._let_go(number)
        super().report_exit(number, status, wait=wait)

    def signal_all(self, number: int) -> None:
        """Whoever pauses or unpauses a run sweeps it too. To do that again, later, could undo the next."""
        if number in (signal.SIGSTOP, signal.SIGCONT) and not self._is_stopping:
            return
        for starting in self._starting.values():
            send_signal(starting.candidate.pid, number)
        Sweep(self._marker).signal(number)

    def has_orphans(self) -> bool:
        self.reactor.call_at(time.monotonic() + _RECHECK_SECONDS, self._reap)
        return not Sweep(self._marker).is_empty()

    def kill_command(self, number: int) -> None:
        """If that fails the whole run ends, rather than have the command reported gone."""
        pids = [pid for pid, own in self.commands.items() if own == number]
        if not _kill(command_marker(self._marker, number), pids, _KILL_TIMEOUT_SECONDS):
            self.end()
            self._stop_serving()

    def end(self) -> None:
        while not _kill(self._marker, list(self.commands), _KILL_TIMEOUT_SECONDS):
            time.sleep(_RECHECK_SECONDS)
        while self.commands:
            pid, number = self.commands.popitem()
            self.report_exit(number, os.waitpid(pid, 0)[1], wait=False)


def _kill(marker: str, children: list[int], seconds: float) -> bool:
    """Stop, kill, and look again. A child may have yet to enter the profile, so it is killed by its pid."""
    sweep = Sweep(marker)
    try:
        try:
            sweep.hold()
        finally:
            for pid in children:
                send_signal(pid, signal.SIGKILL)
        return sweep.kill(time.monotonic() + seconds)
    except OSError:
        return False
