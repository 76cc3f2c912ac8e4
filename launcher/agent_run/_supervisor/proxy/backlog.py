"""The clients that wait for a proxy which is still starting."""

from _socket import socket

from agent_run._sandbox.posix import wire
from agent_run._sandbox.posix.polling import is_readable, readable


class Backlog:
    def __init__(self, from_init: wire.Channel | None) -> None:
        """`from_init` is a copy of the proxy's end, on which init hands over the listeners inside the run."""
        self.listeners: list[socket] = []  # those on the host
        self._from_init = from_init

    def has_clients(self, proxy: wire.Channel) -> bool:
        """For once init is gone. Each listener that is taken from its channel is passed on to the proxy."""
        found = bool(readable([listener.fileno() for listener in self.listeners], 0))
        while self._from_init and is_readable(self._from_init.fileno()):
            role, port, descriptors = self._from_init.receive()
            if not role:
                break
            with wire.closing(descriptors):
                found |= bool(readable(descriptors, 0))
                proxy.send(f"{role} {port}", descriptors, wait=False)
        return found

    def close(self) -> None:
        if self._from_init:
            self._from_init.close()
        self._from_init = None
