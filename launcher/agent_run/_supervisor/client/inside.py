"""The Python API inside a run, where there is no state directory and no sandbox can be built.

Each launch is a sub-agent, and every message for it goes to the run's own supervisor, which checks it and
passes it on. The address of such a launch has an empty `state`.
"""

import array
import atexit
import contextlib
import json
import os
import socket
from collections import deque
from collections.abc import Sequence
from typing import Any

import msgspec

from agent_run import errors
from agent_run._sandbox.posix import wire
from agent_run._sandbox.posix.polling import is_readable
from agent_run._sandbox.system import caller
from agent_run._state.actions.stop_check import StopCheck

Reply = dict[str, Any]

_SOCKET = "AGENT_RUN_SOCKET"
_MAX_DESCRIPTORS = 3
_ENDING_SECONDS = 5.0
_HUNG_UP = "this run's supervisor has hung up, so the run is ending"


def is_inside() -> bool:
    return _SOCKET in os.environ


def recover_socket() -> None:
    """For a server whose client passes on only a few variables, as MCP clients do."""
    if not is_inside() and (path := caller.variable_of_ancestors(_SOCKET)):
        os.environ[_SOCKET] = path


class GuestChannel(wire.Channel):
    """A channel to one sub-agent, on a connection to the guest socket. What it sends is JSON."""

    _socket: socket.socket

    def __init__(self, run_id: str = "") -> None:
        self._run_id, self._socket = run_id, socket.socket(socket.AF_UNIX)
        self._socket.settimeout(None)
        try:
            self._socket.connect(os.environ.get(_SOCKET, ""))
        except OSError as error:
            self.close()
            problem = f"this run's supervisor cannot be reached ({errors.describe(error)})"
            raise errors.LaunchError(f"{problem}. Outside a run, unset {_SOCKET}") from None

    def __del__(self) -> None:
        if hasattr(self, "_socket"):
            self.close()

    def ask(self, request: dict[str, Any], descriptors: Sequence[int] = ()) -> None:
        """If the supervisor has hung up, its answer says why."""
        line = json.dumps(request).encode() + b"\n"
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))]
        with contextlib.suppress(BrokenPipeError, ConnectionResetError):
            if rest := line[self._socket.sendmsg([line], rights if descriptors else []) :]:
                self._socket.sendall(rest)

    def send_value(self, value: Any, descriptors: Sequence[int] = (), *, wait: bool = True) -> bool:
        self.ask({"op": "relay", "run": self._run_id, "message": json.dumps(value)}, descriptors)
        return True

    def stop_sending(self) -> None:
        self.send_value(None)

    def receive_value(self) -> tuple[Any, list[int]]:
        """It reads no byte of the next line, so a poll still tells whether there is one."""
        line, descriptors = b"", list[int]()
        while not line.endswith(b"\n"):
            try:
                ahead = self._socket.recv(1 << 16, socket.MSG_PEEK)
            except ConnectionResetError:
                ahead = b""
            if not ahead:
                return None, descriptors
            length = ahead.find(b"\n") + 1 or len(ahead)
            data, received, _, _ = socket.recv_fds(self._socket, length, _MAX_DESCRIPTORS)
            for descriptor in received:
                os.set_inheritable(descriptor, False)
            line, descriptors = line + data, descriptors + received
        answer = json.loads(line)
        if not answer["ok"]:
            return {"type": "refused", "code": answer["code"], "reason": answer["reason"]}, descriptors
        return json.loads(answer["message"]), descriptors


def _answer(channel: GuestChannel) -> tuple[Reply, list[int]]:
    reply, descriptors = channel.receive_value()
    if reply is None:
        raise errors.SandboxClosed(_HUNG_UP)
    if reply["type"] == "refused":
        kinds = {kind.code: kind for kind in errors.REFUSALS}
        raise kinds.get(reply["code"], errors.LaunchError)(reply["reason"])
    return reply, descriptors


def operate(run_id: str, verb: str, *, grace: float | None = None, reason: str | None = None) -> Reply:
    """Stop, kill, pause or unpause a sub-agent. Returns once that is done."""
    with contextlib.closing(GuestChannel()) as channel:
        channel.ask({"op": "operate", "run": run_id, "verb": verb, "grace": grace, "reason": reason})
        return _answer(channel)[0]


def read_ending(run_id: str) -> Reply | None:
    with contextlib.suppress(errors.Error), contextlib.closing(GuestChannel()) as channel:
        channel.ask({"op": "ending", "run": run_id})
        if is_readable(channel.fileno(), _ENDING_SECONDS):
            return _answer(channel)[0]
    return None


def guest_connection(run_id: str) -> socket.socket:
    """A connection to the guest service of a sandbox, for its reports and effects."""
    with contextlib.closing(GuestChannel(run_id)) as channel:
        channel.send_value({"action": "guest"})
        connection = socket.socket(fileno=_answer(channel)[1][0])
    connection.settimeout(None)
    return connection


_for_checks: deque[tuple[int, GuestChannel]] = deque(maxlen=1)  # with the pid, as a fork needs its own
atexit.register(_for_checks.clear)


def check_for_stop(run_id: str) -> StopCheck | None:
    """Whether a sandbox is stopped or paused. A loop asks before each call, so the connection is kept."""
    try:
        pid, channel = _for_checks.pop()
    except IndexError:
        pid, channel = os.getpid(), GuestChannel()
    if pid != os.getpid():
        channel = GuestChannel()
    channel.ask({"op": "check", "run": run_id})
    reply = _answer(channel)[0]
    _for_checks.append((os.getpid(), channel))
    return reply["found"] and msgspec.convert(reply["found"], StopCheck)
