"""Waiting for descriptors, and for conditions. Unlike select, poll takes any descriptor's number."""

import select
import sys
import time
from collections.abc import Callable, Sequence

if sys.platform == "darwin":
    from agent_run._sandbox.posix.darwin_poll import DarwinPoll

    new_poller = DarwinPoll
else:
    new_poller = select.poll


def readable(descriptors: Sequence[int], seconds: float | None = None) -> list[int]:
    poller = select.poll()
    for descriptor in descriptors:
        poller.register(descriptor, select.POLLIN)
    milliseconds = None if seconds is None else max(0.0, seconds) * 1000
    return [descriptor for descriptor, _ in poller.poll(milliseconds)]


def is_readable(descriptor: int, seconds: float = 0.0) -> bool:
    return bool(readable([descriptor], seconds))


def hangs_up(socket: int, seconds: float) -> bool:
    """Waits until the other side is gone. One that has only stopped sending is not."""
    poller = new_poller()
    poller.register(socket, select.POLLHUP)
    return bool(poller.poll(seconds * 1000))


def stops_sending(socket: int, seconds: float) -> bool:
    """Waits until the other side has sent its last. What it has sent stays unread."""
    poller = select.poll()
    poller.register(socket, getattr(select, "POLLRDHUP", select.POLLHUP))  # as macOS means the second
    return bool(poller.poll(seconds * 1000))


def wait_until(condition: Callable[[], object], deadline: float, interval: float = 0.002) -> bool:
    """For what no descriptor announces. Returns False if it has not come true by the deadline."""
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(interval)
    return True
