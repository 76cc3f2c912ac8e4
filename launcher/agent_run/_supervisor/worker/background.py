"""What a command needs beyond an `exec` when it runs in the background: streams that stay open."""

from __future__ import annotations

import contextlib
import os
import termios
import time
from collections.abc import Callable

from agent_run._policy.environment import for_own_terminal
from agent_run._policy.lifecycle.model import Cause
from agent_run._sandbox.posix import wire
from agent_run._sandbox.posix.bounded_close import try_at_once
from agent_run._sandbox.posix.reactor import Reactor
from agent_run._supervisor.run_state import RunState
from agent_run._supervisor.worker.commands import Command, Process
from agent_run._supervisor.worker.frontends import Reply
from agent_run.errors import STOPPED_BY_OPERATOR

_KILLED = Cause("user-killed", "killed", "its caller killed it", STOPPED_BY_OPERATOR)
_CONTROL_CHARACTERS = 6
_FIRST_REPEAT_SECONDS, _LAST_REPEAT_SECONDS = 0.05, 1.0


def drain(reactor: Reactor, output: int) -> None:
    """Read and drop a command's output, which would otherwise block it, or kill it with SIGPIPE."""

    def discard(_: int) -> None:
        try:
            if try_at_once(output, lambda: os.read(output, 1 << 16)):
                return
        except BlockingIOError:
            return
        except OSError:  # a terminal ends with EIO
            pass
        reactor.forget(output)
        os.close(output)

    reactor.watch(output, discard)


def open_pipes() -> tuple[list[int], list[int]]:
    """The command's ends of its three streams, and the caller's."""
    with wire.closing([]) as ends:
        for _ in range(3):
            ends.extend(os.pipe())
        own, callers = [ends[0], ends[3], ends[5]], [ends[1], ends[2], ends[4]]
        ends.clear()
    for end in callers:
        os.set_blocking(end, False)
    return own, callers


class BackgroundCommand(Command):
    """The caller gets copies of the far ends of its streams, so no output passes through the supervisor.

    The originals stay here, for a command that outlives its caller in a detached sandbox.
    """

    def __init__(
        self,
        run: RunState,
        number: int,
        process: Process,
        channel: wire.Channel,
        request: Reply,
        descriptors: list[int],
        on_over: Callable[[Command], None],
        far_ends: list[int],
    ) -> None:
        """`far_ends` come from `open_pipes`. For a terminal there are none, and init sends its master."""
        super().__init__(run, number, process, channel, request, descriptors, on_over)
        self._input, *self._outputs = far_ends or [-1]
        self._has_terminal: bool = request["tty"]
        self._is_announced = False
        self._obeyed: set[str] = set()  # each once, so that no flood keeps init busy
        self._repeat_seconds = _FIRST_REPEAT_SECONDS
        process.gate.on_started = self._announce
        process.is_as_new = False  # its number must stand for this command alone, even after its end

    def _spec(self) -> wire.CommandSpec:
        spec = super()._spec()
        spec["action"], spec["reports_start"] = "exec", True
        if self._has_terminal:
            spec["environment"] = for_own_terminal(spec["environment"]) | self._request["env"]
        return spec

    def _announce(self) -> None:
        if self._is_announced or self.channel.fileno() < 0:
            return
        self._is_announced = True
        if (master := self.process.gate.terminal) is not None:
            os.set_blocking(master, False)
        ends = [self._input, *self._outputs] if master is None else [master]
        self.channel.send_value({"type": "started", "process": self.process.number}, ends)

    def obey(self, action: str) -> None:
        if action in self._obeyed or not (self._is_announced or action == "kill"):
            return
        self._obeyed.add(action)
        if action == "kill":
            self._kill(_KILLED)
        elif self._has_terminal:
            self._type_end_of_input()
        else:
            self._close_input()

    def _close_input(self) -> None:
        if self._input >= 0:
            os.close(self._input)
        self._input = -1

    def _type_end_of_input(self) -> None:
        """Again and again: Ctrl-D ends only one read, and is lost if the program then changes modes."""
        if (master := self.process.gate.terminal) is not None:
            with contextlib.suppress(OSError, termios.error):
                key = termios.tcgetattr(master)[_CONTROL_CHARACTERS][termios.VEOF]
                try_at_once(master, lambda: os.write(master, key if isinstance(key, bytes) else bytes([key])))
            self._run.reactor.call_at(time.monotonic() + self._repeat_seconds, self._type_end_of_input)
            self._repeat_seconds = min(2 * self._repeat_seconds, _LAST_REPEAT_SECONDS)

    def on_caller_gone(self) -> None:
        if not (self._is_announced and self._run.launch.policy.detach):
            super().on_caller_gone()
        elif self.has_caller:
            self.has_caller = False
            self._run.reactor.forget(self._caller_exit)
            if (master := self.process.gate.terminal) is not None:
                self._outputs.append(os.dup(master))
            while self._outputs:
                drain(self._run.reactor, self._outputs.pop())
            self.on_left_alone()

    def _finish(self, cause: Cause, exit_code: int | None) -> None:
        self._run.reactor.call_at(None, self._type_end_of_input)
        self.process.gate.on_started = lambda: None
        self.process.gate.close_terminal()
        self._close_input()
        while self._outputs:
            os.close(self._outputs.pop())
        super()._finish(cause, exit_code)
