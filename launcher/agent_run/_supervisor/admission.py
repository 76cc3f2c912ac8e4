"""From a request to a registered run: the checks that can refuse it, in order. Each refusal is logged."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import replace

from agent_run._policy.environment import credentials, looks_like_a_credential
from agent_run._policy.options import Settings, merge, parse_options
from agent_run._policy.policy import Budget, Policy
from agent_run._sandbox import backends
from agent_run._sandbox.host import admin_file, installation
from agent_run._sandbox.host.resolve import check_secrets, resolve_policy
from agent_run._sandbox.system import processes
from agent_run._sandbox.system.spawning import Spawner
from agent_run._state.actions.entries import description, refusal
from agent_run._state.history import stored_policy
from agent_run._state.history.events import new_id, timestamp
from agent_run._state.live import amendments
from agent_run._state.live.record import Hook, Identity
from agent_run._state.store import Store
from agent_run._supervisor.request import LaunchRequest
from agent_run._supervisor.run_state import Launch, RunState
from agent_run._text import storable
from agent_run.errors import BudgetSpent, Error, LaunchError, PolicyError, Revoked, SwitchedOff, Unenforceable

if TYPE_CHECKING:
    from socket import socket

    from agent_run._sandbox.host.profiles import Loaded
    from agent_run._supervisor.subagent_policy import Parent

_SHORTEST_MASKED = 8


def resolve(
    request: LaunchRequest, store: Store, *, is_preview: bool = False
) -> tuple[Policy, Parent | None]:
    """The Policy that a request asks for. A preview needs no secret's value, and logs nothing."""
    settings, profile = ({}, None) if request.relaunch or request.parent else _parse(request)
    asked = merge(profile.settings, settings) if profile else settings
    try:
        policy, parent = _policy_of(request, settings, profile, store)
        if ceiling := admin_file.read():
            from agent_run._policy import admin_policy

            policy = admin_policy.applied(ceiling, policy, is_subagent=parent is not None)
        if not is_preview:
            check_secrets(policy)
    except LaunchError as error:
        if not is_preview:
            _log_early_refusal(store, request, asked, error)
        raise
    _forget_importing_from(tuple(policy.writable))
    return policy, parent


@functools.lru_cache(maxsize=1)  # what a worker has forgotten stays so
def _forget_importing_from(writable: tuple[str, ...]) -> None:
    installation.forget_importing_from(list(writable))


def _parse(request: LaunchRequest) -> tuple[Settings, Loaded | None]:
    settings = parse_options(request.options, as_flags=request.are_flags)
    if request.is_sandbox:  # its commands come one by one, each of them whole
        settings["entrypoint"] = ()
    profile = None
    if "profile" in settings:
        from agent_run._sandbox.host.profiles import load_profile

        profile = load_profile(settings.pop("profile"), request.cwd)
    if request.is_for_an_adapter and not (profile and "private_tmp" in profile.settings):
        settings.setdefault("private_tmp", True)
    return settings, profile


def _policy_of(
    request: LaunchRequest, settings: Settings, profile: Loaded | None, store: Store
) -> tuple[Policy, Parent | None]:
    command, cwd = request.command, request.cwd
    if request.relaunch:
        return request.relaunch.policy, None
    if request.parent:
        from agent_run._supervisor import subagent_policy

        parent = msgspec.convert(request.parent, subagent_policy.Parent)
        if request.inside:
            from agent_run._supervisor.inside_policy import policy_inside

            return policy_inside(parent, request), parent
        return subagent_policy.policy_beneath(parent, request.options, command, cwd), parent
    text, path = request.token or (request.environment.get("AGENT_RUN_TOKEN"), None)
    if text is None:
        return resolve_policy(settings, profile, command, cwd), None
    if not text.strip():
        raise PolicyError("the token is empty. Give one, or unset AGENT_RUN_TOKEN and leave out --token")
    from agent_run._state import tokens

    terms, held = tokens.verify(store, text)
    return replace(resolve_policy(settings, profile, command, cwd, terms), token=held, token_file=path), None


