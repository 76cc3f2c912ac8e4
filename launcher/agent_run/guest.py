"""For a program inside a run: asks the run's supervisor. It needs only the standard library, from 3.8 on."""

from __future__ import annotations

import json
import os
import socket
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from collections.abc import Sequence

__all__ = ["Refused", "SubAgent", "delegate"]

_SOCKET = "AGENT_RUN_SOCKET"


class Refused(Exception):
    """The supervisor said no. `code` says why, in one word."""

    def __init__(self, code: str, reason: str) -> None:
        super().__init__(code, reason)
        self.code, self.reason = code, reason

    def __str__(self) -> str:
        return self.reason


class _Line:
    """A connection of its own for each exchange, so that threads and forks need no care."""

    def __init__(self, request: dict[str, Any], descriptors: Sequence[int] = ()) -> None:
        import array

        data = json.dumps(request, allow_nan=False, default=os.fspath).encode() + b"\n"
        self.socket, self._received = socket.socket(socket.AF_UNIX), b""
        self.socket.settimeout(None)
        rights = (
            [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))] if descriptors else []
        )
        try:
            self.socket.connect(os.environ[_SOCKET])
            rest = data[self.socket.sendmsg([data], rights) :]
            if rest:
                self.socket.sendall(rest)
        except (BrokenPipeError, ConnectionResetError):
            return  # its answer says why
        except BaseException:
            self.socket.close()
            raise

    def read(self) -> dict[str, Any]:
        while b"\n" not in self._received:
            data = self.socket.recv(1 << 16)
            if not data:
                raise Refused("gone", "the run's supervisor hung up")
            self._received += data
        line, _, self._received = self._received.partition(b"\n")
        answer: dict[str, Any] = json.loads(line)
        if not answer["ok"]:
            self.socket.close()
            raise Refused(answer["code"], answer["reason"])
        return answer


class SubAgent:
    """It is killed if this object is dropped, or its process ends."""

    def __init__(self, line: _Line) -> None:
        self._line, self._answer = line, line.read()
        self.run_id: str = self._answer["run"]

    def wait(self) -> dict[str, Any]:
        """Its `outcome`, `code`, `reason`, `exit_code` and `exit_status`."""
        if "outcome" not in self._answer:
            self._answer = self._line.read()
        self._line.socket.close()
        return {key: value for key, value in self._answer.items() if key not in ("ok", "run")}

    def kill(self) -> None:
        self._line.socket.close()


def delegate(
    command: Sequence[str], *, stdin: Any = 0, stdout: Any = 1, stderr: Any = 2, **options: Any
) -> SubAgent:
    """Start a sub-agent, with the run's own grants or fewer. A stream is a descriptor or an open file."""
    if _SOCKET not in os.environ:
        raise Refused("outside", "only a run can delegate. Outside one, use agent_run.start")
    if isinstance(options.get("env"), (list, tuple)):
        named = (entry.partition("=") for entry in options["env"])
        options["env"] = {
            n: v if is_set else os.environ[n] for n, is_set, v in named if is_set or n in os.environ
        }
    streams = [stream if isinstance(stream, int) else stream.fileno() for stream in (stdin, stdout, stderr)]
    given = {key: value for key, value in options.items() if value is not None}
    return SubAgent(
        _Line({"op": "delegate", "command": command, "options": given, "cwd": os.getcwd()}, streams)
    )
