"""Connecting one of the run's sockets: to a server of its own, to its proxy, or to nobody."""

from __future__ import annotations

import _socket
import errno
import select
import time

from agent_run._sandbox.landlock.broker.loopback import addresses, kernel
from agent_run._sandbox.landlock.broker.loopback.addresses import LOOPBACK_4, Address
from agent_run._sandbox.landlock.broker.loopback.connections import Connections, End
from agent_run._sandbox.landlock.broker.loopback.endpoints import Endpoint, Endpoints
from agent_run._sandbox.landlock.broker.loopback.resets import Resets
from agent_run._sandbox.landlock.broker.loopback.seal import Seal
from agent_run._sandbox.posix.reactor import Reactor

_FIRST_EPHEMERAL_PORT = 32768
_CHECK_SECONDS = 0.25


class Dial:
    """A connection in the making."""

    def __init__(self, server: Endpoint | None = None, greeting: bytes = b"") -> None:
        self.server, self.greeting = server, greeting
        self.errno = 0


class Dialer:
    def __init__(self, seal: Seal, endpoints: Endpoints, connections: Connections, reactor: Reactor) -> None:
        self._seal, self._endpoints, self._connections, self._reactor = seal, endpoints, connections, reactor
        self._resets, self._spare_hosts = Resets(seal, connections, reactor), 0
        self.pending: dict[Endpoint, Dial] = {}

    def to_server(self, client: Endpoint, wanted: Address, server: Endpoint) -> Dial:
        assert client.socket and server.real_port
        real = addresses.loopback_like(wanted[0]), server.real_port
        self._resets.keep_possible(server)
        _take_own_address(client, real[0])
        try:
            kernel.start_connecting(client.socket, real)
        except OSError as error:
            if error.errno != errno.EADDRNOTAVAIL or real[0] != LOOPBACK_4:
                raise
            # Signed connections have no timestamps, so the kernel cannot reuse ports that are in TIME_WAIT.
            self._spare_hosts += 1
            spare = bytes([127, 0, 0, 2 + self._spare_hosts % 250])
            client.socket.bind(addresses.for_python((spare, 0), client.family))
            kernel.start_connecting(client.socket, real)
        return self._follow(client, wanted, real, Dial(server))

    def to_proxy(self, client: Endpoint, wanted: Address, port: int, greeting: bytes) -> Dial:
        assert client.socket
        client.socket.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_NODELAY, 1)
        return self._unsigned(client, wanted, port, Dial(greeting=greeting))

    def to_nobody(self, client: Endpoint, wanted: Address) -> Dial:
        """The kernel then reports the refusal, in all the ways that a program may wait for it."""
        return self._unsigned(client, wanted, self._seal.closed_port(), Dial())

    def _unsigned(self, client: Endpoint, wanted: Address, port: int, dial: Dial) -> Dial:
        assert client.socket
        self._seal.open_for_one_connection(client.socket)
        kernel.start_connecting(client.socket, (LOOPBACK_4, port))
        return self._follow(client, wanted, (LOOPBACK_4, port), dial)

    def _follow(self, client: Endpoint, wanted: Address, real: Address, dial: Dial) -> Dial:
        assert client.socket
        host, port = client.socket.getsockname()[:2]
        source = _socket.inet_pton(client.family, host)[-len(real[0]) :], port
        host, port = client.address or (source[0] if dial.server else b"", port)
        own = host if any(host) else addresses.loopback_like(wanted[0]), port
        end = End(client.family, own, wanted, (source, real))
        end.is_reported = False
        self._connections.add(client.inode, end, dial.server.family if dial.server else None)
        if kernel.state_of(client.socket) != kernel.SYN_SENT:
            self._finish(client, dial)
            return dial
        if not self.pending:
            self._reactor.call_at(time.monotonic() + _CHECK_SECONDS, self._give_up_on_closed_servers)
        self.pending[client] = dial
        self._endpoints.keep(client)
        self._reactor.watch(client.socket.fileno(), lambda _: self._on_ready(client), select.POLLOUT)
        return dial

    def catch_up(self, client: Endpoint) -> None:
        """The program may have seen the outcome before init has."""
        if client in self.pending and client.socket and kernel.state_of(client.socket) != kernel.SYN_SENT:
            self._on_ready(client)

    def _on_ready(self, client: Endpoint) -> None:
        assert client.socket
        self._reactor.forget(client.socket.fileno())
        try:
            self._finish(client, self.pending.pop(client))
        except OSError:
            self._endpoints.forget(client)

    def _give_up_on_closed_servers(self) -> None:
        """The kernel does not refuse a signed SYN to a closed port. It ignores it."""
        for client, dial in self.pending.items():
            try:
                is_hopeless = dial.server and not dial.server.is_listening()
            except OSError:
                continue
            if is_hopeless and client.socket:
                kernel.abort(client.socket)
        if self.pending:
            self._reactor.call_at(time.monotonic() + _CHECK_SECONDS, self._give_up_on_closed_servers)

    def _finish(self, client: Endpoint, dial: Dial) -> None:
        assert client.socket
        if kernel.state_of(client.socket) == kernel.CLOSED:
            dial.errno = kernel.error_of(client.socket)
            client.has_failed = not dial.errno
            self._connections.remove(client.inode)
            self._endpoints.let_go(client)
            return
        try:
            if dial.greeting:
                client.socket.send(dial.greeting, _socket.MSG_DONTWAIT | _socket.MSG_NOSIGNAL)
        except OSError as error:
            dial.errno = error.errno or errno.ECONNRESET
        self._endpoints.forget(client)


def _take_own_address(client: Endpoint, loopback: bytes) -> None:
    """So that `accept` shows it. A port that a server of the host's might want is not taken."""
    if client.socket and client.address:
        host, port = client.address
        host = host if addresses.is_loopback(host) else loopback
        is_free = port >= _FIRST_EPHEMERAL_PORT and kernel.can_bind((host, port))
        for wanted in (port, 0) if is_free else (0,):
            try:
                client.socket.bind(addresses.for_python((host, wanted), client.family))
                return
            except OSError:
                continue
