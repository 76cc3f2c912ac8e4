"""A worker: the process that supervises runs for one Python caller, one after another, and stays warm."""

import contextlib
import gc
import os
import signal
import stat
import time

import msgspec

from agent_run._policy.plan import Plan
from agent_run._policy.policy import Policy
from agent_run._sandbox.posix import wire
from agent_run._sandbox.posix.polling import readable
from agent_run._sandbox.posix.starting import close_all_but, raise_file_limit
from agent_run._sandbox.system import processes
from agent_run._sandbox.system.caller import watch_caller
from agent_run._sandbox.system.spawning import Spawner
from agent_run._state.store import Store
from agent_run._supervisor.admission import admitted, resolve
from agent_run._supervisor.request import LaunchRequest
from agent_run._supervisor.run_state import RunState
from agent_run._supervisor.signals import WrapperSignals
from agent_run._supervisor.supervisor import Supervisor
from agent_run._supervisor.worker import frontends
from agent_run._supervisor.worker.frontends import Caller, DetachedForCaller, Reply, RunForCaller
from agent_run._supervisor.worker.sandbox import SandboxFrontend, idle_timeout_of
from agent_run.errors import PolicyError, SwitchedOff

_SHAPES_THE_PLAN = ("workspace", "cwd", "grants", "hide", "limits", "publish", "home")
_SPARE_SECONDS = 2.0
_MAY_BE_OUR_FAULT = ("wrapper-signal", "launcher-failed", "unenforceable", "caller-gone")


def main() -> None:
    """The caller's channel is standard input. The first message introduces the caller."""
    close_all_but()
    channel = wire.Channel(os.dup(0))
    os.dup2(1, 0)
    os.chdir("/")
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    spawner = Spawner(is_shared=True)
    signal.signal(signal.SIGCHLD, lambda *_: spawner.continue_stopped())
    spawner.continue_stopped()
    # After the spawner has started, so that commands keep the caller's limit.
    raise_file_limit()
    gc.freeze()
    worker = _Worker(Caller(channel, watch_caller(*channel.receive_value())), spawner)
    while worker.serve_one():
        pass
    spawner.close()
    os._exit(0)


def _check_tty(request: LaunchRequest, policy: Policy, streams: list[int]) -> None:
    if request.is_sandbox:
        raise PolicyError("a sandbox has no terminal. To give a command one, use box.start(..., tty=True)")
    if not policy.detach:
        raise PolicyError("tty is for a run in the background. Add detach=True, or leave it out")
    if stat.S_ISREG(os.fstat(streams[0]).st_mode):
        raise PolicyError("a run with tty reads what is typed at its terminal. Leave out input, or tty")


class _Worker:
    def __init__(self, caller: Caller, spawner: Spawner) -> None:
        self._caller, self._spawner = caller, spawner
        self._process = msgspec.to_builtins(processes.identify(os.getpid()))
        self._store: Store | None = None
        self._last: tuple[object, Plan] | None = None
        self._environment = dict(os.environ)
        self._spare_expires = 0.0

    def serve_one(self) -> bool:
        """False when there will be no more runs."""
        channel = self._caller.channel
        awaited = [channel.fileno(), self._caller.exit_watch]
        if self._spawner.holds_spare and not readable(awaited, self._spare_expires - time.monotonic()):
            self._spawner.drop_spare()
        if self._caller.exit_watch in readable(awaited):
            return False
        request, streams = channel.receive_value()
        if request is None:
            return False
        with wire.closing(streams):
            try:
                reply, is_reusable = self._serve(msgspec.convert(request, LaunchRequest), streams)
            except Exception as error:
                reply, is_reusable = (
                    frontends.refusal_reply(error),
                    isinstance(error, PolicyError | SwitchedOff),
                )
        channel.send_value(
            reply | {"is_reusable": is_reusable} | ({"worker": self._process} if is_reusable else {})
        )
        return is_reusable

    def _serve(self, request: LaunchRequest, streams: list[int]) -> tuple[Reply, bool]:
        if self._environment != request.environment:
            os.environ.clear()
            os.environ.update(request.environment)
            self._environment = request.environment
        store = self._open_store()
        policy, parent = resolve(request, store)
        frontend = self._frontend(request, policy, streams, store)
        is_reusable = self._spawner.is_shared = not (request.is_sandbox or policy.detach or parent)
        store.history.report_to(frontend.say)
        # Callers mostly launch with the same options again, and the Plan then mostly comes out the same.
        shape = (policy.command[0], *(getattr(policy, name) for name in _SHAPES_THE_PLAN))
        guess = self._last[1] if self._last and self._last[0] == shape else None
        with contextlib.ExitStack() as stack:
            stack.callback(frontend.close)
            stack.callback((signals := WrapperSignals()).release)
            run = stack.enter_context(admitted(request, policy, parent, store, self._spawner))
            signals.connect(run, frontend)
            supervisor = Supervisor(run, frontend)
            self._expire_spare_during(run)
            if guess and is_reusable:  # a caller that has repeated a launch is likely to do so again
                supervisor.after_main_exit = lambda: self._make_spare(run)
            cause = supervisor.run(guess)
            if supervisor.may_wait_long:  # nothing would expire the spare meanwhile
                self._spawner.drop_spare()
            supervisor.wait_for_followups()
        prepared = frontend.prepared
        self._last = (shape, prepared.plan) if prepared and prepared.backend.has_own_root else None
        return frontend.reply(cause), is_reusable and cause.code not in _MAY_BE_OUR_FAULT

    def _make_spare(self, run: RunState) -> None:
        run.launch.factory.make_spare()
        self._spare_expires = time.monotonic() + _SPARE_SECONDS
        self._expire_spare_during(run)

    def _expire_spare_during(self, run: RunState) -> None:
        if self._spawner.holds_spare:
            run.reactor.call_at(self._spare_expires, self._spawner.drop_spare)

    def _open_store(self) -> Store:
        """The last run's, with its history still open, unless the caller has moved to another directory."""
        store = Store()
        if self._store is None or self._store.path != store.path:
            self._store = store
        self._store.runs.close()
        self._store.history.report_to(lambda text: None)
        return self._store

    def _frontend(
        self, request: LaunchRequest, policy: Policy, streams: list[int], store: Store
    ) -> RunForCaller:
        if policy.tty and not request.relaunch:
            _check_tty(request, policy, streams)
        if request.is_sandbox:
            if policy.log:
                raise PolicyError("each command of a sandbox gives its output to its caller. Leave out log")
            if policy.restart:
                raise PolicyError("a sandbox has no command to restart. Leave out restart, or use start()")
            return SandboxFrontend(self._caller, policy, idle_timeout_of(request.idle_timeout, policy))
        if policy.detach:
            return DetachedForCaller(self._caller, policy, streams, store)
        return RunForCaller(self._caller, policy, streams)
