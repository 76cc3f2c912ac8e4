"""Relaying bytes between two sockets, a thread for each direction."""

import contextlib
import fcntl
import os
import socket
import sys
import threading

from agent_run._sandbox.posix import portable
from agent_run._sandbox.posix.wire import closing

_BUFFER_BYTES, _PIPE_BYTES = 64 << 10, 1 << 20
_pipes = threading.BoundedSemaphore(16)


def relay(one: socket.socket, other: socket.socket) -> None:
    back = threading.Thread(target=_copy, args=(other, one), daemon=True)
    back.start()
    _copy(one, other)
    back.join()


def _copy(source: socket.socket, sink: socket.socket) -> None:
    buffer = memoryview(bytearray(_BUFFER_BYTES))
    try:
        while count := source.recv_into(buffer):
            sink.sendall(buffer[:count])
            if count == _BUFFER_BYTES and _splice(source, sink):
                break
    except OSError:
        # The other direction's thread ends once it has passed on what has already arrived.
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RD)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_WR)


def _splice(source: socket.socket, sink: socket.socket) -> bool:
    """The rest of a bulk transfer, without copying it. False if that cannot be had now."""
    if sys.platform == "linux" and _pipes.acquire(blocking=False):
        try:
            with closing([*os.pipe()]) as (reader, writer):
                with contextlib.suppress(OSError):
                    fcntl.fcntl(writer, portable.F_SETPIPE_SZ, _PIPE_BYTES)
                while count := os.splice(source.fileno(), writer, _PIPE_BYTES):
                    while count:
                        count -= os.splice(reader, sink.fileno(), count)
            return True
        finally:
            _pipes.release()
    return False
