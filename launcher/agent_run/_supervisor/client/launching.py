"""Having a worker launch a run, and following it to its end."""

from __future__ import annotations

import dataclasses
from typing import Any

from agent_run._api import control
from agent_run._api.arguments import Input, open_input
from agent_run._sandbox.posix import wire
from agent_run._supervisor.client import workers
from agent_run._supervisor.client.capture import Capture
from agent_run._supervisor.client.replies import Reply, error_for, killing_if_abandoned, next_reply
from agent_run._supervisor.client.result import Result
from agent_run._supervisor.client.waiting import Steps
from agent_run.errors import LaunchError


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
            reply = reply if reply.get("type") == "result" else control.ending(address["state"], run_id)
            is_cut = address["detached"] and control.read_log(address["state"], run_id, capture)
        result = capture.result(reply, run_id)
        return dataclasses.replace(result, truncated=True) if is_cut else result


def launch(request: dict[str, Any], capture: Capture, input: Input | None) -> Steps[Launched]:
    """Returns once the command has started, or has turned out not to be executable."""
    reply: Reply | None = None
    with wire.closing([] if request["is_sandbox"] else [open_input(input)]) as streams:
        worker = workers.take()
        if streams:
            capture.open_pipes(streams)
        worker.channel.send_value(request, streams)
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
