"""One attempt's kernel objects: its cgroup, its init, and the channels to them."""

from __future__ import annotations

import _socket
import contextlib
import os
import signal
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Protocol

import msgspec

from agent_run._policy.lifecycle.model import Cause, Gone
from agent_run._policy.lifecycle.usage import Usage
from agent_run._policy.plan import Plan
from agent_run._policy.syscalls import Denial
from agent_run._sandbox.posix import scratch, wire
from agent_run._sandbox.posix.bounded_close import without_blocking
from agent_run._sandbox.posix.polling import is_readable
from agent_run._sandbox.posix.reactor import Reactor
from agent_run._sandbox.system.caller import short_path
from agent_run._sandbox.system.factory import SandboxFactory
from agent_run._sandbox.system.processes import Tree
from agent_run._supervisor.gate import Gate, launch_failure
from agent_run._supervisor.preparation import Prepared

if TYPE_CHECKING:
    from agent_run._sandbox.posix.wire import CommandSpec, SandboxSpec
    from agent_run._supervisor.frontends.base import Frontend
    from agent_run._supervisor.health import HealthChecks
    from agent_run._supervisor.proxy.handle import ProxyHandle


class Observer(Protocol):
    reactor: Reactor

    def on_ready(self) -> None: ...
    def on_denial(self, denial: Denial) -> None: ...
    def on_command_exit(self) -> None: ...
    def on_gone(self) -> None: ...
    def on_guest(self, connection: int) -> None: ...


