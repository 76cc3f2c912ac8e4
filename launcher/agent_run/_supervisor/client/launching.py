"""Having a worker launch a run, and following it to its end."""

import contextlib
import dataclasses
import functools
import logging
import os
import time
from collections.abc import Iterator
from typing import Any

from agent_run import errors
from agent_run._sandbox.posix import wire
from agent_run._sandbox.posix.polling import is_readable, wait_until
from agent_run._sandbox.posix.wire import Channel
from agent_run._state.actions.finishing import reap_orphans
from agent_run._state.history import output_log
from agent_run._state.store import Store
from agent_run._supervisor.client import inside, workers
from agent_run._supervisor.client.capture import Capture, Input, Result, open_input
from agent_run._supervisor.client.waiting import Steps, message_or
from agent_run._supervisor.client.watchdog import WatchedChannel, watchdog_for_run
from agent_run._supervisor.request import LaunchRequest
from agent_run._text import printable

Reply = dict[str, Any]

_ERRORS = {kind.code: kind for kind in errors.REFUSALS} | {"expired": errors.Revoked}
_KILL_WAIT_SECONDS = 1.0


def next_reply(
    channel: Channel, capture: Capture | None = None, *, is_launch: bool = False
) -> Steps[Reply | None]:
    """Takes in output meanwhile. None if the supervisor has gone without a word."""
    while True:
        ready = yield message_or(channel, capture.pipes if capture else ())
        if capture:
            capture.read(ready)
        if channel.fileno() not in ready:
            continue
        reply: Reply | None = channel.receive_value()[0]
        if reply is None or reply["type"] != "note":
            return reply
        (_warn_once if is_launch else warn)(reply["text"])


def error_for(reply: Reply) -> errors.LaunchError:
    return _ERRORS.get(reply["code"], errors.LaunchError)(reply["reason"])


def warn(text: str) -> None:
    logging.getLogger("agent_run").warning("%s", printable(text))


# What this host lacks would otherwise be said again at every launch.
_warn_once = functools.lru_cache(maxsize=64)(warn)


@contextlib.contextmanager
def killing_if_abandoned(channel: Channel, *, is_detached: bool = False) -> Iterator[None]:
    """On cancellation or any other exception, hang up, and give the supervisor a moment to confirm the kill.

    That wait blocks, since a cancelled task may not be able to await anything.
    """
    try:
        yield
    except BaseException:
        deadline = time.monotonic() + (0 if is_detached else _KILL_WAIT_SECONDS)
        with contextlib.suppress(OSError):
            channel.stop_sending()
            if isinstance(channel, WatchedChannel):
                channel.watchdog.look()
            while is_readable(channel.fileno(), deadline - time.monotonic()):
                reply = channel.receive_value()[0]
                if reply is None or reply["type"] in ("result", "refused"):
                    break
        raise


class Launched:
    """Dropping it ends the run, unless that is detached."""

    def __init__(self, worker: workers.Worker, capture: Capture, first: Reply) -> None:
        self.worker, self.address, self._capture = worker, first, capture
        worker.watch_with(watchdog_for_run(first))

    def follow(self) -> Steps[Result]:
        address, capture = self.address, self._capture
        run_id, reply = address["run_id"], address
        try:
            with killing_if_abandoned(self.worker.channel, is_detached=address["detached"]):
                if reply["type"] == "started":
                    reply = (yield from next_reply(self.worker.channel, capture)) or {}
            capture.read_what_is_there()
        finally:
            capture.close()
            _release(self.worker, reply)
        is_cut = False
        if address["detached"] or reply.get("type") != "result":
            reply = reply if reply.get("type") == "result" else read_ending(address["state"], run_id)
            is_cut = address["detached"] and _read_log(address["state"], run_id, capture)
        result = capture.result(reply, run_id)
        return dataclasses.replace(result, truncated=True) if is_cut else result


def launch(request: LaunchRequest, capture: Capture, input: Input | None) -> Steps[Launched]:
    """Returns once the command has started, or has turned out not to be executable."""
    reply: Reply | None = None
    with wire.closing([] if request.is_sandbox else [open_input(input)]) as streams:
        worker = _take_worker()
        if streams:
            capture.open_pipes(streams)
        worker.send(request, streams)
    try:
        with killing_if_abandoned(worker.channel):
            reply = yield from next_reply(worker.channel, is_launch=True)
        worker.reap_starter()
        if reply is None:
            raise errors.LaunchError("the launcher's worker died. With this Python, try: agent-run -- true")
        if reply["type"] == "refused":
            raise error_for(reply)
    except BaseException:
        capture.close()
        _release(worker, reply or {})
        raise
    return Launched(worker, capture, reply)


def _take_worker() -> workers.Worker:
    if not inside.is_inside():
        return workers.take()
    from agent_run._supervisor.client.delegating import DelegatedWorker

    return DelegatedWorker()


def _release(worker: workers.Worker, reply: Reply) -> None:
    if reply.get("is_reusable"):
        workers.give_back(worker, reply["worker"])
    else:
        worker.close()


def read_ending(root: str, run_id: str) -> Reply:
    """How a run ended, from history. For when its supervisor has gone, or is about to."""
    last = {"outcome": "lost", "code": "unknown", "reason": "its end is not in history", "exit_code": None}
    if not root:
        return {**(inside.read_ending(run_id) or last), "denials": [], "symptoms": []}
    with Store(root, warn) as store:
        wait_until(lambda: not store.runs[run_id].is_supervised(), time.monotonic() + 2)
        reap_orphans(store)
        with contextlib.suppress(errors.Error, ValueError):
            *_, last = store.history.for_reading().events(run=run_id, types=["ended"])
    return {**last, "denials": [], "symptoms": []}


def _read_log(root: str, run_id: str, capture: Capture) -> bool:
    """Returns whether the log's start may be gone."""
    path = Store(root).output_log(run_id)
    for chunk in output_log.read(path, lambda: False):
        capture.add(0, chunk)
    return os.path.exists(output_log.segments(path)[0])
