"""Frontends for runs that a Python caller started, and the replies that it gets."""

from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import Struct

from agent_run._policy.denial_advice import advise, symptoms, trees_beside_closed_tmp
from agent_run._policy.lifecycle.model import Cause, Log, Stop
from agent_run._policy.policy import Policy
from agent_run._policy.syscalls import Denial
from agent_run._sandbox.host.account import actor
from agent_run._sandbox.posix.polling import is_readable
from agent_run._sandbox.posix.wire import Channel
from agent_run._state.store import Store
from agent_run._supervisor.frontends.base import Frontend
from agent_run._supervisor.frontends.detached import OutputToLog
from agent_run._supervisor.run_state import Launch, RunState
from agent_run.errors import STOPPED_BY_OPERATOR, Error, describe, sandbox_ended

Reply = dict[str, Any]


def refusal_reply(error: Exception) -> Reply:
    return {"type": "refused", "code": getattr(error, "code", Error.code), "reason": describe(error)}


def closed_reply(run_id: str, cause: Cause) -> Reply:
    return refusal_reply(sandbox_ended(run_id, cause.outcome, cause.reason))


def result_reply(cause: Cause, exit_code: int | None, denials: Iterable[Denial], launch: Launch) -> Reply:
    backend, has_crashed = launch.backend, cause.outcome == "crashed"
    is_unstarted = exit_code is None and has_crashed
    signs = symptoms(launch.policy, backend.write_refusal, backend.planner.lacks) if has_crashed else []
    return {
        "type": "result",
        "outcome": cause.outcome,
        "code": cause.code,
        "reason": cause.reason,
        "exit_code": cause.exit_status if is_unstarted else exit_code,
        "exit_status": cause.exit_status,
        "is_unstarted": is_unstarted,
        "denials": list(dict.fromkeys(map(advise, denials))),
        "symptoms": signs,
        "beside_tmp": trees_beside_closed_tmp(
            launch.policy, can_serve=has_crashed and backend.planner.can_serve_tmp
        ),
    }


_MAX_NOTES = 50


class Caller(Struct, frozen=True):
    channel: Channel
    exit_watch: int  # a fork of the caller would keep the channel open after its death


class RunForCaller(Frontend):
    """The caller holds the other ends of the streams, so output passes through here only with `log`."""

    def __init__(self, caller: Caller, policy: Policy, streams: Sequence[int]) -> None:
        self.streams = tuple(streams)
        self._caller, self._policy = caller, policy
        self.has_started = False
        self._notes = 0

    def say(self, text: str) -> None:
        self._notes += 1
        if self._notes <= _MAX_NOTES:  # few enough for the channel to hold, whether or not they are read
            self._caller.channel.send_value({"type": "note", "text": text[:1000]})

    def alert(self, text: str) -> None:
        if self.run.launch.parent:  # its supervisor is the caller, and passes it on
            self._caller.channel.send_value({"type": "alert", "text": text}, wait=False)
        else:
            self.say(text)

    def on_logged(self, logs: list[Log]) -> None:
        """The rest is in the result. A sub-agent's parent may have a person watching, who can approve."""
        told = (
            "protected-path-changed",
            "on-stop",
            "budget-warning",
            *(["approval-requested"] if self.run.launch.parent else []),
        )
        super().on_logged([log for log in logs if log.type in told])

    def connect(self, run: RunState) -> None:
        super().connect(run)
        self.copy_output()
        for descriptor in self.caller_watches():
            run.reactor.watch(descriptor, lambda _: self._on_caller_gone())
        if run.launch.parent:
            run.reactor.watch(self._caller.channel.fileno(), lambda _: self._read_order())

    def _read_order(self) -> None:
        from agent_run._supervisor.worker.orders import obey

        if (order := self._caller.channel.receive_value()[0]) is None:
            self._on_caller_gone()
        else:
            self._caller.channel.send_value({"type": "done", "has_failed": not obey(self.run, order)})

    @property
    def _outlasts_caller(self) -> bool:
        """The caller of a sub-agent is its parent's supervisor, which it never outlasts."""
        return self._policy.detach and not self.run.launch.parent

    def caller_watches(self) -> tuple[int, ...]:
        is_on_its_own = self.has_started and self._outlasts_caller
        return () if is_on_its_own else (self._caller.channel.fileno(), self._caller.exit_watch)

    def _forget_caller(self) -> None:
        for descriptor in self.caller_watches():
            self.run.reactor.forget(descriptor)

    def _on_caller_gone(self) -> None:
        self._forget_caller()
        reason = "its caller cancelled it, dropped it or died"
        cause = Cause("user-killed", "caller-gone", reason, STOPPED_BY_OPERATOR, actor(), "emergency")
        if self.run.launch.parent:  # the caller is its parent's supervisor
            is_readable(self._caller.exit_watch, 0.05)  # if that is dying, let it be seen dead
            self.run.refresh()
            if self.run.lifecycle.cause:
                return  # it is being stopped along with its parent, and keeps its grace
        self.run.feed(Stop(cause))

    def on_queued(self) -> None:
        if not self.run.launch.request.is_sandbox:
            self.on_started()

    def on_started(self) -> None:
        if not self.has_started:
            if self._outlasts_caller:
                self._forget_caller()
            self.has_started = True
            self._caller.channel.send_value({"type": "started", **self._address()})

    def _address(self) -> Reply:
        files, cwd = self.run.registration.run, self.prepared.plan.cwd if self.prepared else self._policy.cwd
        where = {"run_id": files.id, "state": self.run.store.root, "socket": files.socket}
        return where | {"detached": self._policy.detach, "cwd": cwd}

    def reply(self, cause: Cause) -> Reply:
        """For when the run has ended."""
        lifecycle = self.run.lifecycle
        if lifecycle.attempt == 0 and not self.has_started:
            reason = cause.reason if cause.code != "switch" else f"the master switch is off: {cause.reason}"
            return {"type": "refused", "code": cause.code, "reason": reason}
        result = result_reply(cause, lifecycle.exit_code, self.run.denials.values(), self.run.launch)
        return result | self._address()


class DetachedForCaller(OutputToLog, RunForCaller):
    def __init__(self, caller: Caller, policy: Policy, streams: Sequence[int], store: Store) -> None:
        super().__init__(caller, policy, streams)
        self.log_output(store, streams[0])

    def on_logged(self, logs: list[Log]) -> None:
        (Frontend if self.has_started else RunForCaller).on_logged(self, logs)
