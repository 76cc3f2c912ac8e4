"""From a Policy to a supervised run: the checks that can refuse it, in order."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from agent_run.control.entries import description
from agent_run.control.record import Identity
from agent_run.control.state_directory import StateDirectory
from agent_run.control.switch import Switch
from agent_run.errors import Error, LaunchError, SwitchedOff, Unenforceable
from agent_run.history.events import Entry, closing_key, event, new_id, timestamp
from agent_run.history.journal import Journal
from agent_run.policy.policy import Policy
from agent_run.supervisor.frontend import Frontend
from agent_run.supervisor.supervisor import Launch, Supervisor
from agent_run.system import processes
from agent_run.system.site import open_site
from agent_run.system.spawning import Spawner
from agent_run.text import storable


@contextlib.contextmanager
def admitted(
    policy: Policy,
    caller: Mapping[str, str],
    state: StateDirectory,
    journal: Journal,
    spawner: Spawner,
    frontend: Frontend,
) -> Iterator[Supervisor]:
    """A registered supervisor that is ready to run. A refusal is logged, then raised."""
    identity = _identify(policy, frontend.is_sandbox)
    state.create()
    switch = Switch(state.switch)
    with contextlib.ExitStack() as stack:
        # Only a shortcut: the reading that counts comes after the run is registered.
        flip = switch.blocking(policy.agent, policy.tenant)
        try:
            if flip:
                raise SwitchedOff(flip.refusal())
            site = stack.enter_context(open_site(policy, spawner))
            try:
                switch.create()
            except OSError as error:
                raise state.unwritable(error) from None
            launch = Launch(replace(identity, isolation=site.isolation), policy, caller, site)
            supervisor = Supervisor(launch, state, journal, frontend)
        except LaunchError as error:
            _log_refusal(journal, identity, error, flip.toggle_id if flip else None)
            raise
        yield supervisor


def check_environment() -> None:
    if os.environ.get("AGENT_RUN_TOKEN"):
        raise Unenforceable("AGENT_RUN_TOKEN is set, but this version cannot enforce tokens. Unset it")


def _identify(policy: Policy, is_sandbox: bool) -> Identity:
    return Identity(
        id=new_id(),
        name=policy.name,
        agent=policy.agent,
        tenant=policy.tenant,
        command=tuple(map(storable, policy.command)),
        grants=tuple(storable(str(grant)) for grant in policy.grants),
        workspace=storable(policy.workspace),
        isolation=policy.isolation,
        detached=policy.detach,
        sandbox=is_sandbox,
        started=timestamp(),
        supervisor=processes.identify(os.getpid()),
    )


def _log_refusal(journal: Journal, identity: Identity, error: Error, toggle_id: str | None) -> None:
    fields = description(identity) | ({"toggle_id": toggle_id} if toggle_id else {})
    refusal = event("launch-refused", None, error.code, storable(str(error)), **fields)
    journal.append([Entry(closing_key(identity.id), refusal)])
