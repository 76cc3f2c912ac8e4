"""A command's process, once it is confined: wait at the gate, and do what it is told."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` turns each mask into enums, slowly
import errno
import fcntl
import os
import resource
import signal
import stat
import sys
import termios
from collections.abc import Callable, Sequence

from agent_run._sandbox.posix import portable, wire
from agent_run._sandbox.posix.starting import close_all_but
from agent_run._sandbox.posix.wire import Channel, closing

Start = Callable[[str, list[str], dict[str, str]], int]


class Names:
    """How a command's process finds a file before its exec. Init cannot read its memory to help."""

    def own_path(self, path: str) -> str:
        return path

    def own_program(self, path: str, words: list[str]) -> tuple[str, list[str]]:
        """What to execute, and with which arguments."""
        return path, words


names = Names()  # init replaces this for --private-tmp

_ALL_SIGNALS = _signal.valid_signals()
_MEMORY_DEVICES = {os.makedev(1, minor): f"/dev/{name}" for minor, name in (
    (3, "null"), (5, "zero"), (7, "full"), (8, "random"), (9, "urandom"),
)}  # fmt: skip
_RESOURCE_LIMITS = 9 if sys.platform == "darwin" else 16
_CHUNK_BYTES = 1 << 20


def has_own_terminal(sandbox: wire.SandboxSpec, terminal: int | None) -> bool:
    """A sandbox's command leads a session on its terminal. A run's own command is a job in init's."""
    return terminal is not None and sandbox["is_persistent"]


def become_a_job(sandbox: wire.SandboxSpec, terminal: int | None) -> None:
    if has_own_terminal(sandbox, terminal):
        os.setsid()
        return
    os.setpgid(0, 0)
    if terminal is not None and sandbox["terminal"] and sandbox["terminal"]["foreground"]:
        os.tcsetpgrp(terminal, os.getpid())


def wait_at_gate(
    sandbox: wire.SandboxSpec, gate: Channel, terminal: int | None, *, stays_behind: bool
) -> None:
    """No code of the agent's runs until the supervisor, having read the switch, sends the command."""
    gate.send(f"ready {int(stays_behind)}")
    close_all_but(gate.fileno(), *([] if terminal is None else [terminal]))
    as_new = _inherited_state() if sandbox["is_persistent"] else None
    nowhere = os.open(os.devnull, os.O_RDWR) if sandbox["is_persistent"] else -1
    while (received := gate.receive_value())[0] is not None:
        spec, streams = received
        _take_streams(sandbox, streams[:3], terminal)
        if numbers := spec.get("descriptors"):
            _take_descriptors(numbers, streams[3:], gate)
        if not sandbox["is_persistent"]:
            _carry_out(spec, gate, os.execve)
            return
        has_terminal = terminal is not None
        spawn = _spawner(gate if spec.get("reports_start") else None, nowhere, has_terminal=has_terminal)
        status = _carry_out(spec, gate, spawn if stays_behind else os.execve)
        _let_go_of_streams(nowhere)
        if not _report(status, gate, as_new, is_last=has_terminal):
            return


def _take_streams(sandbox: wire.SandboxSpec, streams: list[int], terminal: int | None) -> None:
    for number, stream in enumerate(streams):
        _install(stream, number)
    if terminal is not None:
        if has_own_terminal(sandbox, terminal):
            fcntl.ioctl(terminal, termios.TIOCSCTTY, 0)
        for number in sandbox["terminal"]["streams"] if sandbox["terminal"] else (0, 1, 2):
            os.dup2(terminal, number)


def _take_descriptors(numbers: Sequence[int], received: list[int], gate: Channel) -> None:
    """Each gets the number that it had in the caller, so ours first move out of the way."""
    clear_of_them = max(numbers) + 1
    gate.move_up(clear_of_them)
    moved = [wire.move_up(descriptor, clear_of_them) for descriptor in received]
    for number, descriptor in zip(numbers, moved, strict=True):
        _install(descriptor, number)


def _install(descriptor: int, number: int) -> None:
    status = None if sys.platform == "darwin" else os.fstat(descriptor)
    if status and stat.S_ISCHR(status.st_mode) and status.st_rdev in _MEMORY_DEVICES:
        # The same device from the run's read-only mount: root could chmod the host's /dev/null.
        with closing([os.open(_MEMORY_DEVICES[status.st_rdev], os.O_RDWR)]) as (own,):
            os.dup2(own, descriptor)
    os.dup2(descriptor, number)
    os.close(descriptor)


def _let_go_of_streams(nowhere: int) -> None:
    for number in (0, 1, 2):
        try:
            os.dup2(nowhere, number)
        except OSError:  # the command has lowered our limit on descriptors
            return


