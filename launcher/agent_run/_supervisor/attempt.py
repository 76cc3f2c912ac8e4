"""One attempt's kernel objects: its cgroup, its init, and the channels to them."""

from __future__ import annotations

import _socket
import contextlib
import os
import signal
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Protocol

import msgspec

from agent_run._policy.lifecycle.model import Cause, Gone, Log, Usage
from agent_run._policy.plan import Plan
from agent_run._policy.syscalls import Denial
from agent_run._sandbox.posix import scratch, wire
from agent_run._sandbox.posix.bounded_close import without_blocking
from agent_run._sandbox.posix.polling import is_readable
from agent_run._sandbox.posix.reactor import Reactor
from agent_run._sandbox.system import left_ipc
from agent_run._sandbox.system.caller import short_path
from agent_run._sandbox.system.processes import Tree
from agent_run._supervisor import messages
from agent_run._supervisor.discarded import DiscardedFiles
from agent_run._supervisor.gate import Gate
from agent_run._supervisor.git_attempt import GitCopies
from agent_run._supervisor.launch_failures import build_failure
from agent_run._supervisor.preparation import Prepared, prepare
from agent_run._supervisor.run_state import Launch
from agent_run.errors import Error

if TYPE_CHECKING:
    from agent_run._supervisor.protected_attempt import ProtectedPaths
    from agent_run._supervisor.proxy.handle import ProxyHandle
    from agent_run._supervisor.tracing.handle import JudgeHandle

_PROXY_START_SECONDS = 60.0


class Observer(Protocol):
    """Whom an attempt tells how it is going."""

    reactor: Reactor

    def on_ready(self) -> None: ...
    def on_denial(self, denial: Denial) -> None: ...
    def on_guest(self, connection: int, *, is_from_inside: bool = True) -> None: ...
    def on_main_exit(self) -> None: ...
    def on_other_exit(self, number: int, status: int) -> None: ...
    def on_gone(self) -> None: ...


class CommandStreams:
    """Where the command's input and output go. This is the part of a frontend that an attempt needs."""

    streams: tuple[int, ...] = (0, 1, 2)
    # The caller's further descriptors that the command gets. None where the caller is another process.
    descriptors: tuple[int, ...] | None = None

    def say(self, text: str) -> None:
        """Pass on the launcher's own words."""

    def terminal_spec(self) -> wire.TerminalSpec | None:
        return None

    def on_terminal(self, master: int) -> None:
        """The attempt's terminal exists. The descriptor is now the frontend's."""

    def on_release(self) -> None:
        """The command is about to be executed."""

    def on_started(self) -> None:
        """The command has been executed."""

    def on_command_suspended(self, number: int) -> None:
        """The command was stopped by this signal."""

    def on_swept(self, number: int) -> None:
        """Init has killed all that this process of a sandbox had started."""


