"""Lets a program learn that the other end of its connection has gone, also after the server has closed.

The kernel answers a segment for a closed socket with a reset, which must be signed too. It finds the key only
in a socket that listens on the server's port. So init listens there, for as long as a connection needs it.
"""

from __future__ import annotations

import _socket
import time

from agent_run._sandbox.landlock.broker.loopback import kernel
from agent_run._sandbox.landlock.broker.loopback.connections import Connections
from agent_run._sandbox.landlock.broker.loopback.endpoints import Endpoint
from agent_run._sandbox.landlock.broker.loopback.seal import Seal
from agent_run._sandbox.posix.reactor import Reactor

_CHECK_SECONDS = 0.5


class _Server:
    def __init__(self, watch: kernel.Watch, family: int, host: bytes, port: int) -> None:
        self.watch: kernel.Watch | None = watch  # until it has closed
        self.family, self.host, self.port = family, host, port
        self.stand_in: _socket.socket | None = None


class Resets:
    def __init__(self, seal: Seal, connections: Connections, reactor: Reactor) -> None:
        self._seal, self._connections, self._reactor = seal, connections, reactor
        self._servers: dict[int, _Server] = {}  # by the inode that each had

    def keep_possible(self, server: Endpoint) -> None:
        """For a server that is about to get a connection."""
        assert server.watch and server.address
        if server.inode in self._servers:
            return
        if len(self._servers) >= kernel.share_of_descriptors():
            self._check()
        if not self._servers:
            self._reactor.call_at(time.monotonic() + _CHECK_SECONDS, self._check)
        if len(self._servers) < kernel.share_of_descriptors():
            self._servers[server.inode] = _Server(
                server.watch, server.family, server.address[0], server.real_port
            )

    def _check(self) -> None:
        closed = {inode: server for inode, server in self._servers.items() if _has_closed(server)}
        needed = self._connections.ports_in_use({server.port for server in closed.values()})
        for inode, server in closed.items():
            if server.port not in needed:
                del self._servers[inode]
            elif server.stand_in is None:
                server.stand_in = self._stand_in_for(server)
        if self._servers:
            self._reactor.call_at(time.monotonic() + _CHECK_SECONDS, self._check)

    def _stand_in_for(self, server: _Server) -> _socket.socket | None:
        try:
            made = self._seal.new_socket(server.family)
            if server.family == _socket.AF_INET6:
                made.setsockopt(*kernel.V6_ONLY, 0)
            kernel.listen(made, server.host, 0, server.port)
        except OSError:
            return None  # the host has taken the port meanwhile
        return made


def _has_closed(server: _Server) -> bool:
    try:
        if server.watch and not server.watch.is_listening():
            server.watch = None
    except OSError:
        return False  # init is out of descriptors for now
    return server.watch is None