def _report(status: int, gate: Channel, as_new: object, *, is_last: bool) -> bool:
    """Returns whether this process, and its cgroup, are as good as new."""
    is_alone = not _has_children() and not _signal.sigpending() - {signal.SIGCHLD}
    is_as_new = is_alone and not is_last and _inherited_state() == as_new
    gate.send(f"done {status} {int(is_as_new)}")
    if not is_last:  # else a Ctrl-C that was meant for the command may be pending
        _signal.pthread_sigmask(signal.SIG_SETMASK, ())  # a clean stop ends an idle process at once
    return is_as_new


def _inherited_state() -> object:
    """What a command can change about its parent, and the next command would inherit."""
    limits = [resource.getrlimit(limit) for limit in range(_RESOURCE_LIMITS)]
    if sys.platform == "darwin":
        return limits, os.getpriority(os.PRIO_PROCESS, 0)
    return limits, os.getpriority(os.PRIO_PROCESS, 0), os.sched_getaffinity(0), portable.scheduling_policy()


def _has_children() -> bool:
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def _carry_out(spec: wire.CommandSpec, gate: Channel, start: Start) -> int:
    """Returns the exit status, negative for a signal."""
    step = "chdir"
    try:
        os.chdir(names.own_path(spec["cwd"]))
        step = spec["action"]
        if step == "exec":
            return _search_and_start(spec, start)
        (_read_file if step == "read" else _write_file)(spec)
    except OSError as error:
        gate.send(f"cannot {step} {error.errno}")
        return 1
    return 0


def _search_and_start(spec: wire.CommandSpec, start: Start) -> int:
    """Search PATH as a shell does, and fail with the errno that says most."""
    words, environment = list(spec["words"]), spec["environment"]
    directories = [""] if "/" in words[0] else environment.get("PATH", "").split(":")
    failure: OSError = FileNotFoundError(errno.ENOENT, "")
    for directory in directories:
        program = os.path.join(directory, words[0])
        if not directory or _exists(program):
            try:
                return start(*names.own_program(program, words), environment)
            except OSError as error:
                failure = error
    raise failure


def _exists(path: str) -> bool:
    try:
        return os.access(names.own_path(path), os.F_OK)
    except OSError:
        return False


def _spawner(told: Channel | None, nowhere: int, *, has_terminal: bool) -> Start:
    """Spawning is much cheaper than forking a Python for each command. `told` hears when it is running."""

    def spawn_and_wait(program: str, words: list[str], environment: dict[str, str]) -> int:
        _signal.pthread_sigmask(signal.SIG_SETMASK, _ALL_SIGNALS)  # they wait, so that the status is reported
        if has_terminal:  # our own group is the one in its foreground
            leader = os.posix_spawn(program, words, environment, setsigmask=())
        else:
            leader = os.posix_spawn(program, words, environment, setpgroup=0, setsigmask=())
        _let_go_of_streams(nowhere)  # or a write to a command that has closed its input would wait for ever
        if told:
            told.send("started")
        while (exited := os.waitpid(-1, 0))[0] != leader:
            pass
        return os.waitstatus_to_exitcode(exited[1])

    return spawn_and_wait


def _open_regular(path: str, flags: int) -> int:
    descriptor = os.open(names.own_path(path), flags | os.O_NONBLOCK | os.O_NOCTTY, 0o666)
    mode = os.fstat(descriptor).st_mode
    if not stat.S_ISREG(mode):
        os.close(descriptor)
        raise OSError(errno.EISDIR if stat.S_ISDIR(mode) else errno.EINVAL, "")
    return descriptor


def _copy(source: int, target: int, limit: int) -> None:
    with open(target, "wb", closefd=False) as output:
        while chunk := os.read(source, _CHUNK_BYTES):
            if (limit := limit - len(chunk)) < 0:
                raise OSError(errno.EFBIG, "")
            output.write(chunk)


def _read_file(spec: wire.CommandSpec) -> None:
    with closing([_open_regular(spec["words"][0], os.O_RDONLY)]) as (source,):
        if os.fstat(source).st_size > spec["limit"]:
            raise OSError(errno.EFBIG, "")
        _copy(source, 1, spec["limit"])


def _write_file(spec: wire.CommandSpec) -> None:
    path, flags = spec["words"][0], os.O_WRONLY | os.O_CREAT | os.O_TRUNC
    try:
        target = _open_regular(path, flags)
    except FileNotFoundError:
        for end in (index for index in range(1, len(path)) if path[index] == "/"):
            if not os.path.lexists(folder := names.own_path(path[:end])):
                os.mkdir(folder)
        target = _open_regular(path, flags)
    with closing([target]):
        size = os.lseek(0, 0, os.SEEK_END)  # a profile may refuse fstat on a file from outside
        os.lseek(0, 0, os.SEEK_SET)
        _copy(0, target, size)
