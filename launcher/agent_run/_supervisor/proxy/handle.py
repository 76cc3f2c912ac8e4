"""The supervisor's end of an attempt's proxy."""

import contextlib
import itertools
import os
import socket
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

import msgspec

from agent_run._policy import hosts, routes
from agent_run._policy.lifecycle.model import Log
from agent_run._policy.policy import Policy
from agent_run._policy.syscalls import Denial
from agent_run._sandbox.host.installation import python_arguments
from agent_run._sandbox.posix import wire
from agent_run._sandbox.posix.polling import is_readable
from agent_run._sandbox.posix.starting import start_python
from agent_run._sandbox.system import processes
from agent_run._state.live import spending
from agent_run._supervisor.proxy import config
from agent_run._supervisor.run_state import RunState
from agent_run.errors import PolicyError

_FIRST_PRIVATE_PORT = 18731
_DRAIN_SECONDS = 0.5
_FOLD_SECONDS = 60.0
_MAX_DISTINCT = {"connected": 1000, "denied": 100}
_LOOPBACK_NAMES = "localhost,127.0.0.1,::1"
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


def _stand_in() -> str:
    return f"agent-run-placeholder-{os.urandom(16).hex()}"


def _listener(port: int) -> socket.socket:
    return socket.create_server(("127.0.0.1", port), backlog=socket.SOMAXCONN)


class ProxyHandle:
    def __init__(
        self, run: RunState, on_denial: Callable[[Denial], None], on_gone: Callable[[], None]
    ) -> None:
        """Starts the proxy. Clients that come before it is ready wait in its listeners' queues."""
        launch, policy, caller = run.launch, run.policy, run.launch.request.environment
        self._run, self._on_denial, self._on_gone = run, on_denial, on_gone
        is_private = "private-loopback" not in launch.backend.planner.lacks and not policy.has("network")
        self._cleanup = contextlib.ExitStack()
        self._repeats: Counter[_Report] = Counter()
        self._distinct: Counter[str] = Counter()
        self._is_fold_due = False
        corporate = config.corporate_proxies(caller) if _leaves_the_host(policy) else {}
        listeners = {} if is_private else self._listen_on_host(policy.forwarded)
        taken = {*policy.forwarded, *policy.publish}
        free = (port for port in itertools.count(_FIRST_PRIVATE_PORT) if port not in taken)
        self.port = next(iter(listeners), 0) or next(free)
        self.ports = {port: port for port in (self.port, *policy.forwarded) if not policy.has("network")}
        self.ports |= {port: listener.getsockname()[1] for port, listener in listeners.items() if self.ports}
        password = None if is_private else f"agent:{os.urandom(16).hex()}"
        base_urls = routes.base_urls(policy.routes, [name for name, _ in policy.env])
        settings = self._config(corporate, password, base_urls)
        self.variables = _variables(policy, caller, settings, password, base_urls)
        self._channel, theirs = wire.channel_pair()
        self._cleanup.callback(self._channel.close)
        with wire.closing([theirs]):
            arguments = python_arguments("agent_run._supervisor.proxy.process")
            pid = start_python(arguments, theirs, as_new=True, in_our_session=True)
            self.process = processes.identify(pid)
        pair = socket.socketpair(type=socket.SOCK_SEQPACKET) if is_private else ()
        to_init = [end.detach() for end in pair]
        self.for_init = to_init[1:]
        with wire.closing(to_init[:1]) as own_end:
            self._channel.send_value(msgspec.to_builtins(settings, builtin_types=[bytes]), own_end)
        for role, some in (("listener", listeners), ("published", launch.published)):
            for port, listener in some.items():
                self._channel.send(f"{role} {port}", [listener.fileno()])
        run.reactor.watch(self._channel.fileno(), lambda _: self._read_message())

    def _listen_on_host(self, forwarded: Sequence[int]) -> dict[int, socket.socket]:
        """By the port that the run asks for, the proxy's own first."""
        own, *others = (self._cleanup.enter_context(_listener(0)) for _ in (0, *forwarded))
        return {own.getsockname()[1]: own, **dict(zip(forwarded, others, strict=True))}

    def _config(
        self, corporate: dict[str, config.Corporate], password: str | None, base_urls: list[routes.BaseUrl]
    ) -> config.Config:
        policy, caller = self._run.policy, self._run.launch.request.environment
        stand_ins = {route.name: _stand_in() for route in policy.routes}
        secrets = (
            config.Secret(url.route, caller[url.route.name].strip(), stand_ins[url.route.name], url.prefix)
            for url in base_urls
        )
        return config.Config(
            hosts=tuple(policy.targets("host")),
            port=self.port,
            authorization=config.basic(password.encode()) if password else None,
            secrets=tuple(secrets),
            prices=policy.prices,
            quotas=self._run.quotas,
            corporate=corporate,
            expires=policy.token.expires if policy.token else None,
            no_proxy=config.variable(caller, "no_proxy"),
            trusts_names=all(g.target != hosts.PUBLIC for ceiling in policy.ceilings for g in ceiling.grants),
            trust=(
                caller.get("SSL_CERT_FILE") or caller.get("REQUESTS_CA_BUNDLE") or None,
                caller.get("SSL_CERT_DIR") or None,
            ),
        )

    def _read_message(self) -> bool:
        report = self._channel.receive_value()[0]
        if report is None:
            self._run.reactor.forget(self._channel.fileno())
            self._on_gone()
        else:
            self._fold(report)
        return report is not None

    def catch_up(self) -> None:
        for _ in range(1000):
            if not (is_readable(self._channel.fileno()) and (report := self._channel.receive_value()[0])):
                return
            self._fold(report)

    def _fold(self, report: _Report) -> None:
        """The first of its kind is logged at once, and its repeats as a count."""
        kind, host, port, grant, reason, code = report
        if (kind, code) == ("denied", "host"):
            where = hosts.authority(host, port) if host else "that address"
            self._on_denial(Denial("host", where, "connect", grant, reason))
        if report not in self._repeats and self._distinct[kind] >= _MAX_DISTINCT[kind]:
            report = (kind, "", 0, None, f"{kind}, for hosts beyond the first {_MAX_DISTINCT[kind]}", code)
        if report not in self._repeats:
            self._repeats[report], self._distinct[kind] = 0, self._distinct[kind] + 1
            self._run.log(_log(report, 1, is_repeat=False))
            return
        self._repeats[report] += 1
        if not self._is_fold_due:
            self._is_fold_due = True
            self._run.reactor.call_at(time.monotonic() + _FOLD_SECONDS, self._log_repeats)

    def _log_repeats(self) -> None:
        self._is_fold_due = False
        self._run.reactor.call_at(None, self._log_repeats)
        self._run.log(*(_log(report, n, is_repeat=True) for report, n in self._repeats.items() if n))
        self._repeats = Counter(dict.fromkeys(self._repeats, 0))

    def finish(self) -> None:
        """For when the attempt's own processes are gone. After a stop, the proxy has been killed already."""
        self._run.reactor.forget(self._channel.fileno())
        self._channel.send("drain", wait=False)
        processes.wait_for_exit(self.process, _DRAIN_SECONDS)
        processes.send_signal(self.process, 9)
        os.waitpid(self.process.pid, 0)
        self.catch_up()
        self._log_repeats()
        self._cleanup.close()
        with wire.closing(self.for_init):
            if self._run.policy.routes:
                spending.charge_unfinished(self._run.quotas)


