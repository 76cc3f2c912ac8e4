"""Making the proxy's connections. Only an address that has been checked is dialled."""

from __future__ import annotations

import contextlib
import errno
import functools
import select
import shlex
import socket
import struct
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import h11

from agent_run._policy import hosts
from agent_run._policy.expected_denials import is_expected
from agent_run._policy.routes import GITHUB, Url, is_loopback
from agent_run._sandbox.posix import wire
from agent_run._supervisor.proxy.config import MAX_HEAD_BYTES, Config, Corporate, bypasses
from agent_run._supervisor.proxy.http import Refusal
from agent_run._supervisor.proxy.permissions import Permissions
from agent_run._supervisor.proxy.questions import REFUSED, Questions, Unanswered

if TYPE_CHECKING:
    import ssl

# Gets an event's type, then its host, port, grant and reason.
Audit = Callable[..., None]
_TIMEOUT_SECONDS = 30.0


class Dialer:
    def __init__(
        self,
        config: Config,
        permissions: Permissions,
        questions: Questions,
        audit: Audit,
        init: wire.Channel | None,
    ) -> None:
        self._config, self._permissions, self._questions, self.audit = config, permissions, questions, audit
        self._init = None if config.has_network else init

    def deny(self, host: str, port: int, grant: str | None, why: str) -> Refusal:
        reason = why
        if grant and not is_expected(self._config.expected_denials, host, port):
            reason += f". Add: --grant {shlex.quote(grant)}"
        self.audit("denied", host, port, grant, reason)
        return Refusal(403, reason)

    def to_granted(
        self, host: str, port: int, client: socket.socket, *, is_plain: bool
    ) -> tuple[socket.socket, Corporate | None]:
        """With a corporate proxy, the connection is to that, for requests that name the host."""
        where, permissions = hosts.authority(host, port), self._permissions
        if self._config.has_network:  # git and gh come here even so, also when they are redirected
            corporate = self._corporate(host, port, is_plain)
            connection = _through(corporate, where) if corporate else _connect(host, port)
            self.audit("connected", host, port, "network", f"connected to {where}")
            return connection, None
        if (rule := permissions.matching(host, port)) is None:
            if host == hosts.LOCALHOST and port != self._config.port:
                with contextlib.suppress(OSError):
                    return self.to_run(port), None
            rule = self._ask(host, port, client)
        if self._config.corporate_problem and not is_loopback(host):
            raise Refusal(502, self._config.corporate_problem)
        corporate = self._corporate(host, port, is_plain)
        if corporate and rule.pattern != hosts.PUBLIC and permissions.trusts_names:
            connection = _connect(corporate.host, corporate.port) if is_plain else _through(corporate, where)
        else:
            addresses = self._checked_addresses(host, port)
            if corporate:
                connection = _through(corporate, hosts.authority(addresses[0], port))
            else:
                connection = _first_to_answer(addresses, port)
            corporate = None
        grant = f"network:{rule}" if str(rule) in permissions.granted else f"secret:{GITHUB}"
        self.audit("connected", host, port, grant, f"connected to {where}")
        return connection, corporate if is_plain else None

    def _ask(self, host: str, port: int, client: socket.socket) -> hosts.Rule:
        """For a host that is not granted. It is denied, unless the run may ask and an operator allows it."""
        permissions, grant = self._permissions, hosts.grant_for(host, port)
        why = f"this run may not connect to {hosts.authority(host, port)}"
        if not permissions.asks:
            raise self.deny(host, port, grant, why + self._other_way(host))
        if not permissions.is_refused(host, port) and permissions.may_ask(host, port):
            try:
                self._questions.wait_for_answer(host, port, client)
            except Unanswered as unanswered:
                raise self.deny(host, port, grant, f"{why}: {unanswered}") from None
        if rule := hosts.matching(permissions.rules, host, port):
            return rule
        if permissions.is_refused(host, port):
            raise self.deny(host, port, None, f"{why}: {REFUSED}")
        raise self.deny(host, port, grant, why + self._other_way(host))

    def _other_way(self, host: str) -> str:
        if not (self._config.github and host in self._config.github.apis):
            return ""
        return f" by itself. Only git, gh and calls to $GITHUB_API_URL can use ${GITHUB}"

    def _checked_addresses(self, host: str, port: int) -> list[str]:
        addresses, permissions = _resolve(host, port), self._permissions

        def allowed() -> list[str]:
            return [address for address in addresses if hosts.may_dial(permissions.rules, address, port)]

        if found := allowed():
            return found
        permissions.refresh()
        if found := allowed():
            return found
        first = hosts.normalise(addresses[0])
        why = f"{host} leads to {addresses[0]}, which is not a public address"
        raise self.deny(host, port, first and hosts.grant_for(first, port), why)

    def to_upstream(self, url: Url, name: str) -> socket.socket:
        """The operator chose this host, so any address will do."""
        where = hosts.authority(url.host, url.port)
        corporate = self._corporate(url.host, url.port, not url.is_tls)
        written = (hosts.split_authority(url.authority) or (url.host,))[0].removesuffix(".")
        connection = _through(corporate, where) if corporate else _connect(written.lower(), url.port)
        if url.is_tls:
            connection = self.with_tls(connection, written)
        self.audit("connected", url.host, url.port, f"secret:{name}", f"connected to {where}, for {name}")
        return connection

    def with_tls(self, connection: socket.socket, host: str) -> socket.socket:
        connection.settimeout(_TIMEOUT_SECONDS)
        connection = self._tls.wrap_socket(connection, server_hostname=host)
        connection.settimeout(None)
        return connection

    def to_run(self, port: int) -> socket.socket:
        """A server on the run's own loopback."""
        if not self._config.has_own_loopback:
            return self._through_init(port)
        for family, address in zip((socket.AF_INET, socket.AF_INET6), hosts.LOOPBACK, strict=True):
            if made := self._socket_in_run(family, socket.SOCK_STREAM, 0):
                if made.connect_ex((address, port)) == 0:
                    return prepared(made)
                made.close()
        raise OSError(errno.ECONNREFUSED, "Connection refused")

    def _through_init(self, port: int) -> socket.socket:
        """Where the run has no network namespace, only init knows its servers, and can connect to one."""
        if made := self._ask_init(f"connect {port}"):
            writable = select.poll()
            writable.register(made, select.POLLOUT)
            if writable.poll() == [(made.fileno(), select.POLLOUT)]:
                return prepared(made)
            made.close()
        raise OSError(errno.ECONNREFUSED, "Connection refused")

    def new_socket_in_run(self, family: int, kind: int, protocol: int) -> socket.socket:
        """This account owns the run's namespaces, so from outside them it may bind any port there."""
        made = self._socket_in_run(family, kind, protocol)
        if made is None:
            raise OSError(errno.ENETDOWN, "Network is down")
        return made

    def _socket_in_run(self, family: int, kind: int, protocol: int) -> socket.socket | None:
        return self._ask_init(f"socket {family:d} {kind:d} {protocol}")

    def _ask_init(self, request: str) -> socket.socket | None:
        if self._init is None:
            return None
        reply, theirs = wire.channel_pair()
        with contextlib.closing(reply):
            with wire.closing([theirs]):
                self._init.send(request, [theirs])
            return next((socket.socket(fileno=made) for made in reply.receive()[2]), None)

    def _corporate(self, host: str, port: int, is_plain: bool) -> Corporate | None:
        corporate = self._config.corporate.get("http" if is_plain else "https")
        return None if corporate is None or bypasses(self._config.no_proxy, host, port) else corporate

    @functools.cached_property
    def _tls(self) -> ssl.SSLContext:
        import ssl

        return ssl.create_default_context(cafile=self._config.trust[0], capath=self._config.trust[1])


