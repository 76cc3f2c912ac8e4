"""Frontends for runs that a Python caller started."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec import Struct

from agent_run._policy.lifecycle.model import Cause, Log, Stop
from agent_run._policy.policy import Policy
from agent_run._sandbox.host.account import actor
from agent_run._sandbox.posix.polling import is_readable
from agent_run._sandbox.posix.wire import Channel
from agent_run._state.store import Store
from agent_run._supervisor.frontends.base import Frontend
from agent_run._supervisor.frontends.detached import LoggedOutput
from agent_run._supervisor.supervisor import Supervisor
from agent_run._supervisor.worker import replies
from agent_run.errors import STOPPED_BY_OPERATOR

_MAX_NOTES = 50


class Caller(Struct, frozen=True):
    channel: Channel
    exit_watch: int  # a fork of the caller would keep the channel open after its death


class RunForCaller(Frontend):
    """The caller holds the other ends of the streams, so output never passes through the supervisor."""

    def __init__(self, caller: Caller, policy: Policy, umask: int, streams: Sequence[int]) -> None:
        self.streams = tuple(streams)
        self._caller, self._policy, self._umask = caller, policy, umask
        self._has_started = False
        self._notes = 0

    def umask(self) -> int:
        return self._umask

    def say(self, text: str) -> None:
        self._notes += 1
        if self._notes <= _MAX_NOTES:  # few enough for the channel to hold, whether or not they are read
            self._caller.channel.send_value({"type": "note", "text": text[:1000]})

    def on_logged(self, logs: list[Log]) -> None:
        """The rest is in the result."""
        super().on_logged([log for log in logs if log.type in ("protected-path-changed", "on-stop")])

    def connect(self, supervisor: Supervisor) -> None:
        super().connect(supervisor)
        for descriptor in (self._caller.channel.fileno(), self._caller.exit_watch):
            supervisor.reactor.watch(descriptor, lambda _: self._on_caller_gone())

    def _forget_caller(self) -> None:
        for descriptor in (self._caller.channel.fileno(), self._caller.exit_watch):
            self.supervisor.reactor.forget(descriptor)

    def _on_caller_gone(self) -> None:
        self._forget_caller()
        reason = "its caller cancelled it, dropped it or died"
        cause = Cause("user-killed", "caller-gone", reason, STOPPED_BY_OPERATOR, actor(), "emergency")
        if self.supervisor.launch.parent:  # the caller is its parent's supervisor
            is_readable(self._caller.exit_watch, 0.05)  # if that is dying, let it be seen dead
            self.supervisor.refresh()
            if self.supervisor.status.lifecycle.cause:
                return  # it is being stopped along with its parent, and keeps its grace
        self.supervisor.feed(Stop(cause))

    def on_queued(self) -> None:
        if not self.is_sandbox:
            self.on_started()

    def on_started(self) -> None:
        if not self._has_started:
            self._has_started = True
            if self._policy.detach:
                self._forget_caller()
            self._caller.channel.send_value({"type": "started", **self._address()})

    def _address(self) -> replies.Reply:
        supervisor = self.supervisor
        run, is_detached = supervisor.registration.run, self._policy.detach
        cwd = supervisor.prepared.plan.cwd if supervisor.prepared else self._policy.cwd
        where = {"run_id": run.id, "state": supervisor.state.root, "socket": run.socket}
        return where | {"detached": is_detached, "cwd": cwd}

    def reply(self, cause: Cause) -> replies.Reply:
        """For when the run has ended."""
        lifecycle = self.supervisor.status.lifecycle
        if lifecycle.attempt == 0 and not self._has_started:
            reason = cause.reason if cause.code != "switch" else f"the master switch is off: {cause.reason}"
            return {"type": "refused", "code": cause.code, "reason": reason}
        denials = self.supervisor.denials.values()
        isolation = self.supervisor.identity.isolation
        return replies.result(cause, lifecycle.exit_code, denials, self._policy, isolation) | self._address()


class DetachedForCaller(RunForCaller):
    def __init__(
        self, caller: Caller, policy: Policy, umask: int, streams: Sequence[int], state: Store
    ) -> None:
        self._output = LoggedOutput(state)
        super().__init__(caller, policy, umask, (streams[0], self._output.writer, self._output.writer))

    def say(self, text: str) -> None:
        if self._has_started:
            self._output.note(text)
        else:
            super().say(text)

    def on_logged(self, logs: list[Log]) -> None:
        (Frontend if self._has_started else RunForCaller).on_logged(self, logs)

    def connect(self, supervisor: Supervisor) -> None:
        super().connect(supervisor)
        self._output.connect(supervisor)

    def on_attempt_over(self) -> bool:
        self._output.flush()
        return False

    def close(self) -> None:
        if not self._has_started:
            self._output.discard()
