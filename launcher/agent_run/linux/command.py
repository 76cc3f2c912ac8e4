"""The last steps of a command's process: confine itself, wait at the gate, and exec."""

from __future__ import annotations

import errno
import os
import signal
import stat

from agent_run.errors import describe
from agent_run.linux import landlock, libc, seccomp

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

    from agent_run.linux.wire import Channel, SandboxSpec

_UNCATCHABLE = (signal.SIGKILL, signal.SIGSTOP)
_SIGNALS = [number for number in range(1, signal.NSIG) if number not in _UNCATCHABLE]
_MEMORY_DEVICES = {os.makedev(1, minor): f"/dev/{name}" for minor, name in (
    (3, "null"), (5, "zero"), (7, "full"), (8, "random"), (9, "urandom"),
)}  # fmt: skip


def become(
    spec: SandboxSpec, gate: Channel, streams: list[int], terminal: int | None, v1_cgroups: list[int]
) -> NoReturn:
    """No code of the agent's runs until the supervisor, having read the switch, says go."""
    try:
        for tasks in v1_cgroups:
            os.write(tasks, b"0")
        _take_streams(spec, streams, terminal)
        _reset_signals()
        try:
            os.chdir(spec["cwd"])
        except PermissionError:
            gate.send("no-entry")
            os._exit(1)
        listener = _confine(spec)
        gate.send("ready", [] if listener is None else [listener])
        libc.close_all_but(gate.fileno())
        if gate.receive()[0] == "go":
            gate.send(f"exec-failed {_exec(spec)}")
    except BaseException as error:
        gate.send(f"failed {describe(error)}")
    finally:
        os._exit(1)


def _take_streams(spec: SandboxSpec, streams: list[int], terminal: int | None) -> None:
    os.setpgid(0, 0)
    for number, stream in enumerate(streams):
        status = os.fstat(stream)
        if stat.S_ISCHR(status.st_mode) and status.st_rdev in _MEMORY_DEVICES:
            # The same device from the run's read-only mount: root could chmod the host's /dev/null.
            stream = os.open(_MEMORY_DEVICES[status.st_rdev], os.O_RDWR)
        os.dup2(stream, number)
    if terminal is not None and spec["terminal"]:
        for number in spec["terminal"]["streams"]:
            os.dup2(terminal, number)
        if spec["terminal"]["foreground"]:
            os.tcsetpgrp(terminal, os.getpid())


def _reset_signals() -> None:
    """Ignored signals stay ignored across exec, and Python ignores some of its own accord."""
    for number in _SIGNALS:
        libc.reset_signal(number)


def _confine(spec: SandboxSpec) -> int | None:
    if spec["landlock_abi"]:
        ruleset = landlock.Ruleset(spec["landlock_abi"], spec["mounts"])
        for stream in (0, 1, 2):
            ruleset.allow_reopening(stream)
        ruleset.enforce()
    return seccomp.load(spec["filter"], spec["quiet_filter"])


def _exec(spec: SandboxSpec) -> int:
    """Search PATH as a shell does. Returns only on failure, with the errno that says most."""
    words, environment = list(spec["command"]), spec["environment"]
    directories = [""] if "/" in words[0] else environment.get("PATH", "").split(":")
    failure = errno.ENOENT
    for directory in directories:
        program = os.path.join(directory, words[0])
        try:
            os.execve(program, words, environment)
        except OSError as error:
            if error.errno and (os.path.lexists(program) or "/" in words[0]):
                failure = error.errno
    return failure
