"""The Operator as the Python API presents it. Notes go to the logger, and a failure is an exception."""

import contextlib
from collections.abc import Iterator

from agent_run._api.arguments import plain
from agent_run._control.lookup import Selection
from agent_run._control.operator import Operator, load_stops
from agent_run._control.reports import StopReport
from agent_run._policy.options import Duration
from agent_run._policy.values import parse_duration_or_zero
from agent_run._sandbox.host.account import actor
from agent_run._state.store import Store
from agent_run._supervisor.client import inside
from agent_run._supervisor.client.launching import Reply, warn
from agent_run._supervisor.client.waiting import in_thread
from agent_run.errors import Error

load_stops()


@contextlib.contextmanager
def operating(root: str | None = None) -> Iterator[Operator]:
    if inside.is_inside():  # it would work a switch in the run's own home, which stops nothing
        raise Error(
            "a run cannot reach the master switch. Use it from outside, or stop() what this run started"
        )
    with Store(root, warn) as store:
        yield Operator(store, actor())


def check(report: StopReport) -> None:
    for note in report.notes:
        warn(note)
    if report.left:
        left = "; ".join(f"run {one.run}: {', '.join(one.processes) or 'its init'}" for one in report.left)
        raise Error(f"not every process is gone. Left: {left}")


class Handle:
    """What runs and sandboxes have in common: an id, and ways to stop them."""

    def __init__(self, address: Reply) -> None:
        self.run_id: str = address["run_id"]
        self._root: str = address["state"]  # none inside a run
        self._selection = Selection([self.run_id], is_exact=True)

    def __repr__(self) -> str:
        return f"<agent_run.{type(self).__name__} {self.run_id}>"

    def stop(self, *, grace: Duration | None = None, reason: str | None = None) -> None:
        """SIGTERM to every process, then the kill. Returns once all are gone."""
        seconds = None if grace is None else parse_duration_or_zero(plain(grace), "grace")
        if not self._root:
            inside.operate(self.run_id, "stop", grace=seconds, reason=reason)
            return
        with operating(self._root) as operator:
            check(operator.stop(self._selection, grace=seconds, reason=reason))

    def kill(self, *, reason: str | None = None) -> None:
        """Freeze and kill every process. Returns once all are gone."""
        if not self._root:
            inside.operate(self.run_id, "kill", reason=reason)
            return
        with operating(self._root) as operator:
            check(operator.kill(self._selection, reason=reason))

    def pause(self) -> None:
        if self._root:
            with operating(self._root) as operator:
                has_failed = bool(operator.pause(self._selection).failed)
        else:
            has_failed = inside.operate(self.run_id, "pause").get("has_failed", False)
        if has_failed:
            raise Error(f"run {self.run_id} could not be brought to rest. To end it, use kill()")

    def unpause(self) -> None:
        if not self._root:
            inside.operate(self.run_id, "unpause")
            return
        with operating(self._root) as operator:
            operator.unpause(self._selection)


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
