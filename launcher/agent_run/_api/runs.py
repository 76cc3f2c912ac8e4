"""run and start, and their asyncio twins."""

import asyncio
import threading
from concurrent.futures import Future
from typing import Unpack

from agent_run._api.arguments import Command, launch_request, words_of
from agent_run._api.handle import AsyncHandle, Handle
from agent_run._policy.options import Options
from agent_run._supervisor.client.capture import DEFAULT_MAX_OUTPUT, Capture, Input, OnOutput, Result
from agent_run._supervisor.client.launching import Launched, launch
from agent_run._supervisor.client.waiting import Steps, await_steps, block, start_task


def _launch(
    command: Command, input: Input | None, on_output: OnOutput | None, max_output: int, options: Options
) -> Steps[Launched]:
    may_have_entrypoint = options.get("profile") or options.get("entrypoint")
    words = [] if may_have_entrypoint and command in ([], ()) else words_of(command)
    return launch(launch_request(words, options), Capture(max_output, on_output), input)


def _to_the_end(launching: Steps[Launched]) -> Steps[Result]:
    return (yield from (yield from launching).follow())


def run(
    command: Command,
    *,
    input: Input | None = None,
    on_output: OnOutput | None = None,
    max_output: int = DEFAULT_MAX_OUTPUT,
    **options: Unpack[Options],
) -> Result:
    """Run a command to its end. Raises a LaunchError only if it is not launched at all."""
    return block(_to_the_end(_launch(command, input, on_output, max_output, options)))


async def arun(
    command: Command,
    *,
    input: Input | None = None,
    on_output: OnOutput | None = None,
    max_output: int = DEFAULT_MAX_OUTPUT,
    **options: Unpack[Options],
) -> Result:
    """`run`, for asyncio. Cancelling the task kills the command."""
    return await await_steps(_to_the_end(_launch(command, input, on_output, max_output, options)))


class Run(Handle):
    """A run that `start` began. A thread takes in its output, so that it never waits for a reader."""

    def __init__(self, launched: Launched) -> None:
        super().__init__(launched.address)
        self._result: Future[Result] = Future()
        self._result.set_running_or_notify_cancel()
        threading.Thread(target=self._follow, args=[launched], name="agent-run", daemon=True).start()

    def _follow(self, launched: Launched) -> None:
        try:
            self._result.set_result(block(launched.follow()))
        except BaseException as error:
            self._result.set_exception(error)

    def wait(self, timeout: float | None = None) -> Result:
        """Raises TimeoutError if it has not ended by then, and leaves it running."""
        return self._result.result(timeout)


class AsyncRun(AsyncHandle):
    """A run that `astart` began."""

    def __init__(self, launched: Launched) -> None:
        self.run_id: str = launched.address["run_id"]
        self._plain = Handle(launched.address)
        self._is_detached: bool = launched.address["detached"]
        self._following = start_task(await_steps(launched.follow()))

    async def _handle(self) -> Handle:
        return self._plain

    async def wait(self) -> Result:
        """Cancelling the task kills the run, unless it is detached."""
        try:
            return await asyncio.shield(self._following)
        except asyncio.CancelledError:
            if not self._is_detached:
                await self.kill(reason="the task that waited for it was cancelled")
            raise


def start(
    command: Command,
    *,
    input: Input | None = None,
    on_output: OnOutput | None = None,
    max_output: int = DEFAULT_MAX_OUTPUT,
    **options: Unpack[Options],
) -> Run:
    """Start a command, and return once it is running. It dies with the caller, unless it is detached."""
    return Run(block(_launch(command, input, on_output, max_output, options)))


async def astart(
    command: Command,
    *,
    input: Input | None = None,
    on_output: OnOutput | None = None,
    max_output: int = DEFAULT_MAX_OUTPUT,
    **options: Unpack[Options],
) -> AsyncRun:
    """`start`, for asyncio."""
    return AsyncRun(await await_steps(_launch(command, input, on_output, max_output, options)))
