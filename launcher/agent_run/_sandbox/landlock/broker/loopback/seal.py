"""What keeps everyone else from the real sockets behind a run's loopback, and the run from everyone else's.

Each socket is tied to the loopback device, and has the run's secret key for TCP's MD5 signatures. The kernel
drops a segment unless both ends have the same key or neither has one. Only root can read a key back, and
accepted sockets inherit it. A socket filter would be cheaper, but on new kernels TCP's take a capability.
"""

from __future__ import annotations

import _socket
import errno
import os
import struct
from _socket import AF_INET, AF_INET6, IPPROTO_IP, IPPROTO_TCP, SOL_SOCKET

from agent_run._sandbox.landlock import signatures
from agent_run._sandbox.landlock.broker.call import failure
from agent_run._sandbox.landlock.broker.loopback import addresses, kernel

_IP_LOCAL_PORT_RANGE = 51
_FIRST_SPARE_HOST, _SPARE_HOSTS = 0x7F010000, 1 << 16  # 127.1.0.0/16, so that ports do not run out
_FIRST_SWEEP = 32
# What remains of a closed socket cannot sign a reset. With this it stays whole for a minute.
_LINGER2_SECONDS = 120


class Seal:
    def __init__(self) -> None:
        self._key, self._opened = os.urandom(32), 0
        self._holder: _socket.socket | None = None
        self._blockers: list[tuple[kernel.Watch, _socket.socket]] = []
        self._next_sweep = _FIRST_SWEEP
        self.is_broken = False  # the kernel cannot sign, so the run must have no server

    def new_socket(self, family: int) -> _socket.socket:
        made = _socket.socket(family)
        made.setsockopt(SOL_SOCKET, _socket.SO_BINDTODEVICE, b"lo")  # to change it takes a capability
        made.setsockopt(IPPROTO_TCP, _socket.TCP_LINGER2, _LINGER2_SECONDS)
        try:
            signatures.set_key(made, self._key)
        except OSError as error:
            if error.errno not in signatures.CANNOT_SIGN:
                raise
            self.is_broken = True
            self.leave_no_port(made)
        return made

    def leave_no_port(self, made: _socket.socket) -> None:
        """Against a `listen` that was let through for another socket, as none is on older kernels."""
        try:
            made.setsockopt(IPPROTO_IP, _IP_LOCAL_PORT_RANGE, struct.pack("I", self.closed_port() * 0x10001))
        except OSError as error:
            if error.errno != errno.ENOPROTOOPT:
                raise

    def closed_port(self) -> int:
        """One of the host's, which init holds so that nobody can listen on it."""
        if self._holder is None:
            holder = _socket.socket(AF_INET)
            holder.bind(("", 0))
            self._holder = holder
        return int(self._holder.getsockname()[1])

    def open_for_one_connection(self, client: _socket.socket) -> None:
        """Takes the key away, to reach a socket that has none.

        The client first gets a port on which it can never listen, since another socket of ours has it too.
        """
        self._make_room()
        self._opened += 1
        host = (_FIRST_SPARE_HOST + self._opened % _SPARE_HOSTS).to_bytes(4, "big")
        blocker = _socket.socket(AF_INET)
        blocker.bind((addresses.text(host), 0))
        self._blockers.append((kernel.Watch(client), blocker))
        if client.family == AF_INET6:
            client.setsockopt(*kernel.V6_ONLY, 0)
        client.setsockopt(*kernel.REUSE_ADDRESS, 1)
        blocker.setsockopt(*kernel.REUSE_ADDRESS, 1)
        try:
            client.bind(addresses.for_python((host, blocker.getsockname()[1]), client.family))
        finally:
            blocker.setsockopt(*kernel.REUSE_ADDRESS, 0)
        if kernel.state_of(client) != kernel.CLOSED:
            raise failure(errno.EISCONN)
        try:
            signatures.set_key(client, b"")
        except OSError as error:
            if error.errno not in (errno.ENOENT, *signatures.CANNOT_SIGN):
                raise

    def _make_room(self) -> None:
        limit = kernel.share_of_descriptors()
        if len(self._blockers) >= min(self._next_sweep, limit):
            self._blockers = [(watch, blocker) for watch, blocker in self._blockers if watch.is_open()]
            self._next_sweep = 2 * len(self._blockers) + _FIRST_SWEEP
        if len(self._blockers) >= limit:
            raise failure(errno.ENOBUFS)
