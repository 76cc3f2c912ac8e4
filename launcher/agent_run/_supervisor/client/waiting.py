"""Each call is written once, as steps that yield the descriptors they wait for, and is driven in two ways."""

import asyncio
import math
import select
import time
from collections.abc import Callable, Coroutine, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ParamSpec, TypeVar, cast

from agent_run._sandbox.posix.polling import new_poller
from agent_run._sandbox.posix.wire import Channel
from agent_run._supervisor.client.watchdog import Watchdog, WatchedChannel

P = ParamSpec("P")
T = TypeVar("T")

_LONGEST_POLL_SECONDS = 86400  # poll takes a 32-bit count of milliseconds

# Yields descriptors to wait for, and is sent those that are ready.
Steps = Generator[Sequence[int], Sequence[int], T]


class Writable(int):
    """A descriptor that is awaited for room to write. Any other is awaited for something to read."""


class Watched(list[int]):
    """Descriptors that wait on a worker. The wait may end for a look at it, with none ready."""

    def __init__(self, descriptors: Sequence[int], watchdog: Watchdog) -> None:
        super().__init__(descriptors)
        self.watchdog = watchdog


def message_or(channel: Channel, others: Sequence[int] = ()) -> Sequence[int]:
    """What to yield to wait for the channel's next message, or for one of the others."""
    wanted = [channel.fileno(), *others]
    return Watched(wanted, channel.watchdog) if isinstance(channel, WatchedChannel) else wanted


def until_readable(wanted: Sequence[int]) -> Steps[None]:
    while not (yield wanted):
        pass


def _seconds_to_wait(wanted: Sequence[int]) -> float:
    return wanted.watchdog.look_if_due() if isinstance(wanted, Watched) else _LONGEST_POLL_SECONDS


def _ready(wanted: Sequence[int], milliseconds: int) -> list[int]:
    poller = new_poller()
    for descriptor in wanted:
        poller.register(descriptor, select.POLLOUT if isinstance(descriptor, Writable) else select.POLLIN)
    return [descriptor for descriptor, _ in poller.poll(milliseconds)]


def _ready_by(wanted: Sequence[int], deadline: float) -> list[int]:
    while (left := deadline - time.monotonic()) > 0:
        if ready := _ready(wanted, math.ceil(min(left, _seconds_to_wait(wanted)) * 1000)):
            return ready
    raise TimeoutError


def block(steps: Steps[T], deadline: float | None = None) -> T:
    """Past the deadline, it closes the steps and raises TimeoutError."""
    try:
        wanted = next(steps)
        while True:
            wanted = steps.send(_ready_by(wanted, math.inf if deadline is None else deadline))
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
            next_look = loop.call_later(_seconds_to_wait(wanted), woken.set)
            for descriptor in wanted:
                watch = loop.add_writer if isinstance(descriptor, Writable) else loop.add_reader
                watch(descriptor, woken.set)
            try:
                await woken.wait()
            finally:
                next_look.cancel()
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
