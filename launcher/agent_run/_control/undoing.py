"""`agent-ctl undo`: puts back what an ended run changed, once nothing else is writing there."""

from collections.abc import Sequence

from msgspec import Struct

from agent_run._control import diffing, run_changes
from agent_run._control.diffing import Row
from agent_run._control.ended_run import in_turn
from agent_run._control.run_changes import Changes, Typed
from agent_run._policy import paths
from agent_run._policy.snapshots.model import Refusal, Undone
from agent_run._state.actions.recording import keep_within_cap
from agent_run._state.history.events import event
from agent_run._state.live.record import Identity
from agent_run._state.store import Store
from agent_run._text import plural, storable
from agent_run.errors import Error


class UndoReport(Struct):
    id: str
    found: Changes
    rows: list[Row]  # what the undo did, or would do
    refused: Sequence[Refusal]
    undo_id: str | None  # to undo this undo by. None if it changed nothing
    notes: list[str]

    def fields(self) -> dict[str, object]:
        refused = [{"path": storable(self.found.name(one.path)), "reason": one.why} for one in self.refused]
        fields = {"run": self.id, "undo": self.undo_id, "changes": [row.fields() for row in self.rows]}
        return {**fields, "refused": refused, "skipped": diffing.skipped_fields(self.found)}


def undo(store: Store, reference: str, typed: Typed, actor: str, *, force: bool, dry_run: bool) -> UndoReport:
    subject = run_changes.find(reference, store)
    run_id = subject.view.id
    _refuse_if_live(store, run_id)
    with in_turn(store, run_id):  # a resume or a follow-up waits for this
        _refuse_if_live(store, run_id)
        found = run_changes.changes_of(store, subject, typed)
        if not (force or dry_run):
            _refuse_other_writers(store, found)
        done = store.snapshots.undo(
            found.before,
            found.after,
            paths=found.chosen,
            changes=found.whole,
            ended_at=found.ended_at,
            force=force,
            dry_run=dry_run,
        )
    undo_id = run_changes.undo_id(run_id, done.number) if done.number and not dry_run else None
    if not dry_run:
        log_undone(store, run_id, subject.id, done, actor, force=force)
        keep_within_cap(store, run_id)
    found.add_skipped(done.skipped)
    notes = [*found.notes, *run_changes.skipped_notes(found)]
    return UndoReport(subject.id, found, diffing.rows_of(found, done.changes), done.refused, undo_id, notes)


def log_undone(store: Store, run_id: str, subject_id: str, done: Undone, actor: str, *, force: bool) -> None:
    restored, refused = len(done.changes), len(done.refused)
    reason = f"undid {plural(restored, 'change')} of {subject_id}, and refused {refused}"
    undo_id = run_changes.undo_id(run_id, done.number) if done.number else None
    fields = {"for_run": run_id, "undo": undo_id, "actor": actor, "forced": force}
    counts = {"restored": restored, "refused": refused}
    store.log(event("undone", None, "partly" if refused else "wholly", reason, **fields, **counts))


def _refuse_if_live(store: Store, run_id: str) -> None:
    if store.runs[run_id].exists():  # even if its record cannot be read
        raise Error(f"run {run_id} is live, so nothing was undone. End it first: agent-ctl stop {run_id}")
    for identity in (record.identity for record in store.runs.records()):
        if run_id in (*identity.ancestors, identity.for_run):
            kind = "follow-up" if identity.for_run else "sub-agent"
            fix = f"Wait for it, or end it: agent-ctl stop {identity.id}"
            raise Error(f"a {kind} of run {run_id} is live, so nothing was undone. {fix}")


def _refuse_other_writers(store: Store, found: Changes) -> None:
    """Its files would change under it, and it would count the undo among its own changes."""
    for identity in (record.identity for record in store.runs.records()):
        trees = _writable(identity)
        if trees and any(paths.within_any(storable(change.path), trees) for change in found.changes):
            raise Error(
                f"the live run {identity.label} can write the same files, so nothing was undone. "
                f"End it first, with `agent-ctl stop {identity.id}`, or add: --force"
            )


def _writable(identity: Identity) -> list[str]:
    granted = [grant.removeprefix("write:") for grant in identity.grants if grant.startswith("write:")]
    return [*granted, *[identity.workspace] * ("workspace_rw" in identity.grants)]
