"""Init: PID 1 of a run. It builds the sandbox, starts commands, reaps, and passes signals on.

When it exits, the kernel kills every other process in the namespace. It exits when its supervisor dies, and,
unless the sandbox is persistent, when the command does.
"""

from __future__ import annotations

import os
import select
import signal
import termios

from agent_run.errors import describe
from agent_run.linux import command, landlock, libc, mounts, namespaces, privileges, process_table, wire
from agent_run.linux.wire import Channel

TYPE_CHECKING = False
if TYPE_CHECKING:
    from agent_run.linux.wire import SandboxSpec, TerminalSpec

_REQUESTS = {request: number for number, request in wire.BROADCASTS.items()}
_HANDLED = [signal.SIGCHLD, *_REQUESTS, signal.SIGTTOU]
_MAX_KILL_PASSES = 1000


def main(supervisor: Channel, supervisor_pidfd: int) -> None:
    # Anywhere else, the kill(-1) below would reach every process of the account.
    if os.getpid() != 1:
        raise RuntimeError("init must be PID 1 of its own namespace")
    # The pidfd is what counts; this also covers an init that someone has stopped.
    privileges.die_with_parent()
    spec, streams = supervisor.receive_value()
    if spec is None:
        return
    try:
        ruleset = _build_sandbox(spec, streams)
        os.chdir(spec["cwd"])
        run = _Run(supervisor, spec, ruleset)
    except Exception as error:
        is_kept_out = isinstance(error, PermissionError) and error.filename == spec["cwd"]
        supervisor.send("no-entry" if is_kept_out else f"failed {describe(error)}")
        return
    run.serve(supervisor_pidfd)
    os._exit(0)


def _build_sandbox(spec: SandboxSpec, streams: list[int]) -> landlock.Ruleset | None:
    """Returns the Landlock rules that the command has yet to apply to itself."""
    os.setsid()
    libc.set_name(b"agent-run")  # or `pkill python` inside would hit our processes
    if spec["private_network"]:
        namespaces.bring_up_loopback()
    mounts.enter_new_root(spec["mounts"])
    os.umask(spec["umask"])
    privileges.drop_all()
    privileges.forbid_inspection()
    ruleset = landlock.Ruleset(spec["landlock_abi"], spec["mounts"]) if spec["landlock_abi"] else None
    for stream in streams:
        if ruleset and not os.isatty(stream):
            ruleset.allow_reopening(stream)
        os.close(stream)
    if ruleset and spec["is_persistent"]:
        # Commands must share one domain, or they could not signal or connect to each other.
        ruleset.enforce()
        return None
    return ruleset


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
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # to hand the terminal over from the background
    return reader


class _Run:
    def __init__(self, supervisor: Channel, spec: SandboxSpec, ruleset: landlock.Ruleset | None) -> None:
        self._supervisor, self._spec, self._ruleset = supervisor, spec, ruleset
        self._signals = _signal_pipe()
        self._terminal = _open_terminal(spec["terminal"], supervisor) if spec["terminal"] else None
        self._is_stopping = self._is_paused = False
        self._commands: dict[int, int] = {}  # the supervisor's number for each, by pid
        self._foreground = 0
        if spec["is_persistent"]:
            supervisor.send("open")

    def serve(self, supervisor_pidfd: int) -> None:
        poller = select.poll()
        for descriptor in (supervisor_pidfd, self._supervisor.fileno(), self._signals):
            poller.register(descriptor, select.POLLIN)
        while True:
            ready = [descriptor for descriptor, _ in poller.poll()]
            if supervisor_pidfd in ready:
                return
            if self._supervisor.fileno() in ready and not self._obey(*self._supervisor.receive()):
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
                return not self._is_stopping
            if pid == 0:
                return True
            if pid not in self._commands:
                continue
            if not os.WIFSTOPPED(status):
                self._supervisor.send(f"exited {self._commands.pop(pid)} {os.waitstatus_to_exitcode(status)}")
                if not (self._is_stopping or self._spec["is_persistent"]):
                    return False
            elif self._spec["stays_behind"] and not self._is_paused:
                _kill(pid, signal.SIGCONT)  # a command has stopped its parent, which is ours
            elif self._terminal is not None and not self._is_paused:
                self._supervisor.send(f"suspended {os.WSTOPSIG(status)}", wait=False)

    def _obey(self, word: str, argument: str, descriptors: list[int]) -> bool:
        if word == "fork":
            self._fork(int(argument), descriptors)
        for pid, number in self._commands.items():
            if word == "signal":
                _kill(pid, int(argument))
            elif word == "kill" and number == int(argument):
                _kill_tree(pid)
            elif word in ("foreground", "background"):
                self._continue(pid, with_terminal=word == "foreground")
        return word not in ("", "close")

    def _fork(self, number: int, descriptors: list[int]) -> None:
        gate, *cgroups = descriptors
        try:
            pid = libc.clone3(0, exit_signal=signal.SIGCHLD, cgroup=cgroups[0] if cgroups else None)
        except OSError as error:
            refusal = Channel(os.dup(gate))
            refusal.send(f"cannot fork {error.errno}")
            refusal.close()
            self._supervisor.send(f"exited {number} 1")
            if not self._spec["is_persistent"]:
                raise
        else:
            if pid == 0:
                command.become(
                    self._spec, Channel(gate), self._ruleset, self._terminal, cgroups[1:], _HANDLED
                )
            self._commands[pid], self._foreground = number, pid
        for descriptor in descriptors:
            os.close(descriptor)

    def _continue(self, pid: int, *, with_terminal: bool) -> None:
        assert self._terminal is not None
        try:
            if (holder := os.tcgetpgrp(self._terminal)) != os.getpgrp():
                self._foreground = holder
            os.tcsetpgrp(self._terminal, self._foreground if with_terminal else os.getpgrp())
            _kill(-os.getpgid(pid), signal.SIGCONT)
        except OSError:
            return  # the terminal was hung up, or the job has ended


def _kill(pid: int, number: int) -> None:
    try:
        os.kill(pid, number)
    except ProcessLookupError:
        return


def _kill_tree(leader: int) -> None:
    """For a command with no cgroup. It adopts its orphans, so it is held still and killed last."""
    _kill(leader, signal.SIGSTOP)
    seen: dict[int, bool] = {}  # whether each is alive
    for _ in range(_MAX_KILL_PASSES):
        before = seen
        seen = {pid: found.state != "Z" for pid, found in process_table.descendants(leader).items()}
        for pid in seen:
            _kill(pid, signal.SIGKILL)
        if seen == before and not any(seen.values()):
            break
        select.select([], [], [], 0.001)
    _kill(leader, signal.SIGKILL)
