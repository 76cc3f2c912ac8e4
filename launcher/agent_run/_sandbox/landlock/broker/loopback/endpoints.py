"""The run's TCP sockets that are not connected, and the ports that they have on its loopback.

Init keeps a copy of each new socket, since containers forbid taking one from the run later. It lets go as
soon as the socket listens or is connected, so that it closes when the run closes it.
"""

from __future__ import annotations

import _socket
import errno
import os
from _socket import IPPROTO_TCP, SOL_SOCKET
from collections.abc import Callable

from agent_run._sandbox.landlock.broker.call import Call, failure
from agent_run._sandbox.landlock.broker.loopback import addresses, kernel
from agent_run._sandbox.landlock.broker.loopback.addresses import Address
from agent_run._sandbox.landlock.broker.loopback.kernel import REUSE_ADDRESS, REUSE_PORT, V6_ONLY
from agent_run._sandbox.landlock.broker.loopback.seal import Seal

_MAX_IDLE = 512  # init does not see a socket being closed, so it lets go of the oldest unused ones
_FIRST_SWEEP = 32
_CARRIED_OVER = (
    REUSE_ADDRESS, REUSE_PORT, (SOL_SOCKET, _socket.SO_KEEPALIVE), (IPPROTO_TCP, _socket.TCP_NODELAY),
)  # fmt: skip


class Endpoint:
    def __init__(self, made: _socket.socket) -> None:
        self.family, self.inode = made.family, os.fstat(made.fileno()).st_ino
        self.socket: _socket.socket | None = made  # init's copy
        self.watch: kernel.Watch | None = None  # once that is closed
        self.address: Address | None = None
        self.bound_as = ""  # the descriptor that it was bound by, as a path in /proc
        self.real_port = 0  # of a server
        self.has_failed = False  # to connect, and no `connect` has said so
        self.options: dict[tuple[int, int], int] = {}

    def read_options(self) -> None:
        if self.socket:
            wanted = (*_CARRIED_OVER, *([V6_ONLY] if self.family == _socket.AF_INET6 else []))
            self.options = {option: self.socket.getsockopt(*option) for option in wanted}

    def covers(self, host: bytes) -> bool:
        return bool(self.address and addresses.covers(self.address[0], bool(self.options.get(V6_ONLY)), host))

    def is_listening(self) -> bool:
        return bool(self.real_port and self.watch and self.watch.is_listening())

    def conflicts_with(self, other: Endpoint) -> bool:
        """The kernel's rule, for two that want the same port."""
        assert self.address and other.address
        if not (self.covers(other.address[0]) or other.covers(self.address[0])):
            return False
        if self.options[REUSE_PORT] and other.options[REUSE_PORT]:
            return False
        return not (self.options[REUSE_ADDRESS] and other.options[REUSE_ADDRESS]) or other.is_listening()