class Attempt:
    prepared: Prepared  # set once the Plan is known to be the one that was built

    def __init__(self, launch: Launch, number: int, frontend: CommandStreams, observer: Observer) -> None:
        self._launch, self._factory, self._is_sandbox = launch, launch.factory, launch.request.is_sandbox
        self.tree = Tree(**msgspec.structs.asdict(launch.factory.name_tree(launch.identity.id, number)))
        self._number = number
        self._variables = {"AGENT_RUN_ID": launch.identity.id, "AGENT_RUN_ATTEMPT": str(number)}
        self._scratch: str | None = None
        self._discarded = DiscardedFiles()
        self.proxy: ProxyHandle | None = None
        self.judge: JudgeHandle | None = None
        self.protected: ProtectedPaths | None = None
        self.was_refused_pids = False
        self._git_copies = GitCopies(launch)
        self.reports: list[Log] = []  # for once it has finished
        self._frontend, self._observer = frontend, observer
        self._reactor = observer.reactor
        self._cleanup = contextlib.ExitStack()
        self._init: wire.Channel | None = None
        self._gates: list[Gate] = []
        self._in_flight: list[list[int]] = []  # copies of the sockets that init has yet to take
        self._main: Gate | None = None
        self._released_at: float | None = None
        self._wait_status: int | None = None
        self._failure: Cause | None = None
        self._cleanup.callback(self._discarded.close)
        self._guest = _socket.socket(_socket.AF_UNIX)
        self._cleanup.callback(without_blocking()(self._guest.close))
        self._cleanup.callback(self._reactor.forget, self._guest.fileno())

    @property
    def has_exited(self) -> bool:
        return self._wait_status is not None

    def add_proxy(self, proxy: ProxyHandle) -> None:
        self.proxy, self.tree = proxy, msgspec.structs.replace(self.tree, proxy=proxy.process)
        proxy.tell_init = self.tell_init

    def start(self, guess: Plan | None, publish: Callable[..., None]) -> Prepared:
        """Build the sandbox. The observer then hears that it is ready, or gone.

        The kernel makes the namespaces while the Plan is worked out, and with a guess init builds that too.
        Each thing is published before it exists, so that agent-ctl can clear it away.
        """
        launch = self._launch
        self._watch_protected_paths(launch.backend.planner.lacks, is_before_search=True)
        publish(tree=self.tree, scratch=None)
        with self._creating_init():
            if guess:
                self._build(guess, publish)
            bound, kernel = launch.parent.bound if launch.parent else None, self._factory.kernel
            prepared = prepare(launch.policy, launch.request, launch.store, launch.backend, kernel, bound)
            if root := prepared.facts.scratch:
                self._scratch = root
                publish(scratch=root)
                scratch.create(root, prepared.plan.mounts)
            if launch.home:
                for note in launch.home.furnish(prepared.plan.in_kept_home):
                    self._frontend.say(note)
            if not guess:
                self._build(prepared.plan, publish)
            self._git_copies.fill(prepared)
            self._watch_protected_paths(prepared.plan.missing, is_before_search=False)
            if self.protected:
                self.protected.record(prepared)
        publish(tree=self.tree)
        return prepared

    def _watch_protected_paths(self, missing: tuple[str, ...], *, is_before_search: bool) -> None:
        """A backend may lack the protection everywhere, or only on this workspace's file system."""
        if "protected-paths" in missing and self._launch.policy.writable and not self.protected:
            from agent_run._supervisor.protected_attempt import ProtectedPaths

            self.protected = ProtectedPaths(self._launch, is_before_search=is_before_search)

    def load_exposed_code(self) -> None:
        """The proxy is not confined, so it must have read its code before a command that can change that."""
        is_exposed = self.protected and self.protected.is_launcher_exposed
        if is_exposed and self.proxy and not self.proxy.wait_until_loaded(_PROXY_START_SECONDS):
            raise Error("the run's proxy did not start. Launch it again")

    @contextlib.contextmanager
    def _creating_init(self) -> Iterator[None]:
        self._init = self._factory.request_init(self.tree, is_sandbox=self._is_sandbox)
        self._cleanup.callback(self._init.close)
        self._cleanup.callback(self._reactor.forget, self._init.fileno())
        self._reactor.watch(self._init.fileno(), lambda _: self._read_from_init())
        try:
            yield
        finally:
            tree, exit_watch = self._factory.collect_init(self.tree)
            self.tree = msgspec.structs.replace(self.tree, init=tree.init)
            self._cleanup.callback(os.close, exit_watch)
            self._cleanup.callback(self._reactor.forget, exit_watch)
            self._reactor.watch(exit_watch, lambda _: self._observer.on_gone())

    def _build(self, plan: Plan, publish: Callable[..., None]) -> None:
        assert self._init is not None
        launch, frontend, proxy_port = self._launch, self._frontend, self.proxy.port if self.proxy else 0
        spec: wire.SandboxSpec = {
            "mounts": msgspec.to_builtins(self._git_copies.provide(plan.mounts, publish)),
            "network": plan.network,
            "ports": self.proxy.ports if self.proxy else {},
            "direct": self.proxy.open_direct(plan) if self.proxy else None,
            "terminal": frontend.terminal_spec(),
            "cwd": plan.cwd,
            "umask": launch.request.umask,
            "watched": self._discarded.places(plan, launch.policy),
            "is_persistent": self._is_sandbox,
            "is_shared": self._is_sandbox or bool(launch.policy.health_cmd),
            # With a limit on pids, a process of ours in each command's cgroup would count against it.
            "stays_behind": self._is_sandbox and plan.limits.pids is None,
            "confinement": self._factory.confinement(plan, self.tree, launch.store.cache, proxy_port),
        }
        if not launch.backend.has_own_root:
            with short_path(plan.guest_socket) as address:
                self._guest.bind(address)
            self._guest.listen(_socket.SOMAXCONN)
        self._init.send_value(spec, (*frontend.streams, *(frontend.descriptors or ())))
        if launch.backend.has_own_root:  # init binds it, inside the run's own root
            self._init.send("sockets", [self._guest.fileno(), *(self.proxy.for_init if self.proxy else ())])
        elif self.proxy and self.proxy.for_init:
            self._init.send("proxy", self.proxy.for_init)
        self._factory.equip_init(self.tree, self._init)
        if self.judge:
            self._init.send("trace", [self.judge.pipe])
        if not self._is_sandbox:
            self._main = self.fork(wire.MAIN)
            self._main.on_ready, self._main.on_started = self._observer.on_ready, frontend.on_started

    def fork(self, number: int, *, with_terminal: bool = False) -> Gate:
        """Have init make a process, in a cgroup of its own, that confines itself and waits."""
        assert self._init is not None
        with wire.closing(self._factory.entrances(self.tree, number)) as entrances:
            gate = Gate(self._reactor, self._observer.on_denial, has_proxy=self.proxy is not None)
            if self.judge:
                gate.on_release = self.judge.on_command
            self._gates = [*(other for other in self._gates if not other.is_closed), gate]
            with wire.closing(gate.other_ends):
                if not wire.KEEPS_SOCKETS_IN_FLIGHT:
                    self._in_flight.append([os.dup(end) for end in gate.other_ends])
                word = "fork-with-terminal" if with_terminal else "fork"
                self._init.send(f"{word} {number}", [*gate.other_ends, *entrances])
        return gate

    def command_spec(self) -> wire.CommandSpec:
        prepared = self.prepared
        environment = prepared.environment | self._variables
        if self.proxy:
            environment |= self.proxy.variables_for(prepared.plan, environment)
        policy, cwd = prepared.policy, prepared.plan.cwd
        words = policy.command
        if policy.templates:
            from agent_run._policy.startup import fill_launch

            words, environment = fill_launch(policy.templates, words, environment)
        words = policy.followup or words
        return {"action": "exec", "words": words, "environment": environment, "cwd": cwd, "limit": 0}

    def release(self) -> None:
        self._released_at = time.monotonic()
        if self.proxy:
            self.proxy.wake()
        self._guest.setblocking(False)
        self._reactor.watch(self._guest.fileno(), lambda _: self._accept_guest())
        for note in self._notes():
            self._frontend.say(note)
        self._frontend.on_release()
        if self.judge:
            self.judge.begin(self.prepared, self.proxy.ports if self.proxy else ())
        if self._main:
            spec, passed = self.command_spec(), self._frontend.descriptors or ()
            spec["descriptors"] = passed
            self._main.release(spec, (*self._frontend.streams, *passed))
        else:
            self._frontend.on_started()

    def _notes(self) -> list[str]:
        """What is said just before the command starts."""
        policy, passed = self._launch.policy, self._frontend.descriptors
        if policy.followup:
            return []
        notes = self.prepared.advice() if self._number == 1 else []
        if passed or any("/fd/" in word for word in policy.command):
            from agent_run._supervisor import descriptors

            if passed is None:
                notes += descriptors.notes_for_indirect_launch(policy.command)
            elif self._number > 1:
                notes += descriptors.notes_for_restart(passed)
        return notes

    def _accept_guest(self) -> None:
        with contextlib.suppress(OSError):
            self._observer.on_guest(self._guest._accept()[0])  # type: ignore[attr-defined]

    def serve_as_guest(self, connection: int) -> None:
        """Answer a sandbox's caller as the guest socket would. The descriptor is taken over."""
        self._observer.on_guest(connection, is_from_inside=False)

    def tell_init(self, message: str) -> None:
        if self._init:
            self._init.send(message, wait=False)

    def fail(self, failure: Cause) -> None:
        self._failure = self._failure or failure

    def _read_from_init(self) -> bool:
        assert self._init is not None
        word, detail, descriptors = messages.receive(self._init)
        if word == "exited":
            number, status = map(int, detail.split())
            if number == wire.MAIN:
                self._wait_status = status
                self._observer.on_main_exit()
            else:
                self._observer.on_other_exit(number, status)
        elif word == "taken":
            self._close_oldest_in_flight()
        elif word == "open":
            self._observer.on_ready()
        elif word == "terminal":
            self._frontend.on_terminal(descriptors[0])
        elif word == "watched":
            self._discarded.on_opened(int(detail), descriptors[0])
        elif word == "trace-cut" and self.judge:
            self.judge.on_cut()
        elif word == "swept":
            self._frontend.on_swept(int(detail))
        elif word == "suspended":
            self._frontend.on_command_suspended(int(detail))
        elif word:
            self.fail(build_failure(word, detail, self.prepared.plan))
        else:
            self._reactor.forget(self._init.fileno())
        return bool(word)

    def _close_oldest_in_flight(self) -> None:
        for descriptor in self._in_flight.pop(0):
            os.close(descriptor)

    def finish(self) -> tuple[Gone, Usage]:
        """For when init has exited, or never was. Reads what the cgroup knows, then removes everything."""
        usage, init_status = Usage(), 0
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
        self.reports = self._git_copies.finish()
        if self._released_at is not None and (lost := self._discarded.report(self.prepared)):
            self._frontend.say(lost.reason)
            self.reports.append(lost)
        if self.judge:
            self.judge.finish()
        if self._scratch:
            left_ipc.remove(self._scratch)
            scratch.remove(self._scratch)
        if self.protected and self._released_at is not None:  # now that its temporary files take no room
            self.reports += self.protected.put_back()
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
        elif self._is_sandbox and init_status == 0:
            status = 0
        if failure or status is None:
            return Gone(failure=failure, out_of_memory=out_of_memory), usage
        return exit_of(status, out_of_memory), usage


def exit_of(status: int, out_of_memory: bool) -> Gone:
    """`status` is negative for a signal."""
    return Gone(128 - status, -status, out_of_memory) if status < 0 else Gone(status, None, out_of_memory)
