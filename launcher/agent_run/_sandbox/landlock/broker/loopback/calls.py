"""Sorts the socket calls of a run without the `network` grant by their kind of socket.

A call on a socket of another kind is let through only where a swap gains nothing. Landlock would refuse to
bind or connect a TCP socket, a sealed one that listens hears nobody, and a UDP one cannot send.
"""

from __future__ import annotations

import _socket
import errno
import os
import struct
from _socket import AF_INET, AF_INET6

from agent_run._sandbox.landlock.broker.call import Call, Handler, failure
from agent_run._sandbox.landlock.broker.loopback import addresses
from agent_run._sandbox.landlock.broker.loopback.proxy_routes import ProxyRoutes
from agent_run._sandbox.landlock.broker.loopback.tcp import Tcp
from agent_run._sandbox.landlock.broker.loopback.udp import Udp
from agent_run._sandbox.landlock.broker.socket_files import protocol_and_inode
from agent_run._sandbox.linux.landlock_rules import ABI_WITH_UDP
from agent_run._sandbox.posix import wire
from agent_run._sandbox.posix.reactor import Reactor

_TYPE_BITS, _IPPROTO_MPTCP, _MAX_ADDRESS_BYTES = 0xF, 262, 128
_TCP = (b"TCP", b"TCPv6")
_UDP = {b"UDP": AF_INET, b"UDPv6": AF_INET6}


class Loopback:
    def __init__(self, spec: wire.SandboxSpec, reactor: Reactor, unix: dict[str, Handler]) -> None:
        """`unix` has the handlers for Unix sockets. It is empty where Landlock governs those."""
        self._reactor, self._unix = reactor, unix
        routes = ProxyRoutes(spec["ports"], spec["direct"])
        self._tcp = Tcp(routes, reactor)
        must_pin = not unix and spec["confinement"]["landlock_abi"] < ABI_WITH_UDP
        self._udp = Udp(self._tcp.is_local, explains=not routes.exist, must_pin=must_pin)

    def handlers(self) -> dict[str, Handler]:
        return {
            "socket": self._create,
            "listen": self._listen,
            "sendto": self._send,
            **dict.fromkeys(("bind", "connect"), self._give_address),
            **dict.fromkeys(("getsockname", "getpeername"), self._tell_address),
        }

    def _create(self, call: Call) -> None:
        family, kind, protocol = call.integer(0), call.integer(1) & _TYPE_BITS, call.integer(2)
        if family == _socket.AF_UNIX:
            self._unix["socket"](call)
        elif family == _socket.AF_NETLINK:
            _create_bound_netlink(call)
        elif kind == _socket.SOCK_STREAM and protocol in (0, _socket.IPPROTO_TCP):
            self._tcp.create(call)
        elif kind == _socket.SOCK_DGRAM and protocol in (0, _socket.IPPROTO_UDP):
            self._udp.create(call)
        elif protocol == _IPPROTO_MPTCP:  # programs that try it fall back to TCP
            raise failure(errno.EPROTONOSUPPORT)
        else:
            raise self._udp.refusal()

    def _give_address(self, call: Call) -> None:
        protocol, inode = _socket_of(call)
        if protocol in _TCP:
            (self._tcp.bind if call.name == "bind" else self._tcp.connect)(call, inode, _address_in(call))
        elif protocol in _UDP:
            act = self._udp.bind if call.name == "bind" else self._udp.connect
            act(call, inode, _address_in(call), _UDP[protocol])
        elif not self._unix:
            call.notification.let_through()
        elif protocol == b"NETLINK" and call.name == "bind":
            call.notification.succeed()
        else:
            self._unix[call.name](call)

    def _listen(self, call: Call) -> None:
        protocol, inode = _socket_of(call)
        if protocol in _TCP:
            self._tcp.listen(call, inode)
        elif not self._unix:
            call.notification.let_through()
        elif protocol.startswith(b"UNIX"):  # it has listened since init bound it
            call.notification.succeed()
        else:
            raise failure(errno.EOPNOTSUPP)

    def _send(self, call: Call) -> None:
        """Only so that the refusal is explained."""
        if _socket_of(call)[0] in _UDP:
            raise self._udp.refusal()
        call.notification.let_through()

    def _tell_address(self, call: Call) -> None:
        (protocol, inode), of_peer, name = _socket_of(call), call.name == "getpeername", None
        if protocol in _TCP:
            name = self._tcp.name(inode, of_peer=of_peer)
        elif protocol in _UDP:
            name = self._udp.name(inode, _UDP[protocol], of_peer=of_peer)
        if name is None:
            call.notification.let_through()
            return
        (room,) = struct.unpack("i", call.read(2, 4))
        if room < 0:
            raise failure(errno.EINVAL)
        if room:
            call.write(1, name[:room])
        call.write(2, struct.pack("i", len(name)))
        call.notification.succeed()

    def serve_proxy(self, proxy: wire.Channel) -> None:
        """It asks for connections to the run's servers, as for --publish."""

        def answer(_: int) -> None:
            word, port, reply_to = proxy.receive()
            if not word:
                self._reactor.forget(proxy.fileno())
            for reply in map(wire.Channel, reply_to):
                try:
                    if (connection := self._tcp.connect_for_proxy(int(port))) is not None:
                        with wire.closing([connection]):
                            reply.send("socket", [connection], wait=False)
                except OSError:
                    pass  # it takes no answer for a refusal
                reply.close()

        self._reactor.watch(proxy.fileno(), answer)


def _socket_of(call: Call) -> tuple[bytes, int]:
    """The protocol and inode of its first argument. They are empty if it is no socket, or is kept from us."""
    try:
        return protocol_and_inode(call)
    except OSError:
        return b"", 0


def _address_in(call: Call) -> bytes:
    if not 0 <= (size := call.integer(2)) <= _MAX_ADDRESS_BYTES:
        raise failure(errno.EINVAL)
    return call.read(1, min(size, addresses.MAX_BYTES))


def _create_bound_netlink(call: Call) -> None:
    """Its `bind` cannot be let through, as the descriptor could be swapped for one of TCP's."""
    kind = call.integer(1)
    made = _socket.socket(_socket.AF_NETLINK, kind & _TYPE_BITS, _socket.NETLINK_ROUTE)
    made.bind((0, 0))
    os.set_blocking(made.fileno(), not kind & _socket.SOCK_NONBLOCK)
    call.notification.give(call.hold(made.detach()), kind)
