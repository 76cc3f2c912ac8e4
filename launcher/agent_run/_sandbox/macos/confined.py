"""The first program inside a profile. It tries what must be denied, and then waits at the gate.

So the search for a command, its environment and a sandbox's file operations all lie inside the profile.
"""

import _socket
import os
import resource
import signal
from collections.abc import Callable

from agent_run._sandbox.posix import command
from agent_run._sandbox.posix.wire import Channel
from agent_run.errors import describe


def main() -> None:
    """Init's channel is standard input."""
    for number in (signal.SIGINT, signal.SIGPIPE, signal.SIGXFSZ):  # Python's doing; exec would keep two
        signal.signal(number, signal.SIG_DFL)
    init = Channel(os.dup(0))
    os.dup2(1, 0)
    if (withheld := init.receive_value()[0]) is None:
        os._exit(1)
    allowed = _allowed(*withheld)
    init.send(f"allowed {', '.join(allowed)}" if allowed else "denied")
    spec, descriptors = init.receive_value()
    if spec is None:
        os._exit(1)
    init.close()
    os.dup2(1, 2)
    gate, terminal = Channel(descriptors[0]), descriptors[1] if descriptors[1:] else None
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, spec["confinement"])
        command.wait_at_gate(spec, gate, terminal, stays_behind=False)
    except BaseException as error:
        gate.send(f"failed {describe(error)}")
    finally:
        os._exit(1)


def _allowed(closed_directory: str, subprocess: bool, network: bool) -> list[str]:
    """Each try is harmless if it works."""
    tries: dict[str, Callable[[], object]] = {
        "reading the launcher's state": lambda: os.close(os.open(closed_directory, os.O_RDONLY)),
        "writing there": lambda: _create(f"{closed_directory}/self-check.{os.getpid()}.tmp"),
        "signalling an outsider": lambda: os.kill(os.getppid(), signal.SIGURG),
    }
    if not subprocess:
        tries["starting a process"] = _fork
    if not network:
        tries["using the network"] = _bind
    return [what for what, attempt in tries.items() if not _is_denied(attempt)]


def _is_denied(attempt: Callable[[], object]) -> bool:
    """A failure of any other kind proves nothing."""
    try:
        attempt()
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


def _create(path: str) -> None:
    os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
    try:
        os.unlink(path)
    except PermissionError:  # it was made all the same
        return


def _fork() -> None:
    if (child := os.fork()) == 0:
        os._exit(0)
    os.waitpid(child, 0)


def _bind() -> None:
    socket = _socket.socket(_socket.AF_INET, _socket.SOCK_DGRAM)
    try:
        socket.bind(("127.0.0.1", 0))
    finally:
        socket.close()
