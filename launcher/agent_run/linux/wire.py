"""How the supervisor, the spawner and the processes of a run talk: short messages with descriptors.

Specifications go inward as marshal data in a memory file. Only short text ever comes outward.
"""

from __future__ import annotations

# The C module: `socket` would bring in enum and selectors, a fifth of the spawner's start-up.
import _socket
import marshal
import os
import struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any, NotRequired, TypedDict

    class MountSpec(TypedDict):
        path: str
        kind: str
        content: NotRequired[str]
        pins: NotRequired[Sequence[str]]
        create: NotRequired[bool]

    class TerminalSpec(TypedDict):
        streams: Sequence[int]  # which of 0, 1 and 2 it stands in for
        attributes: list[Any]
        size: tuple[int, int]
        foreground: bool

    class SandboxSpec(TypedDict):
        mounts: Sequence[MountSpec]
        private_network: bool
        landlock_abi: int
        filter: bytes
        quiet_filter: bytes
        terminal: TerminalSpec | None
        command: Sequence[str]
        environment: dict[str, str]
        cwd: str
        has_cgroup: bool


MAX_MESSAGE = 2048
_MAX_DESCRIPTORS = 16

# Init passes these on to every process of the run. They are real-time signals, which nobody sends by
# accident; one sent from inside the run does nothing that the sender could not do itself.
BROADCASTS = {1: 40, 2: 41, 3: 42, 15: 43, 18: 44, 19: 45}


class Channel:
    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._socket = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET, 0, descriptor)

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()

    def send(self, text: str, descriptors: Sequence[int] = (), *, wait: bool = True) -> bool:
        """False if the other side has gone, or if it is not listening and `wait` is off."""
        packed = struct.pack(f"{len(descriptors)}i", *descriptors)
        rights = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, packed)] if descriptors else []
        flags = _socket.MSG_NOSIGNAL | (0 if wait else _socket.MSG_DONTWAIT)
        try:
            self._socket.sendmsg([text.encode(errors="backslashreplace")[:MAX_MESSAGE]], rights, flags)
        except (BrokenPipeError, ConnectionResetError, BlockingIOError):
            return False
        return True

    def receive(self) -> tuple[str, str, list[int]]:
        """The first word, the rest, and the descriptors. The word is empty once the other side has gone."""
        space = _socket.CMSG_SPACE(4 * _MAX_DESCRIPTORS)
        try:
            data, rights, _, _ = self._socket.recvmsg(MAX_MESSAGE, space, _socket.MSG_CMSG_CLOEXEC)
        except ConnectionResetError:
            # Reported once, ahead of whatever the other side sent before it went.
            return self.receive()
        descriptors = [number for _, _, packed in rights for (number,) in struct.iter_unpack("i", packed)]
        word, _, rest = data.decode(errors="replace").partition(" ")
        return word, rest, descriptors


def channel_pair() -> tuple[Channel, int]:
    """Our end, and the descriptor to hand to the other side."""
    ours, theirs = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    return Channel(ours.detach()), theirs.detach()


def pack(spec: Any) -> int:
    descriptor = os.memfd_create("agent-run-spec")
    with open(descriptor, "wb", closefd=False) as file:
        file.write(marshal.dumps(spec))
    return descriptor


def unpack(descriptor: int) -> Any:
    with open(descriptor, "rb") as file:
        file.seek(0)
        return marshal.loads(file.read())
