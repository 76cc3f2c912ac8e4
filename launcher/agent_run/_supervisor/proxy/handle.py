"""The supervisor's end of an attempt's proxy."""

from __future__ import annotations

import _socket
import contextlib
import itertools
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import msgspec

from agent_run._policy import direct, github, hosts
from agent_run._policy.expected_denials import is_expected
from agent_run._policy.lifecycle.model import Log
from agent_run._policy.plan import Plan
from agent_run._policy.syscalls import Denial
from agent_run._sandbox.host.installation import python_arguments
from agent_run._sandbox.posix import wire
from agent_run._sandbox.posix.polling import is_readable, readable
from agent_run._sandbox.posix.starting import raise_file_limit, start_python
from agent_run._sandbox.system import processes
from agent_run._sandbox.system.caller import short_path
from agent_run._supervisor.proxy import variables
from agent_run._supervisor.proxy.backlog import Backlog
from agent_run._supervisor.proxy.settings import config_of_run
from agent_run._supervisor.run_state import RunState
from agent_run.errors import PolicyError

if TYPE_CHECKING:
    import socket

    from agent_run._sandbox.posix.direct import DirectSpec
    from agent_run._state.live.record import Record

_FIRST_PRIVATE_PORT = 18731
_DRAIN_SECONDS = 0.5
_LATE_START_SECONDS = 5.0  # how long the clients of a command that is over wait for the proxy to load
_MOST_SENT_LATE = 50  # more listeners may fill the channel, and a pause would then hold the supervisor
_LATEST_WAKING_SECONDS = 0.03  # init may have more listeners to hand over than their channel holds
_FOLD_SECONDS = 60.0
_MAX_DISTINCT = {"connected": 1000, "denied": 100}
_Report = tuple[str, str, int, str | None, str, str]  # type, host, port, grant, reason, code


@contextlib.contextmanager
def publishing(ports: Sequence[int]) -> Iterator[dict[int, socket.socket]]:
    """The run keeps these across its restarts."""
    with contextlib.ExitStack() as stack:
        listeners = {}
        for port in ports:
            try:
                listeners[port] = stack.enter_context(_listener(port))
            except OSError as error:
                problem = os.strerror(error.errno or 0)
                raise PolicyError(f"--publish {port}: {problem} on this host. Choose another port") from None
        yield listeners


def _listener(port: int) -> socket.socket:
    import socket  # slow, and a run with a network namespace does without

    return socket.create_server(("127.0.0.1", port), backlog=socket.SOMAXCONN)


