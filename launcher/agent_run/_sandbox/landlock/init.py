"""Init with no namespaces. Every orphan of the run becomes its child, so it knows when none is left."""

from __future__ import annotations

import os
import select
import signal

from agent_run._sandbox.landlock.broker import ipc
from agent_run._sandbox.landlock.broker.dispatch import Broker
from agent_run._sandbox.landlock.dead_man import DeadManSwitch
from agent_run._sandbox.landlock.kept_home import keep_apart
from agent_run._sandbox.linux import landlock_rules, privileges
from agent_run._sandbox.linux.init import LinuxInit
from agent_run._sandbox.linux.marker import Marked
from agent_run._sandbox.linux.seccomp import Notification
from agent_run._sandbox.posix import wire
from agent_run._sandbox.posix.init import send_signal


class LandlockInit(LinuxInit):
    def __init__(self, supervisor: wire.Channel, spec: wire.SandboxSpec, streams: list[int]) -> None:
        privileges.adopt_orphans()
        privileges.on_death_of_parent(signal.SIGCONT)  # if someone has stopped it, it must wake to kill
        super().__init__(supervisor, spec)
        abi, listed = self.confinement["landlock_abi"], self.confinement["listed"]
        self._marked = Marked(self.confinement["marker"])
        self._broker = Broker(spec, self._marked, self.reactor, self._tracer)
        self.ruleset = landlock_rules.without_mounts(
            abi, spec["mounts"], listed, alone=not spec["is_shared"], is_offline=not spec["network"]
        )
        self.allow_reopening(streams)
        landlock_rules.around_init(abi, spec["mounts"]).enforce()
        keep_apart(abi, spec["mounts"], self.confinement["home"])
        self._dead_man = DeadManSwitch(self._marked)

    def start(self, number: int, descriptors: list[int], terminal: int | None) -> int:
        if self.ruleset and terminal is not None:
            self.ruleset.allow_terminal(terminal)
        pid = super().start(number, descriptors, terminal)
        try:
            self._dead_man.cover(pid)
        except OSError:
            send_signal(pid, signal.SIGKILL)
            raise
        return pid

    def broker(self, name: str, call: Notification) -> bool:
        if name in ("setsid", "setpgid"):
            self._dead_man.answer(name, call)
            return True
        return self._broker.answer(name, call)

    def obey(self, word: str, argument: str, descriptors: list[int]) -> None:
        if word == "reach" and (direct := self.spec["direct"]):  # an operator has granted this address
            address, port = argument.split()
            direct["addresses"] = [*direct["addresses"], (address, int(port))]
        elif word == "ask" and (direct := self.spec["direct"]):
            direct["asks"] = True
        elif word == "proxy" and self._broker.loopback:
            self._broker.loopback.serve_proxy(wire.Channel(descriptors[0]))
        super().obey(word, argument, descriptors)

    def signal_all(self, number: int) -> None:
        """They are held meanwhile, so that none sees another die of it first. The caller wakes them."""
        if number != signal.SIGCONT:
            self._marked.hold()
        if number != signal.SIGSTOP:
            self._marked.signal(number)

    def end(self) -> None:
        """Returns when the kernel says that we have no child."""
        while self._reap_the_dead():
            for pid in {*self.commands, *_children()}:
                _kill_with_group(pid)
            self._marked.signal(signal.SIGKILL)
            self.thaw()
            # Not for long, or a process that hops from pid to pid would get ahead.
            select.select([], [], [], 0.0002)
        ipc.remove_objects(self.spec)

    def _reap_the_dead(self) -> bool:
        try:
            for _ in range(1000):
                if (dead := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)) is None:
                    break
                _kill_with_group(dead.si_pid)
                if (
                    dead.si_code == os.CLD_TRAPPED
                ):  # init is its tracer. It is not dead yet, and may be frozen
                    break
                pid, status = os.waitpid(dead.si_pid, 0)
                if pid in self.commands:
                    self.report_exit(self.commands.pop(pid), status, wait=False)
        except ChildProcessError:
            return False
        return True


def _children() -> list[int]:
    try:
        with open("/proc/thread-self/children", "rb") as file:
            return [int(word) for word in file.read().split()]
    except FileNotFoundError:  # an option of the kernel's; the marker finds them too, only later
        return []


def _kill_with_group(child: int) -> None:
    """No fork outruns a signal to its group. The group lies in a session that the run began."""
    group = os.getpgid(child)
    send_signal(child if group in (0, 1, os.getpgrp()) else -group, signal.SIGKILL)


INIT = LandlockInit
