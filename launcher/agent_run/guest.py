"""For a program inside a run: asks the run's supervisor. Outside a run it does no harm.

It needs only the standard library, from Python 3.8 on.
"""

from __future__ import annotations

import array
import contextlib
import functools
import json
import os
import socket
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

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
        self.socket, self.unread = self._connect(), b""
        # A budget that refuses a sub-agent need not be one that ends its parent.
        self._stop_codes = ("stopping",) if request["op"] == "delegate" else ("stopping", "budget")
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))]
        try:
            rest = data[self.socket.sendmsg([data], rights if descriptors else []) :]
            if rest:
                self.socket.sendall(rest)
        except (BrokenPipeError, ConnectionResetError):
            return  # its answer says why
        except BaseException:
            self.socket.close()
            raise

    def _connect(self) -> socket.socket:
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(None)
        try:
            connection.connect(os.environ[_SOCKET])
        except BaseException:
            connection.close()
            raise
        return connection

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
            if answer["code"] in self._stop_codes:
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


def effect(
    name: str,
    *,
    tier: int = 2,
    key: str | None = None,
    compensate: Sequence[str] | None = None,
    detail: str | None = None,
    residue: str | None = None,
    check: Callable[[], bool | Awaitable[bool]] | None = None,
) -> _EffectBlock:
    """Record an action before a `with` or `async with` block, and its result after.

    Tier 3 first waits for a person. `check` says whether an unknown effect with this key did happen.
    Without it, that raises UnknownEffect.
    """
    request = {"op": "effect", "watch": True, "name": name, "tier": tier, "key": key}
    return _EffectBlock({**request, "compensate": compensate, "detail": detail, "residue": residue}, check)


class _EffectBlock:
    """Its connection stays open for the block, so that the supervisor learns if this process dies in it."""

    def __init__(self, request: dict[str, Any], check: Callable[[], Any] | None) -> None:
        self._request, self._check = request, check
        self._line: _Line | None = None

    def __enter__(self) -> Effect:
        try:
            return self._begin(self._send(self._request))
        except UnknownEffect as unknown:
            if self._check is None:
                raise
            self._resolve(unknown, self._check())
            return self._begin(self._send(self._request))

    async def __aenter__(self) -> Effect:
        try:
            return self._begin(await self._answer_to(self._request))
        except UnknownEffect as unknown:
            if self._check is None:
                raise
            has_happened = self._check()
            self._resolve(unknown, await has_happened if hasattr(has_happened, "__await__") else has_happened)
            return self._begin(await self._answer_to(self._request))

    async def _answer_to(self, request: dict[str, Any]) -> _Line | None:
        return await _answered(self._send(request))

    def _send(self, request: dict[str, Any]) -> _Line | None:
        """A Sandbox's effects go another way."""
        return _Line(request) if _SOCKET in os.environ else None

    def _send_result(self, effect_id: str | None, state: str, **more: Any) -> None:
        line = self._send({"op": "result", "effect": effect_id, "state": state, **more})
        if line:
            with line.socket:
                line.read()

    def _resolve(self, unknown: UnknownEffect, has_happened: object) -> None:
        if hasattr(has_happened, "__await__"):
            raise TypeError("an async `check` needs `async with`")
        self._send_result(unknown.effect_id, "done" if has_happened else "failed")

    def _end(self, state: str, result: Any) -> None:
        """If not all of it can be kept, the state and the counter-action matter most."""
        current = self._effect
        try:
            self._send_result(current.id, state, result=result, compensate=current.compensate)
        except (TypeError, ValueError, Refused):
            try:
                self._send_result(current.id, state, compensate=current.compensate)
            except (TypeError, ValueError, Refused):
                self._send_result(current.id, state)
            raise

    def _begin(self, line: _Line | None) -> Effect:
        answer: dict[str, Any] = {}
        try:
            answer = line.read() if line else {}
        finally:
            self._line = line if answer.get("watched") else None
            if line and not self._line:
                line.socket.close()
        self._effect = Effect(answer, self._request["compensate"])
        return self._effect

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        with self._line.socket if self._line else contextlib.nullcontext():
            if self._effect.already_done:
                return
            if error is None:
                self._end("done", self._effect.result)
                return
            # If the result cannot be worked out or sent, hanging up leaves it unknown.
            with contextlib.suppress(Exception):
                state = "unknown" if _judge(error, set()) == "unknown" else "failed"
                self._end(state, ascii(error)[:500])

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.__exit__(kind, error, traceback)  # it awaits nothing, so that a cancelled task still reports

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """As a decorator, it makes each call an effect. A call whose key is done returns None."""

        @functools.wraps(function)
        def recorded(*arguments: Any, **keywords: Any) -> Any:
            with copy.copy(self) as current:
                return None if current.already_done else function(*arguments, **keywords)

        @functools.wraps(function)
        async def recorded_when_awaited(*arguments: Any, **keywords: Any) -> Any:
            async with copy.copy(self) as current:
                return None if current.already_done else await function(*arguments, **keywords)

        import copy
        import inspect

        return recorded_when_awaited if inspect.iscoroutinefunction(function) else recorded


