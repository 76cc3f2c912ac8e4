"""Sandbox and AsyncSandbox: one run that executes many commands."""

import asyncio
import functools
import os
from collections.abc import Generator, Mapping, Sequence
from typing import Any, Self, Unpack

from msgspec.structs import replace

from agent_run._api import sandbox_calls as calls
from agent_run._api import snapshots
from agent_run._api.arguments import Command, launch_request, plain
from agent_run._api.background import AsyncBackgroundCommand, BackgroundCommand
from agent_run._api.handle import AsyncHandle, Handle
from agent_run._api.late_spending import spend
from agent_run._api.loop_calls import Check, EffectBlock, Loop
from agent_run._api.snapshots import Snapshot
from agent_run._policy.options import Duration, Options, Path
from agent_run._supervisor.client.capture import DEFAULT_MAX_OUTPUT, Capture, Input, OnOutput, Result
from agent_run._supervisor.client.launching import Reply, launch, next_reply
from agent_run._supervisor.client.waiting import Steps, await_steps, block, in_thread
from agent_run._supervisor.client.workers import Worker
from agent_run._supervisor.request import LaunchRequest
from agent_run.errors import Error, SandboxClosed


class _Opened:
    def __init__(self, where: Reply, worker: Worker | None) -> None:
        """The sandbox lasts as long as the worker's channel is open, unless it is detached."""
        self.where, self._worker, self._opener = where, worker, os.getpid()

    @functools.cached_property
    def loop(self) -> Loop:
        return Loop(self.where)

    def close(self) -> Steps[None]:
        yield from calls.close(self.where)
        worker, self._worker = self._worker, None
        if worker:
            yield from next_reply(worker.channel)  # passes on what the supervisor noted at the end
            worker.close()

    def leave(self) -> Steps[None]:
        if not self.where["detached"] and os.getpid() == self._opener:  # not in a fork that unwinds
            yield from self.close()


def _request(idle_timeout: Duration | None, options: Options) -> LaunchRequest:
    return launch_request(["sandbox"], options, is_sandbox=True, idle_timeout=plain(idle_timeout))


def _open(request: LaunchRequest) -> Steps[_Opened]:
    launched = yield from launch(request, Capture(0, None), None)
    where = launched.address
    if where["type"] != "started":
        launched.worker.close()
        raise SandboxClosed(f"the sandbox ended as it opened ({where['outcome']}: {where['reason']})")
    if where["detached"]:
        launched.worker.close()
    return _Opened(where, None if where["detached"] else launched.worker)


def _attach(run_id: str) -> _Opened:
    return _Opened(block(calls.attach(run_id)), None)


