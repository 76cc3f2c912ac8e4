"""Init's part in a proxy: it alone can make sockets in the run's network namespace."""

from __future__ import annotations

import _socket

from agent_run._sandbox.posix.wire import Channel

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from agent_run._sandbox.posix.reactor import Reactor

_ADDRESSES = {_socket.AF_INET: "127.0.0.1", _socket.AF_INET6: "::1"}


def hand_out_listeners(ports: Iterable[int], proxy: Channel) -> None:
    """For while init may still bind low ports."""
    for port in ports:
        for family, address in _ADDRESSES.items():
            try:
                listener = _socket.socket(family)
                listener.bind((address, port))
            except OSError:
                if family == _socket.AF_INET:
                    raise
                continue  # a host without IPv6
            listener.listen(_socket.SOMAXCONN)
            proxy.send(f"listener {port}", [listener.fileno()])
            listener.close()


def serve_sockets(proxy: Channel, reactor: Reactor) -> None:
    """With these the proxy reaches a server in the run."""

    def answer(_: int) -> None:
        word, family, reply_to = proxy.receive()
        if not word:
            reactor.forget(proxy.fileno())
            return
        reply = Channel(reply_to[0])
        try:
            made = _socket.socket(int(family))
        except OSError:
            pass
        else:
            reply.send("socket", [made.fileno()], wait=False)
            made.close()
        reply.close()

    reactor.watch(proxy.fileno(), answer)