def prepared(connection: socket.socket) -> socket.socket:
    """If this process is killed, what it has not yet sent is dropped, and the other side gets a reset."""
    connection.setblocking(True)
    with contextlib.suppress(OSError):  # macOS refuses options once the other side has gone
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    return connection


def close_gently(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 0, 0))
    connection.close()


def _resolve(host: str, port: int) -> list[str]:
    if host == hosts.LOCALHOST:
        return list(hosts.LOOPBACK)
    found = socket.getaddrinfo(host.encode(), port, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(address[0]) for *_, address in found))


def _connect(host: str, port: int) -> socket.socket:
    return _first_to_answer(_resolve(host, port), port)


def _first_to_answer(addresses: Iterable[str], port: int) -> socket.socket:
    *earlier, last = addresses
    for address in earlier:
        with contextlib.suppress(OSError):  # a broken IPv6 route must not cost the whole wait
            return prepared(socket.create_connection((address, port), 3))
    return prepared(socket.create_connection((last, port), _TIMEOUT_SECONDS))


def _through(corporate: Corporate, where: str) -> socket.socket:
    """The answer is read byte by byte, as what follows it belongs to the tunnel."""
    connection = _connect(corporate.host, corporate.port)
    try:
        connection.settimeout(_TIMEOUT_SECONDS)
        http = h11.Connection(h11.CLIENT, max_incomplete_event_size=MAX_HEAD_BYTES)
        headers = [(b"Host", where.encode())]
        headers += [(b"Proxy-Authorization", corporate.authorization)] if corporate.authorization else []
        connection.sendall(http.send(h11.Request(method="CONNECT", target=where, headers=headers)))
        http.send(h11.EndOfMessage())
        while not isinstance(answer := http.next_event(), h11.Response):
            if answer is h11.NEED_DATA:
                http.receive_data(connection.recv(1))
        if not 200 <= answer.status_code < 300:
            raise Refusal(502, f"the caller's own proxy answered {answer.status_code} for {where}")
        connection.settimeout(None)
    except BaseException:
        connection.close()
        raise
    return connection
