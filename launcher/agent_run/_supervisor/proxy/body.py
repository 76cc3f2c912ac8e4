"""A request's body. It passes through in pieces, unless something must see it before it is sent."""

import threading
from collections.abc import Callable, Iterator

import h11

from agent_run._supervisor.proxy.http import Peer, Refusal

MAX_HELD_BYTES = 64 << 20
# The proxy is outside the run's memory limit, so few of its connections may hold more than this at once.
_SMALL_BYTES, _large_bodies = 1 << 20, threading.BoundedSemaphore(4)
_WAIT_SECONDS = 30.0


class Body:
    def __init__(self, client: Peer) -> None:
        self._client = client
        self._held = b""
        self._has_ended = self._is_large = False

    def start(self, size: int) -> bytes:
        """Its first bytes: as many as that, unless it is shorter."""
        self._read_ahead(size)
        return self._held[:size]

    def whole(self) -> bytes | None:
        """None if it is longer than MAX_HELD_BYTES."""
        self._read_ahead(MAX_HELD_BYTES + 1)
        return self._held if len(self._held) <= MAX_HELD_BYTES else None

    def replace(self, data: bytes) -> None:
        """For one that was read whole. The caller corrects the request's length."""
        assert self._has_ended
        self._held = data

    def pieces(self, before_waiting: Callable[[], None]) -> Iterator[bytes]:
        """All of it, once: what was read ahead, then the rest as it arrives."""
        if self._held:
            yield self._held
        self.close()
        while (piece := self._next(before_waiting)) is not None:
            yield piece

    def close(self) -> None:
        self._held = b""
        if self._is_large:
            self._is_large = False
            _large_bodies.release()

    def _read_ahead(self, wanted: int) -> None:
        pieces, size = [self._held], len(self._held)
        while size < wanted and (piece := self._next()) is not None:
            pieces.append(piece)
            size += len(piece)
            if size > _SMALL_BYTES and not self._is_large:
                self._is_large = _large_bodies.acquire(timeout=_WAIT_SECONDS)
                if not self._is_large:
                    raise Refusal(503, "too many large requests are waiting", [(b"Retry-After", b"1")])
        self._held = b"".join(pieces)

    def _next(self, before_waiting: Callable[[], None] = lambda: None) -> bytes | None:
        client = self._client
        if self._has_ended:
            return None
        if client.http.they_are_waiting_for_100_continue:
            client.send(h11.InformationalResponse(status_code=100, headers=[]))
            client.flush()
        if isinstance(piece := client.receive(before_waiting), h11.Data):
            return bytes(piece.data)
        self._has_ended = True
        return None
