"""Init: the parent of a run's commands. It starts them, reaps, and passes signals on.

It ends the run when its supervisor dies, and, unless the sandbox is persistent, when the command does.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` turns each mask into enums, slowly
import fcntl
import itertools
import os
import signal
import sys
import termios
from collections.abc import Sequence

from agent_run._sandbox.posix import wire
from agent_run._sandbox.posix.reactor import Reactor
from agent_run._sandbox.posix.wire import Channel

_REQUESTS = {request: number for number, request in wire.BROADCASTS.items()}
HANDLED_SIGNALS = [signal.SIGCHLD, *_REQUESTS]
_IUTF8 = 0x4000  # on Linux and macOS alike; Python names it only from 3.13 on
_USUAL_SIZE = (24, 80)


class Init:
    """A backend says how to start a confined process, and how to reach all of them."""

    def __init__(self, supervisor: Channel, spec: wire.SandboxSpec) -> None:
        self.supervisor, self.spec, self.reactor = supervisor, spec, Reactor()
        self.commands: dict[int, int] = {}  # the supervisor's number for each, by pid
        self._signals = _signal_pipe()
        self.terminal = _open_terminal(spec["terminal"], supervisor) if spec["terminal"] else None
        _hand_over_directories(spec["watched"], supervisor)
        self._is_stopping = self._is_paused = self._is_over = False
        self._foreground = 0

    def start(self, number: int, descriptors: list[int], terminal: int | None) -> int:
        """Returns the pid of a child that waits at the gate. The descriptors are closed afterwards."""
        raise NotImplementedError

    def signal_all(self, number: int) -> None:
        raise NotImplementedError

    def kill_command(self, number: int) -> None:
        """Returns once nothing that it started can run."""
        raise NotImplementedError

    def end(self) -> None:
        """Leave no process behind."""
        raise NotImplementedError

    def has_orphans(self) -> bool:
        """Whether the run has processes left although init has no child."""
        return False

    def is_for_the_tracer(self, pid: int, status: int) -> bool:
        """Whether this result of a wait has been dealt with, and says nothing about a command."""
        return False

    def serve(self, supervisor_exit: int) -> None:
        """The descriptor becomes readable when the supervisor dies."""
        self.reactor.watch(supervisor_exit, lambda _: self._stop_serving())
        self.reactor.watch(self.supervisor.fileno(), lambda _: self.obey(*self.supervisor.receive()))
        self.reactor.watch(self._signals, lambda _: self._on_signals())
        if self.spec["is_persistent"]:
            self.supervisor.send("open")
        try:
            while not self._is_over:
                self.reactor.turn()
        finally:
            self.end()

    def _stop_serving(self) -> None:
        self._is_over = True

    def _on_signals(self) -> None:
        requests = [_REQUESTS[request] for request in os.read(self._signals, 4096) if request in _REQUESTS]
        # A pause is asked for until it holds. Obeying each of those would keep the next request waiting.
        for number, _ in itertools.groupby(requests):
            self._broadcast(number)
        self._reap()

    def _broadcast(self, number: int) -> None:
        if number == signal.SIGKILL:
            self._stop_serving()
            return
        self._is_paused = number == signal.SIGSTOP
        self.signal_all(number)
        if number not in (signal.SIGSTOP, signal.SIGCONT):
            self._is_stopping = True
            self.signal_all(signal.SIGCONT)

    def _reap(self) -> None:
        """During a clean stop, the command's children get their grace too."""
        for _ in range(1000):  # then the others get a turn, however fast orphans come
            try:
                pid, status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED)
            except ChildProcessError:
                self._is_over |= self._is_stopping and not self.has_orphans()
                return
            if pid and self.is_for_the_tracer(pid, status):
                continue
            if pid == 0 or (pid in self.commands and not self._on_change(pid, status)):
                return
        signal.raise_signal(signal.SIGCHLD)

    def _on_change(self, pid: int, status: int) -> bool:
        """False when the run is over."""
        if not os.WIFSTOPPED(status):
            number = self.commands.pop(pid)
            if os.WIFSIGNALED(status) and self.spec["stays_behind"] and not self._is_stopping:
                self.kill_command(number)  # nothing is left to watch it
            self.report_exit(number, status)
            self._is_over |= number == wire.MAIN and not self._is_stopping
        elif self.spec["stays_behind"] and not self._is_paused:
            send_signal(pid, signal.SIGCONT)  # a command has stopped its parent, which is ours
        elif self.commands[pid] == wire.MAIN and self.terminal is not None and not self._is_paused:
            self.supervisor.send(f"suspended {os.WSTOPSIG(status)}", wait=False)
        return not self._is_over

    def report_exit(self, number: int, status: int, *, wait: bool = True) -> None:
        self.supervisor.send(f"exited {number} {os.waitstatus_to_exitcode(status)}", wait=wait)

    def obey(self, word: str, argument: str, descriptors: list[int]) -> None:
        if word in ("", "close"):
            self._stop_serving()
        elif word in ("fork", "fork-with-terminal"):
            with wire.closing(descriptors):
                self._fork(int(argument), descriptors, with_terminal=word != "fork")
        elif word == "kill":
            self.kill_command(int(argument))
        elif word == "sweep":
            self.kill_command(int(argument))
            self._reap()
            self.supervisor.send(f"swept {argument}")
        is_persistent = self.spec["is_persistent"]
        for pid in (pid for pid, number in self.commands.items() if number == wire.MAIN or is_persistent):
            if word == "signal":
                send_signal(pid, int(argument))
            elif word in ("foreground", "background"):
                self._continue(pid, with_terminal=word == "foreground")

    def _fork(self, number: int, descriptors: list[int], *, with_terminal: bool) -> None:
        terminal = self.terminal if number == wire.MAIN else None
        try:
            with wire.closing(list(os.openpty()) if with_terminal else []) as ends:
                if ends:
                    master, terminal = ends
                    _set_up_terminal(terminal)
                    _say_at_gate(descriptors[0], "terminal", [master])
                pid = self.start(number, descriptors, terminal)
        except OSError as error:
            _say_at_gate(descriptors[0], f"cannot fork {error.errno}")
            self.supervisor.send(f"exited {number} 1")
            self._is_over |= number == wire.MAIN
        else:
            self.commands[pid] = number
            self._foreground = self._foreground or pid

    def _continue(self, pid: int, *, with_terminal: bool) -> None:
        assert self.terminal is not None
        try:
            if (holder := os.tcgetpgrp(self.terminal)) != os.getpgrp():
                self._foreground = holder
            os.tcsetpgrp(self.terminal, self._foreground if with_terminal else os.getpgrp())
            send_signal(-os.getpgid(pid), signal.SIGCONT)
        except OSError:
            return  # the terminal was hung up, or the job has ended


