"""Each call is written once, as steps that yield the descriptors they wait for, and is driven in two ways."""

import asyncio
import math
import select
import time
from collections.abc import Callable, Coroutine, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ParamSpec, TypeVar, cast

from agent_run._sandbox.posix.polling import new_poller

P = ParamSpec("P")
T = TypeVar("T")

_LONGEST_POLL_SECONDS = 86400  # poll takes a 32-bit count of milliseconds

# Yields descriptors to wait for, and is sent those that are ready.
Steps = Generator[Sequence[int], Sequence[int], T]


class Writable(int):
    """A descriptor that is awaited for room to write. Any other is awaited for something to read."""


def _ready(wanted: Sequence[int], milliseconds: int | None) -> list[int]:
    poller = new_poller()
    for descriptor in wanted:
        poller.register(descriptor, select.POLLOUT if isinstance(descriptor, Writable) else select.POLLIN)
    return [descriptor for descriptor, _ in poller.poll(milliseconds)]


def _ready_by(wanted: Sequence[int], deadline: float) -> list[int]:
    while (left := deadline - time.monotonic()) > 0:
        if ready := _ready(wanted, math.ceil(min(left, _LONGEST_POLL_SECONDS) * 1000)):
            return ready
    raise TimeoutError


def block(steps: Steps[T], deadline: float | None = None) -> T:
    """Past the deadline, it closes the steps and raises TimeoutError."""
    try:
        wanted = next(steps)
        while True:
            wanted = steps.send(_ready(wanted, None) if deadline is None else _ready_by(wanted, deadline))
    except StopIteration as done:
        return cast(T, done.value)
    finally:
        steps.close()


async def await_steps(steps: Steps[T]) -> T:
    """Cancelling the task closes the steps, which kills what they started."""
    loop = asyncio.get_running_loop()
    try:
        wanted = next(steps)
        while True:
            woken = asyncio.Event()
            for descriptor in wanted:
                watch = loop.add_writer if isinstance(descriptor, Writable) else loop.add_reader
                watch(descriptor, woken.set)
            try:
                await woken.wait()
            finally:
                for descriptor in wanted:
                    forget = loop.remove_writer if isinstance(descriptor, Writable) else loop.remove_reader
                    forget(descriptor)
            wanted = steps.send(_ready(wanted, 0))
    except StopIteration as done:
        return cast(T, done.value)
    finally:
        steps.close()


async def in_thread(function: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> T:
    """In a thread of its own: a kill must not queue behind whatever fills the loop's executor."""
    executor = ThreadPoolExecutor(1, "agent-run")
    future = executor.submit(function, *arguments, **keywords)
    executor.shutdown(wait=False)
    return await asyncio.shield(asyncio.wrap_future(future))


_tasks: set[object] = set()


def start_task(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """A task that lives on even if nobody awaits it. The event loop itself holds tasks only weakly."""
    _tasks.add(task := asyncio.create_task(work))
    task.add_done_callback(_tasks.discard)
    return task
