"""UDP sockets that carry nothing.

`sendmsg` names its receiver where seccomp cannot look, so a socket that could reach the run's own would reach
the host's too. But programs also use one to list interfaces or to sort addresses, and those must work.
"""

from __future__ import annotations

import _socket
import errno
import os
from collections.abc import Callable

from agent_run._sandbox.landlock.broker.call import Call, Denied, failure
from agent_run._sandbox.landlock.broker.loopback import addresses, kernel
from agent_run._sandbox.landlock.broker.loopback.addresses import Address

_MAX_REMEMBERED = 1024
_DNS_PORT = 53


class Udp:
    def __init__(self, is_local: Callable[[bytes], bool], *, explains: bool, must_pin: bool) -> None:
        """With `must_pin`, the kernel would carry out a `bind` that was let through for another socket."""
        self._is_local, self._explains, self._must_pin = is_local, explains, must_pin
        self._names: dict[int, tuple[Address, Address | None]] = {}  # its own and its peer's, by inode

    def create(self, call: Call) -> None:
        made, kind = kernel.new_mute_socket(call.integer(0)), call.integer(1)
        if self._must_pin:
            _pin(made)
        os.set_blocking(made.fileno(), not kind & _socket.SOCK_NONBLOCK)
        call.notification.give(call.hold(made.detach()), kind)

    def refusal(self) -> Exception:
        """With a proxy it is routine: resolvers try UDP first."""
        return Denied() if self._explains else failure(errno.EPERM)

    def bind(self, call: Call, inode: int, data: bytes, family: int) -> None:
        host, port = addresses.parse(data, family)
        if not self._is_local(host):
            raise failure(errno.EADDRNOTAVAIL)
        self._remember(inode, (host, port or kernel.free_port()), None)
        call.notification.succeed()

    def connect(self, call: Call, inode: int, data: bytes, family: int) -> None:
        if (named := addresses.family_in(data)) == _socket.AF_UNSPEC:
            self._names.pop(inode, None)
        else:
            peer = addresses.as_destination(addresses.parse(data, min(named, family)))
            if peer[1] == _DNS_PORT or not addresses.is_loopback(peer[0]):
                raise self.refusal()
            if not self._is_local(peer[0]):
                raise failure(errno.EADDRNOTAVAIL)
            port = self._names[inode][0][1] if inode in self._names else kernel.free_port()
            self._remember(inode, (addresses.loopback_like(peer[0]), port), peer)
        call.notification.succeed()

    def _remember(self, inode: int, own: Address, peer: Address | None) -> None:
        self._names[inode] = own, peer
        if len(self._names) > _MAX_REMEMBERED:
            del self._names[next(iter(self._names))]

    def name(self, inode: int, family: int, *, of_peer: bool) -> bytes | None:
        address = self._names.get(inode, (None, None))[of_peer]
        return addresses.pack(address, family) if address else None


def _pin(made: _socket.socket) -> None:
    """A socket that was bound to a port by number can never be bound to another."""
    probe = _socket.socket(made.family, _socket.SOCK_DGRAM)
    probe.bind(("", 0))
    port = probe.getsockname()[1]
    probe.close()
    made.bind(("", port))
