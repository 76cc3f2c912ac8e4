"""The frontend of a sandbox: one run that takes commands over a socket in the state directory."""

import contextlib
import itertools
import resource
import time
from typing import TYPE_CHECKING

from agent_run._policy.lifecycle.model import Cause, Stop
from agent_run._policy.policy import Policy
from agent_run._policy.syscalls import Denial
from agent_run._policy.values import parse_duration
from agent_run._sandbox.posix import wire
from agent_run._sandbox.posix.polling import is_readable
from agent_run._sandbox.posix.starting import open_descriptors
from agent_run._sandbox.system.caller import short_path, watch_caller
from agent_run._supervisor.gate import MAX_EXPLAINED
from agent_run._supervisor.run_state import RunState
from agent_run._supervisor.worker.background import BackgroundCommand, drain, open_pipes
from agent_run._supervisor.worker.commands import Command, Process
from agent_run._supervisor.worker.frontends import Caller, Reply, RunForCaller, closed_reply, refusal_reply
from agent_run._supervisor.worker.leftovers import Sweep
from agent_run._text import duration
from agent_run.errors import LAUNCHER_FAILED, LIMIT_EXCEEDED, STOPPED_BY_OPERATOR, LaunchError

if TYPE_CHECKING:
    from agent_run._supervisor.worker.holds import Holds

DEFAULT_IDLE_SECONDS = 15 * 60.0
MAX_CONCURRENT_COMMANDS = 128
_MAX_IDLE_PROCESSES = 4
_RESERVED_DESCRIPTORS = 64
_SIGTERM = 15
_CLOSED = Cause("user-killed", "closed", "the sandbox was closed", STOPPED_BY_OPERATOR)
_BROKEN = Cause("crashed", "launcher-failed", "the sandbox ended unexpectedly", LAUNCHER_FAILED)


def idle_timeout_of(given: object, policy: Policy) -> float | None:
    if given is not None:
        return parse_duration(given, "idle_timeout")
    return DEFAULT_IDLE_SECONDS if policy.detach else None


