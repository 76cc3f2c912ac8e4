"""Stopping, killing and pausing the runs that an operator has selected."""

import contextlib

from agent_run._control import lookup, reports, switching
from agent_run._control.lookup import Selection
from agent_run._state.actions import pausing, stopping
from agent_run._state.actions.finishing import finish_ended_runs, wait_until_finished
from agent_run._state.history.events import event
from agent_run._state.live.record import Record
from agent_run._state.store import Store
from agent_run.errors import Error


def end(
    store: Store,
    selection: Selection,
    actor: str,
    reason: str | None,
    grace: float | None,
    countdown: stopping.Countdown | None,
) -> reports.StopReport:
    """With no countdown it is a kill."""
    cause = stopping.user_cause("clean" if countdown else "emergency", actor, reason)
    found = lookup.select(selection, store)
    with contextlib.suppress(Error):  # if it was deleted, the endings need a new one
        store.create()
    report = reports.StopReport(already_ended=found.ended, unmatched=found.unmatched)

    def halt(records: list[Record]) -> None:
        if countdown:
            stopping.stop_runs(store, records, cause, grace, countdown, report)
        else:
            stopping.kill_runs(store, records, cause, report)

    halt(found.live)
    if mended := {record.identity.id for record in stopping.end_unreadable(found.unreadable, report)}:
        halt([record for record in lookup.select(selection, store).live if record.identity.id in mended])
    report.problems += wait_until_finished(store, report.stopped)
    # Looked for only now, since a run may have exited, and left an outbox, just as the stop came.
    pending, count = lookup.ended_but_pending(selection, store), len(report.stopped)
    if ended := {view.id for view in (*found.ended, *pending)}:
        stopping.dismiss(store, ended, cause, report)
        report.problems += wait_until_finished(store, report.stopped[count:])
    for view in pending:
        fields = {"for_run": view.id, "actor": cause.actor, "mode": cause.mode, "grace": 0}
        store.log(event("stop-requested", None, cause.code, cause.reason, **fields))
        if view.outcome == "exited":
            with contextlib.suppress(Error, OSError):  # the mark alone keeps it from being sent
                store.ledger.withdraw_outbox(view.id, "a person stopped its run")
        elif view.detached and not view.sandbox:
            report.dismissed.append(view.id)
    switching.add_unknown_effects(store, report)
    return report


def pause(store: Store, selection: Selection, actor: str) -> reports.PauseReport:
    found = lookup.select(selection, store)
    report = reports.PauseReport(found.ended, bool(found.live), unmatched=found.unmatched)
    for record in found.live:
        run_id, label, tree = record.identity.id, record.identity.label, record.status.tree
        if record.is_stopping:
            report.failed.append(record)
            report.notes.append(f"{label} is being stopped, so it was not paused")
        elif not pausing.pause(store, store.runs[run_id], actor):
            report.failed.append(record)
            fix = f"To end it: agent-ctl kill {run_id}"
            report.notes.append(f"{label} has not wholly come to rest. {fix}")
        else:
            report.changed.append(record)
            if tree.init and not tree.cgroup_path:
                how = "it is held by SIGSTOP, which a hostile program can undo"
                report.notes.append(f"{label} has no cgroup, so {how}")
    return report


def unpause(store: Store, selection: Selection, actor: str) -> reports.PauseReport:
    finish_ended_runs(store)  # what has lost its supervisor must not be thawed
    found = lookup.select(selection, store)
    paused = [record for record in found.live if record.pause]
    report = reports.PauseReport(found.ended, bool(found.live), paused, unmatched=found.unmatched)
    for record in report.changed:
        pausing.unpause(store, store.runs[record.identity.id], actor)
    return report
