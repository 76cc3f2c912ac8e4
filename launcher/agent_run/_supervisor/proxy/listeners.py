"""The listeners that the proxy makes in a run's own network, after init has made the first ones."""

import contextlib
import functools
import socket
from collections.abc import Callable, Sequence

from agent_run._policy import direct, hosts
from agent_run._policy.hosts import Rule
from agent_run._sandbox.system import redirects
from agent_run._supervisor.proxy.config import Config
from agent_run._supervisor.proxy.permissions import Permissions


class Listeners:
    """Without such a network it does nothing, as init then sends every connection to the proxy's own port."""

    def __init__(
        self,
        config: Config,
        permissions: Permissions,
        make: Callable[[int, int, int], socket.socket],
        serve: Callable[[socket.socket, str, int], None],
    ) -> None:
        """`make` makes a socket in the run. `serve` takes a listener, with its role and port."""
        self._is_needed, self._permissions = config.has_own_loopback, permissions
        self._make, self._serve = make, serve
        self._served = set(direct.every_address(permissions.rules))
        self.netfilter: socket.socket | None = None  # the run's
        self.catches_all = False  # under network:@ask, one listener takes every address and port

    def listen_for(self, name: str, alias: str) -> None:
        """Only once a name is looked up, as a wildcard grant has any number of names. Raises OSError."""
        asks = self._permissions.asks
        if self._is_needed and not self.catches_all:
            ports = direct.ports_for(self._permissions.rules, name)
            self._listen(alias, sorted({*ports, *direct.COMMON_PORTS}) if asks else ports)

    def catch_up(self, rules: Sequence[Rule], aliases: Sequence[tuple[str, str]]) -> str | None:
        """Listen for whatever an operator has added. Returns what could not be done."""
        problem, wants_all = None, self._is_needed and self._permissions.asks and not self.catches_all
        if wants_all and (netfilter := self._open_netfilter()):
            for listener in redirects.listen_everywhere(self._make, netfilter):
                self._serve(listener, "anywhere", 0)
        for address, port in direct.every_address(rules) if self._is_needed else ():
            try:
                self._listen(address, [port])
            except OSError as error:
                self._served.add((address, port))  # it is reported once
                if address != "::1":  # the host may have no IPv6
                    problem = _not_served(hosts.authority(address, port), error)
        for name, alias in aliases:
            try:
                self.listen_for(name, alias)
            except OSError as error:
                problem = _not_served(name, error)
        return problem

    def _listen(self, address: str, ports: Sequence[int]) -> None:
        """On all of the ports, or on none."""
        ports = [port for port in ports if (address, port) not in self._served]
        new_socket = functools.partial(self._socket_for, address)
        # On the loopback a redirect would take the port from a server of the run's own.
        may_redirect = address not in hosts.LOOPBACK and max(ports, default=0) >= redirects.FIRST_OPEN_PORT
        netfilter = self._open_netfilter() if may_redirect else None
        with contextlib.ExitStack() as on_failure:
            made = [
                on_failure.enter_context(redirects.listen(new_socket, netfilter, address, p)) for p in ports
            ]
            on_failure.pop_all()
        for port, listener in zip(ports, made, strict=True):
            self._served.add((address, port))
            self._serve(listener, "direct", port)

    def _socket_for(self, address: str) -> socket.socket:
        if direct.is_alias(address):  # init has routed them all
            return self._make(socket.AF_INET, socket.SOCK_STREAM, 0)
        return redirects.socket_for(self._make, address)

    def _open_netfilter(self) -> socket.socket | None:
        self.netfilter = self.netfilter or redirects.open_netfilter(self._make)
        return self.netfilter


def _not_served(where: str, error: OSError) -> str:
    why = error.strerror or error
    return f"only a client that uses $HTTPS_PROXY can reach {where}, as nothing can listen there ({why})"
