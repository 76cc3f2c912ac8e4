"""Relaying bytes between two sockets, a thread for each direction."""

from __future__ import annotations

import contextlib
import socket
import threading

_SMALL_BYTES, _LARGE_BYTES = 16 << 10, 1 << 20
_large_buffers = threading.BoundedSemaphore(16)


def relay(one: socket.socket, other: socket.socket) -> None:
    back = threading.Thread(target=_copy, args=(other, one), daemon=True)
    back.start()
    _copy(one, other)
    back.join()


def _copy(source: socket.socket, sink: socket.socket) -> None:
    buffer = memoryview(bytearray(_SMALL_BYTES))
    try:
        while count := source.recv_into(buffer):
            sink.sendall(buffer[:count])
            if count == len(buffer) == _SMALL_BYTES and _large_buffers.acquire(blocking=False):
                buffer = memoryview(bytearray(_LARGE_BYTES))
        sink.shutdown(socket.SHUT_WR)
    except OSError:
        # The other direction's thread ends once it has passed on what has already arrived.
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RD)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)
    finally:
        if len(buffer) == _LARGE_BYTES:
            _large_buffers.release()
