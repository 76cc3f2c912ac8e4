"""How the supervisor, the spawner and the processes of a run talk: short messages with descriptors.

Values travel as marshal data, inward or between the launcher's own processes. Only short text comes outward.
"""

from __future__ import annotations

# The C module: `socket` would bring in enum and selectors, a fifth of the spawner's start-up.
import _socket
import fcntl
import marshal
import os
import struct
import sys
from collections.abc import Sequence

if sys.platform == "darwin":
    from agent_run._sandbox.posix import frames as _transport
else:
    from agent_run._sandbox.posix import packets as _transport

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NotRequired, TypedDict

    from agent_run._sandbox.posix.direct import DirectSpec

    class MountSpec(TypedDict):
        path: str
        kind: str
        why: NotRequired[str]
        content: NotRequired[str]
        pins: NotRequired[Sequence[str]]
        create: NotRequired[bool]
        source: NotRequired[str]

    class TerminalSpec(TypedDict):
        streams: Sequence[int]  # which of 0, 1 and 2 it stands in for
        attributes: list[Any]
        size: tuple[int, int]
        foreground: bool

    class SandboxSpec(TypedDict):
        mounts: Sequence[MountSpec]
        network: bool
        ports: dict[int, int]  # where the run finds its proxy, and each port of the host's: where that leads
        direct: DirectSpec | None
        terminal: TerminalSpec | None
        cwd: str
        umask: int
        watched: Sequence[str]  # throwaway directories, which the supervisor looks through afterwards
        is_persistent: bool  # it takes many commands
        is_shared: bool  # it has more than one, which may signal and connect to each other
        stays_behind: bool  # a command's process spawns the command, and can then take another
        confinement: Any  # the platform's own

    class CommandSpec(TypedDict):
        action: str  # exec; or read or write, for the file that `words` names
        words: Sequence[str]
        environment: dict[str, str]
        cwd: str
        limit: int  # of the bytes read
        descriptors: NotRequired[Sequence[int]]  # the numbers for those that follow the three streams
        reports_start: NotRequired[bool]  # a process that stays behind says when the command is running


MAIN = 0  # the number of a run's own command; a sandbox's count from 1
MAX_MESSAGE = 2048
MAX_PASSED = 64  # the caller's descriptors that a command can get, beside its streams
_MAX_DESCRIPTORS = 16 + MAX_PASSED

KEEPS_SOCKETS_IN_FLIGHT = _transport.KEEPS_SOCKETS_IN_FLIGHT  # if not, keep one open until it has arrived
KIND, memory_file = _transport.KIND, _transport.memory_file

# The signal that asks init to pass each of these on to every process of the run.
if sys.platform == "darwin":
    import signal

    # None that a terminal sends. The profile keeps the run from sending any.
    BROADCASTS: dict[int, int] = {
        signal.SIGHUP: signal.SIGVTALRM, signal.SIGINT: signal.SIGPROF, signal.SIGQUIT: signal.SIGXCPU,
        signal.SIGTERM: signal.SIGTERM, signal.SIGCONT: signal.SIGUSR2, signal.SIGSTOP: signal.SIGUSR1,
        signal.SIGKILL: signal.SIGALRM,
    }  # fmt: skip
else:
    # Real-time signals, which nobody sends by accident. One sent from inside the run does nothing that the
    # sender could not do itself.
    BROADCASTS = {1: 40, 2: 41, 3: 42, 15: 43, 18: 44, 19: 45, 9: 46}


class Channel:
    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._socket = _socket.socket(_socket.AF_UNIX, _transport.KIND, 0, descriptor)
        # The caller may have used socket.setdefaulttimeout. On macOS, accept hands on the listener's mode.
        if self._socket.gettimeout() is not None or sys.platform == "darwin":
            self._socket.setblocking(True)

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()

    def detach(self) -> int:
        return self._socket.detach()

    def move_up(self, lowest: int) -> None:
        """Take a descriptor number that is at least this high."""
        moved = move_up(self._socket.detach(), lowest)
        self._socket = _socket.socket(_socket.AF_UNIX, _transport.KIND, 0, moved)

    def stop_sending(self) -> None:
        """The other side sees the end, even if a fork of this process holds a copy."""
        self._socket.shutdown(_socket.SHUT_WR)

    def send(self, text: str, descriptors: Sequence[int] = (), *, wait: bool = True) -> bool:
        """False if the other side has gone, or if it is not listening and `wait` is off."""
        return self._send(text.encode(errors="backslashreplace")[:MAX_MESSAGE], descriptors, wait)

    def receive(self) -> tuple[str, str, list[int]]:
        """The first word, the rest, and the descriptors. The word is empty once the other side has gone."""
        data, descriptors = self._receive(MAX_MESSAGE)
        word, _, rest = data.decode(errors="replace").partition(" ")
        return word, rest, descriptors

    def send_value(self, value: Any, descriptors: Sequence[int] = (), *, wait: bool = True) -> bool:
        data = marshal.dumps(value, 4)
        if len(data) <= _transport.MAX_INLINE_VALUE:
            return self._send(data, descriptors, wait)
        with closing([memory_file(data)]) as overflow:
            return self._send(b"+", [*descriptors, *overflow], wait)

    def receive_value(self) -> tuple[Any, list[int]]:
        """None once the other side has gone. Never for a channel that a run can write to."""
        data, descriptors = self._receive(_transport.MAX_INLINE_VALUE)
        if data == b"+":
            with open(descriptors.pop(), "rb") as file:
                data = file.read()
        return (marshal.loads(data) if data else None), descriptors

    def _send(self, data: bytes, descriptors: Sequence[int], wait: bool) -> bool:
        packed = struct.pack(f"{len(descriptors)}i", *descriptors)
        rights = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, packed)] if descriptors else []
        return _transport.send(self._socket, data, rights, wait)

    def _receive(self, size: int) -> tuple[bytes, list[int]]:
        data, rights = _transport.receive(self._socket, size, _socket.CMSG_SPACE(4 * _MAX_DESCRIPTORS))
        return data, [number for _, _, packed in rights for (number,) in struct.iter_unpack("i", packed)]


class closing:
    """Closes descriptors at the end of a `with` block."""

    def __init__(self, descriptors: list[int]) -> None:
        self._descriptors = descriptors

    def __enter__(self) -> list[int]:
        return self._descriptors

    def __exit__(self, *_: object) -> None:
        for descriptor in self._descriptors:
            os.close(descriptor)


def move_up(descriptor: int, lowest: int) -> int:
    with closing([descriptor]):
        return fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, lowest)


def channel_pair() -> tuple[Channel, int]:
    """Our end, and the descriptor to hand to the other side."""
    ours, theirs = _socket.socketpair(_socket.AF_UNIX, _transport.KIND)
    _transport.prepare(ours)
    _transport.prepare(theirs)
    theirs.setblocking(True)
    return Channel(ours.detach()), theirs.detach()


def new_socket() -> _socket.socket:
    """To listen on, or to connect for a Channel."""
    socket = _socket.socket(_socket.AF_UNIX, _transport.KIND)
    _transport.prepare(socket)
    socket.setblocking(True)
    return socket