class Endpoints:
    def __init__(self, seal: Seal, is_proxys: Callable[[Endpoint], bool]) -> None:
        """`is_proxys` says whether a socket's address is one at which the run finds its proxy."""
        self._seal, self._is_proxys = seal, is_proxys
        self._by_inode: dict[int, Endpoint] = {}
        self._by_port: dict[int, list[Endpoint]] = {}
        self._idle: dict[Endpoint, None] = {}  # oldest first
        self._next_sweep = _FIRST_SWEEP
        self._limit = kernel.share_of_descriptors()
        self.served_ports: set[int] = set()  # now or earlier

    def find(self, inode: int) -> Endpoint | None:
        return self._by_inode.get(inode)

    def create(self, family: int) -> Endpoint:
        if len(self._idle) >= min(_MAX_IDLE, self._limit // 2):
            self.let_go(next(iter(self._idle)))
        if len(self._by_inode) - len(self._idle) >= self._next_sweep or len(self._by_inode) >= self._limit:
            self._sweep()
        if len(self._by_inode) >= self._limit:
            raise failure(errno.ENFILE)
        endpoint = Endpoint(self._seal.new_socket(family))
        self._by_inode[endpoint.inode], self._idle[endpoint] = endpoint, None
        return endpoint

    def _sweep(self) -> None:
        for endpoint in [one for one in self._by_inode.values() if one.watch and not one.watch.is_open()]:
            self.forget(endpoint)
        self._next_sweep = 2 * (len(self._by_inode) - len(self._idle)) + _FIRST_SWEEP

    def take(self, endpoint: Endpoint, call: Call) -> _socket.socket:
        """Init's copy. If it has let go of that, a new socket takes the place of the call's."""
        if endpoint.socket is None:
            made = self._seal.new_socket(endpoint.family)
            for option, value in endpoint.options.items():
                made.setsockopt(*option, value)
            flags = int(call.field(f"fdinfo/{call.integer(0)}", b"flags"), 8)
            os.set_blocking(made.fileno(), not flags & os.O_NONBLOCK)
            call.notification.replace(call.integer(0), made.fileno(), flags)
            del self._by_inode[endpoint.inode]
            endpoint.socket, endpoint.watch, endpoint.inode = made, None, os.fstat(made.fileno()).st_ino
            self._by_inode[endpoint.inode], self._idle[endpoint] = endpoint, None
        endpoint.read_options()
        return endpoint.socket

    def keep(self, endpoint: Endpoint) -> None:
        """Until `let_go` or `forget`."""
        self._idle.pop(endpoint, None)

    def let_go(self, endpoint: Endpoint) -> None:
        if endpoint.socket:
            endpoint.read_options()
            endpoint.watch = kernel.Watch(endpoint.socket)
            self._close(endpoint)

    def forget(self, endpoint: Endpoint) -> None:
        self._close(endpoint)
        del self._by_inode[endpoint.inode]
        self._unbind(endpoint)

    def _close(self, endpoint: Endpoint) -> None:
        self._idle.pop(endpoint, None)
        if endpoint.socket:
            kernel.close(endpoint.socket)
            endpoint.socket = None

    def _unbind(self, endpoint: Endpoint) -> None:
        if endpoint.address:
            port, endpoint.address = endpoint.address[1], None
            self._by_port[port].remove(endpoint)
            if not self._by_port[port]:
                del self._by_port[port]

    def bind(self, endpoint: Endpoint, address: Address) -> None:
        host, port = address
        for _ in range(1 if port else 100):
            # One that is free on the host too, so that a client can really have it.
            endpoint.address = host, port or kernel.free_port()
            self._by_port.setdefault(endpoint.address[1], []).append(endpoint)
            is_shared_by_chance = not port and len(self._by_port[endpoint.address[1]]) > 1
            if not (is_shared_by_chance or self._is_proxys(endpoint) or self._is_taken(endpoint)):
                return
            self._unbind(endpoint)
        raise failure(errno.EADDRINUSE)

    def _is_taken(self, endpoint: Endpoint) -> bool:
        assert endpoint.address
        others = [other for other in self._by_port[endpoint.address[1]] if other is not endpoint]
        return any(endpoint.conflicts_with(other) and self._is_open(other) for other in others)

    def _is_open(self, endpoint: Endpoint) -> bool:
        if endpoint.socket and (endpoint not in self._idle or _inode_at(endpoint.bound_as) == endpoint.inode):
            return True
        self.let_go(endpoint)  # only then can the kernel tell
        if endpoint.watch and endpoint.watch.is_open():
            return True
        self.forget(endpoint)
        return False

    def listen(self, endpoint: Endpoint, server: _socket.socket, backlog: int) -> None:
        if endpoint.address is None:
            self.bind(endpoint, (addresses.wildcard(endpoint.family), 0))
        elif self._is_taken(endpoint):
            raise failure(errno.EADDRINUSE)
        assert endpoint.address
        endpoint.real_port = kernel.listen(server, endpoint.address[0], backlog)
        self._seal.leave_no_port(server)  # for the sockets that it accepts, whose key is for one peer only
        self.served_ports.add(endpoint.address[1])
        self.let_go(endpoint)

    def server_for(self, address: Address) -> Endpoint | None:
        """An exact address goes before a wildcard, and servers that share one take turns."""
        host, port = address
        on_port = self._by_port.get(port, [])
        fitting = [one for one in on_port if one.real_port and one.covers(host)]
        for server in sorted(fitting, key=lambda one: (one.address != address, one.family)):
            if server.is_listening():
                on_port.remove(server)
                on_port.append(server)
                return server
            self._is_open(server)
        return None


def _inode_at(path: str) -> int | None:
    try:
        return os.stat(path).st_ino
    except OSError:
        return None
