"""Running agent-run and agent-ctl for a trial, and finding all the processes that they start.

Most of a cold command's time goes on imports. So the lane imports the launcher once, and forks to call the
command's entry point. The lane itself calls nothing of the launcher. A *cold* command is the real program.
"""

import contextlib
import ctypes
import functools
import gc
import importlib
import importlib.metadata
import json
import os
import pkgutil
import re
import select
import signal
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

from soak import Failure, proc, spares
from soak.points import Point, count_calls
from support.account import Account

_PR_SET_CHILD_SUBREAPER = 36
_PATIENCE_SECONDS = 45
_POLL_SECONDS = 0.004
_PRELOADED = ("_cli", "_control", "_policy", "_sandbox", "_state", "_supervisor")
_NOT_PRELOADED = re.compile(
    r"macos|seatbelt|darwin|fleet|doctor|drill|learn|pric|tracing|accounts|broker|restarts|systemd|terminal|"
    r"tokens?$"
)
HOOK = "/bin/true"  # for --on-stop. No agent runs it by this path
_ROLES_BY_MODULE = spares.ROLES_BY_MODULE | {
    "agent_run._control.late_standby": "standby",
    "agent_run._sandbox.spawner": "spawner",
}
_ROLES_BY_NAME = {"agent-run": "init", "agent-keeper": "keeper"}  # of the spawner's clones


@functools.cache
def _entry_points() -> dict[str, Callable[[], None]]:
    for package in (importlib.import_module(f"agent_run.{name}") for name in _PRELOADED):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}.", onerror=lambda _: None):
            if not _NOT_PRELOADED.search(module.name):
                importlib.import_module(module.name)
    scripts = importlib.metadata.entry_points(group="console_scripts")
    found = {name: scripts[name].load() for name in ("agent-run", "agent-ctl")}
    gc.freeze()
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # so that no orphan gets out of sight
    return found


def _descendants() -> list[proc.Process]:
    """Where the kernel lists each thread's children, the rest of the machine need not be read."""
    if not os.path.exists("/proc/thread-self/children"):
        return proc.descendants(os.getpid())
    pids = [os.getpid()]
    for pid in pids:
        with contextlib.suppress(OSError):
            for thread in os.listdir(f"/proc/{pid}/task"):
                with open(f"/proc/{pid}/task/{thread}/children", "rb", buffering=0) as file:
                    pids += map(int, file.read().split())
    return [proc.Process(pid, int(fields[19])) for pid in pids[1:] if (fields := proc.stat(pid))]


class Command:
    def __init__(self, words: tuple[str, ...], directory: Path) -> None:
        self.words, self.pid, self.started = words, 0, time.monotonic()
        self.status: int | None = None
        self.streams = [tempfile.TemporaryFile("a+b", 0, dir=directory) for _ in range(2)]  # noqa: SIM115

    @property
    def stdout(self) -> str:
        return os.pread(self.streams[0].fileno(), 1 << 22, 0).decode(errors="replace")

    @property
    def stderr(self) -> str:
        return os.pread(self.streams[1].fileno(), 1 << 22, 0).decode(errors="replace")

    @property
    def has_crashed(self) -> bool:
        """With an error that the launcher did not foresee."""
        return "AGENT_RUN_DEBUG" in self.stderr or "Traceback" in self.stderr

    def signal(self, number: int) -> None:
        if self.status is None:  # it has not been reaped, so the pid is still its own
            os.kill(self.pid, number)

    def __str__(self) -> str:
        return f"`{' '.join(self.words)[:200]}` ended with {self.status}: {self.stdout[:600]} {self.stderr}"


