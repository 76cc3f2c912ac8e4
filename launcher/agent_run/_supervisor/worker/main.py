"""A worker: the process that supervises runs for one Python caller, one after another, and stays warm."""

from __future__ import annotations

import contextlib
import gc
import os
import signal
from typing import TYPE_CHECKING, Any

import msgspec

from agent_run._policy.plan import Plan
from agent_run._policy.policy import Policy
from agent_run._policy.settings import parse_settings, parse_text
from agent_run._sandbox.host import installation
from agent_run._sandbox.posix import wire
from agent_run._sandbox.posix.polling import readable
from agent_run._sandbox.posix.starting import close_all_but, raise_file_limit
from agent_run._sandbox.system.caller import watch_caller
from agent_run._sandbox.system.spawning import Spawner
from agent_run._state.history.history import History
from agent_run._state.store import Store
from agent_run._supervisor.launch import admitted, policy_for
from agent_run._supervisor.request import Relaunch
from agent_run._supervisor.signals import WrapperSignals
from agent_run._supervisor.worker import replies
from agent_run._supervisor.worker.frontends import Caller, DetachedForCaller, RunForCaller
from agent_run._supervisor.worker.sandbox import SandboxFrontend, idle_timeout_of
from agent_run.errors import PolicyError, SwitchedOff

if TYPE_CHECKING:
    from agent_run._supervisor.subagent_policy import Parent


def main() -> None:
    """The caller's channel is standard input. The first message introduces the caller."""
    close_all_but()
    channel = wire.Channel(os.dup(0))
    os.dup2(1, 0)
    os.chdir("/")
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    spawner = Spawner(is_shared=True)
    # After the spawner has started, so that commands keep the caller's limit.
    raise_file_limit()
    gc.freeze()
    worker = _Worker(Caller(channel, watch_caller(*channel.receive_value())), spawner)
    while worker.serve_one():
        pass
    spawner.close()
    os._exit(0)


class _Worker:
    def __init__(self, caller: Caller, spawner: Spawner) -> None:
        self._caller, self._spawner = caller, spawner
        self._journal: History | None = None
        self._last: tuple[object, Plan] | None = None

    def serve_one(self) -> bool:
        """False when there will be no more runs."""
        channel = self._caller.channel
        if self._caller.exit_watch in readable([channel.fileno(), self._caller.exit_watch]):
            return False
        request, streams = channel.receive_value()
        if request is None:
            return False
        with wire.closing(streams):
            try:
                reply, is_reusable = self._serve(request, streams)
            except Exception as error:
                reply, is_reusable = replies.refusal(error), isinstance(error, PolicyError | SwitchedOff)
        channel.send_value(reply | {"is_reusable": is_reusable})
        return is_reusable

    def _serve(self, request: dict[str, Any], streams: list[int]) -> tuple[replies.Reply, bool]:
        if os.environ != request["environment"]:
            os.environ.clear()
            os.environ.update(request["environment"])
        state = Store()
        policy, parent = _policy_of(request, state)
        relaunch = msgspec.convert(request["relaunch"], Relaunch) if "relaunch" in request else None
        installation.forget_importing_from(policy.writable)
        frontend: RunForCaller
        if request["is_sandbox"]:
            idle_timeout = idle_timeout_of(request["idle_timeout"], policy)
            frontend = SandboxFrontend(self._caller, policy, request["umask"], idle_timeout)
        elif policy.detach:
            frontend = DetachedForCaller(self._caller, policy, request["umask"], streams, state)
        else:
            frontend = RunForCaller(self._caller, policy, request["umask"], streams)
        is_reusable = not (frontend.is_sandbox or policy.detach or parent)
        self._spawner.is_shared = is_reusable
        if self._journal is None or os.path.dirname(self._journal.path) != state.path:
            self._journal = History(state.path, frontend.say)
        self._journal.report_to(frontend.say)
        # Callers mostly launch with the same options again, and the Plan then mostly comes out the same.
        shape = (
            policy.workspace,
            policy.cwd,
            policy.grants,
            policy.hide,
            policy.limits,
            policy.command[0],
            policy.publish,
        )
        guess = self._last[1] if self._last and self._last[0] == shape else None
        signals = WrapperSignals()
        with contextlib.ExitStack() as stack:
            stack.callback(frontend.close)
            stack.callback(signals.release)
            caller = request["environment"]
            launch = admitted(policy, caller, state, self._journal, self._spawner, frontend, parent, relaunch)
            supervisor = stack.enter_context(launch)
            signals.connect(supervisor, frontend)
            cause = supervisor.run(guess)
            supervisor.see_debts_settled()
        plan = supervisor.prepared.plan if supervisor.prepared else None
        self._last = (shape, plan) if plan and plan.namespaces else None
        return frontend.reply(cause), is_reusable and cause.code not in _MAY_BE_OUR_FAULT


_MAY_BE_OUR_FAULT = ("wrapper-signal", "launcher-failed", "unenforceable", "caller-gone")


def _policy_of(request: dict[str, Any], state: Store) -> tuple[Policy, Parent | None]:
    options, command, cwd = dict(request["options"]), request["command"], request["cwd"]
    if "relaunch" in request:
        return msgspec.convert(request["policy"], Policy), None
    if "parent" in request:
        from agent_run._supervisor import subagent_policy

        parent = msgspec.convert(request["parent"], subagent_policy.Parent)
        return subagent_policy.policy_beneath(parent, options, command, cwd), parent
    profile = parse_text(options.pop("profile"), "profile") if "profile" in options else None
    policy = policy_for(parse_settings(options), profile, request.get("token"), command, cwd, state)
    if request["is_sandbox"] and policy.restart:
        raise PolicyError("a sandbox has no command to restart. Leave out restart, or use agent_run.start")
    return policy, None