@contextlib.contextmanager
def admitted(
    request: LaunchRequest, policy: Policy, parent: Parent | None, store: Store, spawner: Spawner
) -> Iterator[RunState]:
    """Registers the run, if the switch, its token, the standing budgets and this host allow it."""
    identity = _identify(request, policy, parent)
    store.create()
    with contextlib.ExitStack() as stack:
        # Only a shortcut: the reading that counts comes after the run is registered.
        despite = request.relaunch.despite if request.relaunch else ()
        flip = store.switch.blocking(policy.agents, policy.tenant, despite)
        try:
            if flip:
                raise SwitchedOff(flip.refusal())
            _check_token(store, policy)
            _check_standing_budgets(store, policy)
            opening = backends.opened(policy, spawner, parent.tree if parent else None)
            backend, factory = stack.enter_context(opening)
            try:
                store.switch.create()
            except OSError as error:
                raise store.unwritable(error) from None
            home = None
            if policy.home:
                home = store.homes[policy.home]
                stack.enter_context(home.in_use(policy.home, policy.workspace))
            launch = Launch(
                request=request,
                policy=policy,
                identity=replace(identity, isolation=backend.planner.name),
                store=store,
                backend=backend,
                factory=factory,
                published=_published(policy, stack),
                home=home,
                parent=parent,
                stored_policy=None if policy.followup else _to_store(request, policy, parent, store),
            )
            run = RunState(launch)
        except LaunchError as error:
            if isinstance(error, Unenforceable) and (ceiling := admin_file.read()):
                error.args = (ceiling.explained(str(error)),)
            toggle = {"toggle_id": flip.toggle_id} if flip else {}
            store.log(refusal(error.code, str(error), **description(identity), **toggle))
            raise
        yield run


def _check_token(store: Store, policy: Policy) -> None:
    if policy.token:
        from agent_run._state import revocations

        if cause := revocations.standing(store, policy.token):
            error = Revoked(f"{cause.reason}. Ask for a new one")
            error.code = cause.code
            raise error


def _check_standing_budgets(store: Store, policy: Policy) -> None:
    """A follow-up may start, or a claim would stay held until the window frees."""
    if policy.followup or not (store.has_budgets() and store.budgets.covering(policy.agents, policy.tenant)):
        return
    from agent_run._state.actions.finishing import charge_orphans_calls

    charge_orphans_calls(store)
    if reason := store.budgets.why_blocked(policy.agents, policy.tenant):
        raise BudgetSpent(reason)


def _published(policy: Policy, stack: contextlib.ExitStack) -> dict[int, socket]:
    if not policy.publish or policy.has("network"):
        return {}
    from agent_run._supervisor.proxy.handle import publishing

    return stack.enter_context(publishing(policy.publish))


def _to_store(request: LaunchRequest, policy: Policy, parent: Parent | None, store: Store) -> str:
    """The policy as history keeps it, for resuming the run and for its follow-ups."""
    fields: dict[str, Any] = {"is_resumable": not (parent or request.is_sandbox)}
    if parent:
        from agent_run._supervisor.subagent_policy import for_followups

        policy, fields["ancestors"] = for_followups(policy, parent), parent.ancestors
    if values := credentials(policy, request.environment):
        fields["fingerprints"] = store.fingerprints(values)
    return stored_policy.encode(policy, request.environment, **fields)


def _identify(request: LaunchRequest, policy: Policy, parent: Parent | None) -> Identity:
    hook = Hook(policy.on_stop, tuple(map(storable, policy.writable)), tuple(policy.targets("secret")))
    identity = Identity(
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
        sandbox=request.is_sandbox,
        started=timestamp(),
        supervisor=processes.identify(os.getpid()),
        ancestors=parent.ancestors if parent else (),
        held_token=policy.token,
        hook=hook if policy.on_stop else None,
        budgets=_spelt(policy.budgets),
        obeys_standing_budgets=True,
        logged=policy.log and not policy.followup,
        amendments_version=amendments.FORMAT_VERSION if policy.has_proxy else 0,
    )
    if (relaunch := request.relaunch) is None:
        return identity
    if policy.followup:
        identity = replace(identity, for_run=relaunch.run_id, ancestors=relaunch.ancestors)
        return replace(identity, is_deferred=relaunch.is_deferred)
    return replace(identity, id=relaunch.run_id, life=new_id())


def _spelt(budgets: tuple[Budget, ...]) -> tuple[str, ...]:
    if not budgets:
        return ()
    from agent_run._policy.budgets import spell

    return tuple(map(spell, budgets))


def _log_early_refusal(store: Store, request: LaunchRequest, asked: Settings, error: Error) -> None:
    """For a launch that has no Policy yet. Nothing has checked its words for credentials, so mask those."""
    grants = asked.get("grants", ())
    named = {grant.target for grant in grants if grant.kind == "secret"}
    given = (*request.environment.items(), *((name, value or "") for name, value in asked.get("env", ())))
    secrets = [text.strip() for name, text in given if name in named or looks_like_a_credential(name, text)]

    def masked(text: str) -> str:
        for secret in secrets:
            text = text.replace(secret, "[secret]") if len(secret) >= _SHORTEST_MASKED else text
        return storable(text)

    fields = {name: asked.get(name) and masked(asked[name]) for name in ("name", "agent", "tenant")}
    fields |= {"command": [*map(masked, request.command)], "grants": [masked(str(one)) for one in grants]}
    with contextlib.suppress(Error):  # the refusal is what the caller must hear of
        store.create()
        store.log(refusal(error.code, masked(str(error)), **fields))