class ProxyHandle:
    def __init__(
        self, run: RunState, on_denial: Callable[[Denial], None], on_gone: Callable[[], None]
    ) -> None:
        """Starts the proxy's Python, which loads its code once it is woken."""
        launch, policy = run.launch, run.policy
        self._run, self._on_denial, self._on_gone = run, on_denial, on_gone
        self._has_own_root = launch.backend.has_own_root
        has_loopback = "private-loopback" not in launch.backend.planner.lacks and not policy.has("network")
        is_private = has_loopback and self._has_own_root  # otherwise init connects to us over the host's
        self._cleanup = contextlib.ExitStack()
        self._repeats: Counter[_Report] = Counter()
        self._distinct: Counter[str] = Counter()
        self._has_started = self._is_fold_due = self._is_finished = self._has_warned_of_price = False
        self._amendments = 0  # how many the proxy has been told of
        self.tell_init: Callable[[str], None] = lambda message: None  # whoever holds the attempt sets this
        self.on_ledger_connection: Callable[[int], None] = os.close  # the supervisor sets this
        listeners = {} if is_private else self._listen_on_host(policy.forwarded)
        taken = {*policy.forwarded, *policy.publish}
        free = (port for port in itertools.count(_FIRST_PRIVATE_PORT) if port not in taken)
        self.port = next(iter(listeners), 0) or next(free)
        self.ports = {port: port for port in (self.port, *policy.forwarded) if not policy.has("network")}
        self.ports |= {port: listener.getsockname()[1] for port, listener in listeners.items() if self.ports}
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self._cleanup)
            self._settings = settings = config_of_run(run, self.port, has_own_loopback=is_private)
            on_failure.pop_all()
        self._known_to_init = set(settings.hosts)
        self._channel, theirs = wire.channel_pair()
        self._cleanup.callback(self._channel.close)
        with wire.closing([theirs]):
            arguments = python_arguments("agent_run._supervisor.proxy.process", awaits_input=True)
            pid = start_python(arguments, theirs, as_new=True, in_our_session=True)
            self.process = processes.identify(pid)
        talks_to_init = self._has_own_root or has_loopback
        pair = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_SEQPACKET) if talks_to_init else ()
        to_init = [end.detach() for end in pair]
        self.for_init = to_init[1:]
        self._backlog = Backlog(wire.Channel(to_init[0]) if to_init else None)
        self._cleanup.callback(self._backlog.close)
        self._backlog.listeners += listeners.values()
        roles = (("listener", listeners), ("published", launch.published))
        self._unsent = [
            (f"{role} {port}", one.fileno()) for role, some in roles for port, one in some.items()
        ]
        self._to_init, self._is_awake = to_init[:1], False
        run.reactor.call_at(time.monotonic() + _LATEST_WAKING_SECONDS, self.wake)
        run.reactor.watch(self._channel.fileno(), lambda _: self._read_message())
        run.on_amended = self._on_amended
        if len(self._unsent) > _MOST_SENT_LATE:
            self.wake()

    def wake(self) -> None:
        """For when the sandbox is built, which its imports would slow. Early clients wait in the backlog."""
        if self._is_awake:
            return
        self._is_awake = True
        self._run.reactor.call_at(None, self.wake)
        self._channel.send_value(msgspec.to_builtins(self._settings, builtin_types=[bytes]), self._to_init)
        self._send_listeners()

    def wait_until_loaded(self, seconds: float) -> bool:
        """False if it has died, or the time has passed."""
        self.wake()
        if not self._has_started and readable([self._channel.fileno()], seconds):
            self.catch_up()  # that it has started is the first thing that it says
        return self._has_started

    def _send_listeners(self) -> None:
        for message, listener in self._unsent:
            self._channel.send(message, [listener])
        self._unsent.clear()

    def _on_amended(self, record: Record) -> None:
        """The proxy reads them by itself. This is for the clients that connect to an address."""
        if len(record.amendments) == self._amendments:
            return
        self._amendments = len(record.amendments)
        added = [text for text in self._run.policy.targets("host") if text not in self._known_to_init]
        self._known_to_init.update(added)
        if not self._settings.has_own_loopback:
            for address, port in direct.every_address(list(map(hosts.parse_rule, added))):
                self.tell_init(f"reach {address} {port}")
            if self._run.policy.has("ask"):
                self.tell_init("ask")
        self.wake()
        self._channel.send("amended 0", wait=False)

    def _listen_on_host(self, forwarded: Sequence[int]) -> dict[int, socket.socket]:
        """By the port that the run asks for, the proxy's own first."""
        if forwarded:  # up to 1,000. The command gets its limit from the spawner, which has started already
            raise_file_limit()
        own, *others = (self._cleanup.enter_context(_listener(0)) for _ in (0, *forwarded))
        return {own.getsockname()[1]: own, **dict(zip(forwarded, others, strict=True))}

    def variables_for(self, plan: Plan, environment: Mapping[str, str]) -> dict[str, str]:
        return variables.for_run(self._settings, plan, environment)

    def open_direct(self, plan: Plan) -> DirectSpec:
        """Listen for gh, if init will not. Returns what init must know of the ways past the proxy's port."""
        settings, gh_directory = self._settings, plan.variables.get(github.CONFIG_VARIABLE)
        gh_socket = github.socket_in(gh_directory) if gh_directory else ""
        if gh_socket and not self._has_own_root:
            listener = self._cleanup.enter_context(contextlib.closing(_socket.socket(_socket.AF_UNIX)))
            with short_path(gh_socket) as address:
                listener.bind(address)
            listener.listen(_socket.SOMAXCONN)
            self._unsent.append(("gh 0", listener.fileno()))
            if self._is_awake:
                self._send_listeners()
            self._backlog.listeners.append(listener)
        return {
            "port": self.port,
            "password": settings.password or "",
            "name_servers": settings.resolver.servers,
            "aliases": direct.ALIASES.network_address.packed[: direct.ALIASES.prefixlen // 8],
            "addresses": [] if plan.network else direct.granted_addresses(settings.rules()),
            "highest_port": direct.highest_port(settings.rules()),
            "gh_socket": gh_socket,
            "asks": settings.asks and not plan.network,
        }

    def _read_message(self) -> bool:
        report, descriptors = self._channel.receive_value()
        if report is None:
            self._run.reactor.forget(self._channel.fileno())
            self._on_gone()
        else:
            self._take(report, descriptors)
        return report is not None

    def catch_up(self) -> None:
        for _ in range(1000):
            if not is_readable(self._channel.fileno()):
                return
            report, descriptors = self._channel.receive_value()
            if report is None:
                return
            self._take(report, descriptors)

    def _take(self, report: _Report, descriptors: list[int]) -> None:
        if report[0] == "started":
            self._has_started = True
            self._backlog.close()
        elif report[0] != "ledger":
            self._fold(report)
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
            self.on_ledger_connection(descriptor)

    def _fold(self, report: _Report) -> None:
        """The first of its kind is logged at once, and its repeats as a count."""
        kind, host, port, grant, reason, code = report
        if kind == "asked":
            self._ask(host, port)
            return
        if kind == "unpriced":
            self._warn_of_price(model=reason)
            return
        is_host_denied = (kind, code) == ("denied", "host")
        if is_host_denied and not is_expected(self._run.policy.expected_denials, host, port):
            where = hosts.authority(host, port) if host else "that address"
            self._on_denial(Denial("host", where, "connect", grant, reason))
        if report not in self._repeats and self._distinct[kind] >= _MAX_DISTINCT[kind]:
            what = "hosts" if code == "host" else "requests"
            report = (kind, "", 0, None, f"{kind}, for {what} beyond the first {_MAX_DISTINCT[kind]}", code)
        if report not in self._repeats:
            self._repeats[report], self._distinct[kind] = 0, self._distinct[kind] + 1
            self._run.log(_log(report, 1, is_repeat=False))
            return
        self._repeats[report] += 1
        if not self._is_fold_due:
            self._is_fold_due = True
            self._run.reactor.call_at(time.monotonic() + _FOLD_SECONDS, self._log_repeats)

    def _ask(self, host: str, port: int) -> None:
        from agent_run._policy.widening import answers, shown

        if not self._is_finished:
            allow, refuse = answers(self._run.identity.id, host, port)
            self._run.alert(
                f"a connection to {shown(host, port)} waits for you. Answer with: {allow}  or: {refuse}"
            )

    def _warn_of_price(self, model: str) -> None:
        if not self._has_warned_of_price:
            self._has_warned_of_price = True
            reason = (
                f"the price table does not have the model {model!r}, so its cost in usd is a guess, "
                "which may be far too high. Give its price under [prices] in a profile"
            )
            self._run.log(Log("budget-warning", "price", reason, {"model": model}))

    def _log_repeats(self) -> None:
        self._is_fold_due = False
        self._run.reactor.call_at(None, self._log_repeats)
        self._run.log(*(_log(report, n, is_repeat=True) for report, n in self._repeats.items() if n))
        self._repeats = Counter(dict.fromkeys(self._repeats, 0))

    def finish(self) -> None:
        """For when the attempt's own processes are gone. After a stop, the proxy has been killed already."""
        self._run.reactor.forget(self._channel.fileno())
        self._is_finished, self._run.on_amended = True, lambda record: None
        self.on_ledger_connection = os.close
        while self.for_init:
            os.close(self.for_init.pop())
        if self._may_have_work():
            self._channel.send("drain", wait=False)
            self.wait_until_loaded(_LATE_START_SECONDS)
            processes.wait_for_exit(self.process, _DRAIN_SECONDS)
        processes.send_signal(self.process, 9)
        os.waitpid(self.process.pid, 0)
        self.catch_up()
        self._log_repeats()
        self._cleanup.close()
        if self._run.policy.routes:
            from agent_run._state.live import spending

            spending.charge_unfinished(self._run.quotas)

    def _may_have_work(self) -> bool:
        """A short command can be over before the proxy's Python has started, and need not wait for that."""
        self._run.reactor.call_at(None, self.wake)
        if not self._is_awake:
            return False
        self.catch_up()
        if self._has_started or self._backlog.has_clients(self._channel):
            return True
        self.catch_up()  # it says so before it takes a client
        return self._has_started


def _log(report: _Report, count: int, *, is_repeat: bool) -> Log:
    kind, host, port, grant, reason, code = report
    fields = {"host": host or None, "port": (host and port) or None, "grant": grant, "count": count}
    reason = f"{count} more times: {reason}" if is_repeat else reason
    return Log(kind, code, reason, fields | {"repeat": is_repeat})