class Sandbox(Handle):
    """One run that executes many commands, also concurrently.

    Files, the temp directory and background processes persist between commands. It ends with `close()`, at
    the end of a `with` block, or with the caller. A detached one outlasts the last two, until it has had no
    command for `idle_timeout`.
    """

    def __init__(self, *, idle_timeout: Duration | None = None, **options: Unpack[Options]) -> None:
        self._adopt(block(_open(_request(idle_timeout, options))))

    def _adopt(self, opened: _Opened) -> None:
        super().__init__(opened.where)
        self._opened = opened
        self.cwd: str = opened.where["cwd"]
        """Where commands start, and relative paths."""

    @classmethod
    def attach(cls, run_id: str) -> Self:
        """Reach a sandbox that was opened with `detach=True`, by id or name, from any process."""
        sandbox = cls.__new__(cls)
        sandbox._adopt(_attach(run_id))
        return sandbox

    def exec(
        self,
        command: Command,
        *,
        timeout: Duration | None = None,
        input: Input | None = None,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        on_output: OnOutput | None = None,
        max_output: int = DEFAULT_MAX_OUTPUT,
    ) -> Result:
        """Returns when the command itself exits. A timeout kills its whole tree, and nothing else."""
        where = self._opened.where
        return block(calls.execute(where, command, timeout, input, env, cwd, on_output, max_output))

    def start(
        self,
        command: Command,
        *,
        timeout: Duration | None = None,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        tty: bool = False,
        on_output: OnOutput | None = None,
        max_output: int = DEFAULT_MAX_OUTPUT,
    ) -> BackgroundCommand:
        """Returns once the command is running. With `tty`, it gets a terminal in place of pipes."""
        steps = calls.start(self._opened.where, command, timeout, env, cwd, tty, on_output, max_output)
        return BackgroundCommand(block(steps))

    def read_file(self, path: Path, *, max_bytes: int = calls.DEFAULT_MAX_FILE) -> bytes:
        """Read with the run's own rights. Raises the usual OSError, and EFBIG past the limit."""
        return block(calls.read_file(self._opened.where, path, max_bytes))

    def write_file(self, path: Path, content: Input) -> None:
        """Write with the run's own rights, making any missing parents. Raises the usual OSError."""
        block(calls.write_file(self._opened.where, path, content))

    def check(self) -> None:
        """Raise SwitchedOff or SandboxClosed if the sandbox has been stopped. While it is paused, wait."""
        self._opened.loop.check()

    def report(
        self, *, turns: int = 0, tokens: int = 0, usd: float = 0, requests: int = 0, errors: int = 0
    ) -> None:
        """Add to what the run has spent. If that passes a budget, the next `check` raises."""
        amounts = {"turns": turns, "tokens": tokens, "usd": usd, "requests": requests, "errors": errors}
        block(spend(self._opened.loop, "report", amounts))

    def effect(
        self,
        name: str,
        *,
        tier: int = 2,
        key: str | None = None,
        compensate: Sequence[str] | None = None,
        detail: str | None = None,
        residue: str | None = None,
        check: Check | None = None,
    ) -> EffectBlock:
        """As `guest.effect`, but a stop or a spent budget raises what `check` does."""
        request = {"name": name, "tier": tier, "key": key, "compensate": compensate}
        return EffectBlock(request | {"detail": detail, "residue": residue}, check, lambda: self._opened.loop)

    def snapshot(self) -> Snapshot:
        """Record the workspace and the `write:` trees. The sandbox is paused meanwhile."""
        return snapshots.take(self._opened.where)

    def restore(self, snapshot: Snapshot) -> None:
        """Put those trees back as they were, whoever changed them. Processes pause, and then go on."""
        snapshots.restore(self._opened.where, snapshot)

    def close(self) -> None:
        """End the sandbox and all that runs in it, detached or not."""
        block(self._opened.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        block(self._opened.leave())


class AsyncSandbox(AsyncHandle):
    """`Sandbox`, for asyncio. It opens with `async with`, `await`, or its first call."""

    def __init__(self, *, idle_timeout: Duration | None = None, **options: Unpack[Options]) -> None:
        self._request = _request(idle_timeout, options)
        self._opened: _Opened | None = None
        self._opening = asyncio.Lock()
        self._is_closed = False

    @classmethod
    async def attach(cls, run_id: str) -> Self:
        """Reach a sandbox that was opened with `detach=True`, by id or name, from any process."""
        sandbox = cls()
        sandbox._opened = await in_thread(_attach, run_id)
        return sandbox

    @property
    def run_id(self) -> str:
        return str(self._where_now()["run_id"])

    @property
    def cwd(self) -> str:
        """Where commands start, and relative paths."""
        return str(self._where_now()["cwd"])

    def _opened_now(self) -> _Opened:
        if self._opened is None:
            raise Error("this sandbox is not open yet. Await it first, or use `async with`")
        return self._opened

    def _where_now(self) -> Reply:
        return self._opened_now().where

    async def _loop(self) -> Loop:
        await self._where()
        return self._opened_now().loop

    async def _where(self) -> Reply:
        if self._opened is None:
            async with self._opening:
                if self._is_closed:
                    raise SandboxClosed("the sandbox was closed before it opened. Open a new one")
                self._opened = self._opened or await await_steps(_open(self._request))
        return self._opened.where

    async def _handle(self) -> Handle:
        return Handle(await self._where())

    async def exec(
        self,
        command: Command,
        *,
        timeout: Duration | None = None,
        input: Input | None = None,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        on_output: OnOutput | None = None,
        max_output: int = DEFAULT_MAX_OUTPUT,
    ) -> Result:
        """As `Sandbox.exec`. Cancelling the task kills the command's whole tree."""
        where = await self._where()
        steps = calls.execute(where, command, timeout, input, env, cwd, on_output, max_output)
        return await await_steps(steps)

    async def start(
        self,
        command: Command,
        *,
        timeout: Duration | None = None,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        tty: bool = False,
        on_output: OnOutput | None = None,
        max_output: int = DEFAULT_MAX_OUTPUT,
    ) -> AsyncBackgroundCommand:
        """As `Sandbox.start`. `on_output` is called in the event loop."""
        steps = calls.start(await self._where(), command, timeout, env, cwd, tty, on_output, max_output)
        return AsyncBackgroundCommand(await await_steps(steps))

    async def read_file(self, path: Path, *, max_bytes: int = calls.DEFAULT_MAX_FILE) -> bytes:
        return await await_steps(calls.read_file(await self._where(), path, max_bytes))

    async def write_file(self, path: Path, content: Input) -> None:
        await await_steps(calls.write_file(await self._where(), path, content))

    async def check(self) -> None:
        await (await self._loop()).acheck()

    async def report(
        self, *, turns: int = 0, tokens: int = 0, usd: float = 0, requests: int = 0, errors: int = 0
    ) -> None:
        amounts = {"turns": turns, "tokens": tokens, "usd": usd, "requests": requests, "errors": errors}
        await await_steps(spend(await self._loop(), "report", amounts))

    def effect(
        self,
        name: str,
        *,
        tier: int = 2,
        key: str | None = None,
        compensate: Sequence[str] | None = None,
        detail: str | None = None,
        residue: str | None = None,
        check: Check | None = None,
    ) -> EffectBlock:
        """As `Sandbox.effect`, for `async with`. Cancelling the task withdraws a request for approval."""
        request = {"name": name, "tier": tier, "key": key, "compensate": compensate}
        request |= {"detail": detail, "residue": residue}
        return EffectBlock(request, check, lambda: self._opened_now().loop, self._where)

    async def snapshot(self) -> Snapshot:
        return await snapshots.cancellable(snapshots.take, await self._where())

    async def restore(self, snapshot: Snapshot) -> None:
        """As `Sandbox.restore`. Cancelling the task leaves it partly done; calling it again finishes it."""
        await snapshots.cancellable(snapshots.restore, await self._where(), snapshot)

    async def close(self) -> None:
        async with self._opening:
            self._is_closed = True
        if self._opened:
            await await_steps(self._opened.close())

    async def __aenter__(self) -> Self:
        await self._where()
        return self

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aexit__(self, *_: object) -> None:
        if self._opened:
            await await_steps(self._opened.leave())


def for_an_adapter(sandbox: AsyncSandbox) -> AsyncSandbox:
    """Frameworks and models use /tmp by name. So one that is not open yet gets it by default."""
    sandbox._request = replace(sandbox._request, is_for_an_adapter=True)
    return sandbox
