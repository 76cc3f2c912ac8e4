"""One command in a sandbox: audited, let through the gate, timed, and answered."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace

from agent_run._policy.lifecycle.model import Cause, Log
from agent_run._policy.lifecycle.state_machine import own_ending
from agent_run._sandbox.posix import wire
from agent_run._supervisor.attempt import Attempt, exit_of
from agent_run._supervisor.run_state import RunState
from agent_run._supervisor.worker.frontends import result_reply
from agent_run._supervisor.worker.leftovers import Sweep
from agent_run._text import duration, shorten, storable
from agent_run.errors import LIMIT_EXCEEDED, STOPPED_BY_OPERATOR

MAX_AUDITED_CHARACTERS = 4096
_RECHECK_SECONDS = 0.001
_KILLED = 137
_CANCELLED = Cause("user-killed", "cancelled", "its caller cancelled it or died", STOPPED_BY_OPERATOR)


class Process:
    """A confined process in a cgroup of its own, for one command at a time, and whatever that starts."""

    def __init__(self, attempt: Attempt, number: int, *, with_terminal: bool = False) -> None:
        self.attempt, self.number = attempt, number
        self.gate = attempt.fork(number, with_terminal=with_terminal)
        self.is_as_new = not with_terminal  # it can take any command
        self._tree = attempt.tree.of_command(number)

    def kill(self) -> None:
        self.is_as_new = False
        self._tree.kill_held()
        self.attempt.tell_init(f"kill {self.number}")

    def is_empty(self) -> bool:
        return self._tree.is_gone()

    def remove_if_empty(self) -> bool:
        return self._tree.remove_if_empty()


class Command:
    def __init__(
        self,
        run: RunState,
        number: int,
        process: Process,
        channel: wire.Channel,
        request: dict[str, Any],
        descriptors: list[int],
        on_over: Callable[[Command], None],
    ) -> None:
        """`descriptors` are its three streams and its caller's exit watch, and are now this command's."""
        self.number, self.process, self.channel = number, process, channel
        self._run, self._request, self._on_over = run, request, on_over
        *self._streams, self._caller_exit = descriptors
        self.has_caller = True
        self.on_left_alone: Callable[[], object] = lambda: None  # it goes on without its caller
        self._started_at: float | None = None  # on the run's clock
        self._cause: Cause | None = None  # why we are killing it
        self._status: int | None = None
        self._must_be_empty = False
        self.sweep: Sweep | None = None  # after a kill, until init has reaped the dead
        self._memory_kills = self._count_memory_kills()
        if process.gate.is_ready:  # otherwise it has had no command, and may have said why it cannot
            process.gate.forget_last_command()
        process.gate.on_ready, process.gate.on_done = self.advance, self._on_done
        run.reactor.watch(self._caller_exit, lambda _: self.on_caller_gone())

    def _clock(self) -> float:
        """Seconds since the sandbox opened, leaving out pauses."""
        lifecycle = self._run.lifecycle
        return (lifecycle.paused_at or time.monotonic()) - lifecycle.released_at

    def advance(self) -> None:
        """Start it if it may start, and keep its timeout in step with pauses."""
        lifecycle, timeout = self._run.lifecycle, self._request["timeout"]
        is_held = lifecycle.paused_at is not None or lifecycle.cause or self._cause
        if self._started_at is None and self.process.gate.is_ready and not is_held:
            self._release()
        due = None
        if timeout is not None and self._started_at is not None and not is_held:
            due = lifecycle.released_at + self._started_at + timeout
        self._run.reactor.call_at(due, self._time_out)

    def _spec(self) -> wire.CommandSpec:
        request, spec = self._request, self.process.attempt.command_spec()
        spec["action"], spec["words"], spec["limit"] = request["action"], request["words"], request["limit"]
        spec["cwd"] = os.path.join(spec["cwd"], request["cwd"]) if request["cwd"] else spec["cwd"]
        spec["environment"] |= {"PWD": os.path.normpath(spec["cwd"]), **request["env"]}
        return spec

    def _release(self) -> None:
        if not self._run.launch.factory.wait_for_guards():
            return
        spec = self._spec()
        words = _audited(spec["words"])
        fields = {"exec": self.number, "command": words, "cwd": storable(spec["cwd"])}
        code = {"exec": "command", "read": "read-file", "write": "write-file"}[spec["action"]]
        self._run.log(Log("exec", code, shorten(" ".join(words), 200), fields))
        self._started_at = self._clock()
        self.process.gate.release(spec, self._streams)
        self._close_streams()

    def _close_streams(self) -> None:
        while self._streams:
            os.close(self._streams.pop())

    def _time_out(self) -> None:
        reason = f"its timeout of {duration(self._request['timeout'])} ran out"
        self._kill(Cause("limit-exceeded", "timeout", reason, LIMIT_EXCEEDED))

    def obey(self, action: str) -> None:
        """Do what the caller of a background command asks."""

    def on_caller_gone(self) -> None:
        self._run.reactor.forget(self._caller_exit)
        self._kill(_CANCELLED)

    def blame(self, cause: Cause) -> None:
        """Its death, which is on the way, is not its own doing."""
        self._cause = self._cause or cause

    def _kill(self, cause: Cause) -> None:
        self.blame(cause)
        self.process.kill()

    def _on_done(self, status: int, is_as_new: bool) -> None:
        """The process stayed behind, and reports the command's end."""
        self.process.is_as_new &= is_as_new
        if self._status is None and self._cause is None:
            self._status = status
            self._finish_once_gone()

    def on_exit(self, status: int) -> None:
        """The process itself has exited."""
        self.process.is_as_new = False
        self.process.gate.read_remaining()
        if self._status is None:
            self._status = status
            if self.process.gate.stays_behind:
                self._must_be_empty = True  # killed, so nothing is left to watch its command
            self._finish_once_gone()

    def _finish_once_gone(self) -> None:
        run, process = self._run, self.process
        if (self._cause or self._must_be_empty) and not process.is_empty():
            process.kill()
            run.reactor.call_at(time.monotonic() + _RECHECK_SECONDS, self._finish_once_gone)
        elif self._cause and not run.lifecycle.cause:
            self.sweep = Sweep(run.reactor, process.attempt, process.number, self._finish_with_status)
        else:
            self._finish_with_status()

    def _finish_with_status(self) -> None:
        assert self._status is not None
        run, gate = self._run, self.process.gate
        if proxy := self.process.attempt.proxy:
            proxy.catch_up()
        if self._status:
            run.refresh()  # it may have died of a stop that has not woken us yet
        was_killed = self._status in (-9, _KILLED)
        gone = exit_of(self._status, was_killed and self._count_memory_kills() > self._memory_kills)
        cause = run.lifecycle.cause or self._cause or gate.failure or own_ending(gone)
        self._finish(cause, None if gate.failure else gone.exit_code)

    def on_sandbox_gone(self, cause: Cause) -> None:
        cause = self._run.lifecycle.cause or self._cause or cause
        self._finish(cause, None if self._started_at is None else _KILLED)

    def _count_memory_kills(self) -> int:
        attempt = self.process.attempt
        return attempt.tree.memory_kills() if attempt.prepared.policy.limits.memory else 0

    def _finish(self, cause: Cause, exit_code: int | None) -> None:
        run, gate = self._run, self.process.gate
        for timer in (self._time_out, self._finish_once_gone):
            run.reactor.call_at(None, timer)
        if self.sweep:
            self.sweep.cancel()
        run.reactor.forget(self._caller_exit)
        os.close(self._caller_exit)
        self._close_streams()
        gate.on_ready, gate.on_done = lambda: None, lambda *_: None
        if cause is run.lifecycle.cause and cause.code == "timeout":
            cause = replace(cause, code="sandbox-timeout")
        reply = result_reply(cause, exit_code, gate.denials, run.launch)
        if self.channel.fileno() >= 0:
            self.channel.send_value(reply | {"errno": gate.errno})
        if self._started_at is not None:
            fields = {"exec": self.number, "outcome": cause.outcome, "exit_code": exit_code}
            run.log(Log("exec-ended", cause.code, cause.reason, fields))
        self._on_over(self)


def _audited(words: Sequence[str]) -> list[str]:
    kept, room = list[str](), MAX_AUDITED_CHARACTERS
    for word in words:
        if len(word) >= room:
            return [*kept, storable(word[:room]) + "..."]
        kept.append(storable(word))
        room -= len(word) + 1
    return kept
