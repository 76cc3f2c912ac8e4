"""Turns for the callers that pause a sandbox to snapshot or restore it. It goes on when their turn ends."""

import os
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from agent_run._policy import git_layout, paths
from agent_run._policy.snapshot_scope import scope_of
from agent_run._sandbox.host.account import actor
from agent_run._sandbox.posix.wire import Channel
from agent_run._state.actions import pausing
from agent_run._supervisor.preparation import Prepared
from agent_run._supervisor.run_state import RunState


class Holds:
    """The caller does the work, so the supervisor stays free to act on a stop."""

    def __init__(self, run: RunState, prepared: Prepared) -> None:
        self._run, self._exit_watches = run, dict[Channel, int]()  # in the order of their turns
        scope = scope_of(run.policy, prepared.plan, prepared.facts, is_live=True)
        if any(mount.path == git_layout.WRITABLE_COPIES for mount in prepared.plan.mounts):
            copies = f"{run.status.scratch}/{paths.basename(git_layout.WRITABLE_COPIES)}"
            scope = replace(scope, roots=(*scope.roots, copies))
        self._reply = {"type": "turn", "scope": msgspec.to_builtins(scope)}

    def add(self, channel: Channel, exit_watch: int, on_caller_gone: Callable[[], None]) -> None:
        self._exit_watches[channel] = exit_watch
        self._run.reactor.watch(exit_watch, lambda _: on_caller_gone())
        if len(self._exit_watches) == 1:
            channel.send_value(self._reply)

    def remove(self, channel: Channel) -> None:
        """For any connection that has ended."""
        run, had_turn = self._run, next(iter(self._exit_watches), None) is channel
        if (exit_watch := self._exit_watches.pop(channel, None)) is not None:
            run.reactor.forget(exit_watch)
            os.close(exit_watch)
        if had_turn:
            run.refresh()  # tells the proxy of hosts that were allowed meanwhile, which unpause waits for
            pausing.unpause(run.store, run.registration.run, actor(), "snapshot")
            run.refresh()
            if following := next(iter(self._exit_watches), None):
                following.send_value(self._reply)