def send_signal(pid: int, number: int) -> None:
    try:
        os.kill(pid, number)
    except ProcessLookupError:
        return


def _say_at_gate(gate: int, text: str, descriptors: Sequence[int] = ()) -> None:
    channel = Channel(os.dup(gate))
    channel.send(text, descriptors)
    channel.close()


def _set_up_terminal(terminal: int) -> None:
    """For one that a single command of a sandbox has to itself."""
    input_modes, *others = termios.tcgetattr(terminal)
    termios.tcsetattr(terminal, termios.TCSANOW, [input_modes | _IUTF8, *others])
    termios.tcsetwinsize(terminal, _USUAL_SIZE)


def _open_terminal(spec: wire.TerminalSpec, supervisor: Channel) -> int:
    master, terminal = os.openpty()
    termios.tcsetattr(terminal, termios.TCSANOW, spec["attributes"])
    termios.tcsetwinsize(terminal, spec["size"])
    # Either makes it this session's controlling terminal.
    if sys.platform == "darwin":
        fcntl.ioctl(terminal, termios.TIOCSCTTY, 0)
    else:
        os.close(os.open(os.ttyname(terminal), os.O_RDWR))
    supervisor.send("terminal", [master])
    os.close(master)
    return terminal


def _hand_over_directories(directories: Sequence[str], supervisor: Channel) -> None:
    """With these the supervisor can still look into them when the run's mounts are gone."""
    for index, path in enumerate(directories):
        with wire.closing([os.open(path, os.O_RDONLY | os.O_DIRECTORY)]) as opened:
            supervisor.send(f"watched {index}", opened)


def _signal_pipe() -> int:
    """Every other signal is blocked: the run's terminal can send some, and SIGTTOU would stop a handover."""
    reader, writer = os.pipe()
    os.set_blocking(reader, False)
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    for number in HANDLED_SIGNALS:
        signal.signal(number, lambda *_: None)
    _signal.pthread_sigmask(signal.SIG_SETMASK, _signal.valid_signals() - set(HANDLED_SIGNALS))
    return reader
