"""The calls that a sandbox answers. Each has a connection of its own, so they need no lock."""

import contextlib
import errno
import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from agent_run._api.arguments import Command, check_passable, plain, words_of
from agent_run._control import lookup
from agent_run._policy.options import Duration, Path
from agent_run._policy.values import parse_duration
from agent_run._sandbox.posix import wire
from agent_run._sandbox.system import caller
from agent_run._state.store import Store
from agent_run._supervisor.client import inside, launching
from agent_run._supervisor.client.capture import Capture, Input, OnOutput, Result, open_input
from agent_run._supervisor.client.launching import Reply, error_for, next_reply, read_ending
from agent_run._supervisor.client.waiting import Steps, message_or, until_readable
from agent_run._supervisor.client.watchdog import WatchedChannel, watchdog_for_run
from agent_run._text import quoted
from agent_run.errors import Error, LaunchError, PolicyError, SandboxClosed, SwitchedOff, sandbox_ended

DEFAULT_MAX_FILE = 256 << 20


def execute(
    where: Reply,
    command: Command,
    timeout: Duration | None,
    input: Input | None,
    env: Mapping[str, str] | None,
    cwd: Path | None,
    on_output: OnOutput | None,
    max_output: int,
) -> Steps[Result]:
    request, capture = _command_request("exec", command, timeout, env, cwd), Capture(max_output, on_output)
    return capture.result((yield from _call(where, request, input, capture)), where["run_id"])


class Started(NamedTuple):
    """A background command. Whoever holds this closes its channel and its input."""

    where: Reply
    channel: wire.Channel
    capture: Capture
    has_terminal: bool
    input: int | None
    ending: Reply | None  # if it could not be executed, or was stopped first
    process: int | None  # the supervisor's number for all that it starts


def start(
    where: Reply,
    command: Command,
    timeout: Duration | None,
    env: Mapping[str, str] | None,
    cwd: Path | None,
    tty: bool,
    on_output: OnOutput | None,
    max_output: int,
) -> Steps[Started]:
    if not isinstance(tty, bool):
        raise PolicyError(f"tty: {quoted(tty)} will not do. Give True or False")
    if not where.get("can_start"):
        raise LaunchError(
            f"an older agent-run opened the sandbox {where['run_id']}. For start(), open a new one"
        )
    request = _command_request("start", command, timeout, env, cwd) | {"tty": tty}
    capture, channel = Capture(max_output, on_output), _connect_or_raise(where)
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(channel.close)
        _send(where, channel, request, [])
        with launching.killing_if_abandoned(channel), _killing_on(BaseException, channel):
            yield from until_readable(message_or(channel))
        reply, ends = channel.receive_value()
        if ends:
            capture.adopt([os.dup(ends[0])] if tty else ends[1:])
        ending = None if ends else _ending(where, reply)
        on_failure.pop_all()
    input, process = (ends[0], reply["process"]) if ends else (None, None)
    return Started(where, channel, capture, tty, input, ending, process)


def follow(started: Started) -> Steps[Result]:
    """Take in a background command's output until it ends."""
    where, channel, capture, _, _, ending, _ = started
    with contextlib.closing(capture):
        if ending is None:
            # If the event loop ends, the supervisor decides. A failure of on_output always kills.
            abandoning = launching.killing_if_abandoned(channel, is_detached=where["detached"])
            with abandoning, _killing_on(Exception, channel):
                reply = yield from next_reply(channel, capture)
            _read_the_rest(channel, capture)
            ending = _ending(where, reply)
    return capture.result(ending, where["run_id"])


def sweep(started: Started) -> Steps[None]:
    """Kill what a background command has left running. A sandbox that has ended has nothing left."""
    if started.process is None or (channel := connect(started.where)) is None:
        return
    with contextlib.closing(channel):
        channel.send_value({"action": "sweep", "process": started.process})
        reply = yield from next_reply(channel)
    if reply and reply["type"] == "refused":
        with contextlib.suppress(SandboxClosed, SwitchedOff):
            raise error_for(reply)


@contextlib.contextmanager
def _killing_on(kind: type[BaseException], channel: wire.Channel) -> Iterator[None]:
    """Only hanging up would leave a background command running in a detached sandbox."""
    try:
        yield
    except kind:
        channel.send_value({"action": "kill"})
        raise


def read_file(where: Reply, path: Path, max_bytes: int) -> Steps[bytes]:
    capture = Capture(max_bytes, None)
    reply = yield from _call(where, _request("read", [_path(path)]) | {"limit": max_bytes}, None, capture)
    _check_file_call(where, reply, path, f"File is over the limit of {max_bytes} bytes")
    return capture.result(reply, where["run_id"]).stdout


def write_file(where: Reply, path: Path, content: Input) -> Steps[None]:
    if content is None:
        raise PolicyError("None cannot be written. Give bytes or text")
    reply = yield from _call(where, _request("write", [_path(path)]), content, Capture(0, None))
    _check_file_call(where, reply, path, os.strerror(errno.EFBIG))


