"""What a run changed, or an undo did: finds the snapshots that `diff` and `undo` work from."""

import contextlib
import os
import re
from collections.abc import Sequence

from msgspec import Struct

from agent_run._control import late_changes, lookup
from agent_run._policy import paths
from agent_run._policy.diff.lives import joined
from agent_run._policy.snapshots.model import Change, Skipped
from agent_run._policy.snapshots.skips import LEFT_OUT
from agent_run._sandbox.host.files import trace
from agent_run._state.actions.recording import Life, lives_of
from agent_run._state.history import stored_policy
from agent_run._state.history.events import RunView
from agent_run._state.snapshots.failures import SnapshotError
from agent_run._state.snapshots.records import Snapshot
from agent_run._state.store import Store
from agent_run._text import plural, quoted
from agent_run.errors import Error, PolicyError

_OUTSIDE = "the repository lies outside the workspace, so its commits and index stay as they are"
_MOST_NAMED = 10


class Subject(Struct, frozen=True):
    """A run, or one of the undos of it."""

    view: RunView
    undo_number: int | None = None

    @property
    def id(self) -> str:
        return self.view.id if self.undo_number is None else undo_id(self.view.id, self.undo_number)


class Typed(Struct, frozen=True):
    """Paths as a person gave them, and the directory in which they did, if it still exists."""

    paths: Sequence[str]
    cwd: str | None


class Changes(Struct):
    workspace: str
    before: Snapshot  # with `after`, of its last life
    after: Snapshot | None  # None while it is live, or if there is no room to record its end
    changes: list[Change]
    skipped: list[Skipped]
    secrets: list[str]
    notes: list[str]
    chosen: Sequence[str] = ()  # the paths that were asked for
    whole: Sequence[Change] = ()  # with the changes to other paths
    ended_at: float | None = None
    is_live: bool = False

    def name(self, path: str) -> str:
        return os.path.relpath(path, self.workspace)

    def add_skipped(self, more: Sequence[Skipped]) -> None:
        """A guarded path is worth a word only if someone has changed it."""
        known = {one.path for one in self.skipped}
        self.skipped += [one for one in more if one.path not in known and (one.change or one.why != LEFT_OUT)]


def undo_id(run_id: str, number: int) -> str:
    return f"{run_id}.undo{number}"


def find(reference: str, store: Store) -> Subject:
    """`RUN.undoN` is an undo, unless RUN is not a whole id and some run has all that for its name."""
    if not (match := re.fullmatch(r"(.+)\.undo([0-9]{1,9})", reference)):
        return Subject(lookup.find(reference, store))
    if not re.fullmatch("[0-9a-f]{12}", match[1]):
        with contextlib.suppress(Error):
            return Subject(lookup.find(reference, store))
    return Subject(lookup.find(match[1], store), int(match[2]))


def changes_of(store: Store, subject: Subject, typed: Typed) -> Changes:
    lives = lives_of(store, subject.view.id)
    kept = [(before, life) for life in lives if (before := life.before())]
    # A sandbox has an undo for each `restore`, even with no snapshot of its start.
    if subject.undo_number is not None and (kept or store.snapshots.undos(subject.view.id)):
        found = _of_undo(store, subject.view, subject.undo_number)
    elif kept:
        found = _of_run(store, subject.view, sorted(kept, key=lambda pair: pair[0].taken_at))
        for why in sorted({_why_missing(life) for life in lives if not life.before()}):
            found.notes.append(f"a part of this resumed run is left out, since its snapshot {why}")
    else:
        raise _no_snapshot(store, subject.view, lives)
    found.secrets = [path for life in lives for path in life.marks.secrets()]
    found.whole = found.changes
    if typed.paths:
        found.chosen = [_meant(text, typed.cwd, found) for text in typed.paths]
        found.changes = [one for one in found.changes if paths.within_any(one.path, found.chosen)]
        found.skipped = [one for one in found.skipped if _overlaps(one.path, found.chosen)]
    return found


def _why_missing(life: Life) -> str:
    return (
        "was past the limit of --snapshot-max" if life.marks.was_too_large() else "was dropped to make room"
    )


def _no_snapshot(store: Store, view: RunView, lives: Sequence[Life]) -> Error:
    if lives:
        return Error(f"the snapshot of run {view.id} {_why_missing(lives[0])}, so its changes are not known")
    if owner := view.parent or view.for_run:
        kind = "a sub-agent" if view.parent else "a follow-up"
        return Error(f"run {view.id} is {kind}, and those have no snapshot. See: agent-ctl diff {owner}")
    if not view.ended:
        return Error(f"run {view.id} has no snapshot, or is still taking it. It takes one with: --snapshot")
    if not any(store.history.for_reading().events(run=view.id, types=["launched"])):
        return Error(f"run {view.id} ended before its command started, so it changed nothing")
    return Error(f"run {view.id} has no snapshot, so its changes are not known. Next time add: --snapshot")


