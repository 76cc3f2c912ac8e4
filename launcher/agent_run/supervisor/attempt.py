"""One attempt's kernel objects: its cgroup, its init, and the channels to them."""

from __future__ import annotations

import contextlib
import errno
import os
import signal
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Protocol

import msgspec

from agent_run.control.tree import Tree
from agent_run.lifecycle.model import Cause, Gone
from agent_run.linux import processes, wire
from agent_run.linux.cgroups import creation
from agent_run.linux.cgroups.cgroup import Cgroup, Usage
from agent_run.linux.polling import is_readable
from agent_run.linux.seccomp_compiler import Filter
from agent_run.linux.spawning import Spawner, namespace_fix
from agent_run.policy.plan import Plan, namespaces_for
from agent_run.policy.policy import Policy
from agent_run.policy.syscalls import Denial
from agent_run.supervisor.gate import Gate, launch_failure
from agent_run.supervisor.preparation import Prepared
from agent_run.supervisor.reactor import Reactor

if TYPE_CHECKING:
    from agent_run.linux.wire import CommandSpec, SandboxSpec
    from agent_run.supervisor.frontend import Frontend

MAIN = 0  # the number of a run's one command; a sandbox's count from 1


class Observer(Protocol):
    reactor: Reactor

    def on_ready(self) -> None: ...
    def on_denial(self, denial: Denial) -> None: ...
    def on_command_exit(self) -> None: ...
    def on_gone(self) -> None: ...


class Attempt:
    """It starts in steps, so that the kernel makes the namespaces while the Plan is worked out."""

    prepared: Prepared  # set once the Plan is known to be the one that was built

    def __init__(
        self, cgroup: Cgroup | None, variables: dict[str, str], frontend: Frontend, observer: Observer
    ) -> None:
        self.tree = Tree(cgroup)
        self.was_refused_pids = False
        self._variables, self._frontend, self._observer = variables, frontend, observer
        self._reactor = observer.reactor
        self._cleanup = contextlib.ExitStack()
        self._init: wire.Channel | None = None
        self._gates: list[Gate] = []
        self._main: Gate | None = None
        self._released_at: float | None = None
        self._wait_status: int | None = None
        self._failure: Cause | None = None

    @contextlib.contextmanager
    def creating_init(self, spawner: Spawner, policy: Policy) -> Iterator[None]:
        cgroup = self.tree.cgroup
        if cgroup:
            creation.create(cgroup, policy.limits, kill_all_on_oom=not self._frontend.is_sandbox)
        self._init, inits_end = wire.channel_pair()
        self._cleanup.callback(self._init.close)
        self._cleanup.callback(self._reactor.forget, self._init.fileno())
        self._reactor.watch(self._init.fileno(), lambda _: self._hear_init())
        birthplace = [os.open(cgroup.init, os.O_PATH)] if cgroup else []
        with wire.closing([inits_end, *birthplace]):
            spawner.request(namespaces_for(policy), inits_end, *birthplace)
        try:
            yield
        finally:
            pid = spawner.collect()
            self.tree = Tree(cgroup, processes.identify(pid))
            pidfd = os.pidfd_open(pid)
            self._cleanup.callback(os.close, pidfd)
            self._cleanup.callback(self._reactor.forget, pidfd)
            self._reactor.watch(pidfd, lambda _: self._observer.on_gone())

    def build(self, plan: Plan, compiled: Filter) -> None:
        """The observer hears when the sandbox is ready, or gone."""
        assert self._init is not None
        frontend, self._filter = self._frontend, compiled
        spec: SandboxSpec = {
            "mounts": msgspec.to_builtins(plan.mounts),
            "private_network": "network" in plan.namespaces,
            "landlock_abi": plan.landlock_abi,
            "filter": compiled.program,
            "quiet_filter": compiled.quiet_program,
            "terminal": frontend.terminal_spec(),
            "cwd": plan.cwd,
            "umask": frontend.umask(),
            "has_cgroup": self.tree.cgroup is not None,
            "is_persistent": frontend.is_sandbox,
            # With a limit on pids, a process of ours in each command's cgroup would count against it.
            "stays_behind": frontend.is_sandbox and plan.limits.pids is None,
        }
        self._init.send_value(spec, frontend.streams)
        if not frontend.is_sandbox:
            self._main = self.fork(MAIN)
            self._main.on_ready, self._main.on_started = self._observer.on_ready, frontend.on_started

    def fork(self, number: int) -> Gate:
        """Have init make a process, in a cgroup of its own, that confines itself and waits."""
        assert self._init is not None
        cgroup = self.tree.cgroup
        with wire.closing(creation.create_for_command(cgroup, number) if cgroup else []) as cgroups:
            gate = Gate(self._reactor, self._filter.explained, self._observer.on_denial)
            self._gates = [*(other for other in self._gates if not other.is_closed), gate]
            with wire.closing([gate.other_end]):
                self._init.send(f"fork {number}", [gate.other_end, *cgroups])
        return gate

    def command_spec(self) -> CommandSpec:
        prepared = self.prepared
        environment = prepared.environment | self._variables
        words, cwd = prepared.policy.command, prepared.plan.cwd
        return {"action": "exec", "words": words, "environment": environment, "cwd": cwd, "limit": 0}

    def release(self) -> None:
        self._released_at = time.monotonic()
        self._frontend.on_release()
        if self._main:
            self._main.release(self.command_spec(), self._frontend.streams)
        else:
            self._frontend.on_started()

    def tell_init(self, message: str) -> None:
        if self._init:
            self._init.send(message, wait=False)

    def fail(self, failure: Cause) -> None:
        self._failure = self._failure or failure

    def _hear_init(self) -> bool:
        assert self._init is not None
        word, detail, descriptors = self._init.receive()
        if word == "exited":
            number, status = map(int, detail.split())
            if number == MAIN:
                self._wait_status = status
                self._observer.on_command_exit()
            else:
                self._frontend.on_command_exit(number, status)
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

    def finish(self) -> tuple[Gone, Usage]:
        """For when init has exited, or never was. Reads what the cgroup knows, then removes everything."""
        usage, init_status = Usage(), 0
        if self.tree.init:
            _, init_status, resources = os.wait4(self.tree.init.pid, 0)
            usage = Usage(cpu_seconds=resources.ru_utime + resources.ru_stime)
        if self._init and hasattr(self, "prepared"):
            while is_readable(self._init.fileno()) and self._hear_init():
                pass
            if self._main:
                self._main.hear_the_rest()
        out_of_memory = False
        if cgroup := self.tree.cgroup:
            Tree(cgroup).kill_until_gone(float("inf"))
            usage, self.was_refused_pids = cgroup.usage(), cgroup.refused_pids()
            out_of_memory = self._main is not None and cgroup.memory_kills() > 0
            cgroup.remove()
        for gate in self._gates:
            gate.close()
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
    is_forbidden = detail.endswith((os.strerror(errno.EPERM), os.strerror(errno.ENOSYS)))
    fix = namespace_fix() if is_forbidden else "Check that path, or see the whole plan with --dry-run"
    return launch_failure("unenforceable", f"the sandbox could not be built ({detail}). {fix}")
