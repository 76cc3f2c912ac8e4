"""Letting go of descriptors that a run has sent.

Closing a socket can block for as long as its sender chose with SO_LINGER, but a signal ends that wait.
"""

import contextlib
import signal
from collections.abc import Iterator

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