def _of_run(store: Store, view: RunView, lives: list[tuple[Snapshot, Life]]) -> Changes:
    found = Changes(_workspace(store, view), lives[0][0], None, [], [], [], [])
    record = store.runs[view.id].read()
    live = Life(store, view.id, record.identity.life).before_label if record else None
    for before, life in lives:
        after, found.is_live = None, life.before_label == live
        if not found.is_live:
            life.wait_for_standby()
            with contextlib.suppress(SnapshotError):  # on a full disk, the tree as it is now has to do
                after = life.after(before)
        found.ended_at = None if found.is_live else life.ended_at(before)
        comparison = store.snapshots.compare(before, after, ended_at=found.ended_at)
        changes, newer = late_changes.sort_out(comparison.changes, life)
        if newer:
            found.notes.append(
                f"made after the run ended, so left out: {listing(sorted(map(found.name, newer)))}"
            )
        if found.after:
            changes, cut = joined(
                found.changes, store.snapshots.compare(found.after, before).changes, changes
            )
            if cut:
                names = listing([found.name(path) for path in cut])
                found.notes.append(f"changed before a resume, so taken from how it was then: {names}")
        found.before, found.after, found.changes = before, after, changes
        found.add_skipped(comparison.skipped)
        found.add_skipped([Skipped(path, _OUTSIDE) for path in life.marks.outside()])
    return found


def _of_undo(store: Store, view: RunView, number: int) -> Changes:
    undos = store.snapshots.undos(view.id)
    if not 1 <= number <= len(undos):
        fix = "See: agent-ctl events --type undone"
        raise Error(
            f"there is no {undo_id(view.id, number)}: the run has had {plural(len(undos), 'undo')}. {fix}"
        )
    before, after = undos[number - 1]
    comparison = store.snapshots.compare(before, after)
    return Changes(_workspace(store, view), before, after, list(comparison.changes), [], [], [])


def _workspace(store: Store, view: RunView) -> str:
    """The view has bytes that are not UTF-8 spelled out."""
    text = store.history.for_reading().stored_policy(view.id) if "\\" in view.workspace else None
    return stored_policy.decode(text).policy.workspace if text else view.workspace


def _meant(text: str, cwd: str | None, found: Changes) -> str:
    """A relative path starts from the current directory or, if it means nothing there, from the workspace."""
    if not text:
        raise PolicyError("a PATH is empty. Give a path, or leave it out")
    roots, starts = found.before.scope.roots, filter(None, (cwd, found.workspace))
    candidates = [_resolved(os.path.join(start, text), roots) for start in starts]
    recorded = [path for path in candidates if _overlaps(path, roots)]
    for path in recorded:
        if any(paths.within(change.path, path) for change in found.changes):
            return path
        if os.path.lexists(path) or any(paths.within(path, one.path) for one in found.skipped):
            found.notes.append(f"no change to {found.name(path)} is recorded")
            return path
    if not recorded:
        fix = f"Give a path in {listing(roots)}" if roots else "It could write nothing that is kept"
        raise PolicyError(f"{quoted(text)} is outside what the run could write. {fix}")
    raise PolicyError(f"{quoted(text)} matches no file and no change, so nothing was done. Check the path")


def _resolved(path: str, roots: Sequence[str]) -> str:
    """Links are followed only on the way to a tree. One inside it is the run's, and stands for itself."""
    real = "/"
    for name in path.split("/"):
        is_inside, real = paths.within_any(real, roots), os.path.normpath(os.path.join(real, name))
        real = real if is_inside or real in roots else trace(real)[0]
    return real


def _overlaps(path: str, others: Sequence[str]) -> bool:
    return any(paths.within(path, other) or paths.within(other, path) for other in others)


def skipped_notes(found: Changes) -> list[str]:
    """One sentence for each reason."""
    by_reason: dict[str, list[str]] = {}
    for one in sorted(found.skipped, key=lambda one: one.change is None):
        by_reason.setdefault(one.why, []).append(
            found.name(one.path) + (f" ({one.change})" if one.change else "")
        )
    return [f"skipped ({why}): {listing(names)}" for why, names in by_reason.items()]


def listing(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")
