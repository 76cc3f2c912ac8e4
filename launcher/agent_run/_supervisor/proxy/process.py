"""The proxy's process. It takes listeners from the supervisor and init, and gives each client a thread."""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable

import msgspec

from agent_run._policy.hosts import LOCALHOST
from agent_run._sandbox.posix.polling import is_readable
from agent_run._sandbox.posix.reactor import Reactor
from agent_run._sandbox.posix.starting import close_all_but, raise_file_limit
from agent_run._sandbox.posix.wire import Channel
from agent_run._sandbox.system.caller import die_with_parent
from agent_run._supervisor.proxy import tunnel
from agent_run._supervisor.proxy.config import MAX_CONNECTIONS, Config
from agent_run._supervisor.proxy.dialer import Dialer, close_gently, prepared
from agent_run._supervisor.proxy.http import Refusal
from agent_run._supervisor.proxy.session import Session

_BUSY = (
    b"HTTP/1.1 503 Service Unavailable (agent-run: a run has at most %d connections)\r\n" % MAX_CONNECTIONS
)
_BUSY += b"Content-Length: 0\r\nConnection: close\r\nRetry-After: 1\r\n\r\n"


def main() -> None:
    """The supervisor's channel is standard input."""
    die_with_parent()
    close_all_but()
    raise_file_limit()
    os.chdir("/")
    threading.stack_size(1 << 19)
    supervisor = Channel(os.dup(0))
    config, to_init = supervisor.receive_value()
    if config is not None:
        _Proxy(msgspec.convert(config, Config), supervisor, Channel(to_init[0]) if to_init else None).serve()
    os._exit(0)


class _Proxy:
    def __init__(self, config: Config, supervisor: Channel, init: Channel | None) -> None:
        self._config, self._supervisor, self._reactor = config, supervisor, Reactor()
        self._dialer = Dialer(config, self._audit, init)
        self._threads: set[threading.Thread] = set()
        self._listeners: list[tuple[socket.socket, Callable[[socket.socket], None]]] = []
        self._channels, self._reporting = [supervisor, *([init] if init else [])], threading.Lock()
        self._is_over = False
        for channel in self._channels:
            self._reactor.watch(channel.fileno(), lambda _, channel=channel: self._read_message(channel))  # type: ignore[misc]

    def serve(self) -> None:
        self._check_expiry()
        while not self._is_over:
            self._reactor.turn()
        # The command has exited. What it wrote just before is let through, until the supervisor kills us.
        for channel in self._channels[1:]:
            while is_readable(channel.fileno()) and self._read_message(channel):
                pass
        for listener, handler in self._listeners:
            while self._accept(listener, handler):
                pass
        for thread in list(self._threads):
            thread.join()

    def _check_expiry(self) -> None:
        """The supervisor may be wedged, and the machine may sleep."""
        if self._config.expires is not None:
            if (left := self._config.expires - time.time()) <= 0:
                os._exit(0)
            self._reactor.call_at(time.monotonic() + min(left, 1), self._check_expiry)

    def _audit(
        self, kind: str, host: str, port: int, grant: str | None, reason: str, code: str = "host"
    ) -> None:
        """It waits for the supervisor to have room, so that nothing passes unrecorded."""
        with self._reporting:
            self._supervisor.send_value((kind, host, port, grant, reason, code))

    def _read_message(self, channel: Channel) -> bool:
        word, port, descriptors = channel.receive()
        if word == "drain":
            self._is_over = True
        elif word:
            self._listen(socket.socket(fileno=descriptors[0]), word, int(port))
        elif channel is self._supervisor:
            os._exit(0)
        else:
            self._reactor.forget(channel.fileno())
        return bool(word)

    def _listen(self, listener: socket.socket, role: str, port: int) -> None:
        def handler(client: socket.socket) -> None:
            if role == "published":
                self._relay(client, self._dialer.to_run(port))
            elif port == self._config.port:
                Session(client, self._config, self._dialer).serve()
            else:
                self._relay(client, self._dialer.to_granted(LOCALHOST, port, is_plain=False)[0])

        listener.setblocking(False)
        self._listeners.append((listener, handler))
        self._reactor.watch(listener.fileno(), lambda _: self._accept(listener, handler))

    def _relay(self, client: socket.socket, server: socket.socket) -> None:
        try:
            tunnel.relay(client, server)
        finally:
            close_gently(server)

    def _accept(self, listener: socket.socket, handler: Callable[[socket.socket], None]) -> bool:
        try:
            client = prepared(listener.accept()[0])
        except OSError:
            return False
        if len(self._threads) < MAX_CONNECTIONS:
            thread = threading.Thread(target=self._attend, args=(client, handler), daemon=True)
            self._threads.add(thread)
            thread.start()
            return True
        reason = f"the run has {MAX_CONNECTIONS} connections open, which is the limit"
        self._audit("denied", "", 1, None, reason)
        with contextlib.suppress(OSError):
            client.send(_BUSY if listener.getsockname()[1] == self._config.port else b"", socket.MSG_DONTWAIT)
            client.recv(1 << 16, socket.MSG_DONTWAIT)
        close_gently(client)
        return True

    def _attend(self, client: socket.socket, handler: Callable[[socket.socket], None]) -> None:
        try:
            with contextlib.suppress(OSError, Refusal):  # the client then gets a reset
                handler(client)
                close_gently(client)
        finally:
            client.close()
            self._threads.discard(threading.current_thread())
