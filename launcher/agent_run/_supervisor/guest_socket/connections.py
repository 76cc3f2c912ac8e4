"""Connections to the guest socket. Whatever comes over them is bounded."""

from __future__ import annotations

import array
import os
import select
import socket
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from agent_run._sandbox.posix.bounded_close import without_blocking
from agent_run._sandbox.posix.reactor import Reactor
from agent_run._supervisor.guest_socket.requests import Refusal

MAX_CONNECTIONS = 256
MAX_LINE_BYTES = 1 << 20
_MAX_BUFFERED_BYTES = 16 << 20  # of all connections together
_MAX_DESCRIPTORS = 4  # three streams, and a watch on their sender


class Connection:
    """It reads no further request until the last has been answered, and that answer taken."""

    def __init__(self, accepted: socket.socket, owner: Connections) -> None:
        self._socket, self._owner, self._reactor = accepted, owner, owner.reactor
        self._received, self._unsent = bytearray(), b""
        self._is_answering = self._has_ended = False
        self.descriptors: list[int] = []
        self._unsent_descriptors: list[int] = []
        self._exit_watch: int | None = None
        self.follower: Callable[[str], None] | None = None
        self.on_close: Callable[[], object] = lambda: None
        accepted.setblocking(False)
        self._advance()

    @property
    def buffered(self) -> int:
        return len(self._received) + len(self._unsent)

    def tell(self, message: dict[str, Any], *, is_last: bool = True, descriptors: Sequence[int] = ()) -> None:
        """The descriptors are now the connection's. They go with the next bytes that are sent."""
        self._unsent_descriptors += descriptors
        if self._socket.fileno() < 0:
            self._close_unsent_descriptors()
        else:
            self._unsent += msgspec.json.encode(message) + b"\n"
            self._is_answering &= not is_last
            self._send()

    def take_over(self, follower: Callable[[str], None]) -> None:
        """From now on it carries one call, whose further messages go to `follower` and need no answer."""
        self.follower, self._is_answering = follower, False

    def close_when_sent(self) -> None:
        self._received.clear()
        self._has_ended, self._is_answering = True, False
        self._advance()

    def close_when_readable(self, exit_watch: int) -> None:
        """A fork of the sender would keep the connection open after the sender's death."""
        self._drop_exit_watch()
        self._exit_watch = exit_watch
        self._reactor.watch(exit_watch, lambda _: self.close())

    def _drop_exit_watch(self) -> None:
        if self._exit_watch is not None:
            self._reactor.forget(self._exit_watch)
            with without_blocking():
                os.close(self._exit_watch)
            self._exit_watch = None

    def _advance(self) -> None:
        if self._socket.fileno() < 0:
            return
        has_line = b"\n" in self._received or (self._has_ended and self._received)
        if self._unsent:
            self._reactor.watch(self._socket.fileno(), lambda _: self._send(), select.POLLOUT)
        elif self._is_answering or has_line:
            # Only a hang-up is of interest now. One that has merely stopped sending still gets its answer.
            self._reactor.watch(self._socket.fileno(), lambda _: self._hang_up(), select.POLLHUP)
            if not self._is_answering:
                self._owner.line_up(self)
        elif self._has_ended:
            self.close()
        else:
            self._reactor.watch(self._socket.fileno(), lambda _: self._receive())

    def _hang_up(self) -> None:
        if self._is_answering or not self._received:
            self.close()

    def _receive(self) -> None:
        try:
            with without_blocking():
                data, descriptors, _, _ = socket.recv_fds(self._socket, 1 << 16, _MAX_DESCRIPTORS)
        except BlockingIOError:
            return
        except OSError:
            data, descriptors = b"", []
        if descriptors:
            self.close_descriptors()
            self.descriptors = descriptors
            for descriptor in descriptors:
                os.set_inheritable(descriptor, False)
        self._received += data
        self._has_ended = not data
        is_too_long = (
            len(self._received) > MAX_LINE_BYTES and not 0 <= self._received.find(b"\n") <= MAX_LINE_BYTES
        )
        if is_too_long or (len(data) > 4096 and self._owner.buffered() > _MAX_BUFFERED_BYTES):
            self._received.clear()
            self._has_ended = True
            self.tell(Refusal("too-large", f"a line is limited to {MAX_LINE_BYTES} bytes").answer)
        else:
            self._advance()

    def take_line(self) -> None:
        end = self._received.find(b"\n")
        line = self._received[: end if end >= 0 else None]
        del self._received[: len(line) + 1]  # unlike a slice, this does not copy the lines that wait
        if line.strip():
            self._is_answering = self.follower is None
            self._owner.answer(bytes(line), self)
        self._advance()

    def _send(self) -> None:
        passed = array.array("i", self._unsent_descriptors)
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, passed)] if passed else []
        try:
            self._unsent = self._unsent[self._socket.sendmsg([self._unsent], rights) :]
            self._close_unsent_descriptors()
        except BlockingIOError:
            if self._owner.buffered() > _MAX_BUFFERED_BYTES:
                self.close()
                return
        except OSError:
            self._unsent = b""  # requests that it has already sent still count
        self._advance()

    def _close_unsent_descriptors(self) -> None:
        while self._unsent_descriptors:
            os.close(self._unsent_descriptors.pop())

    def close_descriptors(self) -> None:
        while self.descriptors:
            with without_blocking():
                os.close(self.descriptors.pop())

    def close(self) -> None:
        if self._socket.fileno() >= 0:
            self._reactor.forget(self._socket.fileno())
            self._owner.leave_line(self)
            with without_blocking():
                self._socket.close()
            self.close_descriptors()
            self._close_unsent_descriptors()
            self._drop_exit_watch()
            self._owner.open.discard(self)
            self._received, self._unsent = bytearray(), b""  # they no longer count against the limit
            self.on_close()


class Connections:
    def __init__(self, reactor: Reactor, answer: Callable[[bytes, Connection], None]) -> None:
        self.reactor, self.answer = reactor, answer
        self.open: set[Connection] = set()
        self._line: dict[Connection, None] = {}

    def line_up(self, connection: Connection) -> None:
        self._line[connection] = None
        self.reactor.call_at(0, self._serve_one)

    def leave_line(self, connection: Connection) -> None:
        self._line.pop(connection, None)

    def _serve_one(self) -> None:
        """One request in each turn of the loop, so that no flood delays a stop."""
        if first := next(iter(self._line), None):
            self.leave_line(first)
            first.take_line()
        if self._line:
            self.reactor.call_at(0, self._serve_one)

    def adopt(self, descriptor: int) -> None:
        connection = Connection(socket.socket(fileno=descriptor), self)
        self.open.add(connection)
        if len(self.open) > MAX_CONNECTIONS:
            connection.tell(Refusal("busy", f"a run has at most {MAX_CONNECTIONS} connections").answer)
            connection.close()

    def buffered(self) -> int:
        return sum(connection.buffered for connection in self.open)

    def close(self) -> None:
        for connection in list(self.open):
            connection.close()
