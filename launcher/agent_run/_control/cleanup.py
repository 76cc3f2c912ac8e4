"""`agent-ctl gc`: tidies the state directory. It deletes history only when given an age."""

import contextlib
import os
import shutil
import time

from agent_run._control import effects, resuming
from agent_run._control.reports import CleanupReport
from agent_run._sandbox.host.files import entries
from agent_run._state import minted
from agent_run._state.actions.finishing import (
    finish_ended_runs,
    finish_unreadable,
    marks_directory,
    reap_orphans,
)
from agent_run._state.actions.recording import live_run_ids
from agent_run._state.history import output_log
from agent_run._state.history.events import HistoryUnavailable, timestamp
from agent_run._state.history.ledger import Ledger
from agent_run._state.protected.putting_back import finish_left_over
from agent_run._state.store import Store

# Younger drafts may belong to a launch that is under way.
_DRAFT_SECONDS = 60
RUNS_AT_A_TIME = 500


def collect_garbage(store: Store, older_than: float | None, *, force: bool) -> CleanupReport:
    store.create()
    damaged = store.history.set_aside_if_damaged(lambda: any(run.is_supervised() for run in store.runs.all()))
    report = CleanupReport(reap_orphans(store), damaged)
    finish_ended_runs(store)
    for view in store.history.for_reading().unended_runs():
        if not ((run := store.runs[view.id]).exists() or run.is_supervised()):
            finish_unreadable(store, run)
    finish_left_over(store)
    if older_than is not None:
        _forget(store, timestamp(time.time() - older_than), report, force)
        minted.forget_expired(store, time.time() - older_than)
    with contextlib.suppress(HistoryUnavailable):  # a full disk must not keep the rest from being tidied
        store.history.for_reading().add_missing_indexes()
    _tidy_snapshots(store, report, may_forget=older_than is not None)
    report.stray_files = _remove_strays(store)
    return report


def _forget(store: Store, before: str, report: CleanupReport, force: bool) -> None:
    """In short transactions with pauses between them, since live runs must get to write meanwhile."""
    database, last, kept = store.history.for_reading(), "", dict[str, str]()
    while True:
        began, forgotten = time.monotonic(), list[str]()
        with database.transaction():
            for view in (views := database.next_ended_runs(before, last, RUNS_AT_A_TIME)):
                is_open = effects.has_open_items(Ledger(database), view) or resuming.awaits_on(store, view)
                if is_open and not force:
                    kept[view.id] = view.started
                else:
                    forgotten.append(view.id)
            database.forget(forgotten)
        pause = (time.monotonic() - began) / 4
        for run_id in forgotten:
            output_log.remove(store.output_log(run_id))
        report.forgotten += len(forgotten)
        if len(views) < RUNS_AT_A_TIME:
            break
        last = views[-1].id
        time.sleep(pause)
    database.forget_other_events(before)
    report.kept = sorted(kept, key=kept.__getitem__)


def _tidy_snapshots(store: Store, report: CleanupReport, *, may_forget: bool) -> None:
    """A run's snapshots go when history forgets the run, or when the store is over its cap.

    Only with `may_forget`: a history that was set aside as damaged knows no run, but can be mended.
    """
    database = store.history.for_reading()

    def is_forgotten(run_id: str) -> bool:
        # In this order, since a run is in history before its record goes.
        return may_forget and not (store.runs[run_id].exists() or database.runs_with_prefix(run_id))

    forgotten = list(filter(is_forgotten, store.snapshots.owners()))
    trimmed = store.snapshots.trim(lambda: live_run_ids(store), drop=forgotten, thorough=True)
    report.snapshots_dropped, report.snapshot_bytes = len(trimmed.dropped), store.snapshots.size()
    for entry in entries(marks_directory(store)):
        if is_forgotten(entry.name):
            shutil.rmtree(entry.path, ignore_errors=True)


def _remove_strays(store: Store) -> int:
    """What a process left behind by dying between two steps."""
    removed = 0
    directories = (store.path, store.runs.directory, store.spool, store.baselines, store.standing)
    for entry in (entry for directory in directories for entry in entries(directory)):
        run = store.runs[os.path.splitext(entry.name)[0]]
        is_left = entry.path in (run.fifo, run.amendments) and not (run.exists() or run.is_supervised())
        is_stray = is_left or ".tmp" in entry.name
        with contextlib.suppress(FileNotFoundError):
            if is_stray and time.time() - entry.stat().st_mtime > _DRAFT_SECONDS:
                os.unlink(entry.path)
                removed += 1
    return removed