def _find(reference: str) -> Reply:
    if inside.is_inside():
        return {"run_id": reference, "state": ""}
    (store := Store(warn=launching.warn)).create()
    with contextlib.closing(store.history):
        try:
            view = lookup.find(reference, store)
        except Error as error:
            raise SandboxClosed(str(error)) from None
    where = {"run_id": view.id, "state": store.root, "socket": store.runs[view.id].socket}
    if not view.sandbox:
        raise PolicyError(f"run {view.id} is not a sandbox. Give the run_id of a Sandbox(detach=True)")
    if not store.runs[view.id].is_supervised():
        raise closed_error(where)
    if not view.detached:
        raise PolicyError(f"the sandbox {view.id} is its opener's alone. Open it with detach=True")
    return where


def attach(reference: str) -> Steps[Reply]:
    where, reply = _find(reference), None
    if channel := connect(where):
        with contextlib.closing(channel):
            channel.send_value({"action": "attach"})
            reply = yield from next_reply(channel)
    if reply is None or reply["type"] == "refused":
        raise error_for(reply) if reply else closed_error(where)
    return reply


def close(where: Reply) -> Steps[None]:
    """The supervisor hangs up once the run is empty and in history."""
    if channel := connect(where):
        with contextlib.closing(channel):
            channel.send_value({"action": "close"})
            yield from next_reply(channel)


def _request(action: str, words: list[str]) -> dict[str, Any]:
    return {"action": action, "words": words, "env": {}, "cwd": None, "timeout": None, "limit": 0}


def _command_request(
    action: str, command: Command, timeout: Duration | None, env: Mapping[str, str] | None, cwd: Path | None
) -> dict[str, Any]:
    request = _request(action, words_of(command)) | {"env": _variables(env or {}), "cwd": cwd and _path(cwd)}
    if timeout is not None:
        request["timeout"] = parse_duration(plain(timeout), "timeout")
    return request


def _path(path: Path) -> str:
    if not isinstance(path, str | os.PathLike):
        raise PolicyError(f"{quoted(path)} is not a path. Give text or a pathlib.Path")
    text: str = plain(path)
    check_passable(text, "the path")
    return text


def _variables(env: Mapping[str, str]) -> dict[str, str]:
    variables: dict[str, str] = plain(env)
    if not isinstance(variables, dict):
        raise PolicyError('env must be a mapping, like {"NAME": "value"}')
    for name, value in variables.items():
        if not name or "=" in name or not isinstance(value, str):
            raise PolicyError(f"env: {quoted(name)} will not do. Give a name without =, and a text value")
        check_passable(name + value, "env")
    return variables


def connect(where: Reply) -> wire.Channel | None:
    if not where["state"]:
        return inside.GuestChannel(where["run_id"])
    try:
        return WatchedChannel(caller.connect(where["socket"]), watchdog_for_run(where))
    except (FileNotFoundError, ConnectionRefusedError):
        return None


def _connect_or_raise(where: Reply) -> wire.Channel:
    channel = connect(where)
    if channel is None:
        raise closed_error(where)
    return channel


def _send(where: Reply, channel: wire.Channel, request: dict[str, Any], streams: list[int]) -> None:
    with wire.closing(caller.introduction()) as ourselves:
        is_sent = channel.send_value(request | {"caller": os.getpid()}, [*streams, *ourselves])
    if not is_sent:
        raise closed_error(where)


def _call(where: Reply, request: dict[str, Any], input: Input | None, capture: Capture) -> Steps[Reply]:
    channel = _connect_or_raise(where)
    with contextlib.closing(channel), contextlib.closing(capture):
        with wire.closing([open_input(input)]) as descriptors:
            capture.open_pipes(descriptors)
            _send(where, channel, request, descriptors)
        with launching.killing_if_abandoned(channel):
            reply = yield from next_reply(channel, capture)
        _read_the_rest(channel, capture)
    return _ending(where, reply)


def _read_the_rest(channel: wire.Channel, capture: Capture) -> None:
    """What the command has left running may hold its output still. The supervisor takes that over."""
    capture.read_what_is_there()
    if capture.pipes:
        channel.send_value({"action": "drain"}, capture.pipes)


def _ending(where: Reply, reply: Reply | None) -> Reply:
    if reply is None:
        return read_ending(where["state"], where["run_id"]) | {"exit_code": None, "errno": None}
    if reply["type"] == "refused":
        raise error_for(reply)
    return reply


def closed_error(where: Reply) -> LaunchError:
    ended = read_ending(where["state"], where["run_id"])
    return sandbox_ended(where["run_id"], ended["outcome"], ended["reason"])


def _check_file_call(where: Reply, reply: Reply, path: Path, too_big: str) -> None:
    if number := reply["errno"]:
        texts = {errno.EFBIG: too_big, errno.EINVAL: "Not a regular file"}
        raise OSError(number, texts.get(number) or os.strerror(number), os.fspath(path))
    if reply["outcome"] == "crashed":
        raise OSError(errno.EIO, f"The transfer was cut short: {reply['reason']}", os.fspath(path))
    if reply["exit_code"] != 0:
        raise closed_error(where)
