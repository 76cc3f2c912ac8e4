"""Answers an attempt's guest socket. Loaded when the run first connects."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

import msgspec

from agent_run.errors import Error, describe
from agent_run.supervisor import guest_requests as asked
from agent_run.supervisor.guest_connections import Connection, Connections
from agent_run.text import shorten, storable

if TYPE_CHECKING:
    from agent_run.lifecycle.model import Cause
    from agent_run.supervisor.subagents import SubAgents
    from agent_run.supervisor.supervisor import Supervisor

_decode = msgspec.json.Decoder(asked.Request).decode


class GuestService:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self.connections = Connections(supervisor.reactor, self._answer)
        self._subagents: SubAgents | None = None

    def _answer(self, line: bytes, connection: Connection) -> None:
        try:
            request = _decode(line)
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            connection.tell(_refusal("bad-request", f"the request is not understood: {error}"))
            return
        try:
            self._delegate(request, connection)
        except Exception as error:  # no request may end the supervisor
            connection.tell(_refusal(getattr(error, "code", Error.code), describe(error)))
        finally:
            connection.close_descriptors()

    def _delegate(self, request: asked.Delegate, connection: Connection) -> None:
        from agent_run.supervisor.subagents import SubAgents

        def tell(message: dict[str, Any]) -> None:
            reason = {"reason": storable(message["reason"])} if "reason" in message else {}
            connection.tell(message | reason, is_last=bool(reason))

        self._subagents = self._subagents or SubAgents(self._supervisor)
        cwd = os.path.normpath(os.path.join(self._supervisor.launch.policy.cwd, request.cwd))
        launch = {"command": request.command, "options": request.options, "cwd": cwd}
        connection.on_close = self._subagents.start(launch, connection.descriptors, tell)

    def end_subagents(self, cause: Cause | None) -> None:
        if self._subagents:
            self._subagents.end_all(cause)

    def close(self) -> None:
        self.connections.close()


def _refusal(code: str, reason: str) -> dict[str, Any]:
    return {"ok": False, "code": code, "reason": shorten(storable(reason), 1000)}
