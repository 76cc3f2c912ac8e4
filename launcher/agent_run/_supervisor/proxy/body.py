"""A request's body. It passes through in pieces, unless something must see it before it is sent."""

import threading
from collections.abc import Callable, Iterator

from agent_run._supervisor.proxy.http import Peer, Refusal

MAX_HELD_BYTES = 64 << 20
# The proxy is outside the run's memory limit. Beyond their first MiB each, its connections share these.
_mebibytes = threading.BoundedSemaphore(256)
_WAIT_SECONDS = 30.0


class Body:
    def __init__(self, client: Peer) -> None:
        self._client = client
        self._held = b""
        self._has_ended = False
        self._borrowed = 0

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
        self.make_room(len(data))
        self._held = data

    def pieces(self, before_waiting: Callable[[], None]) -> Iterator[bytes]:
        """What was read ahead, then the rest as it arrives. One that was read whole can be sent again."""
        if self._held:
            yield self._held
        while (piece := self._next(before_waiting)) is not None:
            yield piece

    def make_room(self, size: int) -> None:
        """For as long as this is held, so many bytes may be held for it. Raises a Refusal."""
        while size >> 20 > self._borrowed:
            if not _mebibytes.acquire(timeout=_WAIT_SECONDS):
                raise Refusal(503, "too many large requests are waiting", [(b"Retry-After", b"1")])
            self._borrowed += 1

    def close(self) -> None:
        self._held = b""
        if self._borrowed:
            _mebibytes.release(self._borrowed)
        self._borrowed = 0

    def _read_ahead(self, wanted: int) -> None:
        pieces, size = [self._held], len(self._held)
        while size < wanted and (piece := self._next()) is not None:
            pieces.append(piece)
            size += len(piece)
            self.make_room(size)
        self._held = b"".join(pieces)

    def _next(self, before_waiting: Callable[[], None] = lambda: None) -> bytes | None:
        client = self._client
        if self._has_ended:
            return None
        if client.awaits_continue:
            client.send_continue()
            client.flush()
        piece = client.receive_piece(before_waiting)
        self._has_ended = piece is None
        return piece
