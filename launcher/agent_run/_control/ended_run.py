"""An ended run, and launches from its stored policy."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping

import msgspec
from msgspec import Struct

from agent_run._control import lookup
from agent_run._policy.policy import Policy
from agent_run._sandbox.host.files import trace
from agent_run._sandbox.system import caller
from agent_run._state.history import stored_policy
from agent_run._state.history.events import RunView
from agent_run._state.history.history import History
from agent_run._state.history.ledger import Ledger
from agent_run._state.history.stored_policy import StoredPolicy
from agent_run._state.live.run import LiveRun, locked
from agent_run._state.store import Store
from agent_run._state.switch import Flip, Switch
from agent_run._supervisor.client.capture import Capture
from agent_run._supervisor.client.launching import Launched, launch
from agent_run._supervisor.client.waiting import block
from agent_run._supervisor.request import Relaunch
from agent_run.errors import Error, PolicyError

_LOCK_SECONDS = 70.0  # longer than a release may take
_KEPT_OUTPUT_BYTES = 1000


class EndedRun(Struct, frozen=True):
    state: Store
    journal: History
    view: RunView
    recipe: StoredPolicy
    given: Mapping[str, str]  # its variables, where their values are still known

    @property
    def ledger(self) -> Ledger:
        return Ledger(self.journal.for_reading())

    def blocking(self) -> Flip | None:
        return Switch(self.state.switch).blocking(self.recipe.policy.agents, self.recipe.policy.tenant)

    def launch(self, policy: Policy, relaunch: Relaunch) -> Launched:
        for path in (*policy.readable, *policy.granted("socket")):
            if trace(path)[0] != path or not os.path.exists(path):
                raise PolicyError(f"the run had {path}, which is gone, or is now a link. Put it back")
        environment = {**os.environ, "AGENT_RUN_HOME": self.state.root}
        request = {"command": [], "options": {}, "cwd": "/", "is_sandbox": False, "umask": caller.umask()}
        request |= {"environment": environment, "relaunch": msgspec.to_builtins(relaunch)}
        request["policy"] = msgspec.to_builtins(stored_policy.with_values(policy, os.environ, self.given))
        return block(launch(request, Capture(_KEPT_OUTPUT_BYTES, None), None))


@contextlib.contextmanager
def taken(
    state: Store, journal: History, run_id: str, given: Mapping[str, str] | None = None
) -> Iterator[EndedRun]:
    """Nobody else resumes it, or runs its commands, meanwhile."""
    with locked(state, f"\0aftermath {run_id}", _LOCK_SECONDS) as is_ours:
        if not is_ours:
            raise Error(f"another process is still dealing with run {run_id}. Try again")
        if LiveRun(state, run_id).exists() or not (view := lookup.find_ended(run_id, journal)).ended:
            raise Error(f"run {run_id} has not ended. To end it: agent-ctl stop {run_id}")
        if (stored := journal.for_reading().recipe(run_id)) is None:
            raise Error(f"no policy was kept for run {run_id}. Launch it anew")
        yield EndedRun(state, journal, view, stored_policy.decode(stored), given or {})
