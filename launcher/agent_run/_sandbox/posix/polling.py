"""Waiting for descriptors, and for conditions. Unlike select, poll takes any descriptor's number."""

import select
import time
from collections.abc import Callable, Sequence


def readable(descriptors: Sequence[int], seconds: float | None = None) -> list[int]:
    poller = select.poll()
    for descriptor in descriptors:
        poller.register(descriptor, select.POLLIN)
    milliseconds = None if seconds is None else max(0.0, seconds) * 1000
    return [descriptor for descriptor, _ in poller.poll(milliseconds)]


def is_readable(descriptor: int, seconds: float = 0.0) -> bool:
    return bool(readable([descriptor], seconds))


def wait_until(condition: Callable[[], object], deadline: float, interval: float = 0.002) -> bool:
    """For what no descriptor announces. Returns False if it has not come true by the deadline."""
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(interval)
    return True
