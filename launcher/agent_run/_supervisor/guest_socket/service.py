"""Answers an attempt's guest socket. Loaded when the run first connects."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import msgspec

from agent_run._policy.lifecycle.model import GuestActivity
from agent_run._state.history.events import HistoryUnavailable
from agent_run._supervisor.guest_socket import calls
from agent_run._supervisor.guest_socket import requests as asked
from agent_run._supervisor.guest_socket.connections import Connection, Connections
from agent_run._supervisor.guest_socket.effects import Effects
from agent_run._supervisor.guest_socket.requests import Refusal
from agent_run._supervisor.preparation import Prepared
from agent_run._supervisor.run_state import RunState
from agent_run.errors import Error, describe

if TYPE_CHECKING:
    from agent_run._supervisor.guest_socket.api_service import ApiService
    from agent_run._supervisor.guest_socket.subagents import SubAgents

_decode = msgspec.json.Decoder(asked.Request).decode
_MAX_LEDGER_LINE_BYTES = 16 << 10
# After history has kept the loop waiting, it is left alone for this long, so that deadlines are still met.
_REST_SECONDS = 2.0


class GuestService:
    def __init__(self, run: RunState, prepared: Prepared, start_standby: Callable[[], None]) -> None:
        self._run, self._prepared = run, prepared
        self.connections = Connections(run.reactor, self._answer)
        self._from_caller = Connections(run.reactor, self._answer)
        self.from_proxy = Connections(run.reactor, functools.partial(self._answer, is_proxy=True))
        self._effects = Effects(
            run, functools.partial(self._note_activity, is_heartbeat=False), start_standby
        )
        self._subagents: SubAgents | None = None
        self._api: ApiService | None = None
        self._watchers: set[Connection] = set()
        self._rests_until = 0.0
        self._is_used_inside = False

    def adopt(self, descriptor: int, *, is_from_inside: bool) -> None:
        """One that is not from inside is from the program that has the run open as a sandbox."""
        self._is_used_inside |= is_from_inside
        (self.connections if is_from_inside else self._from_caller).adopt(descriptor)

    def _answer(self, line: bytes, connection: Connection, *, is_proxy: bool = False) -> None:
        carry_out = self._carry_out_for_proxy if is_proxy else self._carry_out
        try:
            if (answer := carry_out(self._read(line), connection)) is not None:
                connection.tell({"ok": True, **answer})
        except Refusal as refusal:
            connection.tell(refusal.answer)
        except Exception as error:  # no request may end the supervisor
            code = getattr(error, "code", Error.code)
            if isinstance(error, HistoryUnavailable):
                code, self._rests_until = "unavailable", time.monotonic() + _REST_SECONDS
            connection.tell(Refusal(code, describe(error)).answer)
        finally:
            connection.close_descriptors()

    def _read(self, line: bytes) -> asked.Request:
        try:
            request: asked.Request = _decode(line)
            line.decode()
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            raise Refusal("bad-request", f"the request is not understood: {error}") from None
        if isinstance(request, asked.ForTheLedger) and len(line) > _MAX_LEDGER_LINE_BYTES:
            raise Refusal("too-large", f"an entry of the ledger is limited to {_MAX_LEDGER_LINE_BYTES} bytes")
        return request

    def _note_activity(self, *, is_heartbeat: bool = True) -> None:
        under_way, is_waiting = len(self._effects.under_way), bool(self._effects.waiting)
        by_rule = len(self._effects.under_way & self._effects.by_rule)
        self._run.feed(GuestActivity(under_way, is_waiting, is_heartbeat, self._is_used_inside, by_rule))

    def _carry_out_for_proxy(self, request: asked.Request, connection: Connection) -> dict[str, Any] | None:
        """It records the requests that rules mark. That is no sign of life from the agent."""
        if not isinstance(request, asked.Effect | asked.Result):
            self._run.refresh()
            return {"stop": self._run.lifecycle.cause is not None}
        if time.monotonic() < self._rests_until:
            raise Refusal("unavailable", "the history is locked or full. Try again")
        return self._effects.answer_proxy(request, connection)

    def _carry_out(self, request: asked.Request, connection: Connection) -> dict[str, Any] | None:
        """None if the answer comes later, or has been given."""
        run = self._run
        if connection.follower:
            if not isinstance(request, asked.Relay):
                raise Refusal("bad-request", "this connection carries a call. Open another")
            connection.follower(request.message)
            return None
        if isinstance(request, asked.ForTheApi):
            self._open_api().answer(request, connection)
            return None
        if isinstance(request, asked.Delegate):
            self._open_subagents().delegate(request, connection)
            return None
        if isinstance(request, asked.Kill):
            if child := self._subagents and self._subagents.find(request.run):
                child.abandon()
            return {}
        self._note_activity(is_heartbeat=not isinstance(request, asked.ShouldStop))
        if isinstance(request, asked.ForTheLedger | asked.Checkpoint | asked.LastCheckpoint):
            if time.monotonic() < self._rests_until:
                raise Refusal("unavailable", "the history is locked or full. Try again")
            return self._effects.answer(request, connection)
        if isinstance(request, asked.OfALoop | asked.Report):
            return calls.answer(run, request, is_from_caller=connection in self._from_caller.open)
        run.refresh()
        answer = {"stop": run.lifecycle.cause is not None}
        if isinstance(request, asked.ShouldStop) and request.watch and not answer["stop"]:
            self._watchers.add(connection)
            connection.on_close = lambda: self._watchers.discard(connection)
            connection.tell({"ok": True, **answer}, is_last=False)
            return None
        return answer

    def on_wakeup(self) -> None:
        self._effects.take_in_decisions()

    def notify_of_stop(self) -> None:
        while self._watchers:
            self._watchers.pop().tell({"ok": True, "stop": True})
        self._effects.turn_away_the_waiting()

    def _open_subagents(self) -> SubAgents:
        if self._subagents is None:
            from agent_run._supervisor.guest_socket.subagents import SubAgents

            self._subagents = SubAgents(self._run, self._prepared)
        return self._subagents

    def _open_api(self) -> ApiService:
        if self._api is None:
            from agent_run._supervisor.guest_socket.api_service import ApiService

            self._api = ApiService(self._run, self._prepared, self._open_subagents())
        return self._api

    def end_subagents(self) -> None:
        if self._subagents:
            self._subagents.end_all(self._run.lifecycle.cause, self._run.lifecycle.kill_at)

    def close(self) -> None:
        self._effects.waiting.clear()
        self._effects.under_way.clear()
        self.connections.close()
        self._from_caller.close()
        self.from_proxy.close()
