"""For a program inside a run: asks the run's supervisor. Outside a run it does no harm.

It needs only the standard library, from Python 3.8 on.
"""

from __future__ import annotations

import array
import contextlib
import json
import os
import socket
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Sequence

__all__ = [
    "Effect", "Refused", "StopRequested", "SubAgent", "UnknownEffect", "checkpoint", "claim", "defer",
    "delegate", "effect", "heartbeat", "last_checkpoint", "report", "should_stop", "unclaim",
]  # fmt: skip

_SOCKET = "AGENT_RUN_SOCKET"


class Refused(Exception):
    """The supervisor said no. `code` says why, in one word."""

    def __init__(self, code: str, reason: str) -> None:
        super().__init__(code, reason)
        self.code, self.reason = code, reason

    def __str__(self) -> str:
        return self.reason


class UnknownEffect(Refused):
    """An earlier effect with this key was cut short, and may or may not have happened."""

    def __init__(self, code: str, reason: str, effect_id: str = "") -> None:
        super().__init__(code, reason)
        self.effect_id = effect_id


class StopRequested(SystemExit):
    """The run is being stopped, so no new effect starts. Uncaught, it ends the program quietly."""


class _Line:
    """A connection of its own for each exchange, so that threads and forks need no care."""

    def __init__(self, request: dict[str, Any], descriptors: Sequence[int] = ()) -> None:
        data = json.dumps(request, allow_nan=False, default=os.fspath).encode() + b"\n"
        self.socket, self.unread = socket.socket(socket.AF_UNIX), b""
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
        while b"\n" not in self.unread:
            data = self.socket.recv(1 << 16)
            if not data:
                raise Refused("gone", "the run's supervisor hung up")
            self.unread += data
        line, _, self.unread = self.unread.partition(b"\n")
        answer: dict[str, Any] = json.loads(line)
        if not answer["ok"]:
            self.socket.close()
            if answer["code"] in ("stopping", "budget"):
                raise StopRequested(123)
            if answer["code"] == "unknown":
                raise UnknownEffect(answer["code"], answer["reason"], answer["effect"])
            raise Refused(answer["code"], answer["reason"])
        return answer


def _ask(op: str, **fields: Any) -> dict[str, Any]:
    if _SOCKET not in os.environ:
        return {}
    line = _Line({"op": op, **fields})
    with line.socket:
        return line.read()


_watch: socket.socket | None = None
_is_stopping = False


def should_stop() -> bool:
    """Whether the run has been asked to stop. After the first call this is one system call."""
    global _watch, _is_stopping
    if _watch is None and not _is_stopping and _SOCKET in os.environ:
        line = _Line({"op": "should_stop", "watch": True})
        with contextlib.suppress(Refused):  # too many connections; it is tried again
            _is_stopping = line.read()["stop"] or bool(line.unread)
            _watch = line.socket
    if _watch is not None and not _is_stopping:
        try:
            _watch.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)  # left unread, for forks to see too
        except BlockingIOError:
            return False
        except OSError:  # the program has closed it
            _watch.detach()
            _watch = None
            return should_stop()
        _is_stopping = True
    return _is_stopping


def heartbeat() -> None:
    """Renew the run's lease."""
    _ask("heartbeat")


def report(*, turns: int = 0, tokens: int = 0, usd: float = 0, requests: int = 0, errors: int = 0) -> None:
    """Add to what the run has spent."""
    _ask("report", turns=turns, tokens=tokens, usd=usd, requests=requests, errors=errors)


def checkpoint(state: Any) -> None:
    """Keep a JSON value for the next attempt. It is on disk once this returns."""
    _ask("checkpoint", state=state)


def last_checkpoint() -> Any:
    return _ask("last_checkpoint").get("state")


class Effect:
    """Set `result`, or a better `compensate`, inside the block to have them recorded."""

    def __init__(self, answer: dict[str, Any], compensate: Sequence[str] | None) -> None:
        self.id: str | None = answer.get("effect")
        self.already_done: bool = answer.get("state") == "done"
        self.result, self.compensate = answer.get("result"), compensate


@contextlib.contextmanager
def effect(
    name: str,
    *,
    tier: int = 2,
    key: str | None = None,
    compensate: Sequence[str] | None = None,
    detail: str | None = None,
    residue: str | None = None,
    check: Callable[[], bool] | None = None,
) -> Iterator[Effect]:
    """Record an action before the block and its result after. Tier 3 first waits for a person.

    `check` says whether an unknown effect with this key did happen. Without it, that raises UnknownEffect.
    """
    intent = {
        "name": name,
        "tier": tier,
        "key": key,
        "compensate": compensate,
        "detail": detail,
        "residue": residue,
    }
    with contextlib.ExitStack() as stack:
        try:
            answer = _begin(intent, stack)
        except UnknownEffect as unknown:
            if check is None:
                raise
            _ask("result", effect=unknown.effect_id, state="done" if check() else "failed")
            answer = _begin(intent, stack)
        current = Effect(answer, compensate)
        if current.already_done:
            yield current
            return
        try:
            yield current
        except BaseException as error:
            with contextlib.suppress(TypeError, ValueError, Refused, OSError):
                _end(current, "unknown" if _is_inconclusive(error) else "failed", ascii(error)[:500])
            raise
        _end(current, "done", current.result)


def _begin(intent: dict[str, Any], stack: contextlib.ExitStack) -> dict[str, Any]:
    """The connection stays open for the block, so that the supervisor learns if this process dies in it."""
    if _SOCKET not in os.environ:
        return {}
    line = _Line({"op": "effect", "watch": True, **intent})
    stack.enter_context(line.socket)
    answer = line.read()
    if not answer.get("watched"):
        line.socket.close()
    return answer


def _end(current: Effect, state: str, result: Any) -> None:
    """If not all of it can be kept, the state and the counter-action matter most."""
    try:
        _ask("result", effect=current.id, state=state, result=result, compensate=current.compensate)
    except (TypeError, ValueError, Refused):
        try:
            _ask("result", effect=current.id, state=state, compensate=current.compensate)
        except (TypeError, ValueError, Refused):
            _ask("result", effect=current.id, state=state)
        raise


def _is_inconclusive(error: BaseException) -> bool:
    """After a timeout or a broken connection, the other side may have acted. Libraries wrap those errors."""
    chain: list[BaseException] = [error]
    while len(chain) < 20 and (cause := chain[-1].__cause__ or chain[-1].__context__):
        chain.append(cause)
    signs = ("timeout", "Timeout", "Reset", "Aborted", "BrokenPipe", "Disconnected", "IncompleteRead")
    if not isinstance(error, Exception) or any(s in type(one).__name__ for one in chain for s in signs):
        return True
    if any(isinstance(one, ConnectionRefusedError) for one in chain):
        return False
    names = " ".join(kind.__name__ for one in chain for kind in type(one).__mro__)
    return any(sign in names for sign in (*signs, "Connection", "ProtocolError"))


def claim(name: str, *, release: Sequence[str]) -> None:
    """Have `release` run after the run has ended, however it does. Call this before taking the claim."""
    _ask("claim", name=name, release=release)


def unclaim(name: str) -> None:
    """The program has given the claim back itself."""
    _ask("unclaim", name=name)


def defer(name: str, *, command: Sequence[str], key: str | None = None) -> None:
    """Have the command run once the run has ended well, and not otherwise."""
    _ask("defer", name=name, command=command, key=key)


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
        """Returns once it is gone."""
        if "outcome" not in self._answer:
            _ask("kill", run=self.run_id)
            self.wait()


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
