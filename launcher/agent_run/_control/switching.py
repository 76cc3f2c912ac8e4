"""Blocking launches, by the switch or by revoking a token: record it, then scan, then kill, then log."""

import contextlib

from msgspec.structs import replace

from agent_run._control.reports import OffReport, RevokeReport, StopReport
from agent_run._policy.lifecycle.model import Drain
from agent_run._policy.lifecycle.state_machine import WAITING
from agent_run._state.actions.finishing import wait_until_finished
from agent_run._state.actions.stopping import end_unreadable, kill_runs
from agent_run._state.history.events import Entry, event
from agent_run._state.live.record import Record
from agent_run._state.store import Store
from agent_run._state.switch import Flip, Switch
from agent_run.errors import Error, describe

# Beyond this, `off` returns once the runs are gone. Whoever next looks at them waits for their endings.
_MOST_RUNS_TO_WAIT_FOR = 16


def enforce_off(store: Store, wanted: Flip, standing: Flip | None, problems: list[str]) -> OffReport:
    """For once the switch has been written, or has not, for these reasons. It kills in either case."""
    switch, report = store.switch, OffReport(flip=standing)
    flip = report.flip or wanted
    records = _covered(flip, store.runs.scan_thoroughly(listed_only=True)[0])
    is_crowd = len(records) > _MOST_RUNS_TO_WAIT_FOR
    with contextlib.ExitStack() as priority:
        if is_crowd and not _needs_supervisors(records):
            priority.enter_context(switch.taking_priority())
        apply(store, records, flip, report)
        # The slower search, for runs that have lost their files, comes once the others are dead.
        found, unreadable = store.runs.scan_thoroughly()
        done = {record.identity.id for record in (*records, *report.stopped)}
        late = [one for one in _covered(flip, found) if one.identity.id not in done]
        if any(run.is_supervised() for run in unreadable) or _needs_supervisors(late):
            priority.close()  # or they would wait for us, and we for them
        apply(store, late, flip, report)
        mended = end_unreadable(unreadable if flip.state == "off" else [], report)
        apply(store, [one for one in _covered(flip, mended) if one.identity.id not in done], flip, report)
        if problems:
            report.flip = _try_again(switch, wanted, problems)
        report.problems += problems
        report.is_new = report.flip is wanted
        if report.flip:
            try:
                switch.sync()
            except OSError as error:
                report.problems.append(f"the switch may not survive a power cut ({describe(error)})")
            store.history.append([wanted.entry()] if report.is_new else [])
        report.problems += wait_until_finished(store, report.stopped, wait=not is_crowd)
    add_unknown_effects(store, report)
    return report


def _needs_supervisors(records: list[Record]) -> bool:
    return any(record.status.tree.is_out_of_sight for record in records)


def turn_on(store: Store, wanted: Flip) -> bool:
    """False if the scope was on already."""
    switch = store.switch
    try:
        if switch.set(wanted) is None:
            return False
        switch.sync()
    except OSError as error:
        raise store.unwritable(error) from None
    store.history.append([wanted.entry()])
    return True


def _try_again(switch: Switch, wanted: Flip, problems: list[str]) -> Flip | None:
    """What stood in the way may have gone with the runs, and the switch would then read as on again."""
    with contextlib.suppress(OSError, Error):
        standing = switch.set(wanted)
        problems[0] += ", but it could be once the runs were gone"
        return standing
    scope = wanted.scope
    is_blocked = any(f.state == "off" and (f.scope == scope or f.scope.value is None) for f in switch.flips())
    outcome = "it counts as off, for every scope" if is_blocked else "NEW LAUNCHES ARE NOT BLOCKED"
    problems[0] += f", so {outcome}"
    return wanted if is_blocked else None


def _covered(flip: Flip, records: list[Record]) -> list[Record]:
    return [one for one in records if flip.scope.covers(one.identity.agents, one.identity.tenant)]


def apply(store: Store, records: list[Record], flip: Flip, report: OffReport) -> None:
    """A drain ends only runs in a queue or a backoff. Those that start later read the switch themselves."""
    if flip.state == "off":
        kill_runs(store, records, flip.cause(), report)
        return
    drain = Drain(flip.cause())
    for record in records:
        run = store.runs[record.identity.id]
        if record.status.lifecycle.phase in WAITING and run.is_supervised():
            try:
                run.write("drain", drain)
                report.stopped.append(replace(record, drain=drain))
            except OSError as error:
                report.problems.append(f"{run.id} could not be parked at once: {describe(error)}")
        run.wake()


def revoke(store: Store, token_id: str, actor: str, reason: str) -> RevokeReport:
    from agent_run._state import revocations

    report = RevokeReport(token=token_id)
    try:
        revocations.record(store, token_id)
        report.is_recorded = True
    except OSError as error:
        problem = f"the revocation could not be written ({describe(error)})"
        report.problems.append(f"{problem}, so THE TOKEN STILL LAUNCHES")
    records = store.runs.scan_thoroughly()[0]
    holders = [r for r in records if (held := r.identity.held_token) and token_id in held.lineage]
    cause = revocations.cause("revoked", f"the token {token_id} was revoked: {reason}", actor)
    kill_runs(store, holders, cause, report)
    if report.is_recorded:
        revocations.sync(store)
        logged = event("token-revoked", None, "revoked", cause.reason, actor=actor, token=token_id)
        store.history.append([Entry(f"revoked:{token_id}", logged)])
    report.problems += wait_until_finished(store, report.stopped)
    add_unknown_effects(store, report)
    return report


def add_unknown_effects(store: Store, report: StopReport) -> None:
    owners = (r.identity.id if r.status.has_ledger else r.identity.for_run for r in report.stopped)
    if with_ledger := set(filter(None, owners)):
        from agent_run._control import effects

        report.unknown_effects = effects.unknown(store, with_ledger, have_stopped=True)
