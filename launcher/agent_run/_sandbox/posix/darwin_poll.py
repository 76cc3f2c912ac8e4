"""A poll for macOS that answers as Linux's does.

The system's own calls /dev/tty invalid. Asked for POLLHUP alone, it reports a peer that has only stopped
sending, and reports nothing at all once there is unread data.
"""

import os
import select
import time

_FD_SETSIZE = 1024
_RECHECK_SECONDS = 0.05


class DarwinPoll:
    """Uses select while it watches a terminal. What it cannot wait for, it looks at again and again."""

    def __init__(self) -> None:
        self._events: dict[int, int] = {}
        self._terminals: set[int] = set()

    def register(self, descriptor: int, events: int) -> None:
        self._events[descriptor] = events
        if os.isatty(descriptor):
            self._terminals.add(descriptor)

    def unregister(self, descriptor: int) -> None:
        del self._events[descriptor]
        self._terminals.discard(descriptor)

    def poll(self, milliseconds: float | None) -> list[tuple[int, int]]:
        # Only a hang-up in both directions shuts a socket for writing, which is what POLLOUT tells of.
        for_hang_up = {
            one: select.POLLOUT for one, events in self._events.items() if events == select.POLLHUP
        }
        waited = {one: events for one, events in self._events.items() if one not in for_hang_up}
        too_high = {one: waited.pop(one) for one in list(waited) if self._terminals and one >= _FD_SETSIZE}
        wait = _select if self._terminals else _poll
        seconds = None if milliseconds is None else milliseconds / 1000
        if not (for_hang_up or too_high):
            return wait(waited, seconds)
        deadline = float("inf") if seconds is None else time.monotonic() + seconds
        while True:
            ready = [
                (one, select.POLLHUP) for one, events in _poll(for_hang_up, 0) if events & ~select.POLLOUT
            ]
            ready += _poll(too_high, 0)
            left = max(0.0, deadline - time.monotonic())
            ready += wait(waited, 0 if ready else min(left, _RECHECK_SECONDS))
            if ready or not left:
                return ready


def _poll(watched: dict[int, int], seconds: float | None) -> list[tuple[int, int]]:
    poller = select.poll()
    for descriptor, events in watched.items():
        poller.register(descriptor, events)
    return poller.poll(None if seconds is None else seconds * 1000)


def _select(watched: dict[int, int], seconds: float | None) -> list[tuple[int, int]]:
    readable, writable, _ = select.select(
        [descriptor for descriptor, events in watched.items() if events & select.POLLIN],
        [descriptor for descriptor, events in watched.items() if events & select.POLLOUT],
        [],
        seconds,
    )
    return [
        (descriptor, select.POLLIN * (descriptor in readable) | select.POLLOUT * (descriptor in writable))
        for descriptor in dict.fromkeys(readable + writable)
    ]
