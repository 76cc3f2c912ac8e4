"""One attempt's kernel objects: its cgroup, its init, and the channels to them."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import select
import signal
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Protocol

import msgspec

from agent_run import errors
from agent_run.control import slots
from agent_run.control.tree import Tree
from agent_run.lifecycle.model import Cause, Gone
from agent_run.linux import processes, wire
from agent_run.linux.cgroups import creation
from agent_run.linux.cgroups.cgroup import Cgroup, Usage
from agent_run.linux.seccomp_compiler import Filter
from agent_run.linux.spawning import Spawner, namespace_fix
from agent_run.policy.grants import PLAIN
from agent_run.policy.plan import namespaces_for
from agent_run.policy.policy import Policy
from agent_run.supervisor.denials import Denials
from agent_run.supervisor.preparation import Prepared
from agent_run.supervisor.reactor import Reactor, is_readable
from agent_run.text import quoted

if TYPE_CHECKING:
    from agent_run.linux.wire import SandboxSpec
    from agent_run.supervisor.frontend import Frontend


class Observer(Protocol):
    def on_ready(self) -> None: ...
    def on_command_exit(self) -> None: ...
    def on_gone(self) -> None: ...


def launch_failure(code: str, reason: str, exit_status: int = errors.LAUNCHER_FAILED) -> Cause:
    return Cause("crashed", code, slots.clip(reason), exit_status)


class Attempt:
    """It starts in two steps, so that the kernel makes the namespaces while the Plan is worked out."""

    prepared: Prepared

    def __init__(
        self, cgroup: Cgroup | None, reactor: Reactor, frontend: Frontend, observer: Observer
    ) -> None:
        self.tree = Tree(cgroup)
        self._reactor, self._frontend, self._observer = reactor, frontend, observer
        self._cleanup = contextlib.ExitStack()
        self._init: wire.Channel | None = None
        self._gate: wire.Channel | None = None
        self._released_at: float | None = None
        self._wait_status: int | None = None
        self._failure: Cause | None = None
        self.was_refused_pids = False

    @contextlib.contextmanager
    def creating_init(self, spawner: Spawner, policy: Policy) -> Iterator[None]:
        cgroup = self.tree.cgroup
        if cgroup:
            creation.create(cgroup, policy.limits)
        self._init, inits_end = self._open_channel(self._hear_init)
        with (
            _closing([inits_end]),
            _closing([os.open(cgroup.init, os.O_PATH)] if cgroup else []) as birthplace,
        ):
            spawner.request(namespaces_for(policy), inits_end, next(iter(birthplace), None))
        try:
            yield
        finally:
            pid = spawner.collect()
            self.tree = Tree(cgroup, processes.identify(pid))
            self._watch(os.pidfd_open(pid), lambda _: self._observer.on_gone())

    def build(
        self, prepared: Prepared, compiled: Filter, denials: Denials, variables: dict[str, str]
    ) -> None:
        """The observer hears when the sandbox is ready, or gone."""
        assert self._init is not None
        self.prepared, cgroup = prepared, self.tree.cgroup
        self._answer_denial = functools.partial(denials.answer, syscall_names=compiled.explained)
        self._gate, commands_end = self._open_channel(self._hear_command)
        with (
            _closing([commands_end]),
            _closing([wire.pack(self._specification(compiled, variables))]) as spec,
            _closing(creation.open_for_command(cgroup) if cgroup else []) as cgroups,
        ):
            self._init.send("start", [*spec, commands_end, *self._frontend.streams, *cgroups])

    def _specification(self, compiled: Filter, variables: dict[str, str]) -> SandboxSpec:
        plan = self.prepared.plan
        return {
            "mounts": msgspec.to_builtins(plan.mounts),
            "private_network": "network" in plan.namespaces,
            "landlock_abi": plan.landlock_abi,
            "filter": compiled.program,
            "quiet_filter": compiled.quiet_program,
            "terminal": self._frontend.terminal_spec(),
            "command": self.prepared.policy.command,
            "environment": self.prepared.environment | variables,
            "cwd": plan.cwd,
            "has_cgroup": self.tree.cgroup is not None,
        }

    def _open_channel(self, hear: Callable[[wire.Channel], object]) -> tuple[wire.Channel, int]:
        ours, theirs = wire.channel_pair()
        self._cleanup.callback(ours.close)
        self._cleanup.callback(self._reactor.forget, ours.fileno())
        self._reactor.watch(ours.fileno(), lambda _: hear(ours))
        return ours, theirs

    def _watch(self, descriptor: int, handler: Callable[[int], None]) -> None:
        self._cleanup.callback(os.close, descriptor)
        self._cleanup.callback(self._reactor.forget, descriptor)
        self._reactor.watch(descriptor, handler)

    def release(self) -> None:
        self._released_at = time.monotonic()
        self._frontend.on_release()
        if self._gate:
            self._gate.send("go")

    def tell_init(self, message: str) -> None:
        if self._init:
            self._init.send(message, wait=False)

    def fail(self, failure: Cause) -> None:
        self._failure = self._failure or failure

    def _hear_init(self, channel: wire.Channel) -> bool:
        word, detail, descriptors = channel.receive()
        if word == "terminal":
            self._frontend.on_terminal(descriptors[0])
        elif word == "suspended":
            self._frontend.on_command_suspended(int(detail))
        elif word == "exited":
            self._wait_status = int(detail)
            self._observer.on_command_exit()
        elif word == "failed":
            self._fail_to_build(detail)
        else:
            self._reactor.forget(channel.fileno())
        return bool(word)

    def _hear_command(self, channel: wire.Channel) -> bool:
        """Only the launcher's code speaks here: the channel closes when the command is executed."""
        word, detail, descriptors = channel.receive()
        if word == "ready":
            for listener in descriptors:
                self._watch(listener, functools.partial(self._hear_seccomp, listener))
            self._observer.on_ready()
        elif word == "exec-failed":
            self.fail(_exec_failure(self.prepared.policy.command[0], int(detail)))
        elif word == "no-entry":
            reason = (
                f"the mode of {self.prepared.plan.cwd} keeps the run out, and no run has root's privileges. "
                "Launch as that directory's owner"
            )
            self.fail(launch_failure("policy", reason))
        elif word == "failed":
            self._fail_to_build(detail)
        else:
            self._reactor.forget(channel.fileno())
            if self._released_at is not None and self._failure is None:
                self._frontend.on_started()
        return bool(word)

    def _hear_seccomp(self, listener: int, events: int) -> None:
        if events & select.POLLIN:
            self._answer_denial(listener)
        else:
            self._reactor.forget(listener)

    def _fail_to_build(self, detail: str) -> None:
        is_forbidden = detail.endswith((os.strerror(errno.EPERM), os.strerror(errno.ENOSYS)))
        fix = namespace_fix() if is_forbidden else "Check that path, or see the whole plan with --dry-run"
        self.fail(launch_failure("unenforceable", f"the sandbox could not be built ({detail}). {fix}"))

    def finish(self) -> tuple[Gone, Usage]:
        """For when init has exited, or never was. Reads what the cgroup knows, then removes everything."""
        usage, init_status = Usage(), 0
        if self.tree.init:
            _, init_status, resources = os.wait4(self.tree.init.pid, 0)
            usage = Usage(cpu_seconds=resources.ru_utime + resources.ru_stime)
            for channel, hear in ((self._gate, self._hear_command), (self._init, self._hear_init)):
                while channel and is_readable(channel.fileno()) and hear(channel):
                    pass
        out_of_memory = False
        if cgroup := self.tree.cgroup:
            Tree(cgroup).kill_until_gone(float("inf"))
            out_of_memory, usage = cgroup.ran_out_of_memory(), cgroup.usage()
            self.was_refused_pids = cgroup.refused_pids()
            cgroup.remove()
        self._cleanup.close()
        self._init = self._gate = None
        if self._released_at is not None:
            usage = usage.plus(Usage(wall_seconds=time.monotonic() - self._released_at))
        status = self._wait_status
        if status is None and os.WIFSIGNALED(init_status):
            status = -signal.SIGKILL  # what the kernel did to the command, when init died
        if self._failure or status is None:
            return Gone(failure=self._failure, out_of_memory=out_of_memory), usage
        died_of = -status if status < 0 else None
        return Gone(128 + died_of if died_of else status, died_of, out_of_memory), usage


@contextlib.contextmanager
def _closing(descriptors: list[int]) -> Iterator[list[int]]:
    try:
        yield descriptors
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


def _exec_failure(program: str, number: int) -> Cause:
    if number in (errno.ENOENT, errno.ENOTDIR):
        fix = "Check the spelling and PATH, or add: --grant read:DIRECTORY"
        if "/" not in program and ("=" in program or " " in program):
            fix = "It is not read by a shell: use --env NAME=VALUE, or sh -c '...'"
        elif program.lower().replace("-", "_") in PLAIN:
            fix = f"For the grant, write: --grant {program}"
        reason = f"{quoted(program)}, or the interpreter on its #! line, was not found in the run. {fix}"
        return launch_failure("not-found", reason, errors.NOT_FOUND)
    fix = "Give it a #! line" if number == errno.ENOEXEC else "Check that it is a program, and its mode"
    reason = f"{quoted(program)} cannot be executed: {os.strerror(number)}. {fix}"
    return launch_failure("not-executable", reason, errors.NOT_EXECUTABLE)
