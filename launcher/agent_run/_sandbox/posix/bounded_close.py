"""Using and letting go of descriptors that a run has sent, or shares.

Closing a socket can block for as long as its sender chose with SO_LINGER, but a signal ends that wait.
"""

import contextlib
import os
import signal
from collections.abc import Callable, Iterator
from typing import TypeVar

T = TypeVar("T")

_SECONDS = 0.01


@contextlib.contextmanager
def without_blocking() -> Iterator[None]:
    """For the main thread, around a close, or a read that may drop descriptors."""
    if not callable(signal.getsignal(signal.SIGALRM)):
        signal.signal(signal.SIGALRM, lambda *_: None)
    signal.setitimer(signal.ITIMER_REAL, _SECONDS, _SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def try_at_once(descriptor: int, call: Callable[[], T]) -> T:
    """For a read or write that must not wait. Whoever shares the open file can clear O_NONBLOCK at any time.

    Python retries a call that a signal has cut short, unless the handler raises. This one raises
    BlockingIOError, on a slow machine even when the call has gone through.
    """
    is_armed = False

    def give_up(*_: object) -> None:
        nonlocal is_armed
        if is_armed:
            is_armed = False
            raise BlockingIOError

    os.set_blocking(descriptor, False)
    signal.signal(signal.SIGALRM, give_up)
    with without_blocking():
        try:
            is_armed = True
            return call()
        finally:
            is_armed = False