class SandboxFrontend(RunForCaller):
    def __init__(self, caller: Caller, policy: Policy, idle_timeout: float | None) -> None:
        super().__init__(caller, policy, ())
        self._idle_timeout = idle_timeout
        self._listener = wire.new_socket()
        self._connections: set[wire.Channel] = set()
        self._abandoned: set[wire.Channel] = set()  # whose commands are being killed
        self._commands: dict[int, Command] = {}  # by their processes' numbers
        self._idle: list[Process] = []
        self._lingering: list[Process] = []  # whose background processes live on
        self._command_numbers, self._last_process = itertools.count(1), 0
        self._sweeps: dict[wire.Channel, Sweep] = {}
        self._is_closing = False
        self._holds: Holds | None = None

    def connect(self, run: RunState) -> None:
        super().connect(run)
        with short_path(run.registration.run.socket) as address:
            self._listener.bind(address)
        self._listener.listen(4096)
        self._listener.setblocking(False)

    def on_started(self) -> None:
        super().on_started()
        self.run.reactor.watch(self._listener.fileno(), lambda _: self._accept())
        self._after_activity()

    def _address(self) -> Reply:
        """A detached sandbox can outlast an upgrade, so a caller must learn which requests it knows."""
        return super()._address() | {"can_start": True}

    def _accept(self) -> None:
        try:
            channel = wire.Channel(self._listener._accept()[0])  # type: ignore[attr-defined]
        except (BlockingIOError, ConnectionAbortedError):
            return
        self._connections.add(channel)
        self.run.reactor.watch(channel.fileno(), lambda _: self._read_message(channel))
        if is_readable(channel.fileno()):  # it mostly is, and this saves a turn of the loop
            self._read_message(channel)

    def _hang_up(self, channel: wire.Channel) -> None:
        self.run.reactor.forget(channel.fileno())
        self._connections.discard(channel)
        self._abandoned.discard(channel)
        if sweep := self._sweeps.pop(channel, None):
            sweep.cancel()
        if self._holds:
            self._holds.remove(channel)
        channel.close()

    def _abandon(self, channel: wire.Channel) -> None:
        """A caller that has cancelled takes the hang-up to mean that its command is gone."""
        self.run.reactor.forget(channel.fileno())
        self._abandoned.add(channel)
        for command in self._commands_of(channel):
            command.on_caller_gone()
        self._hang_up_if_settled(channel)

    def _hang_up_if_settled(self, channel: wire.Channel) -> None:
        if channel in self._abandoned and not any(one.has_caller for one in self._commands_of(channel)):
            self._hang_up(channel)

    def _read_message(self, channel: wire.Channel) -> None:
        request, descriptors = channel.receive_value()
        if request is None:
            self._abandon(channel)
        elif request["action"] in ("kill", "close-input"):
            for command in self._commands_of(channel):
                command.obey(request["action"])
        elif request["action"] == "sweep":
            self._sweep(channel, request["process"])
        elif request["action"] == "drain":
            for descriptor in descriptors:
                drain(self.run.reactor, descriptor)
        elif request["action"] == "close":
            self._close()
        elif request["action"] == "guest":
            self._hang_up(channel)
            self._serve_as_guest(descriptors)
        elif request["action"] == "attach":
            channel.send_value(self._refusal() or {"type": "started", **self._address()})
            self._after_activity()
        else:
            with self.run.launch.factory.asking_for_guards():  # the keeper answers while we read the switch
                self._admit(channel, request, descriptors)

    def _admit(self, channel: wire.Channel, request: Reply, descriptors: list[int]) -> None:
        if refusal := self._refusal() or self._overload():
            with wire.closing(descriptors):
                channel.send_value(refusal)
        elif request["action"] == "hold":
            self._hold(channel, request, descriptors)
        else:
            self._start(channel, request, descriptors)

    def _serve_as_guest(self, descriptors: list[int]) -> None:
        """For the caller's reports and effects. An effect's result is still taken during a stop."""
        with wire.closing(descriptors):
            if self.attempt and descriptors:
                self.attempt.serve_as_guest(descriptors.pop())
        self._after_activity()

    def _sweep(self, channel: wire.Channel, number: int) -> None:
        """If the sandbox ends first, the hang-up is the answer."""
        if self.attempt and 0 < number <= self._last_process:
            self._sweeps[channel] = Sweep(
                self.run.reactor, self.attempt, number, lambda: channel.send_value({"type": "swept"})
            )
        else:
            self._hang_up(channel)

    def on_swept(self, number: int) -> None:
        for sweep in (sweep for sweep in self._sweeps.values() if sweep.number == number):
            sweep.on_init_done()
        if (command := self._commands.get(number)) and command.sweep:
            command.sweep.on_init_done()

    def _commands_of(self, channel: wire.Channel) -> list[Command]:
        return [command for command in self._commands.values() if command.channel is channel]

    def _hold(self, channel: wire.Channel, request: Reply, descriptors: list[int]) -> None:
        from agent_run._supervisor.worker.holds import Holds

        assert self.prepared is not None
        self._holds = self._holds or Holds(self.run, self.prepared)
        try:
            self._holds.add(
                channel, watch_caller(request["caller"], descriptors), lambda: self._hang_up(channel)
            )
        except OSError as error:
            channel.send_value(refusal_reply(error))

    def _close(self) -> None:
        self._is_closing = True
        for command in self._commands.values():
            command.blame(_CLOSED)
        if attempt := self.attempt:
            attempt.tell_init("close")

    def _cause_of_end(self) -> Cause | None:
        return self.run.lifecycle.cause or (_CLOSED if self._is_closing else None)

    def _refusal(self) -> Reply | None:
        self.run.refresh()
        cause = self._cause_of_end()
        return closed_reply(self.run.identity.id, cause) if cause else None

    def _overload(self) -> Reply | None:
        if len(self._commands) >= MAX_CONCURRENT_COMMANDS:
            limit = f"a sandbox runs at most {MAX_CONCURRENT_COMMANDS} commands at once. Wait for one to end"
            return refusal_reply(LaunchError(limit))
        # Each command that lives on holds descriptors, and the supervisor must keep some for itself.
        if self.run.reactor.count() > _RESERVED_DESCRIPTORS // 4:
            room = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - len(open_descriptors())
            if room < _RESERVED_DESCRIPTORS:
                limit = "the sandbox has too many background processes. Let some end, or raise `ulimit -Hn`"
                return refusal_reply(LaunchError(limit))
        return None

    def _start(self, channel: wire.Channel, request: Reply, descriptors: list[int]) -> None:
        is_background = request["action"] == "start"
        with_terminal, far_ends = is_background and request["tty"], list[int]()
        try:
            descriptors.append(watch_caller(request["caller"], descriptors))
            if is_background and not with_terminal:
                descriptors[:0], far_ends = open_pipes()
            process = self._idle.pop() if self._idle and not with_terminal else self._fork(with_terminal)
        except OSError as error:
            with wire.closing(descriptors + far_ends):
                channel.send_value(refusal_reply(error))
            return
        number = next(self._command_numbers)
        given = self.run, number, process, channel, request, descriptors, self._on_command_over
        command = BackgroundCommand(*given, far_ends) if is_background else Command(*given)
        command.on_left_alone = self._after_activity
        self._commands[process.number] = command
        command.advance()

    def _fork(self, with_terminal: bool = False) -> Process:
        assert self.attempt is not None
        self._last_process += 1
        return Process(self.attempt, self._last_process, with_terminal=with_terminal)

    def on_command_exit(self, number: int, status: int) -> None:
        if command := self._commands.get(number):
            command.on_exit(status)
        for process in [process for process in self._idle if process.number == number]:
            self._idle.remove(process)  # some command has killed it
            self._lingering.append(process)

    def on_host_denied(self, denial: Denial) -> None:
        for denials in (command.process.gate.denials for command in self._commands.values()):
            if denial not in denials and len(denials) < MAX_EXPLAINED:
                denials.append(denial)

    def _on_command_over(self, command: Command) -> None:
        process = command.process
        del self._commands[process.number]
        self._hang_up_if_settled(command.channel)
        if process.is_as_new and len(self._idle) < _MAX_IDLE_PROCESSES and self._policy.limits.pids is None:
            self._idle.append(process)
        else:
            process.gate.dismiss()
            self._lingering.append(process)
        self._after_activity()

    def _after_activity(self) -> None:
        """Done after the reply, while the caller is busy with it."""
        lifecycle = self.run.lifecycle
        if self.attempt is None or lifecycle.cause or self._is_closing:
            return
        # A process that waits, already confined, takes the fork off the next command's time.
        if not self._idle and self._policy.limits.pids is None:
            with contextlib.suppress(OSError):
                self._idle.append(self._fork())
        self._lingering = [process for process in self._lingering if not process.remove_if_empty()]
        if self._idle_timeout is not None:
            self.run.reactor.call_at(time.monotonic() + self._idle_timeout, self._expire)

    def _expire(self) -> None:
        assert self._idle_timeout is not None
        lifecycle = self.run.lifecycle
        has_command = any(command.has_caller for command in self._commands.values())
        is_busy = has_command or lifecycle.effects or lifecycle.awaits_approval
        if not is_busy and lifecycle.paused_at is None:
            reason = f"it had no command for {duration(self._idle_timeout)}"
            cause = Cause("limit-exceeded", "idle", reason, LIMIT_EXCEEDED)
            self.run.feed(Stop(cause, time.monotonic() + lifecycle.rules.grace, _SIGTERM))

    def on_state_changed(self) -> None:
        for command in list(self._commands.values()):
            command.advance()
        if self.has_started and self.run.lifecycle.paused_at is None:
            self._after_activity()

    def on_attempt_over(self) -> float | None:
        self.run.refresh()
        while self._sweeps:
            self._sweeps.popitem()[1].cancel()
        for command in list(self._commands.values()):
            command.on_sandbox_gone(self._cause_of_end() or _BROKEN)
        return None

    def close(self) -> None:
        self._listener.close()
        for channel in self._connections:
            channel.close()
