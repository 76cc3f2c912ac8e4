"""`agent-ctl allow` and `refuse`: adding hosts to a live run, and answering its questions."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from agent_run._control import lookup
from agent_run._policy import admin_policy, hosts, paths, widening
from agent_run._policy.grants import ASK, Grant
from agent_run._policy.lifecycle.state_machine import WAITING
from agent_run._policy.policy import Policy
from agent_run._sandbox import backends
from agent_run._sandbox.host import admin_file
from agent_run._sandbox.host.files import current_directory, trace
from agent_run._sandbox.host.on_stop_command import check_hook
from agent_run._sandbox.host.resolve import check_secrets, with_more_grants
from agent_run._sandbox.posix.polling import wait_until
from agent_run._sandbox.system import caller
from agent_run._sandbox.system.redirects import ports_in_use
from agent_run._state import revocations
from agent_run._state.history import stored_policy
from agent_run._state.history.events import RunView, event
from agent_run._state.history.stored_policy import StoredPolicy
from agent_run._state.live import amendments
from agent_run._state.live.amendments import Amendment
from agent_run._state.live.record import Record, view_of
from agent_run._state.live.run import LiveRun
from agent_run._state.store import Store
from agent_run._text import shell_word, storable
from agent_run.errors import Error, PolicyError, Revoked

_LOCK_SECONDS = 10.0
_CONFIRM_SECONDS = 5.0
_START_SECONDS = 10.0  # for a launch that has yet to store its policy


class AllowReport(Struct):
    run: str
    granted: list[str] = []
    already_held: list[str] = []
    confirmed: bool = True  # the next connection gets through, whichever way it takes
    notes: list[str] = []


class RefuseReport(Struct):
    run: str
    host: str
    was_waiting: bool
    notes: list[str] = []


def allow(store: Store, reference: str, texts: Sequence[str], actor: str) -> AllowReport:
    """All of the grants are added, or none."""
    asked = tuple(dict.fromkeys(grant for text in texts for grant in widening.parse_typed(text)))
    view = lookup.find(reference, store)
    stored = _stored_policy(store, view)
    with _in_turn(store, view.id) as record:
        policy = widening.widened(stored.policy, (record.identity if record else view).grants)
        wider = checked(store, view, policy, asked)
        new = tuple(grant for grant in wider.grants if not widening.is_held(policy.grants, grant))
        held = [storable(str(grant)) for grant in asked if grant not in new]
        report = AllowReport(view.id, list(map(str, new)), held)
        if obstacle := _obstacle(record, policy, new):
            raise PolicyError(f"{obstacle}. {_other_way(view, stored, wider, new, record is not None)}")
        if not new:
            return report
        assert record is not None
        logged = event("granted", view.id, "allow", f"allowed {', '.join(report.granted)}")
        _amend(store, record, Amendment(tuple(report.granted)), logged | {"grants": report.granted}, actor)
    _confirm(store, view.id, len(record.amendments) + 1, report)
    report.notes += _still_waiting(store, view.id, new)
    return report


def refuse(store: Store, reference: str, text: str, actor: str) -> RefuseReport:
    rule, run_id = widening.parse_host(text), lookup.find(reference, store).id
    with _in_turn(store, run_id) as record:
        if record is None:
            raise Error(f"run {run_id} has ended, so nothing of it waits. See: agent-ctl status")
        grants, questions = record.identity.grants, record.open_questions()
        is_waiting = any(widening.refuses(rule, one.host, one.port) for one in questions)
        held = widening.host_rules(grants)
        if not is_waiting and ("network" in grants or any(own.covers(rule) for own in held)):
            raise PolicyError(
                f"run {run_id} is granted {rule}, and a grant cannot be taken back. "
                f"To end the run: agent-ctl stop {run_id}"
            )
        report = RefuseReport(run_id, str(rule), is_waiting)
        kept = (own for own in held if widening.refuses(rule, own.pattern, own.port or 443))
        report.notes += [f"its grant network:{own} still holds" for own in kept]
        if ASK not in grants:
            report.notes.append(f"run {run_id} does not have {ASK}, so it is denied whatever is not granted")
        elif not is_waiting:
            report.notes.append(f"no connection was waiting for {rule}. Any that comes will be denied")
        if str(rule) not in record.refused and record.identity.amendments_version:
            logged = event("denied", run_id, "refused", f"refused {rule}", host=rule.pattern, port=rule.port)
            logged["grant"] = f"network:{rule}"
            _amend(store, record, Amendment(refused=(str(rule),)), logged, actor)
    return report


def checked(store: Store, view: RunView, policy: Policy, grants: Sequence[Grant]) -> Policy:
    """The policy with these grants too, if a launch would get them. Paths start from this directory."""
    if any(grant.kind == "secret" and grant not in policy.grants for grant in grants):
        _check_profile(store, view, policy)
    wider = with_more_grants(policy, grants, current_directory() if any(g.path for g in grants) else "/")
    added = tuple(grant for grant in wider.grants if grant not in policy.grants)
    _check_ceilings(store, view, policy, added)
    for port in set(wider.publish) & set(wider.forwarded):
        raise PolicyError(f"port {port} cannot be both published and the host's. Choose another")
    if not view.parent and any(grant.kind not in widening.LIVE_KINDS for grant in added):
        from agent_run._supervisor.preparation import preview
        from agent_run._supervisor.request import LaunchRequest

        # Only a Plan shows whether a path can be opened. Nobody should stop a run to find that out.
        preview(wider, LaunchRequest(cwd="/", environment=dict(os.environ), umask=caller.umask()), store)
        if wider.on_stop:
            check_hook(wider.on_stop, wider)
        if not stored_policy.missing_values(wider, os.environ):
            check_secrets(wider)
    return wider


def _check_profile(store: Store, view: RunView, policy: Policy) -> None:
    """It is read again to see where a further secret goes, which the agent must not have chosen."""
    events = store.history.for_reading().events(run=view.id)
    missing = [name for logged in events for name in logged.get("missing", ())]
    if "protected-paths" in (*backends.named(view.isolation).planner.lacks, *missing):
        for path in (
            path for path in policy.profile_files if paths.within_any(trace(path)[0], policy.writable)
        ):
            raise PolicyError(
                f"the run could have changed its profile {path}, which says where a secret is sent. "
                "Read it, and launch the run anew"
            )


def _check_ceilings(store: Store, view: RunView, policy: Policy, grants: tuple[Grant, ...]) -> None:
    """Nothing widens a run past the administrator's policy, its token, or what its parent holds now."""
    if ceiling := admin_file.read():
        admin_policy.check_grants(ceiling, policy.workspace, grants)
    if policy.token and (cause := revocations.standing(store, policy.token)):
        error = Revoked(f"run {view.id} cannot be widened, as {cause.reason}. Launch it anew with another")
        error.code = cause.code
        raise error
    of_token = policy.ceilings[: len(policy.ceilings) - len(policy.outer_agents)]
    if more := widening.beyond(of_token, policy.workspace, grants):
        raise PolicyError(
            f"the token of run {view.id} does not allow {more}. Mint one that does, and launch the run anew"
        )
    if view.parent:
        # Only hosts can have been added to the parent since it started this run.
        parent = store.runs[view.parent].read()
        held = policy.ceilings[-1].grants + widening.network_grants(parent.identity.grants if parent else ())
        if more := widening.beyond([replace(policy.ceilings[-1], grants=held)], policy.workspace, grants):
            fix = " ".join(["agent-ctl allow", view.parent, *(shell_word(str(grant)) for grant in grants)])
            raise PolicyError(f"a sub-agent cannot have {more}, as its parent does not. First: {fix}")


