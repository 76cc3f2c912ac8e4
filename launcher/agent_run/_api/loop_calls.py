"""What a loop that runs outside a sandbox asks of it: whether to go on, and to keep its accounts.

Reports and effects use the guest socket's own protocol and service, over a connection that the sandbox's
socket hands on. The guest socket's path will not do, since commands can reach that.
"""

import asyncio
import contextlib
import socket
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from agent_run import guest
from agent_run._api import sandbox_calls
from agent_run._sandbox.posix import wire
from agent_run._state.actions.stop_check import check_for_stop
from agent_run._state.store import Store
from agent_run._supervisor.client import inside
from agent_run._supervisor.client.launching import Reply
from agent_run._supervisor.client.waiting import Steps, Watched, await_steps, block, until_readable
from agent_run._supervisor.client.watchdog import watchdog_for_run
from agent_run.errors import LaunchError, SandboxClosed, sandbox_ended

Request = dict[str, Any]
Check = Callable[[], bool | Awaitable[bool]]

_PAUSE_RECHECK_SECONDS = 0.05


class Loop:
    """One sandbox, as a loop outside it sees it. It holds nothing open, so threads and forks need no care."""

    def __init__(self, where: Reply) -> None:
        self.where = where
        self._store = Store(where["state"]) if where["state"] else None  # none inside a run
        self._run_id: str = where["run_id"]

    def check(self) -> None:
        while self._is_paused():
            time.sleep(_PAUSE_RECHECK_SECONDS)

    async def acheck(self) -> None:
        while self._is_paused():
            await asyncio.sleep(_PAUSE_RECHECK_SECONDS)

    def _is_paused(self) -> bool:
        """Raises if the sandbox has been stopped."""
        found = (
            check_for_stop(self._store, self._run_id) if self._store else inside.check_for_stop(self._run_id)
        )
        if found is None:
            raise sandbox_calls.closed_error(self.where)
        if cause := found.stopped_by:
            raise sandbox_ended(self._run_id, cause.outcome, cause.reason)
        return found.is_paused

    def why_refused(self, reason: str) -> LaunchError:
        """The error for a request that a stop has turned away or cut off."""
        try:
            self._is_paused()
        except LaunchError as error:
            return error
        return SandboxClosed(f"the sandbox {self._run_id} is ending ({reason}). Open a new one")

    def ask(self, op: str, **fields: Any) -> Steps[None]:
        line = _Line(self, {"op": op, **fields})
        with line.socket:
            yield from line.until_answered()
            line.read()


class _Line(guest._Line):
    """A stop raises the API's errors. A SystemExit would end a program that may have other sandboxes."""

    def __init__(self, loop: Loop, request: Request) -> None:
        self._loop = loop
        super().__init__(request)

    def _connect(self) -> socket.socket:
        if not self._loop.where["state"]:
            return inside.guest_connection(self._loop.where["run_id"])
        if not self._loop.where.get("can_start"):  # its supervisor would take this for a command
            run_id = self._loop.where["run_id"]
            raise LaunchError(f"an older agent-run opened the sandbox {run_id}. Open a new one")
        channel = sandbox_calls.connect(self._loop.where)
        if channel is None:
            raise sandbox_calls.closed_error(self._loop.where)
        ours, theirs = socket.socketpair()
        with contextlib.closing(channel), theirs:
            channel.send_value({"action": "guest"}, [theirs.fileno()])
            if not wire.KEEPS_SOCKETS_IN_FLIGHT:
                channel.receive_value()  # it hangs up once it has the socket
        ours.settimeout(None)
        return ours

    def until_answered(self) -> Steps[None]:
        if b"\n" not in self.unread:
            yield from until_readable(Watched([self.socket.fileno()], watchdog_for_run(self._loop.where)))

    def read(self) -> dict[str, Any]:
        block(self.until_answered())
        try:
            return super().read()
        except guest.StopRequested:
            raise self._loop.why_refused("it is being stopped, or a budget is spent") from None
        except ConnectionResetError:
            raise self._loop.why_refused("its supervisor hung up") from None
        except guest.Refused as refused:
            if refused.code != "gone":
                raise
            raise self._loop.why_refused("its supervisor hung up") from None


class EffectBlock(guest._EffectBlock):
    """`guest.effect`, on a sandbox. An AsyncSandbox may have yet to open, which `open_first` does."""

    def __init__(
        self,
        request: Request,
        check: Check | None,
        loop: Callable[[], Loop],
        open_first: Callable[[], Awaitable[object]] | None = None,
    ) -> None:
        super().__init__({"op": "effect", "watch": True, **request}, check)
        self._loop, self._open_first = loop, open_first

    def _send(self, request: Request) -> guest._Line:
        return _Line(self._loop(), request)

    async def _answer_to(self, request: Request) -> guest._Line:
        line = _Line(self._loop(), request)
        try:
            await await_steps(line.until_answered())
        except BaseException:  # which withdraws a request for approval
            line.socket.close()
            raise
        return line

    def __enter__(self) -> guest.Effect:
        self._loop().check()
        effect = super().__enter__()
        with self._unless_stopped():
            self._loop().check()
        return effect

    async def __aenter__(self) -> guest.Effect:
        if self._open_first:
            await self._open_first()
        await self._loop().acheck()
        effect = await super().__aenter__()
        with self._unless_stopped():
            await self._loop().acheck()
        return effect

    @contextlib.contextmanager
    def _unless_stopped(self) -> Iterator[None]:
        """Nothing freezes or kills the caller, and a pause or a stop can come before it reads its answer."""
        try:
            yield
        except BaseException:
            with self._line.socket if self._line else contextlib.nullcontext():
                if not self._effect.already_done:
                    with contextlib.suppress(Exception):  # it then stays unknown
                        self._end("failed", "it never started")
            raise
