"""The run's name server. See _policy/direct.py."""

import socket
import struct
import threading
from collections.abc import Callable

from agent_run._policy import direct, hosts
from agent_run._supervisor.proxy import dns
from agent_run._supervisor.proxy.config import Config
from agent_run._supervisor.proxy.permissions import Permissions
from agent_run._supervisor.proxy.questions import REFUSED

_MAX_MESSAGE_BYTES = 4096
_IDLE_SECONDS = 10.0
_Deny = Callable[[str, int, str | None, str], object]  # gets the host, the port, the grant and why
_Listen = Callable[[str, str], None]  # gets a name and its alias


class Names:
    def __init__(self, config: Config, permissions: Permissions, deny: _Deny, listen: _Listen) -> None:
        """`listen` makes an alias ready for connections, or raises OSError."""
        self._resolver, self._deny, self._listen = config.resolver, deny, listen
        self._permissions = permissions
        self._ungranted = 0  # how many names got their alias only so that an operator could be asked
        self._addresses: dict[str, str] = {}
        self._names: dict[str, str] = {}
        self._refused: set[str] = set()
        self._lock = threading.Lock()

    def host_at(self, address: str) -> str:
        """What a client means when it connects there."""
        return self._names.get(address) or hosts.normalise(address) or ""

    def aliases(self) -> list[tuple[str, str]]:
        with self._lock:
            return list(self._addresses.items())

    def answer_datagram(self, server: socket.socket) -> None:
        message, client = server.recvfrom(_MAX_MESSAGE_BYTES)
        if question := dns.parse(message):
            server.sendto(self._answer(question), client)

    def explain_refusal(self, watcher: socket.socket) -> None:
        """It reads the packet with which the kernel told a client that nothing listens on a port."""
        packet = watcher.recv(_MAX_MESSAGE_BYTES)
        tcp_header = 4 * (packet[0] & 0xF)
        host = self.host_at(socket.inet_ntoa(packet[12:16]))
        port = int.from_bytes(packet[tcp_header : tcp_header + 2])
        rules = self._permissions.rules
        if not (host and port and (host in self._addresses or direct.is_granted(rules, host))):
            return
        if hosts.matching(rules, host, port):  # by @public, whose other ports have no listener
            why = f"only a client that uses $HTTPS_PROXY can reach {hosts.authority(host, port)}"
        else:
            why = f"this run may not connect to {hosts.authority(host, port)}"
        self._deny(host, port, hosts.grant_for(host, port), why)

    def answer_stream(self, client: socket.socket) -> None:
        client.settimeout(_IDLE_SECONDS)
        with client.makefile("rb") as stream:
            while question := dns.parse(stream.read(int.from_bytes(stream.read(2)))):
                answer = self._answer(question)
                client.sendall(struct.pack("!H", len(answer)) + answer)

    def _answer(self, question: dns.Question) -> bytes:
        name = hosts.normalise(question.name)
        if name is None or hosts.is_address(name):
            return dns.answer(question, None)
        with self._lock:
            return dns.answer(question, self._addresses.get(name) or self._look_up(name, question))

    def _look_up(self, name: str, question: dns.Question) -> str | None:
        permissions = self._permissions
        if not direct.is_granted(permissions.rules, name):
            permissions.refresh()
        if direct.is_resolvers_own(name, self._resolver, permissions.rules, self._refused):
            return None
        grant, is_granted = None, direct.is_granted(permissions.rules, name)
        has_room = self._ungranted < direct.MAX_UNGRANTED_NAMES
        if not is_granted and permissions.asks and permissions.is_refused(name, 0):
            problem = f": {REFUSED}"
        elif not is_granted and not (has_room and permissions.may_ask(name, 0)):
            grant, problem = f"network:{name}", " (for a port other than 80 or 443, grant HOST:PORT)"
        elif is_granted and len(self._addresses) - self._ungranted >= direct.MAX_NAMES:
            problem = f": it has looked up {direct.MAX_NAMES} names, which is the limit. Use $HTTPS_PROXY"
        else:
            try:
                return self._give_address(name, is_granted)
            except OSError as error:
                problem = f": its port is not free in the run ({error.strerror}). Have servers bind 127.0.0.1"
        if len(self._refused) < direct.MAX_NAMES:
            self._refused.add(name)
        if question.wants_ipv4:  # each lookup asks for IPv6 too
            self._deny(name, 0, grant, f"this run may not connect to {name}{problem}")
        return None

    def _give_address(self, name: str, is_granted: bool) -> str:
        address = str(direct.ALIASES[len(self._addresses) + 1])
        self._listen(name, address)
        self._ungranted += not is_granted
        self._addresses[name], self._names[address] = address, name
        return address