def _stored_policy(store: Store, view: RunView) -> StoredPolicy:
    if view.for_run:
        raise PolicyError(f"run {view.id} is a follow-up, which has the grants of run {view.for_run}")

    def stored() -> str | None:
        return store.history.for_reading().stored_policy(view.id)

    wait_until(lambda: stored() or not store.runs[view.id].exists(), time.monotonic() + _START_SECONDS, 0.05)
    if (text := stored()) is None:
        raise Error(f"the history has no policy for run {view.id}. If it is still starting, try again")
    return stored_policy.decode(text)


@contextlib.contextmanager
def _in_turn(store: Store, run_id: str) -> Iterator[Record | None]:
    """Yields the run's record, if it is live. No other operator amends it meanwhile."""
    with store.lock(f"\0amend {run_id}", _LOCK_SECONDS) as is_ours:
        if not is_ours:
            raise Error(f"another process is stuck while widening run {run_id}. Try again")
        record = store.runs[run_id].read()
        if record and record.identity.amendments_version > amendments.FORMAT_VERSION:
            raise Error(f"run {run_id} was launched by a newer agent-run. Upgrade this one")
        yield record


def _obstacle(record: Record | None, policy: Policy, grants: tuple[Grant, ...]) -> str | None:
    """Why these cannot be added to the run as it is."""
    if record is None or record.is_stopping:
        return "the run has ended" if record is None else "the run is being stopped"
    for grant in grants:
        if grant.kind not in widening.LIVE_KINDS:
            return f"{grant} cannot be added to a live run"
    if grants and not record.identity.amendments_version:
        # A sub-agent's stored policy can lack its secrets.
        if policy.has_proxy or any(one.startswith("secret:") for one in record.identity.grants):
            return "the run was launched by an older agent-run, and cannot be widened while it is live"
        return f"the run was launched with no host, no secret and no {ASK}, so it has no proxy to add one to"
    for port in replace(policy, grants=grants).forwarded:
        if sys.platform == "darwin":
            return "on macOS, a port of the host's cannot be added to a live run"
        if port in _ports_taken_inside(record):
            return f"port {port} is in use inside the run, so the host's cannot be shown there"
    return None


