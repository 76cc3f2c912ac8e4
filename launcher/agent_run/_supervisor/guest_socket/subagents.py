"""Starting sub-agents. Each is a run with a supervisor of its own, which relays its story here."""

from __future__ import annotations

import contextlib
import fcntl
import os
import stat
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import msgspec

from agent_run._policy.lifecycle.model import Cause, Log
from agent_run._policy.narrowing import Bound
from agent_run._sandbox.host.installation import python_arguments
from agent_run._sandbox.posix import wire
from agent_run._sandbox.system import caller
from agent_run._state.actions.finishing import settle
from agent_run._state.actions.stopping import kill_runs
from agent_run._state.live.record import Record
from agent_run._state.live.run import descendants, live_records
from agent_run._state.switch import Switch
from agent_run._supervisor.subagent_policy import Parent
from agent_run.errors import STOPPED_BY_OPERATOR, LaunchError, PolicyError, SwitchedOff

if TYPE_CHECKING:
    from agent_run._supervisor.supervisor import Supervisor

MAX_CHILDREN, MAX_IN_ALL, MAX_DEPTH = 16, 64, 4
_RECHECK_SECONDS = 0.02
_PARENT_ENDED = Cause(
    "user-killed", "parent-ended", "its parent ended", STOPPED_BY_OPERATOR, mode="emergency"
)
_RESULT_FIELDS = ("outcome", "code", "reason", "exit_code", "exit_status")


class SubAgents:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._channels: dict[wire.Channel, str | None] = {}  # with the run's id, once it has started
        self._has_logged_denial = False

    def start(
        self, request: dict[str, Any], streams: list[int], tell: Callable[[dict[str, Any]], None]
    ) -> Callable[[], None]:
        """Returns what to call if the asker hangs up, which kills the sub-agent."""
        supervisor = self._supervisor
        self._check_allowed()
        _check_streams(streams)
        channel, theirs = wire.channel_pair()
        quiet = [os.open(os.devnull, os.O_RDWR)]
        with wire.closing([theirs, *quiet, *caller.introduction()]) as (_, _, *ourselves):
            supervisor.launch.factory.start_orphan(
                python_arguments("agent_run._supervisor.worker.main", as_orphan=True), theirs
            )
            channel.send_value(os.getpid(), ourselves)
            context = {"environment": dict(supervisor.launch.caller), "umask": supervisor.frontend.umask()}
            parent = msgspec.to_builtins(self._parent())
            channel.send_value(
                request | context | {"is_sandbox": False, "parent": parent}, streams or quiet * 3
            )
        self._channels[channel] = None
        supervisor.reactor.watch(channel.fileno(), lambda _: self._relay(channel, tell))
        return lambda: self._abandon(channel)

    def _check_allowed(self) -> None:
        supervisor = self._supervisor
        identity = supervisor.identity
        if not supervisor.launch.policy.has("delegate"):
            reason = "this run may not start a sub-agent. Add: --grant delegate"
            if not self._has_logged_denial:
                self._has_logged_denial = True
                supervisor.record([Log("denied", "delegate", reason, {"grant": "delegate"})])
            raise PolicyError(reason)
        supervisor.refresh()
        if flip := Switch(supervisor.state.switch).blocking(identity.agents, identity.tenant):
            raise SwitchedOff(flip.refusal())
        if supervisor.status.lifecycle.cause:
            raise SwitchedOff("this run is being stopped, so it can start no sub-agent")
        root = (identity.id, *identity.ancestors)[-1]
        in_all = sum(root in record.identity.ancestors for record in live_records(supervisor.state))
        if (
            len(self._channels) >= MAX_CHILDREN
            or in_all >= MAX_IN_ALL
            or len(identity.ancestors) >= MAX_DEPTH
        ):
            raise LaunchError(
                f"a run has at most {MAX_CHILDREN} sub-agents at once, and {MAX_IN_ALL} with theirs, "
                f"{MAX_DEPTH} deep. Wait for one to end"
            )

    def _parent(self) -> Parent:
        supervisor, prepared = self._supervisor, self._supervisor.prepared
        assert prepared is not None
        ancestors = (supervisor.identity.id, *supervisor.identity.ancestors)
        bound = Bound(prepared.facts, prepared.plan.mounts, "the parent")
        limits, outer = prepared.policy.limits, supervisor.launch.parent
        limits = limits.or_else(outer.limits) if outer else limits
        return Parent(prepared.policy, bound, ancestors, supervisor.status.tree, supervisor.quotas, limits)

    def _relay(self, channel: wire.Channel, tell: Callable[[dict[str, Any]], None]) -> None:
        reply = channel.receive_value()[0] or {
            "type": "refused",
            "code": "lost",
            "reason": "its supervisor died",
        }
        if reply["type"] == "started":
            self._channels[channel] = reply["run_id"]
            tell({"ok": True, "run": reply["run_id"]})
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

    def _close(self, channel: wire.Channel) -> None:
        self._supervisor.reactor.forget(channel.fileno())
        del self._channels[channel]
        channel.close()

    def _below(self) -> list[Record]:
        return descendants(
            self._supervisor.state, [Record(self._supervisor.identity, self._supervisor.status)]
        )

    def end_all(self, cause: Cause | None, kill_at: float | None) -> None:
        """Before the parent's own kill, which would look like a crash to those beneath its cgroup.

        If the parent has gone early in a clean stop, they get the rest of its grace.
        """
        state = self._supervisor.state
        if not self._supervisor.launch.policy.has("delegate"):
            return
        for channel in self._channels:
            self._supervisor.reactor.forget(channel.fileno())
        while time.monotonic() < (kill_at or 0) and self._below():
            time.sleep(_RECHECK_SECONDS)
        # Those that have yet to register find their channel closed.
        while below := self._below():
            report = kill_runs(
                state, [record for record in below if not record.is_killed_and_gone()], cause or _PARENT_ENDED
            )
            for channel in list(self._channels):
                self._close(channel)
            settle(state, self._supervisor.journal, below)
            if not report.left:
                break
        for channel in list(self._channels):
            self._close(channel)


def _check_streams(streams: list[int]) -> None:
    """A sub-agent may reopen its streams. A mere handle on a path needs no right, and so must not count."""
    if len(streams) not in (0, 3):
        raise PolicyError("pass three descriptors with the request, or none")
    for stream in streams:
        flags = fcntl.fcntl(stream, fcntl.F_GETFL)
        is_a_handle = flags & getattr(os, "O_PATH", 0) or flags & os.O_ACCMODE == os.O_ACCMODE
        if is_a_handle or stat.S_ISDIR(os.fstat(stream).st_mode):
            raise PolicyError("a sub-agent's stream must be an open file, pipe or socket")
