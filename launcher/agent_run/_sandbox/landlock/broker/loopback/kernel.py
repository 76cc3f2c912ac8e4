"""The system calls behind a run's loopback. None of them waits."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import ctypes
import errno
import os
import resource
import select
import struct
from _socket import IPPROTO_IPV6, IPPROTO_TCP, SOL_SOCKET

from agent_run._sandbox.landlock.broker.loopback import addresses
from agent_run._sandbox.landlock.broker.loopback.addresses import Address
from agent_run._sandbox.linux import libc

SYN_SENT, CLOSED = 2, 7
V6_ONLY = (IPPROTO_IPV6, _socket.IPV6_V6ONLY)
REUSE_ADDRESS, REUSE_PORT = (SOL_SOCKET, _socket.SO_REUSEADDR), (SOL_SOCKET, _socket.SO_REUSEPORT)

_SO_ATTACH_FILTER, _SO_LOCK_FILTER = 26, 44
_DROP_EVERYTHING = struct.pack("HBBI", 0x06, 0, 0, 0)  # classic BPF
_LONGEST_WAIT_SECONDS = 0.005


class Watch:
    """Tells whether the run still has a socket, without keeping it open: epoll holds no reference."""

    def __init__(self, watched: _socket.socket) -> None:
        self._epoll = select.epoll(1)
        self._epoll.register(watched.fileno(), select.EPOLLHUP)

    def is_open(self) -> bool:
        listing = os.open(f"/proc/self/fdinfo/{self._epoll.fileno()}", os.O_RDONLY)
        try:
            return b"tfd:" in os.read(listing, 4096)
        finally:
            os.close(listing)

    def is_listening(self) -> bool:
        return self.is_open() and not self._epoll.poll(0, 1)

    def has_unread_error(self) -> bool:
        return any(events & select.EPOLLERR for _, events in self._epoll.poll(0, 1))


def new_mute_socket(family: int) -> _socket.socket:
    """UDP, on which nothing can be sent or received. No call undoes a shutdown."""
    made = _socket.socket(family, _socket.SOCK_DGRAM)
    made.setsockopt(SOL_SOCKET, _socket.SO_BINDTODEVICE, b"lo")
    drop = libc.buffer(_DROP_EVERYTHING)
    made.setsockopt(SOL_SOCKET, _SO_ATTACH_FILTER, struct.pack("HP", 1, ctypes.addressof(drop)))
    made.setsockopt(SOL_SOCKET, _SO_LOCK_FILTER, 1)
    try:
        made.shutdown(_socket.SHUT_WR)
    except OSError as error:
        if error.errno != errno.ENOTCONN:  # which it says of a shutdown that it has carried out
            raise
    return made


def listen(server: _socket.socket, host: bytes, backlog: int, port: int = 0) -> int:
    """Returns its real port."""
    real = host if host == addresses.ANY_6 else addresses.loopback_like(host)
    server.setsockopt(*REUSE_ADDRESS, 1)  # or its connections would keep a stand-in from the port
    server.bind(addresses.for_python((real, port), server.family))
    server.listen(backlog if backlog >= 0 else _socket.SOMAXCONN)
    return int(server.getsockname()[1])


def share_of_descriptors() -> int:
    """How long a table may be whose entries have two each. Init must keep enough to end the run."""
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 6


def free_port() -> int:
    probe = _socket.socket(_socket.AF_INET)
    probe.bind(("", 0))
    return int(probe.getsockname()[1])


def can_bind(address: Address) -> bool:
    """Whether the host has the address, and no server there."""
    try:
        probe = _socket.socket(addresses.family_of(address[0]))
        probe.setsockopt(*REUSE_ADDRESS, 1)
        probe.bind(addresses.for_python(address, probe.family))
    except OSError:
        return False
    return True


def state_of(connection: _socket.socket) -> int:
    return connection.getsockopt(IPPROTO_TCP, _socket.TCP_INFO, 1)[0]


def start_connecting(client: _socket.socket, address: Address) -> None:
    packed, was_blocking = addresses.pack(address, client.family), os.get_blocking(client.fileno())
    os.set_blocking(client.fileno(), False)
    try:
        with _Interrupted():
            libc.syscall("connect", client.fileno(), packed, len(packed))
    except (BlockingIOError, InterruptedError):
        pass
    finally:
        os.set_blocking(client.fileno(), was_blocking)


def close(shared: _socket.socket) -> None:
    with _Interrupted():
        shared.close()


def abort(connecting: _socket.socket) -> None:
    try:
        connecting.shutdown(_socket.SHUT_RDWR)
    except OSError:
        return  # it has failed by itself


def error_of(failed: _socket.socket) -> int:
    """To read it clears it, so it is left for a program that does not wait in `connect`."""
    if not os.get_blocking(failed.fileno()):
        return 0
    return failed.getsockopt(SOL_SOCKET, _socket.SO_ERROR) or errno.ECONNREFUSED


class _Interrupted:
    """The run shares the socket, so it could make a call wait: by clearing O_NONBLOCK, or with SO_LINGER."""

    def __enter__(self) -> None:
        if not callable(_signal.getsignal(_signal.SIGALRM)):
            _signal.signal(_signal.SIGALRM, lambda *_: None)
        self._mask = _signal.pthread_sigmask(_signal.SIG_UNBLOCK, [_signal.SIGALRM])
        _signal.setitimer(_signal.ITIMER_REAL, _LONGEST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS)

    def __exit__(self, *_: object) -> None:
        _signal.setitimer(_signal.ITIMER_REAL, 0)
        if _signal.SIGALRM in self._mask:
            _signal.pthread_sigmask(_signal.SIG_BLOCK, [_signal.SIGALRM])
