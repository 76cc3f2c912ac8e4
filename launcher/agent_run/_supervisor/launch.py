"""From a Policy to a supervised run: the checks that can refuse it, in order."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from agent_run._policy.policy import Policy
from agent_run._policy.settings import Settings
from agent_run._sandbox.host.resolve import check_secrets, resolve_policy
from agent_run._sandbox.system import processes
from agent_run._sandbox.system.factory import open_factory
from agent_run._sandbox.system.spawning import Spawner
from agent_run._state.actions.entries import description
from agent_run._state.history.events import Entry, closing_key, event, new_id, timestamp
from agent_run._state.history.history import History
from agent_run._state.live.record import Hook, Identity
from agent_run._state.store import Store
from agent_run._state.switch import Switch
from agent_run._supervisor.frontends.base import Frontend
from agent_run._supervisor.request import Relaunch
from agent_run._supervisor.supervisor import Launch, Supervisor
from agent_run._text import storable
from agent_run.errors import Error, LaunchError, PolicyError, Revoked, SwitchedOff

if TYPE_CHECKING:
    from socket import socket

    from agent_run._supervisor.subagent_policy import Parent


@contextlib.contextmanager
def admitted(
    policy: Policy,
    caller: Mapping[str, str],
    state: Store,
    journal: History,
    spawner: Spawner,
    frontend: Frontend,
    parent: Parent | None = None,
    relaunch: Relaunch | None = None,
) -> Iterator[Supervisor]:
    """A registered supervisor that is ready to run. A refusal is logged, then raised."""
    check_secrets(policy)
    identity = _identify(policy, frontend.is_sandbox, parent)
    if relaunch and policy.followup:
        identity = replace(identity, for_run=relaunch.run_id, ancestors=relaunch.ancestors)
    elif relaunch:
        identity = replace(identity, id=relaunch.run_id, life=new_id())
    state.create()
    switch = Switch(state.switch)
    with contextlib.ExitStack() as stack:
        # Only a shortcut: the reading that counts comes after the run is registered.
        flip = switch.blocking(policy.agents, policy.tenant, relaunch.despite if relaunch else ())
        try:
            if flip:
                raise SwitchedOff(flip.refusal())
            _check_token(state, policy)
            factory = stack.enter_context(open_factory(policy, spawner, parent.tree if parent else None))
            try:
                switch.create()
            except OSError as error:
                raise state.unwritable(error) from None
            identity = replace(identity, isolation=factory.isolation)
            launch = Launch(identity, policy, caller, factory, _published(policy, stack), parent, relaunch)
            supervisor = Supervisor(launch, state, journal, frontend)
        except LaunchError as error:
            _log_refusal(journal, identity, error, flip.toggle_id if flip else None)
            raise
        yield supervisor


def policy_for(
    flags: Settings,
    profile: str | None,
    token: tuple[str, str | None] | None,
    command: Sequence[str],
    cwd: str,
    state: Store,
) -> Policy:
    """`token` is the token itself, and the file that it came from."""
    text, path = token or (os.environ.get("AGENT_RUN_TOKEN"), None)
    if text is None:
        return resolve_policy(flags, profile, command, cwd)
    if not text.strip():
        raise PolicyError("the token is empty. Give one, or unset AGENT_RUN_TOKEN and leave out --token")
    from agent_run._state import tokens

    terms, held = tokens.verify(state, text)
    return replace(resolve_policy(flags, profile, command, cwd, terms), token=held, token_file=path)


def _check_token(state: Store, policy: Policy) -> None:
    if policy.token:
        from agent_run._state import revocations

        if cause := revocations.standing(state, policy.token):
            raise Revoked(f"{cause.reason}. Ask for a new one")


def _published(policy: Policy, stack: contextlib.ExitStack) -> dict[int, socket]:
    if not policy.publish or policy.has("network"):
        return {}
    from agent_run._supervisor.proxy.handle import publishing

    return stack.enter_context(publishing(policy.publish))


def _identify(policy: Policy, is_sandbox: bool, parent: Parent | None) -> Identity:
    hook = Hook(policy.on_stop, tuple(map(storable, policy.writable)), tuple(policy.targets("secret")))
    return Identity(
        id=new_id(),
        name=policy.name,
        agent=policy.agent,
        outer_agents=policy.outer_agents,
        tenant=policy.tenant,
        command=tuple(map(storable, policy.followup or policy.command)),
        grants=tuple(storable(str(grant)) for grant in policy.grants),
        workspace=storable(policy.workspace),
        isolation=policy.isolation,
        detached=policy.detach,
        sandbox=is_sandbox,
        started=timestamp(),
        supervisor=processes.identify(os.getpid()),
        ancestors=parent.ancestors if parent else (),
        held_token=policy.token,
        hook=hook if policy.on_stop else None,
    )


def _log_refusal(journal: History, identity: Identity, error: Error, toggle_id: str | None) -> None:
    fields = description(identity) | ({"toggle_id": toggle_id} if toggle_id else {})
    refusal = event("launch-refused", None, error.code, storable(str(error)), **fields)
    journal.append([Entry(closing_key(identity.id, identity.life), refusal)])