class Commands:
    """Those of one trial."""

    def __init__(self, account: Account) -> None:
        self.account, self._entry_points = account, _entry_points()
        self._all: dict[int, Command] = {}
        self._own_line = proc.Process(os.getpid(), 0).command()
        self._point: Point | None = None
        self._timed: Command | None = None
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind("")  # the kernel picks a name
        self._listener.listen()

    def start(
        self, *words: object, is_cold: bool = False, point: Point | None = None, helpers: int = 0
    ) -> Command:
        """`helpers` is how many standbys, proxies and workers are to be forked too, and not started cold."""
        command = Command(tuple(map(str, words)), self.account.outside)
        # The work of a detached launch is done by a child, so its point is a time too.
        is_timed = is_cold or "--detach" in words
        if point:
            self._point, self._timed = point, command if is_timed else None
        if (pid := os.fork()) == 0:
            try:
                self._become(command, is_cold, None if is_timed else point, helpers)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(99)
        command.pid, self._all[pid] = pid, command
        return command

    def _become(self, command: Command, is_cold: bool, point: Point | None, helpers: int) -> None:
        address = self._listener.getsockname()
        os.setsid()
        for number, stream in enumerate(command.streams, 1):
            os.dup2(stream.fileno(), number)
        os.closerange(3, 1024)
        os.environ.update(self.account.environment)
        if is_cold:
            os.execvp(command.words[0], command.words)
        sys.argv = [f"{self.account.venv}/bin/{command.words[0]}", *command.words[1:]]
        spares.keep_spares(helpers)
        if point:
            count_calls(point, address)
        self._entry_points[command.words[0]]()

    def call(self, *words: object, **how) -> Command:
        return self.finish(self.start(*words, **how))

    def finish(self, command: Command) -> Command:
        self.wait_for(lambda: command.status is not None, f"the end of {' '.join(command.words[:2])}")
        return command

    def succeed(self, *words: object, **how) -> str:
        if (command := self.call(*words, **how)).status != 0:
            raise Failure(str(command))
        return command.stdout

    def report(self, *words: object, is_cold: bool = False):
        return json.loads(self.succeed("agent-ctl", *words, "--json", is_cold=is_cold))

    def wait_for(self, condition: Callable[[], object], what: str) -> None:
        """Meanwhile it reaps, and acts if the point is reached."""
        began = time.monotonic()
        while True:
            self.has_processes()
            if condition():
                return
            if (waited := time.monotonic() - began) > _PATIENCE_SECONDS:
                said = "\n".join(str(one) for one in self._all.values() if one.stderr)
                raise Failure(f"{what} never came. Alive: {self.describe()}\n{said}")
            seconds = _POLL_SECONDS if self._timed else max(_POLL_SECONDS, waited / 10)
            if select.select([self._listener], [], [], seconds)[0]:
                self._hear_from_command()
            elif self._timed and time.monotonic() - self._timed.started > self._point.position:
                self._reach()

    def pause(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        self.wait_for(lambda: time.monotonic() >= end, "the end of a pause")

    def wait_until_all_ended(self) -> None:
        self.wait_for(lambda: not self.has_processes(), "the end of every process")

    def stop_timing(self) -> None:
        """The stretch over which a timed point can fall is over."""
        if self._timed:
            self._point.length, self._timed = time.monotonic() - self._timed.started, None

    def _hear_from_command(self) -> None:
        with self._listener.accept()[0] as connection:  # the command waits until this is closed
            word, _, rest = connection.recv(200).decode().partition(" ")
            if word == "length":
                self._point.length = int(rest)
            elif word == "reached":
                self._point.module = rest
                self._reach()

    def _reach(self) -> None:
        self._point.is_reached, self._timed = True, None
        self._point.action()

    def has_processes(self) -> bool:
        """It first reaps those that have ended."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if command := self._all.get(ended[0]):
                    command.status = os.waitstatus_to_exitcode(ended[1])
        except ChildProcessError:
            return False
        return True

    def processes(self) -> dict[proc.Process, str]:
        """Each that is alive, with its role. Whatever is not the launcher's is the agent's."""
        roles = {process: self._role(process) for process in _descendants()}
        return {process: role for process, role in roles.items() if role}

    def with_role(self, *roles: str) -> list[proc.Process]:
        return [process for process, role in self.processes().items() if role in roles]

    def _role(self, process: proc.Process) -> str | None:
        if not (line := process.command()):
            return None  # it has exited
        if command := self._all.get(process.pid):
            return {"agent-run": "supervisor", "agent-ctl": "agent-ctl"}.get(command.words[0], "caller")
        try:
            name = Path(f"/proc/{process.pid}/comm").read_text().strip()
        except OSError:
            return None
        if line == self._own_line:  # a fork of a forked command
            return (
                name.removeprefix(spares.NAME_PREFIX) if name.startswith(spares.NAME_PREFIX) else "supervisor"
            )
        if line == HOOK or line.endswith(f" on-stop {HOOK}"):
            return "hook"
        role = next((role for module, role in _ROLES_BY_MODULE.items() if module in line), None)
        if role == "spawner":
            return _ROLES_BY_NAME.get(name, role)
        if any(line == " ".join(command.words) for command in self._all.values()):
            return "caller"  # its child, which has yet to execute the worker
        return role or ("supervisor" if "bin/agent-" in line else "agent")

    def signal_all(self, number: signal.Signals, *roles: str) -> None:
        for process in self.with_role(*roles):
            proc.send_signal(process, number)

    def describe(self) -> str:
        return ", ".join(f"{role} {process.pid}" for process, role in self.processes().items())

    def close(self) -> None:
        self._listener.close()
        for stream in (stream for command in self._all.values() for stream in command.streams):
            stream.close()


@contextlib.contextmanager
def commands_of(account: Account) -> Iterator[Commands]:
    """Every process must end by itself before the block is left."""
    with contextlib.closing(Commands(account)) as commands:
        yield commands
        commands.wait_until_all_ended()
