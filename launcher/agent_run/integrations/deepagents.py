"""A sandbox as a deepagents backend, and as the guard of an agent's loop."""

import asyncio
import errno
import os
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self, TypeVar, Unpack

from agent_run import AsyncSandbox, Options, PolicyError
from agent_run._api.sandbox import for_an_adapter
from agent_run.integrations import _results
from agent_run.integrations._guard import Box, Guard, Tiers

with _results.needs_extra("deepagents"):
    from deepagents.backends.protocol import ExecuteResponse, FileDownloadResponse, FileUploadResponse
    from deepagents.backends.sandbox import BaseSandbox
    from langchain.agents.middleware import AgentMiddleware

    from agent_run.integrations._deepagents_guard import AgentRunGuard

__all__ = ["AgentRunSandbox", "guard"]

_T = TypeVar("_T")
_INVALID_PATH = "invalid_path"
_FILE_ERRORS: dict[int | None, str] = {
    errno.ENOENT: "file_not_found",
    errno.EACCES: "permission_denied",
    errno.EPERM: "permission_denied",
    errno.EISDIR: "is_directory",
    errno.ENOTDIR: _INVALID_PATH,
}


class AgentRunSandbox(BaseSandbox):
    """Opens one sandbox with these options. It lasts until `close()` or the end of a `with` block.

    `command_timeout` is for commands that the model gives no timeout. Once the sandbox has ended, every call
    raises `SwitchedOff` or `SandboxClosed`, which ends the agent's run.
    """

    def __init__(
        self, *, command_timeout: float | None = _results.DEFAULT_COMMAND_SECONDS, **options: Unpack[Options]
    ) -> None:
        self._command_timeout = command_timeout
        # deepagents calls one object both ways, and only an awaited command can be cancelled.
        self._sandbox = for_an_adapter(AsyncSandbox(**options))
        _block(self._sandbox.__aenter__())

    @property
    def id(self) -> str:
        """The run's id, as `agent-ctl` shows it."""
        return self._sandbox.run_id

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        return _block(self.aexecute(command, timeout=timeout))

    async def aexecute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        seconds = (self._command_timeout if timeout is None else timeout) or None  # 0 asks for no timeout
        try:
            result = await self._sandbox.exec([_results.SHELL, "-c", command], timeout=seconds)
        except PolicyError as error:
            raise ValueError(str(error)) from None  # which deepagents shows to the model
        _results.raise_if_ended(result)
        return ExecuteResponse(_results.whole_output(result), _results.exit_code(result), result.truncated)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return _block(self.aupload_files(files))

    async def aupload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return [await self._upload(path, content) for path, content in files]

    async def _upload(self, path: str, content: bytes) -> FileUploadResponse:
        try:
            with _results.explaining_refused_writes():
                await self._sandbox.write_file(_absolute(path), content)
        except PermissionError as error:
            return FileUploadResponse(path, error=error.strerror)
        except (OSError, PolicyError) as error:
            return FileUploadResponse(path, error=_file_error(error))
        return FileUploadResponse(path)

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return _block(self.adownload_files(paths))

    async def adownload_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return [await self._download(path) for path in paths]

    async def _download(self, path: str) -> FileDownloadResponse:
        try:
            return FileDownloadResponse(path, content=await self._sandbox.read_file(_absolute(path)))
        except (OSError, PolicyError) as error:
            return FileDownloadResponse(path, error=_file_error(error))

    def close(self) -> None:
        """End the sandbox and all that runs in it."""
        _block(self._sandbox.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def guard(box: AgentRunSandbox | Box, *, tiers: Tiers | None = None) -> AgentMiddleware[Any, Any, Any]:
    """For `create_deep_agent(..., middleware=[...])`. It raises SwitchedOff or SandboxClosed after a stop.

    It checks the switch and the budgets before each call to a model or a tool, and reports turns and tokens.
    `tiers` gives tools a tier by name, or all others with "*". A tier 3 tool waits for `agent-ctl approve`.
    """
    return AgentRunGuard(Guard(box._sandbox if isinstance(box, AgentRunSandbox) else box, tiers))


def _absolute(path: str) -> str:
    if not os.path.isabs(path):
        raise PolicyError("deepagents takes only absolute paths")
    return path


def _file_error(error: OSError | PolicyError) -> str:
    if isinstance(error, PolicyError):
        return _INVALID_PATH
    return _FILE_ERRORS.get(error.errno) or error.strerror or str(error)


def _block(call: Coroutine[Any, Any, _T]) -> _T:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        with ThreadPoolExecutor(1) as executor:  # a thread can run only one loop
            return executor.submit(lambda: _block(call)).result()
    # With a factory, the thread's own current loop is left as it was.
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        return runner.run(call)