def _ports_taken_inside(record: Record) -> set[int]:
    """Only a network namespace shows them."""
    init, backend = record.status.tree.init, backends.named(record.identity.isolation)
    return ports_in_use(init.pid) if init and backend.has_own_root else set()


def _other_way(
    view: RunView, stored: StoredPolicy, wider: Policy, grants: tuple[Grant, ...], is_live: bool
) -> str:
    """What to do in place of `allow`. It ends with the commands, so that they are easy to copy."""
    if not stored.is_resumable:
        starter = "its parent" if view.parent else "its caller"
        kind, names = "sub-agent" if view.parent else "sandbox", [str(grant) for grant in grants]
        return f"A {kind} cannot be resumed, so {starter} must start another, with these grants too: {names}"
    flags = "".join(f" --grant {shell_word(str(grant))}" for grant in grants)
    stop = f"agent-ctl stop {view.id} && " * is_live
    sentences = []
    if not view.detached:
        sentences.append("A resumed run is in the background, with no input. To avoid that, launch it anew.")
    if unset := stored_policy.missing_values(wider, os.environ):
        sentences.append(f"Values are never stored, so first set {', '.join(unset)}.")
    what = "To start it again with that" if grants else "To start it again"
    return " ".join([*sentences, f"{what}: {stop}agent-ctl resume {view.id}{flags}"])


def _amend(store: Store, record: Record, amendment: Amendment, logged: dict[str, Any], actor: str) -> None:
    """It is logged first, since with the answer the run may end at once, and nothing is logged after that."""
    identity, run = record.identity, store.runs[record.identity.id]
    anew = f"agent-ctl stop {identity.id} && agent-ctl resume {identity.id}"
    try:
        with amendments.adding(run.amendments, amendment):
            store.log(logged | {"actor": storable(actor)}, identity.id, identity.life)
            if _has_ended(run):
                raise FileNotFoundError
    except amendments.Full:
        raise Error(
            f"run {identity.id} has no room for more hosts. To make room, and keep its hosts: {anew}"
        ) from None
    except FileNotFoundError:
        if _has_ended(run):
            raise Error(f"run {identity.id} has just ended. See: agent-ctl show {identity.id}") from None
        raise Error(f"someone has deleted {run.amendments}. The run gets a new one with: {anew}") from None
    except OSError as error:
        raise store.unwritable(error) from None
    run.wake()


def _has_ended(run: LiveRun) -> bool:
    return (record := run.read()) is None or record.status.lifecycle.phase == "ended"


def _confirm(store: Store, run_id: str, count: int, report: AllowReport) -> None:
    """Wait for the proxy's word that it listens for what was added. A later proxy starts with it."""
    run = store.runs[run_id]

    def is_settled() -> bool:
        record = run.read()
        if record is None or record.note.applied >= count:
            return True
        return bool(record.pause or record.is_stopping or record.status.lifecycle.phase in WAITING)

    if not wait_until(is_settled, time.monotonic() + _CONFIRM_SECONDS, 0.005):
        report.confirmed = False
        report.notes.append(
            f"the grant is recorded, but run {run_id} has not confirmed it within {_CONFIRM_SECONDS:g}s. "
            "Its supervisor may be stopped. Until it goes on, clients that ignore $HTTPS_PROXY may fail"
        )
    elif (record := run.read()) and record.note.applied >= count and record.note.problem:
        report.confirmed = False
        report.notes.append(f"the grant is recorded, but {record.note.problem}")
    elif record and view_of(record).state == "paused":
        is_suspended = record.pause and record.pause.code == "job-control"
        how = "fg, in its terminal" if is_suspended else f"agent-ctl unpause {run_id}"
        report.notes.append(f"run {run_id} is paused. To let it go on: {how}")


def _still_waiting(store: Store, run_id: str, added: tuple[Grant, ...]) -> list[str]:
    """For someone who has allowed the right host, but not the port that it was asked for."""
    record, named = store.runs[run_id].read(), {hosts.parse_rule(g.target).pattern for g in added if g.target}
    waiting = (one for one in (record.open_questions() if record else ()) if one.host in named)
    commands = dict.fromkeys(widening.answers(run_id, one.host, one.port)[0] for one in waiting)
    return [f"a connection to another port still waits. To allow it: {command}" for command in commands]