async def _answered(line: _Line | None) -> _Line | None:
    """Wait without holding up the event loop, since an approval can take hours. To cancel withdraws it."""
    if line:
        import asyncio

        loop, is_readable = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(line.socket, is_readable.set)
        try:
            await is_readable.wait()
        except BaseException:
            loop.remove_reader(line.socket)
            line.socket.close()
            raise
        loop.remove_reader(line.socket)
    return line


_CUT_SHORT = ("timeout", "Timeout", "Reset", "Aborted", "BrokenPipe", "Disconnected", "IncompleteRead")
_NO_WHOLE_REPLY = (
    "ProtocolError", "ReadError", "WriteError", "SSLEOF", "ChunkedEncoding", "Payload", "JSONDecode",
    "Deadline", "Gateway", "BadStatusLine",
)  # fmt: skip
# A gateway answers these when it has lost touch with the server, and a server when it failed half-way.
_UNCERTAIN_STATUSES = {408, 499, *range(500, 600)} - {501, 505}
_UNCERTAIN_FOR_CURL = (18, 22, 28, 52, 55, 56)  # 22 stands for every HTTP error


def _judge(error: BaseException, seen: set[int]) -> str:
    """`unknown` if the other side may have acted, `refused` if it was never reached, and else `failed`.

    Libraries wrap and group errors, so those inside count too.
    """
    seen.add(id(error))
    grouped = getattr(error, "exceptions", ()) if hasattr(error, "subgroup") else ()
    inner = (error.__cause__ or error.__context__, *grouped, *error.args)
    states = {_judge(one, seen) for one in inner if isinstance(one, BaseException) and id(one) not in seen}
    if "unknown" in states or not isinstance(error, Exception) or _was_cut_short(error):
        return "unknown"
    if "refused" in states or isinstance(error, ConnectionRefusedError):
        return "refused"
    names = " ".join(kind.__name__ for kind in type(error).__mro__)
    is_broken = any(sign in names for sign in ("Connection", *_CUT_SHORT, *_NO_WHOLE_REPLY))
    return "unknown" if is_broken else "failed"


def _was_cut_short(error: BaseException) -> bool:
    """By its name, by how a child process ended, or by a status as HTTP clients attach one."""
    found: list[Any] = []
    for holder in (error, getattr(error, "response", None), getattr(error, "resp", None)):
        found += [getattr(holder, name, None) for name in ("status_code", "status", "http_status", "code")]
        if isinstance(holder, dict):
            found.append(holder.get("ResponseMetadata", {}).get("HTTPStatusCode"))
    code = getattr(error, "returncode", None) or 0
    return (
        any(sign in type(error).__name__ for sign in (*_CUT_SHORT, *_NO_WHOLE_REPLY))
        or code < 0
        or code == 124  # from timeout(1)
        or code > 128  # a signal, as a shell reports one
        or (code in _UNCERTAIN_FOR_CURL and "curl" in str(getattr(error, "cmd", "")))
        or any(status in _UNCERTAIN_STATUSES for status in found if isinstance(status, int))
    )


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
    request = {"op": "delegate", "command": command, "options": given, "cwd": os.getcwd()}
    return SubAgent(_Line(request, streams))
