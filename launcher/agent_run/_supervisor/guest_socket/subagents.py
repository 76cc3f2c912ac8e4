"""Starting sub-agents. Each is a run with a supervisor of its own, which relays its story here."""

import contextlib
import fcntl
import os
import stat
import time
from collections.abc import Callable
from typing import Any

import msgspec

from agent_run._policy.lifecycle.model import Cause, Log
from agent_run._policy.narrowing import Bound
from agent_run._sandbox.host.installation import python_arguments
from agent_run._sandbox.posix import wire
from agent_run._sandbox.system import caller
from agent_run._state.actions.finishing import wait_until_finished
from agent_run._state.actions.stopping import KillReport, kill_runs
from agent_run._state.live.record import Record
from agent_run._supervisor.guest_socket.requests import Delegate
from agent_run._supervisor.preparation import Prepared
from agent_run._supervisor.request import LaunchRequest
from agent_run._supervisor.run_state import RunState
from agent_run._supervisor.subagent_policy import Parent
from agent_run.errors import STOPPED_BY_OPERATOR, LaunchError, PolicyError, SwitchedOff

MAX_CHILDREN, MAX_IN_ALL, MAX_DEPTH = 16, 64, 4
_RECHECK_SECONDS = 0.02
_PARENT_ENDED = Cause(
    "user-killed", "parent-ended", "its parent ended", STOPPED_BY_OPERATOR, mode="emergency"
)
_LOST = {"type": "refused", "code": "lost", "reason": "its supervisor died"}
_RESULT_FIELDS = ("outcome", "code", "reason", "exit_code", "exit_status")


class SubAgents:
    def __init__(self, run: RunState, prepared: Prepared) -> None:
        self._run, self._prepared = run, prepared
        self._channels: dict[wire.Channel, str | None] = {}  # with the run's id, once it has started
        self._has_logged_denial = False

    def start(
        self, asked: Delegate, cwd: str, streams: list[int], tell: Callable[[dict[str, Any]], None]
    ) -> Callable[[], None]:
        """Returns what to call if the asker hangs up, which kills the sub-agent."""
        run = self._run
        self._check_allowed()
        _check_streams(streams)
        own, parent = run.launch.request, msgspec.to_builtins(self._parent())
        here = LaunchRequest(cwd=cwd, environment=own.environment, umask=own.umask)
        request = msgspec.structs.replace(here, command=asked.command, options=asked.options, parent=parent)
        channel, theirs = wire.channel_pair()
        quiet = [os.open(os.devnull, os.O_RDWR)]
        with wire.closing([theirs, *quiet, *caller.introduction()]) as (_, _, *ourselves):
            arguments = python_arguments("agent_run._supervisor.worker.main", as_orphan=True)
            run.launch.factory.start_orphan(arguments, theirs)
            channel.send_value(os.getpid(), ourselves)
            channel.send_value(msgspec.to_builtins(request), streams or quiet * 3)
        self._channels[channel] = None
        run.reactor.watch(channel.fileno(), lambda _: self._relay(channel, tell))
        return lambda: self._abandon(channel)

    def _check_allowed(self) -> None:
        run = self._run
        identity = run.identity
        if not run.policy.has("delegate"):
            reason = "this run may not start a sub-agent. Add: --grant delegate"
            if not self._has_logged_denial:
                self._has_logged_denial = True
                run.log(Log("denied", "delegate", reason, {"grant": "delegate"}))
            raise PolicyError(reason)
        run.refresh()
        if flip := run.store.switch.blocking(identity.agents, identity.tenant):
            raise SwitchedOff(flip.refusal())
        if run.lifecycle.cause:
            raise SwitchedOff("this run is being stopped, so it can start no sub-agent")
        root = (identity.id, *identity.ancestors)[-1]
        in_all = sum(root in record.identity.ancestors for record in run.store.runs.records())
        is_too_deep = len(identity.ancestors) >= MAX_DEPTH
        if is_too_deep or len(self._channels) >= MAX_CHILDREN or in_all >= MAX_IN_ALL:
            raise LaunchError(
                f"a run has at most {MAX_CHILDREN} sub-agents at once, and {MAX_IN_ALL} with theirs, "
                f"{MAX_DEPTH} deep. Wait for one to end"
            )

    def _parent(self) -> Parent:
        run, prepared = self._run, self._prepared
        ancestors = (run.identity.id, *run.identity.ancestors)
        bound = Bound(prepared.facts, prepared.plan.mounts, "the parent")
        limits, outer = prepared.policy.limits, run.launch.parent
        limits = limits.or_else(outer.limits) if outer else limits
        isolation = prepared.plan.isolation
        return Parent(run.policy, isolation, bound, ancestors, run.status.tree, run.quotas, limits)

    def _relay(self, channel: wire.Channel, tell: Callable[[dict[str, Any]], None]) -> None:
        reply = channel.receive_value()[0] or _LOST
        if reply["type"] == "started":
            self._channels[channel] = reply["run_id"]
            tell({"ok": True, "run": reply["run_id"]})
        elif reply["type"] == "alert":
            self._run.alert(reply["text"])
        elif reply["type"] != "note":
            self._close(channel)
            if reply["type"] == "result":
                tell({"ok": True, "run": reply["run_id"], **{key: reply[key] for key in _RESULT_FIELDS}})
            else:
                tell({"ok": False, "code": reply["code"], "reason": reply["reason"]})

    def kill(self, run_id: str) -> None:
        for channel in (channel for channel, own in self._channels.items() if own == run_id):
            self._abandon(channel)

    def _abandon(self, channel: wire.Channel) -> None:
        """It counts against the limit until its supervisor has answered."""
        if channel in self._channels:
            with contextlib.suppress(OSError):
                channel.stop_sending()

    def _close(self, *channels: wire.Channel) -> None:
        for channel in channels:
            self._run.reactor.forget(channel.fileno())
            del self._channels[channel]
            channel.close()

    def _below(self) -> list[Record]:
        return self._run.store.runs.descendants([self._run.record])

    def end_all(self, cause: Cause | None, kill_at: float | None) -> None:
        """Before the parent's own kill, which would look like a crash to those beneath its cgroup.

        If the parent has gone early in a clean stop, they get the rest of its grace.
        """
        store = self._run.store
        if not self._run.policy.has("delegate"):
            return
        for channel in self._channels:
            self._run.reactor.forget(channel.fileno())
        while time.monotonic() < (kill_at or 0) and self._below():
            time.sleep(_RECHECK_SECONDS)
        # Those that have yet to register find their channel closed.
        while below := self._below():
            alive = [record for record in below if not record.is_killed_and_gone()]
            kill_runs(store, alive, cause or _PARENT_ENDED, report := KillReport())
            self._close(*self._channels)
            wait_until_finished(store, below)
            if not report.left:
                break
        self._close(*self._channels)


def _check_streams(streams: list[int]) -> None:
    """A sub-agent may reopen its streams. A mere handle on a path needs no right, and so must not count."""
    if len(streams) not in (0, 3):
        raise PolicyError("pass three descriptors with the request, or none")
    for stream in streams:
        flags = fcntl.fcntl(stream, fcntl.F_GETFL)
        is_a_handle = flags & getattr(os, "O_PATH", 0) or flags & os.O_ACCMODE == os.O_ACCMODE
        if is_a_handle or stat.S_ISDIR(os.fstat(stream).st_mode):
            raise PolicyError("a sub-agent's stream must be an open file, pipe or socket")
