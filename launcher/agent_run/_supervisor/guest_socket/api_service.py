"""Answers the Python API inside a run. Loaded when the run first uses it."""

import os

import msgspec

from agent_run._policy import git_layout
from agent_run._policy.environment import ALLOWED
from agent_run._state import slots
from agent_run._state.actions.stop_check import StopCheck, check_for_stop
from agent_run._supervisor.guest_socket import api_messages as messages
from agent_run._supervisor.guest_socket import relay
from agent_run._supervisor.guest_socket import requests as asked
from agent_run._supervisor.guest_socket.connections import Connection
from agent_run._supervisor.guest_socket.requests import Refusal
from agent_run._supervisor.guest_socket.subagents import Reply, SubAgent, SubAgents, Tell
from agent_run._supervisor.preparation import Prepared
from agent_run._supervisor.request import INSIDE_VERSION, FromInside, LaunchRequest
from agent_run._supervisor.run_state import RunState
from agent_run.errors import PolicyError, SandboxClosed, sandbox_ended


class ApiService:
    def __init__(self, run: RunState, prepared: Prepared, subagents: SubAgents) -> None:
        self._run, self._prepared, self._subagents = run, prepared, subagents

    def answer(self, request: asked.ForTheApi, connection: Connection) -> None:
        if isinstance(request, asked.Launch):
            self._launch(request, connection)
            return
        # Only its own sub-agents, so no request tells of any other run.
        if (child := self._subagents.find(request.run)) is None:
            raise SandboxClosed(
                f"this run has started no {request.run}, or it ended long ago. Open a new one"
            )
        if isinstance(request, asked.Relay):
            self._relay(child, messages.read(request.message, messages.Opening), connection)
        elif isinstance(request, asked.Check):
            found = msgspec.to_builtins(self._check(child))
            connection.tell(messages.answer({"type": "checked", "found": found}))
        elif isinstance(request, asked.Operate):
            self._operate(child, request, connection)
        else:
            _when_ended(child, connection, lambda ending: connection.tell(messages.answer(ending)))

    def _launch(self, request: asked.Launch, connection: Connection) -> None:
        if request.version != INSIDE_VERSION:
            raise PolicyError("another version of agent-run started this run. Use the same one inside it")
        launch: messages.Launch = messages.read(request.message, messages.Launch)
        streams = relay.take_streams(connection, 0 if launch.is_sandbox else 3)
        wanted = LaunchRequest(
            cwd=os.path.normpath(os.path.join(self._run.policy.cwd, launch.cwd)),
            environment={},
            umask=launch.umask,
            command=launch.command,
            options=launch.options,
            is_sandbox=launch.is_sandbox,
            is_for_an_adapter=launch.is_for_an_adapter,
            idle_timeout=launch.idle_timeout,
            inside=FromInside(launch.profile_files, self._not_inherited_anyway(launch.variables)),
        )

        def pass_on(reply: Reply) -> None:
            connection.tell(messages.answer(reply | {"is_reusable": False}))

        def on_caller_gone() -> None:
            if not (child.address and child.address["detached"]):
                child.abandon()

        child = self._subagents.start(wanted, streams, pass_on)
        connection.on_close = on_caller_gone
        connection.take_over(lambda _: child.abandon())

    def _not_inherited_anyway(self, variables: dict[str, str]) -> dict[str, str]:
        """A sub-agent starts from the allowlist of the first launch. It gets a wrapper for git of its own."""
        prepared, original = self._prepared, self._run.launch.request.environment
        for directory in git_layout.first_on_path(prepared.plan.mounts, prepared.facts):
            if "PATH" in variables:
                variables["PATH"] = ":".join(one for one in variables["PATH"].split(":") if one != directory)
        return {n: value for n, value in variables.items() if n not in ALLOWED or value != original.get(n)}

    def _relay(self, child: SubAgent, message: messages.Opening, connection: Connection) -> None:
        assert child.address is not None
        run_id = child.address["run_id"]

        def refuse(ending: Reply) -> None:
            error = sandbox_ended(run_id, ending["outcome"], ending["reason"])
            connection.tell(Refusal(error.code, str(error)).answer)

        if not child.is_sandbox:
            raise PolicyError(f"run {run_id} is not a sandbox. Give the run_id of a Sandbox(detach=True)")
        if child.ending or (channel := relay.connect(child.address["socket"])) is None:
            _when_ended(child, connection, refuse)
            return
        call = relay.Relay(self._run.reactor, connection, channel)
        connection.take_over(lambda text: call.follow(messages.read(text, messages.Following)))
        if isinstance(message, messages.Attach) and not child.address["detached"]:
            raise PolicyError(f"the sandbox {run_id} is its opener's alone. Open it with detach=True")
        call.open(message)

    def _check(self, child: SubAgent) -> StopCheck | None:
        """A stop of this run reaches its sub-agents' records a moment later."""
        assert child.address is not None
        if cause := self._run.lifecycle.cause:
            return StopCheck(cause, False)
        return check_for_stop(self._run.store, child.address["run_id"])

    def _operate(self, child: SubAgent, request: asked.Operate, connection: Connection) -> None:
        """Its own supervisor does the work, which can take a while."""
        reason = request.reason and slots.clip(request.reason)  # orders can pile up
        order = {"verb": request.verb, "grace": request.grace, "reason": reason}

        def tell(reply: Reply) -> None:
            connection.tell(messages.answer(reply))

        if child.ending:
            tell(child.ending)
        elif request.verb in ("stop", "kill"):
            if not child.order(order, lambda _: None):
                child.abandon()
            _when_ended(child, connection, tell)
        elif not child.order(order, tell):
            raise Refusal("busy", "its supervisor takes no more orders. Try again")


def _when_ended(child: SubAgent, connection: Connection, tell: Tell) -> None:
    if child.ending:
        tell(child.ending)
    else:
        child.waiting[connection] = tell
        connection.on_close = lambda: child.waiting.pop(connection, None)
