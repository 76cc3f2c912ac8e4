"""An ended run, and launches from its stored policy."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from agent_run._control import lookup
from agent_run._policy.policy import Policy
from agent_run._policy.widening import widened
from agent_run._sandbox.host.files import trace
from agent_run._sandbox.system import caller
from agent_run._state.history import stored_policy
from agent_run._state.history.events import RunView
from agent_run._state.history.stored_policy import StoredPolicy
from agent_run._state.store import Store
from agent_run._state.switch import Flip
from agent_run._supervisor.client.capture import Capture
from agent_run._supervisor.client.launching import Launched, launch
from agent_run._supervisor.client.waiting import block
from agent_run._supervisor.request import LaunchRequest, Relaunch
from agent_run.errors import Error, PolicyError

_LOCK_SECONDS = 70.0  # longer than a release may take
_KEPT_OUTPUT_BYTES = 1000

# Which credentials may have another value than at the launch. Whoever names one run may give its `--env`
# variables new values. `on` acts on many runs with one environment, so it could mix up whose is whose.
MayDiffer = Literal["none", "variables", "all"]


class EndedRun(Struct, frozen=True):
    store: Store
    view: RunView
    stored: StoredPolicy
    given: Mapping[str, str]  # its variables, where their values are still known
    may_differ: MayDiffer

    def blocking(self) -> Flip | None:
        return self.store.switch.blocking(self.stored.policy.agents, self.stored.policy.tenant)

    def changed_credentials(self) -> list[str]:
        """The variables whose values here are not those that it was launched with."""
        known, values = self.stored.fingerprints, {**os.environ, **self.given}
        values |= {name: os.environ.get(name, "") for name in self.stored.policy.targets("secret")}
        now = self.store.fingerprints({n: values[n] for n in known if n in values}) if known else {}
        return [name for name in now if now[name] != known[name]]

    def with_values(self, policy: Policy) -> Policy:
        """Fill in its variables from this process's. Refuses a credential that is not the one it had."""
        policy = stored_policy.with_values(policy, os.environ, self.given)
        checked = [*policy.targets("secret"), *(dict(policy.env) if self.may_differ == "none" else ())]
        if self.may_differ != "all" and (changed := [n for n in self.changed_credentials() if n in checked]):
            raise PolicyError(
                f"${', $'.join(changed)} is not the value that the run had, so it could be someone "
                "else's. Set the run's own or, if it was rotated, add: --allow-changed-secrets"
            )
        return policy

    def launch(self, relaunch: Relaunch) -> Launched:
        for path in (*relaunch.policy.readable, *relaunch.policy.granted("socket")):
            if trace(path)[0] != path or not os.path.exists(path):
                raise PolicyError(f"the run had {path}, which is gone, or is now a link. Put it back")
        request = LaunchRequest(
            cwd="/",
            environment={**os.environ, "AGENT_RUN_HOME": self.store.root},
            umask=caller.umask(),
            relaunch=replace(relaunch, policy=self.with_values(relaunch.policy)),
        )
        return block(launch(request, Capture(_KEPT_OUTPUT_BYTES, None), None))


@contextlib.contextmanager
def in_turn(store: Store, run_id: str) -> Iterator[None]:
    """Nobody else resumes it, undoes it, or runs its commands, meanwhile."""
    with store.lock(f"\0aftermath {run_id}", _LOCK_SECONDS) as is_ours:
        if not is_ours:
            raise Error(f"another process is still dealing with run {run_id}. Try again")
        yield


@contextlib.contextmanager
def locked(
    store: Store, run_id: str, given: Mapping[str, str] | None = None, *, may_differ: MayDiffer = "none"
) -> Iterator[EndedRun]:
    """The run as history has it, for as long as it is our turn."""
    with in_turn(store, run_id):
        if store.runs[run_id].exists() or not (view := lookup.find_ended(run_id, store)).ended:
            raise Error(f"run {run_id} has not ended. To end it: agent-ctl stop {run_id}")
        if (text := store.history.for_reading().stored_policy(run_id)) is None:
            raise Error(f"no policy was kept for run {run_id}. Launch it anew")
        stored, events = (
            stored_policy.decode(text),
            store.history.open().events(run=run_id, types=["granted"]),
        )
        allowed = (grant for one in events for grant in one["grants"])  # while it was live, so not stored
        stored = replace(stored, policy=widened(stored.policy, allowed))
        yield EndedRun(store, view, stored, given or {}, may_differ)
