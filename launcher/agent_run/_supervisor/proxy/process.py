"""The proxy's process. It takes listeners from the supervisor and init, and gives each client a thread."""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable

import msgspec

from agent_run._policy.direct import DNS_PORT
from agent_run._policy.hosts import LOCALHOST
from agent_run._policy.routes import is_loopback
from agent_run._sandbox.posix.polling import is_readable
from agent_run._sandbox.posix.reactor import Reactor
from agent_run._sandbox.posix.starting import close_all_but, raise_file_limit
from agent_run._sandbox.posix.wire import Channel
from agent_run._sandbox.system.caller import die_with_parent
from agent_run._sandbox.system.redirects import destination_of
from agent_run._supervisor.proxy import greeting, pricing, tunnel
from agent_run._supervisor.proxy.config import MAX_CONNECTIONS, Config
from agent_run._supervisor.proxy.dialer import Dialer, close_gently, prepared
from agent_run._supervisor.proxy.http import Refusal
from agent_run._supervisor.proxy.listeners import Listeners
from agent_run._supervisor.proxy.names import Names
from agent_run._supervisor.proxy.permissions import Permissions
from agent_run._supervisor.proxy.questions import Questions
from agent_run._supervisor.proxy.session import Client, Session

_BUSY = (
    b"HTTP/1.1 503 Service Unavailable (agent-run: a run has at most %d connections)\r\n" % MAX_CONNECTIONS
)
_BUSY += b"Content-Length: 0\r\nConnection: close\r\nRetry-After: 1\r\n\r\n"


def main() -> None:
    """The supervisor's channel is standard input."""
    die_with_parent()
    close_all_but()
    raise_file_limit()
    os.chdir("/")
    threading.stack_size(1 << 19)
    supervisor = Channel(os.dup(0))
    supervisor.send_value(("started", "", 0, None, "", ""))
    config, descriptors = supervisor.receive_value()
    if config is not None:
        init = Channel(descriptors[0]) if descriptors else None
        _Proxy(msgspec.convert(config, Config), supervisor, init).serve()
    os._exit(0)


def _has_taken(take: Callable[[socket.socket], None], source: socket.socket) -> bool:
    try:
        take(source)
    except OSError:
        return False
    return True