class Attempt:
    """It starts in steps, so that the kernel makes the namespaces while the Plan is worked out."""

    prepared: Prepared  # set once the Plan is known to be the one that was built

    def __init__(
        self,
        factory: SandboxFactory,
        tree: Tree,
        variables: dict[str, str],
        frontend: Frontend,
        observer: Observer,
    ) -> None:
        self.tree, self._factory = tree, factory
        self.scratch: str | None = None
        self.proxy: ProxyHandle | None = None
        self.health: HealthChecks | None = None
        self.was_refused_pids = False
        self._variables, self._frontend, self._observer = variables, frontend, observer
        self._reactor = observer.reactor
        self._cleanup = contextlib.ExitStack()
        self._init: wire.Channel | None = None
        self._gates: list[Gate] = []
        self._in_flight: list[list[int]] = []  # copies of the sockets that init has yet to take
        self._main: Gate | None = None
        self._released_at: float | None = None
        self._wait_status: int | None = None
        self._failure: Cause | None = None
        self._guest = _socket.socket(_socket.AF_UNIX)
        self._cleanup.callback(without_blocking()(self._guest.close))
        self._cleanup.callback(self._reactor.forget, self._guest.fileno())

    @property
    def has_exited(self) -> bool:
        return self._wait_status is not None

    def add_proxy(self, proxy: ProxyHandle) -> None:
        self.proxy, self.tree = proxy, msgspec.structs.replace(self.tree, proxy=proxy.process)
        self._variables |= proxy.variables

    @contextlib.contextmanager
    def creating_init(self) -> Iterator[None]:
        self._init, inits_end = wire.channel_pair()
        self._cleanup.callback(self._init.close)
        self._cleanup.callback(self._reactor.forget, self._init.fileno())
        self._reactor.watch(self._init.fileno(), lambda _: self._read_from_init())
        with wire.closing([inits_end]):
            self._factory.request_init(self.tree, inits_end, is_sandbox=self._frontend.is_sandbox)
        try:
            yield
        finally:
            tree, exit_watch = self._factory.collect_init(self.tree)
            self.tree = msgspec.structs.replace(self.tree, init=tree.init)
            self._cleanup.callback(os.close, exit_watch)
            self._cleanup.callback(self._reactor.forget, exit_watch)
            self._reactor.watch(exit_watch, lambda _: self._observer.on_gone())

    def build(self, plan: Plan, cache_directory: str, *, has_checks: bool) -> None:
        """The observer hears when the sandbox is ready, or gone."""
        assert self._init is not None
        frontend = self._frontend
        spec: SandboxSpec = {
            "isolation": plan.isolation,
            "mounts": msgspec.to_builtins(plan.mounts),
            "network": plan.network,
            "ports": self.proxy.ports if self.proxy else {},
            "terminal": frontend.terminal_spec(),
            "cwd": plan.cwd,
            "umask": frontend.umask(),
            "is_persistent": frontend.is_sandbox,
            "is_shared": frontend.is_sandbox or has_checks,
            # With a limit on pids, a process of ours in each command's cgroup would count against it.
            "stays_behind": frontend.is_sandbox and plan.limits.pids is None,
            "confinement": self._confinement(plan, cache_directory),
        }
        if not plan.namespaces:
            with short_path(plan.guest_socket) as address:
                self._guest.bind(address)
            self._guest.listen(_socket.SOMAXCONN)
        self._init.send_value(spec, frontend.streams)
        if plan.namespaces:  # init binds it, inside the run's own root
            self._init.send("sockets", [self._guest.fileno(), *(self.proxy.for_init if self.proxy else ())])
        self._factory.equip_init(self.tree, self._init)
        if not frontend.is_sandbox:
            self._main = self.fork(wire.MAIN)
            self._main.on_ready, self._main.on_started = self._observer.on_ready, frontend.on_started

    def _confinement(self, plan: Plan, cache_directory: str) -> object:
        if sys.platform == "darwin":
            from agent_run._sandbox.seatbelt.survey import profile_for

            return self._factory.confinement(
                plan, self.tree, cache_directory, profile_for(plan, self.proxy.port if self.proxy else 0)
            )
        return self._factory.confinement(plan, self.tree, cache_directory)

    def fork(self, number: int) -> Gate:
        """Have init make a process, in a cgroup of its own, that confines itself and waits."""
        assert self._init is not None
        with wire.closing(self._factory.entrances(self.tree, number)) as entrances:
            gate = Gate(self._reactor, self._observer.on_denial)
            self._gates = [*(other for other in self._gates if not other.is_closed), gate]
            with wire.closing(gate.other_ends):
                if not wire.KEEPS_SOCKETS_IN_FLIGHT:
                    self._in_flight.append([os.dup(end) for end in gate.other_ends])
                self._init.send(f"fork {number}", [*gate.other_ends, *entrances])
        return gate

    def command_spec(self) -> CommandSpec:
        prepared = self.prepared
        environment = prepared.environment | self._variables
        words, cwd = prepared.policy.followup or prepared.policy.command, prepared.plan.cwd
        return {"action": "exec", "words": words, "environment": environment, "cwd": cwd, "limit": 0}

    def release(self) -> None:
        self._released_at = time.monotonic()
        self._guest.setblocking(False)
        self._reactor.watch(self._guest.fileno(), lambda _: self._accept_guest())
        self._frontend.on_release()
        if self._main:
            self._main.release(self.command_spec(), self._frontend.streams)
        else:
            self._frontend.on_started()

    def _accept_guest(self) -> None:
        with contextlib.suppress(OSError):
            self._observer.on_guest(self._guest._accept()[0])  # type: ignore[attr-defined]

    def tell_init(self, message: str) -> None:
        if self._init:
            self._init.send(message, wait=False)

    def fail(self, failure: Cause) -> None:
        self._failure = self._failure or failure

    def _read_from_init(self) -> bool:
        assert self._init is not None
        word, detail, descriptors = self._init.receive()
        if word == "exited":
            number, status = map(int, detail.split())
            if number == wire.MAIN:
                self._wait_status = status
                self._observer.on_command_exit()
            elif not (self.health and self.health.on_exit(number, status)):
                self._frontend.on_command_exit(number, status)
        elif word == "taken":
            self._close_oldest_in_flight()
        elif word == "open":
            self._observer.on_ready()
        elif word == "terminal":
            self._frontend.on_terminal(descriptors[0])
        elif word == "suspended":
            self._frontend.on_command_suspended(int(detail))
        elif word:
            self.fail(_build_failure(word, detail, self.prepared.plan))
        else:
            self._reactor.forget(self._init.fileno())
        return bool(word)

    def _close_oldest_in_flight(self) -> None:
        for descriptor in self._in_flight.pop(0):
            os.close(descriptor)

    def finish(self) -> tuple[Gone, Usage]:
        """For when init has exited, or never was. Reads what the cgroup knows, then removes everything."""
        usage, init_status = Usage(), 0
        if self.health:
            self.health.close()
        if self.tree.init:
            _, init_status, resources = os.wait4(self.tree.init.pid, 0)
            usage = Usage(cpu_seconds=resources.ru_utime + resources.ru_stime)
        if self._init and hasattr(self, "prepared"):
            while is_readable(self._init.fileno()) and self._read_from_init():
                pass
            if self._main:
                self._main.read_remaining()
        msgspec.structs.replace(self.tree, proxy=None).kill_until_gone(float("inf"))
        if self.proxy:
            self.proxy.finish()
        usage, self.was_refused_pids = self.tree.usage() or usage, self.tree.was_refused_pids()
        out_of_memory = self._main is not None and self.tree.memory_kills() > 0
        self.tree.remove()
        if self.scratch:
            scratch.remove(self.scratch)
        for gate in self._gates:
            gate.close()
        while self._in_flight:
            self._close_oldest_in_flight()
        self._cleanup.close()
        self._init = None
        if self._released_at is not None:
            usage = usage.plus(Usage(wall_seconds=time.monotonic() - self._released_at))
        status, failure = self._wait_status, self._failure or (self._main.failure if self._main else None)
        if status is None and os.WIFSIGNALED(init_status):
            status = -signal.SIGKILL  # what the kernel did to the command, when init died
        elif self._frontend.is_sandbox and init_status == 0:
            status = 0
        if failure or status is None:
            return Gone(failure=failure, out_of_memory=out_of_memory), usage
        return exit_of(status, out_of_memory), usage


def exit_of(status: int, out_of_memory: bool) -> Gone:
    """`status` is negative for a signal."""
    return Gone(128 - status, -status, out_of_memory) if status < 0 else Gone(status, None, out_of_memory)


def _build_failure(word: str, detail: str, plan: Plan) -> Cause:
    if word == "no-entry":
        reason = f"the mode of {plan.cwd} keeps the run out, and no run has root's privileges"
        return launch_failure("policy", f"{reason}. Launch as that directory's owner")
    fix = "See the plan with --dry-run, and what this host allows with: agent-ctl doctor"
    return launch_failure("unenforceable", f"the sandbox could not be built ({detail}). {fix}")
