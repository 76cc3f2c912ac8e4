"""Carries one call between the Python API inside a run and a sandbox that it has opened.

The sandbox's supervisor trusts its own socket. So the run never holds that: each message is checked and sent
anew, and so is each descriptor. Nothing here waits for either side.
"""

import contextlib
import fcntl
import os
import socket
import stat

import msgspec

from agent_run._sandbox.posix import wire
from agent_run._sandbox.posix.reactor import Reactor
from agent_run._sandbox.system import caller
from agent_run._supervisor.guest_socket import api_messages as messages
from agent_run._supervisor.guest_socket.connections import Connection
from agent_run._supervisor.guest_socket.requests import Refusal
from agent_run._supervisor.guest_socket.subagents import check_streams
from agent_run.errors import Error, describe

_STREAMS, _OUTPUTS = 3, 2


def connect(path: str) -> wire.Channel | None:
    """None if the sandbox has ended."""
    with contextlib.closing(wire.new_socket()) as connection:
        connection.setblocking(False)
        try:
            with caller.short_path(path) as address:
                connection.connect(address)
        except (FileNotFoundError, ConnectionRefusedError):
            return None
        connection.setblocking(True)
        return wire.Channel(connection.detach())


class Relay:
    def __init__(self, reactor: Reactor, connection: Connection, channel: wire.Channel) -> None:
        self._reactor, self._connection, self._channel = reactor, connection, channel
        self._may_drain = False
        self._in_flight: list[int] = []  # macOS drops a socket that only a message refers to
        connection.on_close = self._close
        reactor.watch(channel.fileno(), lambda _: self._pass_on_reply())

    def open(self, message: messages.Opening) -> None:
        if isinstance(message, messages.Guest):
            self._open_as_guest()
        elif isinstance(message, messages.Job):
            streams = take_streams(self._connection, 0 if isinstance(message, messages.Start) else _STREAMS)
            with wire.closing(caller.introduction()) as ourselves:
                self._send(msgspec.structs.replace(message, caller=os.getpid()), [*streams, *ourselves])
        else:
            self._send(message, [])

    def _open_as_guest(self) -> None:
        """The pair is made here: with a socket of the run's own making, it could hold up the other end."""
        for_the_run, for_the_sandbox = (end.detach() for end in socket.socketpair())
        self._in_flight.append(for_the_sandbox)
        with wire.closing([for_the_run]):
            self._send(messages.Guest(), [for_the_sandbox])
            self._connection.tell(messages.answer({"type": "guest"}), descriptors=[os.dup(for_the_run)])

    def follow(self, message: messages.Following) -> None:
        if message is None:
            self._channel.stop_sending()
        elif not isinstance(message, messages.Drain):
            self._send(message, [])
        elif self._may_drain:
            self._may_drain = False
            with wire.closing([]) as pipes:
                pipes.extend(map(_reopened, filter(_is_pipe, self._connection.descriptors[:_OUTPUTS])))
                self._send(message, [pipe for pipe in pipes if _mode(pipe) == os.O_RDONLY])

    def _send(self, message: object, descriptors: list[int]) -> None:
        if not self._channel.send_value(msgspec.to_builtins(message), descriptors, wait=False):
            self._connection.close_when_sent()

    def _pass_on_reply(self) -> None:
        reply, descriptors = self._channel.receive_value()
        if reply is None:
            self._reactor.forget(self._channel.fileno())
            self._connection.close_when_sent()
            return
        self._may_drain = reply["type"] == "result"
        with wire.closing(descriptors), wire.closing([]) as copies:
            try:
                copies.extend(_reopened(one) if _is_pipe(one) else os.dup(one) for one in descriptors)
            except OSError as error:
                self._connection.tell(Refusal(Error.code, describe(error)).answer)
                return
            self._connection.tell(messages.answer(reply), descriptors=copies)
            copies.clear()

    def _close(self) -> None:
        self._reactor.forget(self._channel.fileno())
        with wire.closing(self._in_flight):
            self._channel.close()


def take_streams(connection: Connection, count: int) -> list[int]:
    """A request's streams. The descriptor after them, if there is one, tells when its sender has died."""
    if len(connection.descriptors) == count + 1:
        connection.close_when_readable(connection.descriptors.pop())
    if len(streams := connection.descriptors) != count:
        raise Refusal("bad-request", f"this request takes {count} streams")
    check_streams(streams)
    for status in map(os.fstat, streams):  # to close a socket or a terminal can block
        is_null = stat.S_ISCHR(status.st_mode) and status.st_rdev == os.stat(os.devnull).st_rdev
        if not (is_null or stat.S_ISFIFO(status.st_mode) or stat.S_ISREG(status.st_mode)):
            raise Refusal("bad-request", "a stream must be a pipe or a file")
    return streams


def _is_pipe(descriptor: int) -> bool:
    is_a_handle = fcntl.fcntl(descriptor, fcntl.F_GETFL) & getattr(os, "O_PATH", 0)
    return stat.S_ISFIFO(os.fstat(descriptor).st_mode) and not is_a_handle


def _mode(descriptor: int) -> int:
    return fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE


def _reopened(pipe: int) -> int:
    """Whoever shares an open pipe with a supervisor could make its reads block."""
    return os.open(f"/dev/fd/{pipe}", _mode(pipe) | os.O_NONBLOCK)
