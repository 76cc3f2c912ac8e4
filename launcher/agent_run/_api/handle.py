"""What runs and sandboxes have in common: an id, and ways to stop them."""

from __future__ import annotations

from agent_run._api import control
from agent_run._api.arguments import Duration
from agent_run._supervisor.client.replies import Reply
from agent_run._supervisor.client.waiting import in_thread


class Handle:
    def __init__(self, address: Reply) -> None:
        self.run_id: str = address["run_id"]
        self._state: str = address["state"]

    def __repr__(self) -> str:
        return f"<agent_run.{type(self).__name__} {self.run_id}>"

    def stop(self, *, grace: Duration | None = None, reason: str | None = None) -> None:
        """SIGTERM to every process, then the kill. Returns once all are gone."""
        control.stop(self._state, self.run_id, "clean", grace, reason)

    def kill(self, *, reason: str | None = None) -> None:
        """Freeze and kill every process. Returns once all are gone."""
        control.stop(self._state, self.run_id, "emergency", None, reason)

    def pause(self) -> None:
        control.set_paused(self._state, self.run_id, True)

    def unpause(self) -> None:
        control.set_paused(self._state, self.run_id, False)


class AsyncHandle:
    async def _handle(self) -> Handle:
        raise NotImplementedError

    async def stop(self, *, grace: Duration | None = None, reason: str | None = None) -> None:
        """SIGTERM to every process, then the kill. Returns once all are gone."""
        await in_thread((await self._handle()).stop, grace=grace, reason=reason)

    async def kill(self, *, reason: str | None = None) -> None:
        """Freeze and kill every process. Returns once all are gone."""
        await in_thread((await self._handle()).kill, reason=reason)

    async def pause(self) -> None:
        await in_thread((await self._handle()).pause)

    async def unpause(self) -> None:
        await in_thread((await self._handle()).unpause)
