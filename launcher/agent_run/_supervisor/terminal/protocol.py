"""What `agent-ctl attach --input` and a run's supervisor send each other, on a stream socket.

The supervisor sends only bytes for the screen. The client sends frames: a kind, a length, and that many
bytes. Its first frame is a size. A frame of an unknown kind is skipped, so that later versions can add some.
"""

import os
import select
import struct
from collections.abc import Callable, Iterator

from agent_run._sandbox.posix.reactor import Reactor

KEYS, SIZE = b"k", b"s"
ROWS_AND_COLUMNS = struct.Struct("!HH")
_HEAD = struct.Struct("!cH")


def frame(kind: bytes, content: bytes) -> bytes:
    return _HEAD.pack(kind, len(content)) + content


def take_frames(received: bytearray) -> Iterator[tuple[bytes, bytes]]:
    """Removes each whole frame from the buffer."""
    while len(received) >= _HEAD.size:
        kind, length = _HEAD.unpack_from(received)
        end = _HEAD.size + length
        if len(received) < end:
            return
        content = bytes(received[_HEAD.size : end])
        del received[:end]
        yield kind, content


class Sender:
    """Writes to a non-blocking descriptor, and keeps what that does not take yet."""

    def __init__(
        self, reactor: Reactor, descriptor: int, on_empty: Callable[[], object] = lambda: None
    ) -> None:
        self._reactor, self._on_empty = reactor, on_empty
        self._descriptor = os.dup(descriptor)  # the reactor has one handler for each number
        self.unsent = bytearray()

    def send(self, data: bytes) -> None:
        self.unsent += data
        self.flush()

    def flush(self) -> None:
        try:
            while self.unsent:
                del self.unsent[: os.write(self._descriptor, self.unsent)]
        except BlockingIOError:
            self._reactor.watch(self._descriptor, self._on_room, select.POLLOUT)
            return
        except OSError:  # whoever reads from the other side notices that it has gone
            self.unsent.clear()
        self._reactor.forget(self._descriptor)

    def _on_room(self, events: int) -> None:
        if events & select.POLLHUP:
            self.unsent.clear()
        self.flush()
        if not self.unsent:
            self._on_empty()

    def close(self) -> None:
        self._reactor.forget(self._descriptor)
        os.close(self._descriptor)