class _Proxy:
    def __init__(self, config: Config, supervisor: Channel, init: Channel | None) -> None:
        self._config, self._supervisor, self._reactor = config, supervisor, Reactor()
        self._permissions = permissions = Permissions(config)
        self._questions = Questions(permissions, config.run_id, config.ask_timeout, self._announce)
        self._dialer = Dialer(config, permissions, self._questions, self._audit, init)
        self._listeners = Listeners(config, permissions, self._dialer.new_socket_in_run, self._listen)
        self._names = Names(config, permissions, self._dialer.deny, self._listeners.listen_for)
        self._threads: set[threading.Thread] = set()
        self._takers: list[Callable[[], bool]] = []  # each serves one client or packet, if one waits
        self._channels, self._reporting = [supervisor, *([init] if init else [])], threading.Lock()
        self._is_over = False
        self._rulebook = None
        if config.key_rules:
            from agent_run._supervisor.proxy.ruling import Rulebook

            self._rulebook = Rulebook(config.key_rules, self._connect_to_ledger)
        for channel in self._channels:
            self._reactor.watch(channel.fileno(), lambda _, channel=channel: self._read_message(channel))  # type: ignore[misc]

    def serve(self) -> None:
        pricing.load_table_early(self._config)
        self._check_expiry()
        while not self._is_over:
            self._reactor.turn()
        # The command has exited. What it wrote just before is let through, until the supervisor kills us.
        for channel in self._channels[1:]:
            while is_readable(channel.fileno()) and self._read_message(channel):
                pass
        for take_one in self._takers:
            while take_one():
                pass
        for thread in list(self._threads):
            thread.join()

    def _check_expiry(self) -> None:
        """The supervisor may be wedged, and the machine may sleep."""
        if self._config.expires is not None:
            if (left := self._config.expires - time.time()) <= 0:
                os._exit(0)
            self._reactor.call_at(time.monotonic() + min(left, 1), self._check_expiry)

    def _audit(
        self, kind: str, host: str, port: int, grant: str | None, reason: str, code: str = "host"
    ) -> None:
        """It waits for the supervisor to have room, so that nothing passes unrecorded."""
        with self._reporting:
            self._supervisor.send_value((kind, host, port, grant, reason, code))

    def _connect_to_ledger(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs, self._reporting:
            self._supervisor.send_value(("ledger", "", 0, None, "", ""), [theirs.fileno()])
        return ours

    def _announce(self, host: str, port: int) -> None:
        self._audit("asked", host, port, None, "")

    def _read_message(self, channel: Channel) -> bool:
        word, port, descriptors = channel.receive()
        if word == "drain":
            self._is_over = self._questions.is_over = True
        elif word == "amended":
            self._carry_out_amendments()
        elif word == "netfilter":
            self._listeners.netfilter = socket.socket(fileno=descriptors[0])
        elif word:
            self._listen(socket.socket(fileno=descriptors[0]), word, int(port))
        elif channel is self._supervisor:
            os._exit(0)
        else:
            self._reactor.forget(channel.fileno())
        return bool(word)

    def _listen(self, listener: socket.socket, role: str, port: int) -> None:
        def handler(client: socket.socket) -> None:
            if role == "published":
                self._relay(client, self._dialer.to_run(port))
            elif role == "gh":
                self._serve_http(client, "gh")
            elif role == "direct":
                self._tunnel(client, self._names.host_at(listener.getsockname()[0]), port)
            elif role == "anywhere":
                self._serve_address(client, *destination_of(client))
            elif port == self._config.port:
                self._serve_own_port(client)
            else:
                self._tunnel(client, LOCALHOST, port)

        listener.setblocking(False)
        self._listeners.catches_all |= role == "anywhere" and listener.family == socket.AF_INET
        if role in ("names", "refusals"):
            take = self._names.answer_datagram if role == "names" else self._names.explain_refusal
            self._watch(listener, lambda: _has_taken(take, listener))
        else:
            self._watch(listener, lambda: self._accept(listener, handler))

    def _watch(self, source: socket.socket, take_one: Callable[[], bool]) -> None:
        self._takers.append(take_one)
        self._reactor.watch(source.fileno(), lambda _: take_one())

    def _carry_out_amendments(self) -> None:
        """Listen for the clients that do not use the proxy's port, and then say that this is done."""
        permissions = self._permissions
        permissions.refresh()
        count, rules = permissions.amendments, permissions.rules
        problem = self._listeners.catch_up(rules, self._names.aliases())
        if self._config.corporate_problem and not all(is_loopback(rule.pattern) for rule in rules):
            problem = self._config.corporate_problem
        self._questions.confirm(count, problem)

    def _serve_http(self, client: socket.socket, kind: Client) -> None:
        Session(client, self._config, self._dialer, kind, self._rulebook).serve()

    def _serve_own_port(self, client: socket.socket) -> None:
        password = self._config.password
        wanted = greeting.read(client, password) if password else None
        if wanted is None:
            self._serve_http(client, "unknown" if password else "run")
        else:
            self._serve_address(client, *wanted)

    def _serve_address(self, client: socket.socket, address: str, port: int) -> None:
        host = self._names.host_at(address)
        if (host, port) == (LOCALHOST, self._config.port):
            self._serve_http(client, "run")
        elif port == DNS_PORT and address in self._config.resolver.servers:
            self._names.answer_stream(client)
        else:
            self._tunnel(client, host, port)

    def _tunnel(self, client: socket.socket, host: str, port: int) -> None:
        if not host:
            raise self._dialer.deny("", 0, None, "the proxy takes only plain host names and addresses")
        self._relay(client, self._dialer.to_granted(host, port, client, is_plain=False)[0])

    def _relay(self, client: socket.socket, server: socket.socket) -> None:
        try:
            tunnel.relay(client, server)
        finally:
            close_gently(server)

    def _accept(self, listener: socket.socket, handler: Callable[[socket.socket], None]) -> bool:
        try:
            client = prepared(listener.accept()[0])
        except OSError:
            return False
        if len(self._threads) < MAX_CONNECTIONS:
            thread = threading.Thread(target=self._attend, args=(client, handler), daemon=True)
            self._threads.add(thread)
            thread.start()
            return True
        reason = f"the run has {MAX_CONNECTIONS} connections open, which is the limit"
        self._audit("denied", "", 1, None, reason)
        with contextlib.suppress(OSError):
            speaks_http = listener.family == socket.AF_UNIX or listener.getsockname()[1] == self._config.port
            client.send(_BUSY if speaks_http else b"", socket.MSG_DONTWAIT)
            client.recv(1 << 16, socket.MSG_DONTWAIT)
        close_gently(client)
        return True

    def _attend(self, client: socket.socket, handler: Callable[[socket.socket], None]) -> None:
        try:
            with contextlib.suppress(OSError, Refusal):  # the client then gets a reset
                handler(client)
                close_gently(client)
        finally:
            client.close()
            self._threads.discard(threading.current_thread())
