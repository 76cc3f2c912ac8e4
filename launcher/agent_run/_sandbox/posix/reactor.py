"""One poll loop. With nothing due it sleeps without a timeout, so an idle supervisor never wakes."""

import select
import time
from collections.abc import Callable

from agent_run._sandbox.posix.polling import new_poller

_LONGEST_SLEEP_SECONDS = 86400  # poll takes a 32-bit count of milliseconds


class Reactor:
    def __init__(self) -> None:
        self._poller = new_poller()
        self._handlers: dict[int, Callable[[int], object]] = {}
        self._timers: dict[Callable[[], object], float] = {}

    def call_at(self, when: float | None, callback: Callable[[], object]) -> None:
        """Replaces any earlier time for this callback. None cancels it."""
        self._timers.pop(callback, None)
        if when is not None:
            self._timers[callback] = when

    def watch(self, descriptor: int, handler: Callable[[int], object], events: int = select.POLLIN) -> None:
        """The handler gets poll's event bits."""
        self._handlers[descriptor] = handler
        self._poller.register(descriptor, events)

    def forget(self, descriptor: int) -> None:
        if self._handlers.pop(descriptor, None):
            self._poller.unregister(descriptor)

    def count(self) -> int:
        return len(self._handlers)

    def turn(self) -> None:
        wait = max(0, min(self._timers.values(), default=0) - time.monotonic())
        ready = self._poller.poll(min(wait, _LONGEST_SLEEP_SECONDS) * 1000 if self._timers else None)
        # An earlier handler may have closed a descriptor, and its number may be in use again.
        for descriptor, events, handler in [(fd, events, self._handlers[fd]) for fd, events in ready]:
            if self._handlers.get(descriptor) is handler:
                handler(events)
        now = time.monotonic()
        for callback in [callback for callback, when in self._timers.items() if when <= now]:
            if self._timers.get(callback, now + 1) <= now:
                del self._timers[callback]
                callback()
