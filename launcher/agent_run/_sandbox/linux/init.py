"""What init does on Linux under either backend: confine each command, and answer its filter."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import errno
import os
import resource
import select
import signal

from agent_run._sandbox.linux import landlock_rules, libc, marker, privileges, process_table, seccomp
from agent_run._sandbox.posix import command, wire
from agent_run._sandbox.posix.init import HANDLED_SIGNALS, Init, send_signal
from agent_run._sandbox.posix.polling import is_readable
from agent_run._sandbox.posix.wire import Channel
from agent_run.errors import Unenforceable, describe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import NoReturn, TypedDict

    from agent_run._sandbox.linux.restarts.tracer import Tracer
    from agent_run._sandbox.linux.tracing.observer import Observer

    class Upkeep(TypedDict):
        """See _policy/upkeep.py."""

        mounts: tuple[wire.MountSpec, ...]
        links: tuple[str, ...]
        pins: dict[str, str]
        directories: tuple[str, ...]
        searched: tuple[str, ...]

    class Confinement(TypedDict):
        landlock_abi: int
        home: str
        filter: bytes
        quiet_filter: bytes
        syscall_names: dict[int, str]
        conditions: Mapping[str, seccomp.Conditions]  # under which each of those calls goes to init
        restarts_calls: bool
        brokered: tuple[str, ...]
        listed: tuple[str, ...]
        marker: int | None
        has_cgroup: bool
        upkeep: Upkeep
        traced: dict[str, seccomp.Conditions]  # under which each goes there anyway. Empty without --trace


_MAX_KILL_PASSES = 1000


class LinuxInit(Init):
    """It holds the seccomp listeners. It is not dumpable, so no command can take one from it."""

    def __init__(self, supervisor: Channel, spec: wire.SandboxSpec) -> None:
        os.umask(spec["umask"])
        privileges.drop_all()
        privileges.forbid_inspection()
        super().__init__(supervisor, spec)
        self.confinement: Confinement = spec["confinement"]
        self.ruleset: landlock_rules.Ruleset | None = None  # for each command to apply to itself
        self._thawers: list[int] = []
        self._observer: Observer | None = None
        self._tracer: Tracer | None = None
        if self.confinement["restarts_calls"]:
            from agent_run._sandbox.linux.restarts import tracer

            self._tracer = tracer.Tracer(self.confinement["syscall_names"], self.confinement["conditions"])
        self._reports: dict[int, Channel] = {}  # to the supervisor, by command
        self._file_limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (self._file_limits[1],) * 2)
        self._listeners, theirs = wire.channel_pair()
        self._to_init = Channel(theirs)
        self.reactor.watch(self._listeners.fileno(), lambda _: self._take_listener())

    def allow_reopening(self, streams: list[int]) -> None:
        with wire.closing(streams):
            for stream in streams:
                if self.ruleset and not os.isatty(stream):
                    self.ruleset.allow_reopening(stream)

    def obey(self, word: str, argument: str, descriptors: list[int]) -> None:
        if word == "thaw":
            self._thawers = descriptors
        elif word == "trace":
            from agent_run._sandbox.linux.tracing.observer import Observer

            self._observer = Observer(descriptors[0], self.spec, self.supervisor, self.commands)
        else:
            super().obey(word, argument, descriptors)

    def is_for_the_tracer(self, pid: int, status: int) -> bool:
        return self._tracer is not None and self._tracer.on_wait(pid, status)

    def thaw(self) -> None:
        """In the v1 freezer, a process that was killed stays until it is thawed."""
        for descriptor in self._thawers:
            try:
                os.pwrite(descriptor, b"THAWED", 0)
            except OSError:
                continue

    def start(self, number: int, descriptors: list[int], terminal: int | None) -> int:
        gate, reports, *entrances = descriptors
        pid = libc.clone(0, entrances)
        if pid == 0:
            self._become_command(number, Channel(gate), entrances, terminal)
        self._reports[number] = Channel(os.dup(reports))
        return pid

    def _become_command(
        self, number: int, gate: Channel, entrances: list[int], terminal: int | None
    ) -> NoReturn:
        spec, confinement = self.spec, self.confinement
        try:
            if confinement["marker"] or (number != wire.MAIN and not confinement["has_cgroup"]):
                marker.take(confinement["marker"], number)
            libc.enter(entrances)
            command.become_a_job(spec, terminal)
            for handled in HANDLED_SIGNALS:
                libc.reset_signal(handled)
            _signal.pthread_sigmask(signal.SIG_SETMASK, ())
            if spec["stays_behind"]:
                privileges.adopt_orphans()  # so that it knows whether a command has left anything running
            if self.ruleset:
                self.ruleset.enforce()
            programs = confinement["filter"], confinement["quiet_filter"]
            # Linux 5.19 brought both that way to wait and the first Landlock that is of use.
            waits_killably = bool(self._tracer and confinement["landlock_abi"])
            listener = seccomp.load(*programs, waits_killably=waits_killably)
            if listener is None and confinement["brokered"]:
                raise Unenforceable(
                    "an outer sandbox holds the one seccomp listener, which the landlock backend needs. "
                    "Run outside it, or allow user namespaces in it"
                )
            if listener is None and self._observer:
                raise Unenforceable(
                    "an outer sandbox holds the one seccomp listener, which --trace needs. "
                    "Run outside it, or without --trace"
                )
            self._to_init.send(str(number), [] if listener is None else [listener])
            resource.setrlimit(resource.RLIMIT_NOFILE, self._file_limits)
            # Where the filter denies forks, it takes a listener to let this very process through.
            stays_behind = spec["stays_behind"] and listener is not None
            command.wait_at_gate(spec, gate, terminal, stays_behind=stays_behind)
        except BaseException as error:
            gate.send(f"failed {describe(error)}")
        finally:
            os._exit(1)

    def report_exit(self, number: int, status: int, *, wait: bool = True) -> None:
        while number in self._reports and is_readable(self._listeners.fileno()):
            self._take_listener()
        if number in self._reports:  # it died before it had a filter
            self._reports.pop(number).close()
        super().report_exit(number, status, wait=wait)

    def _take_listener(self) -> None:
        if not is_readable(self._listeners.fileno()):
            return
        word, _, listeners = self._listeners.receive()
        number, reports = int(word), self._reports.pop(int(word))
        if self.ruleset:
            self.ruleset.stop_checking()
        if not listeners:
            reports.close()
            return

        def hear(events: int) -> None:
            if events & select.POLLIN:
                self._read_message(listeners[0], number, reports)
            else:
                self.reactor.forget(listeners[0])
                os.close(listeners[0])
                reports.close()

        if self._tracer:
            seccomp.answer_on_the_same_cpu(listeners[0])
        self.reactor.watch(listeners[0], hear)

    def _read_message(self, listener: int, number: int, reports: Channel) -> None:
        try:
            call = seccomp.Notification(listener)
        except OSError:
            return
        name = self.confinement["syscall_names"].get(call.number, "")
        if self._tracer and self._tracer.on_call(name, call):
            return
        if self._observer:
            self._observer.observe(name, call)
            if self._observer.is_only_traced(name, call.arguments):
                call.let_through()
                return
        if self.broker(name, call):
            return
        # A child that we have not reaped cannot have lost its pid, and this one never becomes the command.
        is_ours = self.spec["stays_behind"] and self.commands.get(call.thread) == number
        if is_ours or name in ("execve", "execveat"):  # an exec comes here only for the tracer to see
            call.let_through()
            return
        found = process_table.status(call.thread)
        reports.send(f"denied {name} {call.arguments[0]} {found.name if found else 'a program'}", wait=False)
        call.fail(errno.EPERM)

    def broker(self, name: str, call: seccomp.Notification) -> bool:
        """Whether the call was one to decide on, rather than one that is always denied."""
        return False

    def kill_command(self, number: int) -> None:
        """Its dead stay as zombies meanwhile, so a process that hops from pid to pid cannot go unnoticed."""
        for pid in (pid for pid, own in self.commands.items() if own == number):
            send_signal(pid, signal.SIGKILL)  # it may have yet to take the marker, or join its cgroup
        if self.confinement["has_cgroup"]:
            return
        marked, seen = marker.Marked(self.confinement["marker"], number), None
        for _ in range(_MAX_KILL_PASSES):
            if self._tracer:
                self._tracer.reap_threads()
            before, seen = seen, marked.signal(signal.SIGKILL)
            if seen == before and not any(seen.values()):
                return
            if before is not None and seen.keys() != before.keys():
                marked.chase(signal.SIGKILL)
            else:
                select.select([], [], [], 0.001)
        # The whole run ends, rather than have the command reported gone.
        self.end()
        self._stop_serving()


def reset_inherited_signals() -> None:
    """Ignored signals stay ignored across exec, and Python ignores some of its own accord."""
    for number in range(1, signal.NSIG):
        if number not in (signal.SIGKILL, signal.SIGSTOP):
            libc.reset_signal(number)
