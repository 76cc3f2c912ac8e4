"""Starting sub-agents. Each is a run with a supervisor of its own, which relays its story here."""

import contextlib
import fcntl
import itertools
import os
import stat
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec.structs import replace

from agent_run._policy.lifecycle.model import Cause, Log
from agent_run._policy.narrowing import Bound
from agent_run._sandbox.host.installation import python_arguments
from agent_run._sandbox.posix import wire
from agent_run._sandbox.system import caller
from agent_run._state.actions.finishing import wait_until_finished
from agent_run._state.actions.stopping import KillReport, kill_runs
from agent_run._state.live.record import Record
from agent_run._supervisor.guest_socket.connections import Connection
from agent_run._supervisor.guest_socket.requests import Delegate
from agent_run._supervisor.preparation import Prepared
from agent_run._supervisor.request import MAX_CHILDREN, MAX_DEPTH, MAX_IN_ALL, LaunchRequest
from agent_run._supervisor.run_state import RunState
from agent_run._supervisor.subagent_policy import Parent
from agent_run._text import shorten, storable
from agent_run.errors import STOPPED_BY_OPERATOR, LaunchError, PolicyError, SwitchedOff

Reply = dict[str, Any]
Tell = Callable[[Reply], None]

_MAX_REMEMBERED = 1000
_RECHECK_SECONDS = 0.02
_PARENT_ENDED = Cause(
    "user-killed", "parent-ended", "its parent ended", STOPPED_BY_OPERATOR, mode="emergency"
)
_LOST = {"type": "refused", "code": "lost", "reason": "its supervisor died"}
_LAST_REPLIES = ("result", "refused")
_ADDRESS_FIELDS = ("run_id", "socket", "detached")
_MAX_REASON_CHARACTERS = 1000
_RESULT_FIELDS = ("outcome", "code", "reason", "exit_code", "exit_status")


class SubAgent:
    """The parent's end of the channel to one sub-agent's supervisor."""

    def __init__(self, channel: wire.Channel, tell: Tell, *, is_sandbox: bool) -> None:
        self.channel, self.is_sandbox, self._tell = channel, is_sandbox, tell
        self.address: Reply | None = None  # once it has started
        self.ending: Reply | None = None
        self.waiting: dict[Connection, Tell] = {}  # for its ending
        self._orders: deque[Tell] = deque()  # that it has yet to carry out

    def abandon(self) -> None:
        """This kills it. It counts against the limit until its supervisor has answered."""
        with contextlib.suppress(OSError):
            self.channel.stop_sending()

    def order(self, order: Reply, when_done: Tell) -> bool:
        """False if its supervisor is not listening."""
        if is_sent := self.channel.send_value(order, wait=False):
            self._orders.append(when_done)
        return is_sent

    def on_reply(self, reply: Reply) -> None:
        if reply["type"] == "done":
            self._orders.popleft()(reply)
            return
        if "run_id" in reply:
            self.address = self.address or {key: reply[key] for key in _ADDRESS_FIELDS}
        self._tell(reply)
        if reply["type"] in _LAST_REPLIES:
            ending = {key: reply.get(key) for key in _RESULT_FIELDS}
            ending["reason"] = shorten(
                reply["reason"], _MAX_REASON_CHARACTERS
            )  # it may quote a whole request
            self.ending = ending | {"type": "ended", "outcome": reply.get("outcome", "lost")}
            for tell in (*self._orders, *self.waiting.values()):
                tell(self.ending)
            self._orders.clear()
            self.waiting.clear()
            self._tell = lambda _: None  # what is remembered holds no connection


