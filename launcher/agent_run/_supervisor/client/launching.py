"""Having a worker launch a run, and following it to its end."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import time

import msgspec

from agent_run._sandbox.posix import wire
from agent_run._state.actions.finishing import reap_orphans
from agent_run._state.history import output_log
from agent_run._state.store import Store
from agent_run._supervisor.client import workers
from agent_run._supervisor.client.capture import Capture, Input, open_input
from agent_run._supervisor.client.replies import Reply, error_for, killing_if_abandoned, next_reply, warn
from agent_run._supervisor.client.result import Result
from agent_run._supervisor.client.waiting import Steps
from agent_run._supervisor.request import LaunchRequest
from agent_run.errors import Error, LaunchError


class Launched:
    """Dropping it ends the run, unless that is detached."""

    def __init__(self, worker: workers.Worker, capture: Capture, first: Reply) -> None:
        self.worker, self.address, self._capture = worker, first, capture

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
        worker = workers.take()
        if streams:
            capture.open_pipes(streams)
        worker.channel.send_value(msgspec.to_builtins(request), streams)
    try:
        with killing_if_abandoned(worker.channel):
            reply = yield from next_reply(worker.channel, is_launch=True)
        worker.reap_starter()
        if reply is None:
            raise LaunchError(
                "the launcher's worker died. Check that `agent-run -- true` works with this Python"
            )
        if reply["type"] == "refused":
            raise error_for(reply)
    except BaseException:
        capture.close()
        _release(worker, reply or {})
        raise
    return Launched(worker, capture, reply)


def _release(worker: workers.Worker, reply: Reply) -> None:
    if reply.get("is_reusable"):
        workers.give_back(worker)
    else:
        worker.close()


def read_ending(root: str, run_id: str) -> Reply:
    """How a run ended, from history. For when its supervisor has gone, or is about to."""
    last = {"outcome": "lost", "code": "unknown", "reason": "its end is not in history", "exit_code": None}
    with Store(root, warn) as store:
        run, deadline = store.runs[run_id], time.monotonic() + 2
        while run.is_supervised() and time.monotonic() < deadline:
            time.sleep(0.002)
        reap_orphans(store)
        with contextlib.suppress(Error, ValueError):
            *_, last = store.history.for_reading().events(run=run_id, types=["ended"])
    return {**last, "denials": [], "symptoms": []}


def _read_log(root: str, run_id: str, capture: Capture) -> bool:
    """Returns whether the log's start may be gone."""
    path = Store(root).output_log(run_id)
    for chunk in output_log.read(path, lambda: False):
        capture.add(0, chunk)
    return os.path.exists(output_log.segments(path)[0])
