"""A poll that takes terminals on macOS, whose own calls /dev/tty invalid."""

import os
import select


class TerminalPoll:
    """Uses select while it watches one. That takes only low numbers, which is all that a wrapper has."""

    def __init__(self) -> None:
        self._poller = select.poll()
        self._events: dict[int, int] = {}
        self._terminals: set[int] = set()

    def register(self, descriptor: int, events: int) -> None:
        self._poller.register(descriptor, events)
        self._events[descriptor] = events
        if os.isatty(descriptor):
            self._terminals.add(descriptor)

    def unregister(self, descriptor: int) -> None:
        self._poller.unregister(descriptor)
        del self._events[descriptor]
        self._terminals.discard(descriptor)

    def poll(self, milliseconds: float | None) -> list[tuple[int, int]]:
        if not self._terminals:
            return self._poller.poll(milliseconds)
        readable, writable, _ = select.select(
            [descriptor for descriptor, events in self._events.items() if events & select.POLLIN],
            [descriptor for descriptor, events in self._events.items() if events & select.POLLOUT],
            [],
            None if milliseconds is None else milliseconds / 1000,
        )
        return [
            (descriptor, select.POLLIN * (descriptor in readable) | select.POLLOUT * (descriptor in writable))
            for descriptor in dict.fromkeys(readable + writable)
        ]