class SubAgents:
    def __init__(self, run: RunState, prepared: Prepared) -> None:
        self._run, self._prepared = run, prepared
        self._live: list[SubAgent] = []
        self._ended: deque[SubAgent] = deque(maxlen=_MAX_REMEMBERED)
        self._has_logged_denial = False

    def delegate(self, asked: Delegate, connection: Connection) -> None:
        """For `guest.delegate`. If the asker hangs up, the sub-agent is killed."""

        def tell(reply: Reply) -> None:
            if reply["type"] == "started":
                connection.tell({"ok": True, "run": reply["run_id"]}, is_last=False)
            elif reply["type"] == "result":
                result = {key: reply[key] for key in _RESULT_FIELDS} | {"reason": storable(reply["reason"])}
                connection.tell({"ok": True, "run": reply["run_id"], **result})
            elif reply["type"] == "refused":
                connection.tell({"ok": False, "code": reply["code"], "reason": storable(reply["reason"])})

        cwd = os.path.normpath(os.path.join(self._run.policy.cwd, asked.cwd))
        here = LaunchRequest(cwd=cwd, environment={}, umask=self._run.launch.request.umask)
        request = replace(here, command=asked.command, options=asked.options)
        connection.on_close = self.start(request, connection.descriptors, tell).abandon

    def start(self, request: LaunchRequest, streams: list[int], tell: Tell) -> SubAgent:
        """The worker runs unconfined, so its environment is always that of this run's own launch."""
        run = self._run
        self._check_allowed()
        check_streams(streams)
        parent = msgspec.to_builtins(self._parent())
        request = replace(request, environment=run.launch.request.environment, parent=parent)
        message = msgspec.to_builtins(request)  # it can fail, and no worker may start that is not counted
        channel, theirs = wire.channel_pair()
        quiet = [os.open(os.devnull, os.O_RDWR)]
        with wire.closing([theirs, *quiet, *caller.introduction()]) as (_, _, *ourselves):
            arguments = python_arguments("agent_run._supervisor.worker.main", as_orphan=True)
            run.launch.factory.start_orphan(arguments, theirs)
            channel.send_value(os.getpid(), ourselves)
            channel.send_value(message, streams or quiet * 3)
        self._live.append(child := SubAgent(channel, tell, is_sandbox=request.is_sandbox))
        run.reactor.watch(channel.fileno(), lambda _: self._read_reply(child))
        return child

    def find(self, run_id: str) -> SubAgent | None:
        children = itertools.chain(self._live, self._ended)
        return next(
            (child for child in children if child.address and child.address["run_id"] == run_id), None
        )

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
        if is_too_deep or len(self._live) >= MAX_CHILDREN or in_all >= MAX_IN_ALL:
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

    def _read_reply(self, child: SubAgent) -> None:
        reply = child.channel.receive_value()[0] or _LOST
        if reply["type"] == "alert":
            self._run.alert(reply["text"])
            return
        if reply["type"] in _LAST_REPLIES:
            self._close(child)
        child.on_reply(reply)

    def _close(self, *children: SubAgent) -> None:
        for child in children:
            self._run.reactor.forget(child.channel.fileno())
            self._live.remove(child)
            self._ended.append(child)
            child.channel.close()

    def _below(self) -> list[Record]:
        return self._run.store.runs.descendants([self._run.record])

    def end_all(self, cause: Cause | None, kill_at: float | None) -> None:
        """Before the parent's own kill, which would look like a crash to those beneath its cgroup.

        If the parent has gone early in a clean stop, they get the rest of its grace.
        """
        store = self._run.store
        if not self._run.policy.has("delegate"):
            return
        for child in self._live:
            self._run.reactor.forget(child.channel.fileno())
        while time.monotonic() < (kill_at or 0) and self._below():
            time.sleep(_RECHECK_SECONDS)
        if cause is None:  # it may have died of a stop that has not woken us yet
            cause = next((stop.cause for stop in self._run.registration.read(self._run.record).stops), None)
        # Those that have yet to register find their channel closed.
        while below := self._below():
            alive = [record for record in below if not record.is_killed_and_gone()]
            kill_runs(store, alive, cause or _PARENT_ENDED, report := KillReport())
            self._close(*self._live)
            wait_until_finished(store, below)
            if not report.left:
                break
        self._close(*self._live)


def check_streams(streams: list[int]) -> None:
    """A sub-agent may reopen its streams. A mere handle on a path needs no right, and so must not count."""
    if len(streams) not in (0, 3):
        raise PolicyError("pass three descriptors with the request, or none")
    for stream in streams:
        flags = fcntl.fcntl(stream, fcntl.F_GETFL)
        is_a_handle = flags & getattr(os, "O_PATH", 0) or flags & os.O_ACCMODE == os.O_ACCMODE
        if is_a_handle or stat.S_ISDIR(os.fstat(stream).st_mode):
            raise PolicyError("a sub-agent's stream must be an open file, pipe or socket")
