"""Init: PID 1 of a run. It builds the sandbox, starts the command, reaps, and passes signals on.

When it exits, the kernel kills every other process in the namespace. It exits when the command does, and
when its supervisor dies.
"""

from __future__ import annotations

import os
import select
import signal
import termios

from agent_run.errors import describe
from agent_run.linux import command, libc, mounts, namespaces, privileges, wire
from agent_run.linux.wire import Channel

TYPE_CHECKING = False
if TYPE_CHECKING:
    from agent_run.linux.wire import SandboxSpec, TerminalSpec

_REQUESTS = {request: number for number, request in wire.BROADCASTS.items()}


def main(supervisor: Channel, supervisor_pidfd: int) -> None:
    # Anywhere else, the kill(-1) below would reach every process of the account.
    if os.getpid() != 1:
        raise RuntimeError("init must be PID 1 of its own namespace")
    # The pidfd is what counts; this also covers an init that someone has stopped.
    privileges.die_with_parent()
    word, _, descriptors = supervisor.receive()
    if not word:
        return
    try:
        spec: SandboxSpec = wire.unpack(descriptors[0])
        _build_sandbox(spec)
        run = _Run(supervisor, spec, gate=descriptors[1], streams=descriptors[2:5], cgroups=descriptors[5:])
    except Exception as error:
        supervisor.send(f"failed {describe(error)}")
        return
    run.serve(supervisor_pidfd)


def _build_sandbox(spec: SandboxSpec) -> None:
    os.setsid()
    if spec["private_network"]:
        namespaces.bring_up_loopback()
    mounts.enter_new_root(spec["mounts"])
    privileges.drop_all()
    privileges.forbid_inspection()


def _open_terminal(spec: TerminalSpec, supervisor: Channel) -> int:
    master, terminal = os.openpty()
    termios.tcsetattr(terminal, termios.TCSANOW, spec["attributes"])
    termios.tcsetwinsize(terminal, spec["size"])
    os.close(os.open(os.ttyname(terminal), os.O_RDWR))  # makes it this session's controlling terminal
    supervisor.send("terminal", [master])
    os.close(master)
    return terminal


def _signal_pipe() -> int:
    reader, writer = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, *_REQUESTS):
        signal.signal(number, lambda *_: None)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # to hand the terminal over from the background
    return reader


class _Run:
    def __init__(
        self, supervisor: Channel, spec: SandboxSpec, gate: int, streams: list[int], cgroups: list[int]
    ) -> None:
        self._supervisor = supervisor
        self._signals = _signal_pipe()
        self._terminal = _open_terminal(spec["terminal"], supervisor) if spec["terminal"] else None
        self._is_stopping = self._is_paused = False
        cgroup, *joined = cgroups if spec["has_cgroup"] else [-1]
        self._leader = libc.clone3(0, exit_signal=signal.SIGCHLD, cgroup=cgroup if cgroup >= 0 else None)
        if self._leader == 0:
            command.become(spec, Channel(gate), streams, self._terminal, joined)
        self._foreground = self._leader
        for descriptor in (gate, *streams, *cgroups):
            os.close(descriptor)

    def serve(self, supervisor_pidfd: int) -> None:
        poller = select.poll()
        for descriptor in (supervisor_pidfd, self._supervisor.fileno(), self._signals):
            poller.register(descriptor, select.POLLIN)
        while True:
            ready = [descriptor for descriptor, _ in poller.poll()]
            if supervisor_pidfd in ready:
                return
            if self._supervisor.fileno() in ready and not self._obey(*self._supervisor.receive()[:2]):
                return
            if self._signals in ready:
                for request in os.read(self._signals, 4096):
                    if request in _REQUESTS:
                        self._broadcast(_REQUESTS[request])
                if not self._reap():
                    return

    def _broadcast(self, number: int) -> None:
        """One kill(-1) reaches every process, however fast they fork."""
        self._is_paused = number == signal.SIGSTOP
        _kill(-1, number)
        if number not in (signal.SIGSTOP, signal.SIGCONT):
            self._is_stopping = True
            _kill(-1, signal.SIGCONT)

    def _reap(self) -> bool:
        """False when the run is over. During a clean stop, the command's children get their grace too."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            if pid != self._leader:
                continue
            if not os.WIFSTOPPED(status):
                self._supervisor.send(f"exited {os.waitstatus_to_exitcode(status)}")
                self._leader = 0
                if not self._is_stopping:
                    return False
            elif self._terminal is not None and not self._is_paused:
                self._supervisor.send(f"suspended {os.WSTOPSIG(status)}", wait=False)

    def _obey(self, word: str, argument: str) -> bool:
        if word == "signal" and self._leader:
            _kill(self._leader, int(argument))
        elif word in ("foreground", "background") and self._terminal is not None and self._leader:
            try:
                self._hand_over_terminal(self._terminal, to_command=word == "foreground")
                _kill(-os.getpgid(self._leader), signal.SIGCONT)
            except OSError:
                pass  # the terminal was hung up, or the job has ended
        return bool(word)

    def _hand_over_terminal(self, terminal: int, *, to_command: bool) -> None:
        holder = os.tcgetpgrp(terminal)
        if holder != os.getpgrp():
            self._foreground = holder
        os.tcsetpgrp(terminal, self._foreground if to_command else os.getpgrp())


def _kill(pid: int, number: int) -> None:
    try:
        os.kill(pid, number)
    except ProcessLookupError:
        return
