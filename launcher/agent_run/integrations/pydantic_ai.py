"""A sandbox as a pydantic-ai workspace, and as the guard of an agent's loop."""

import os
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any

from agent_run import AsyncSandbox, Error, PolicyError, Result, SandboxClosed
from agent_run._api.sandbox import for_an_adapter
from agent_run.integrations import _results
from agent_run.integrations._guard import Box, Guard, Tiers

with _results.needs_extra("pydantic-ai"):
    from pydantic_ai.capabilities import AbstractCapability
    from pydantic_ai.workspaces import (
        CommandResult,
        FileEntry,
        Workspace,
        WorkspaceOutputLimitError,
        WorkspaceRef,
        WorkspaceTimeoutError,
        WorkspaceUnavailableError,
    )

    from agent_run.integrations._pydantic_ai_guard import capability_for

__all__ = ["AgentRunWorkspace", "guard"]

_PROVIDER = "agent-run"
_MAX_OUTPUT = 10 << 20


def guard(box: Box, *, tiers: Tiers | None = None) -> AbstractCapability[Any]:
    """For `Agent(..., capabilities=[...])`. A run raises SwitchedOff or SandboxClosed after a stop.

    It checks the switch and the budgets before each call to a model or a tool, and reports turns and tokens.
    `tiers` gives tools a tier by name, or all others with "*". A tier 3 tool waits for `agent-ctl approve`.
    """
    return capability_for(Guard(box, tiers))


class _Commands:
    """A backend with commands alone, from which pydantic-ai derives file operations."""

    def __init__(self, source: AsyncSandbox | WorkspaceRef) -> None:
        self._source = source

    @property
    def ref(self) -> WorkspaceRef | None:
        if isinstance(self._source, WorkspaceRef):
            return self._source
        try:
            return WorkspaceRef(provider=_PROVIDER, id=self._source.run_id)
        except Error:
            return None  # not open yet

    async def _open(self) -> AsyncSandbox:
        source = self._source
        if isinstance(source, WorkspaceRef):
            try:
                sandbox = await AsyncSandbox.attach(source.id)
            except PolicyError as error:
                raise SandboxClosed(str(error)) from None
            # A name would attach too, and can pass to another sandbox once this one is stopped.
            if sandbox.run_id != source.id:
                raise SandboxClosed(f"{source.id} is not a sandbox's whole id. Give the workspace's ref")
            self._source = source = sandbox
        return await source

    @asynccontextmanager
    async def _sandbox(self) -> AsyncIterator[AsyncSandbox]:
        try:
            sandbox = await self._open()
            try:
                yield sandbox
            except PolicyError as error:
                raise ValueError(str(error)) from None
        except _results.ENDED as error:
            raise WorkspaceUnavailableError(str(error)) from error

    async def _exec(
        self, words: Sequence[str], env: Mapping[str, str] | None = None, timeout: float | None = None
    ) -> Result:
        async with self._sandbox() as sandbox:
            result = await sandbox.exec(words, env=env, timeout=timeout, max_output=_MAX_OUTPUT)
            _results.raise_if_ended(result)
        return result

    async def working_dir(self) -> str:
        async with self._sandbox() as sandbox:
            return sandbox.cwd

    async def run(
        self,
        command: str | Sequence[str],
        *,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> CommandResult:
        if isinstance(command, str) != shell:
            raise TypeError("give a string with shell=True, or a list of words without it")
        words = ["/bin/sh", "-c", command] if isinstance(command, str) else command
        result = await self._exec(words, env, timeout)
        stdout, stderr = _results.decoded(result.stdout), _results.stderr_with_notes(result)
        if result.code == "timeout":
            raise WorkspaceTimeoutError(_results.notes(result).strip(), stdout=stdout, stderr=stderr)
        if result.truncated:
            # The error holds beginnings, and only the first half of what was kept is one.
            stdout, stderr = (
                _results.decoded(kept[: _MAX_OUTPUT // 2]) for kept in (result.stdout, result.stderr)
            )
            message = f"The output is over {_MAX_OUTPUT} bytes. Send it to a file, and read a part of that."
            raise WorkspaceOutputLimitError(
                _results.joined(message, *result.denials), limit=_MAX_OUTPUT, stdout=stdout, stderr=stderr
            )
        return CommandResult(exit_code=_results.exit_code(result), stdout=stdout, stderr=stderr)


class AgentRunWorkspace(_Commands):
    """A `WorkspaceBackend` on a sandbox, or on the ref of one that was opened with `detach=True`.

    It never closes the sandbox. Once that has ended, commands and file operations raise
    `WorkspaceUnavailableError`.
    """

    def __init__(self, sandbox: AsyncSandbox | WorkspaceRef, /) -> None:
        if not isinstance(sandbox, AsyncSandbox | WorkspaceRef):
            raise TypeError(f"{sandbox!r} will not do. Give an agent_run.AsyncSandbox or a WorkspaceRef")
        if isinstance(sandbox, WorkspaceRef) and sandbox.provider != _PROVIDER:
            raise ValueError(f"this ref belongs to {sandbox.provider!r}. Give it to that provider's backend")
        super().__init__(for_an_adapter(sandbox) if isinstance(sandbox, AsyncSandbox) else sandbox)

    async def _derived(self) -> Workspace:
        async with self._sandbox() as sandbox:
            return Workspace(_Commands(sandbox))

    async def read_bytes(self, path: str) -> bytes:
        async with self._sandbox() as sandbox:
            return await sandbox.read_file(path)

    async def write_bytes(self, path: str, data: bytes) -> None:
        async with self._sandbox() as sandbox:
            with _results.explaining_refused_writes():
                await sandbox.write_file(path, data)

    async def realpath(self, path: str) -> str:
        result = await self._exec(["realpath", "-m", "--", path])
        if result.exit_code == 0:
            return os.fsdecode(result.stdout.removesuffix(b"\n"))
        return await (await self._derived()).realpath(path)  # BusyBox has no -m

    async def stat(self, path: str) -> FileEntry:
        return await (await self._derived()).stat(path)

    async def list_dir(self, path: str) -> Sequence[FileEntry]:
        return await (await self._derived()).list_dir(path)

    async def make_dir(self, path: str) -> None:
        await (await self._derived()).make_dir(path)

    async def remove(self, path: str) -> None:
        await (await self._derived()).remove(path)

    async def exists(self, path: str) -> bool:
        return await (await self._derived()).exists(path)
