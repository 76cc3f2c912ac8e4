"""The Inspect sandbox type `agent-run`. Inspect finds it by an entry point. Only `guard` is public."""

import errno
import os
import pwd
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal, overload

from agent_run import AsyncSandbox, PolicyError
from agent_run._api.sandbox import for_an_adapter
from agent_run._supervisor.client.inside import is_inside
from agent_run._supervisor.request import MAX_CHILDREN
from agent_run.integrations import _results
from agent_run.integrations._guard import Box, Guard, Tiers, checked_tiers

with _results.needs_extra("inspect"):
    import anyio
    from inspect_ai.solver import Generate, Solver, TaskState, solver
    from inspect_ai.util import (
        ExecResult,
        OutputLimitExceededError,
        SandboxEnvironment,
        SandboxEnvironmentConfigType,
        SandboxEnvironmentLimits,
        SandboxTimeoutError,
        SandboxUnavailableError,
        SandboxUserUnsupportedError,
        sandboxenv,
    )

    from agent_run.integrations._inspect_guard import guard_tools, watch, watched

__all__ = ["guard"]

_PROFILE = "coding"  # where the task names none


@solver(name="guard")
def guard(box: Box | None = None, *, tiers: Tiers | None = None) -> Solver:
    """For `Task(..., setup=)`. A sample ends at an operator's limit once the sandbox has been stopped.

    `box` defaults to the sample's own sandbox, whose calls to models are checked and counted even without
    this. It adds the same for tools. `tiers` gives tools a tier by name, or all others with "*". A tier 3
    tool waits for `agent-ctl approve`.
    """
    checked_tiers(tiers)

    async def solve(state: TaskState, generate: Generate) -> TaskState:
        if box is not None:
            watch(box)
        if (sample := watched.get()) is None:
            raise PolicyError('guard has no sandbox. Give it one, or give the task sandbox="agent-run"')
        guard_tools(Guard(sample.box, tiers), state.uuid)
        return state

    return solve


@sandboxenv(name="agent-run")
class _Environment(SandboxEnvironment):
    def __init__(self, sandbox: AsyncSandbox, workspace: str) -> None:
        super().__init__()
        self._sandbox, self._workspace = sandbox, workspace

    @classmethod
    def default_concurrency(cls) -> int | None:
        return MAX_CHILDREN if is_inside() else None

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        if not isinstance(config, str | None):
            raise PolicyError('the config must name a profile or its file, like ("agent-run", "coding")')
        workspace = _make_workspace()
        try:
            sandbox = AsyncSandbox(profile=config or _PROFILE, workspace=workspace, detach=False)
            watch(sandbox)  # Inspect runs the sample in this context
            await for_an_adapter(sandbox)
        except BaseException:
            await _remove(workspace)
            raise
        return {"default": cls(sandbox, workspace)}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        watched.set(None)
        with anyio.CancelScope(shield=True):
            for environment in environments.values():
                own = environment.as_type(_Environment)
                await own._sandbox.close()
                await _remove(own._workspace)

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        _check_user(user)
        limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        with _as_inspect_errors(*cmd):
            result = await self._sandbox.exec(
                cmd, input=input, cwd=cwd, env=env, timeout=timeout, max_output=limit
            )
            _results.raise_if_ended(result)
        if result.code == "timeout":
            raise SandboxTimeoutError(result.reason, _results.whole_output(result), reason="command")
        if result.code == "not-executable":
            raise PermissionError(errno.EACCES, result.reason, cmd[0])
        if result.truncated:
            raise OutputLimitExceededError(
                SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR, _results.whole_output(result)
            )
        status, stdout = _results.exit_code(result), _results.decoded(result.stdout)
        return ExecResult(status == 0, status, stdout, _results.stderr_with_notes(result))

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        _check_user(user)
        with _as_inspect_errors(file), _results.explaining_refused_writes():
            await self._sandbox.write_file(file, contents)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        _check_user(user)
        limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        try:
            with _as_inspect_errors(file):
                content = await self._sandbox.read_file(file, max_bytes=limit)
        except OSError as error:
            if error.errno != errno.EFBIG:
                raise
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None) from None
        return content.decode() if text else content


@contextmanager
def _as_inspect_errors(*words: str) -> Iterator[None]:
    if any("\0" in word for word in words):
        raise ValueError("embedded null byte")  # by these words Inspect knows to tell the model, and go on
    try:
        yield
    except _results.ENDED as error:
        raise SandboxUnavailableError(str(error)) from error


def _check_user(user: str | None) -> None:
    """Whoever asks for root wants its powers, and even root's own runs have none."""
    if user is None:
        return
    with suppress(KeyError):
        if 0 != os.geteuid() == (int(user) if user.isdecimal() else pwd.getpwnam(user).pw_uid):
            return
    raise SandboxUserUnsupportedError(
        f"a run has one unprivileged user, so it cannot act as {user!r}. Leave out `user`"
    )


def _make_workspace() -> str:
    """A run's temp directory is its own, so no sandbox that it opens could see a workspace there."""
    if not is_inside():
        return tempfile.mkdtemp(prefix="agent-run-sample-")
    try:
        return tempfile.mkdtemp(prefix="agent-run-sample-", dir=os.getcwd())
    except OSError as error:
        raise PolicyError(
            f"inside a run, a sample's workspace is made in the current directory ({error.strerror}). "
            "Start the run with: --grant workspace_rw"
        ) from None


async def _remove(workspace: str) -> None:
    """A sample can leave locked directories, links that lead outside, and trees too deep for shutil."""
    with anyio.CancelScope(shield=True):
        await anyio.run_process(["chmod", "-R", "u+rwX", workspace], check=False)
        await anyio.run_process(["rm", "-rf", workspace], check=False)
