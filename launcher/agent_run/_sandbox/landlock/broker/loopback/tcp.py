"""The calls that a run makes on its TCP sockets."""

from __future__ import annotations

import _socket
import errno
import os
import time

from agent_run._sandbox.landlock.broker.call import Call, Denied, Later, failure
from agent_run._sandbox.landlock.broker.loopback import addresses, kernel
from agent_run._sandbox.landlock.broker.loopback.addresses import LOOPBACK_4, LOOPBACK_6, Address
from agent_run._sandbox.landlock.broker.loopback.connections import Connections
from agent_run._sandbox.landlock.broker.loopback.dialing import Dial, Dialer
from agent_run._sandbox.landlock.broker.loopback.endpoints import Endpoint, Endpoints
from agent_run._sandbox.landlock.broker.loopback.proxy_routes import ProxyRoutes
from agent_run._sandbox.landlock.broker.loopback.seal import Seal
from agent_run._sandbox.posix.reactor import Reactor

_LONGEST_WAIT_SECONDS = 2.0  # a process cannot be frozen while it waits for us


class Tcp:
    """Each call comes with the inode of its socket. Init acts only on its own copy of that socket."""

    def __init__(self, routes: ProxyRoutes, reactor: Reactor) -> None:
        self._routes, self._seal, self._connections = routes, Seal(), Connections()
        self._endpoints = Endpoints(self._seal, self._is_proxys)
        self._dialer = Dialer(self._seal, self._endpoints, self._connections, reactor)

    def _is_proxys(self, endpoint: Endpoint) -> bool:
        assert endpoint.address
        port = endpoint.address[1]
        return any(
            endpoint.covers(host) and self._routes.has(host, port) for host in (LOOPBACK_4, LOOPBACK_6)
        )

    def _find(self, inode: int) -> Endpoint | None:
        if endpoint := self._endpoints.find(inode):
            self._dialer.catch_up(endpoint)
        return self._endpoints.find(inode)

    def create(self, call: Call) -> None:
        made, kind = self._endpoints.create(call.integer(0)).socket, call.integer(1)
        assert made
        os.set_blocking(made.fileno(), not kind & _socket.SOCK_NONBLOCK)
        call.notification.give(made.fileno(), kind)

    def is_local(self, host: bytes) -> bool:
        """The host's other addresses count, since its name may lead to one."""
        return not any(host) or (len(host) == 4 and addresses.is_loopback(host)) or kernel.can_bind((host, 0))

    def bind(self, call: Call, inode: int, data: bytes) -> None:
        endpoint = self._find(inode)
        if endpoint is None or endpoint.address or endpoint in self._dialer.pending:
            raise failure(errno.EINVAL)
        address = addresses.parse(data, endpoint.family)
        if not self.is_local(address[0]):
            raise failure(errno.EADDRNOTAVAIL)
        self._endpoints.take(endpoint, call)
        if len(address[0]) == 4 and endpoint.options.get(kernel.V6_ONLY):
            raise failure(errno.EINVAL)
        self._endpoints.bind(endpoint, address)
        endpoint.bound_as = f"/proc/{call.notification.thread}/fd/{call.integer(0)}"
        call.notification.succeed()

    def listen(self, call: Call, inode: int) -> None:
        endpoint = self._find(inode)
        if self._seal.is_broken:
            raise Denied
        if self._connections.find(inode):
            raise failure(errno.EINVAL)
        if endpoint and not endpoint.is_listening():  # one that is not ours came from the caller, listening
            self._endpoints.listen(endpoint, self._endpoints.take(endpoint, call), call.integer(1))
        call.notification.succeed()

    def connect(self, call: Call, inode: int, data: bytes) -> None:
        endpoint = self._find(inode)
        if addresses.family_in(data) == _socket.AF_UNSPEC:  # which asks to be disconnected
            if endpoint is None or endpoint.real_port or endpoint in self._dialer.pending:
                raise failure(errno.EOPNOTSUPP)
        elif endpoint is None:
            self._report_connected(inode)
        elif endpoint.real_port:
            raise failure(errno.EISCONN)
        elif endpoint in self._dialer.pending:
            self._wait(call, endpoint)
        else:
            _report_failure(endpoint)
            self._connect(call, endpoint, addresses.as_destination(addresses.parse(data, endpoint.family)))
        call.notification.succeed()

    def _report_connected(self, inode: int) -> None:
        if (end := self._connections.find(inode)) is None or end.is_reported:
            raise failure(errno.EISCONN)
        end.is_reported = True

    def _connect(self, call: Call, endpoint: Endpoint, wanted: Address) -> None:
        is_blocking = os.get_blocking(self._endpoints.take(endpoint, call).fileno())
        try:
            dial = self._dial(endpoint, wanted, is_blocking)
        except (OSError, Denied) as error:
            # One that does not wait may be in an epoll set, which our copy would keep it in.
            if not (is_blocking and isinstance(error, (Denied, ConnectionRefusedError))):
                self._endpoints.let_go(endpoint)
            raise
        if dial.errno:
            raise failure(dial.errno)
        if endpoint in self._dialer.pending and (is_blocking or dial.greeting):
            raise Later
        if not is_blocking:
            raise failure(errno.EINPROGRESS)
        self._report_connected(endpoint.inode)

    def _dial(self, endpoint: Endpoint, wanted: Address, is_blocking: bool) -> Dial:
        host, port = wanted
        if len(host) == 4 and endpoint.options.get(kernel.V6_ONLY):
            raise failure(errno.ENETUNREACH)
        is_localhost, route = host in (LOOPBACK_4, LOOPBACK_6), self._routes.find(host, port)
        # A port of the host's that is granted later does not take the clients of the run's own server.
        may_be_own = is_localhost or not self._routes.has(host, port)
        if may_be_own and (server := self._endpoints.server_for(wanted)) and self.is_local(host):
            return self._dialer.to_server(endpoint, wanted, server)
        if route:
            return self._dialer.to_proxy(endpoint, wanted, *route)
        was_own = port in self._endpoints.served_ports and self.is_local(host)
        could_be_granted = self._routes.exist or not addresses.is_loopback(host)
        if could_be_granted and not (is_localhost or was_own):
            raise Denied
        if is_blocking or not self.is_local(host):
            raise failure(errno.ECONNREFUSED)
        return self._dialer.to_nobody(endpoint, wanted)

    def _wait(self, call: Call, endpoint: Endpoint) -> None:
        """The server's queue is full. If this returns, the program's first read or write waits instead."""
        assert endpoint.socket
        must_greet = self._dialer.pending[endpoint].greeting
        if not must_greet and not os.get_blocking(endpoint.socket.fileno()):
            raise failure(errno.EALREADY)
        if time.monotonic() < call.since + _LONGEST_WAIT_SECONDS:
            raise Later
        if must_greet:
            kernel.abort(endpoint.socket)
            raise failure(errno.ETIMEDOUT)
        self._report_connected(endpoint.inode)

    def name(self, inode: int, *, of_peer: bool) -> bytes | None:
        """None where the kernel's answer is right."""
        endpoint = self._find(inode)
        if endpoint and endpoint not in self._dialer.pending:
            own = None if of_peer else endpoint.address
            return addresses.pack(own, endpoint.family) if own else None
        end = self._connections.find(inode) or self._connections.find_accepted(inode)
        if endpoint and of_peer and not (end and end.is_reported):  # it is still connecting, and knows that
            return None
        return addresses.pack(end.peer if of_peer else end.own, end.family) if end else None

    def connect_for_proxy(self, port: int) -> int | None:
        """A descriptor, for the caller to close, that is connecting to the run's server on this port."""
        for host in (LOOPBACK_4, LOOPBACK_6):
            if (server := self._endpoints.server_for((host, port))) and self.is_local(host):
                client = self._endpoints.create(addresses.family_of(host))
                assert client.socket
                os.set_blocking(client.socket.fileno(), False)
                copy = os.dup(client.socket.fileno())
                try:
                    self._dialer.to_server(client, (host, port), server)
                except OSError:
                    os.close(copy)
                    raise
                return copy
        return None


def _report_failure(endpoint: Endpoint) -> None:
    """A program that did not wait may learn the outcome by connecting again, in place of SO_ERROR."""
    has_failed, endpoint.has_failed = endpoint.has_failed, False
    if has_failed and endpoint.watch and endpoint.watch.has_unread_error():
        raise failure(errno.ECONNREFUSED)