def _leaves_the_host(policy: Policy) -> bool:
    upstreams = (routes.parse_url(route.upstream or "") for route in policy.routes)
    named = [hosts.parse_rule(text).pattern for text in policy.targets("host")]
    named += [url.host for url in upstreams if url]
    return not all(map(routes.is_loopback, named))


def _log(report: _Report, count: int, *, is_repeat: bool) -> Log:
    kind, host, port, grant, reason, code = report
    fields = {"host": host or None, "port": port if host else None, "grant": grant, "count": count}
    reason = f"{count} more times: {reason}" if is_repeat else reason
    return Log(kind, code, reason, fields | {"repeat": is_repeat})


def _variables(
    policy: Policy,
    caller: Mapping[str, str],
    settings: config.Config,
    password: str | None,
    base_urls: list[routes.BaseUrl],
) -> dict[str, str]:
    address = f"127.0.0.1:{settings.port}"
    variables = {secret.route.name: secret.placeholder for secret in settings.secrets}
    for base in base_urls:
        variables[base.route.base_url_env or ""] = f"http://{address}/{base.prefix}{base.suffix}"
    if policy.has("network"):
        proxies = {"no_proxy": ",".join(filter(None, (config.variable(caller, "no_proxy"), _LOOPBACK_NAMES)))}
    else:
        url = f"http://{password}@{address}" if password else f"http://{address}"
        proxies = {"http_proxy": url, "https_proxy": url, "no_proxy": _LOOPBACK_NAMES}
        variables["NODE_USE_ENV_PROXY"] = "1"
    return variables | proxies | {name.upper(): value for name, value in proxies.items()}
