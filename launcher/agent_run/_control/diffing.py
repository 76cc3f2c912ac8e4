"""`agent-ctl diff`: a run's changes as a person wants to read them."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from msgspec import Struct

from agent_run._control import run_changes
from agent_run._control.run_changes import Changes, Typed
from agent_run._policy import paths
from agent_run._policy.diff.patch import MAX_SHOWN_BYTES, Patch, Side, patch_for, remark
from agent_run._policy.secret_names import is_secret_name
from agent_run._policy.snapshots.git import repository_of
from agent_run._policy.snapshots.model import Change, Entry
from agent_run._state.store import Store
from agent_run._text import plural, storable


class Row(Struct, frozen=True):
    """A changed path, or all that changed in a repository's `.git`."""

    path: str  # from the workspace
    change: str
    kind: str
    changes: Sequence[Change]

    @property
    def is_uncertain(self) -> bool:
        return any(change.uncertain for change in self.changes)

    @property
    def tally(self) -> str:
        counts = Counter(change.change for change in self.changes)
        parts = [f"{counts[word]} {word}" for word in ("added", "modified", "deleted") if counts[word]]
        return f"{plural(len(self.changes), 'path')}: {', '.join(parts)}"

    def fields(self) -> dict[str, object]:
        return {"path": storable(self.path), "change": self.change, "kind": self.kind}


class DiffReport(Struct):
    id: str
    found: Changes
    rows: list[Row]
    notes: list[str]
    read: Callable[[Entry, int], bytes | None]

    def fields(self) -> dict[str, object]:
        changes = [row.fields() | {"uncertain": row.is_uncertain} for row in self.rows]
        found = self.found
        return {"run": self.id, "live": found.is_live, "changes": changes, "skipped": skipped_fields(found)}

    def patches(self, *, is_raw: bool) -> Iterator[tuple[Row, Patch]]:
        """Contents are read one file at a time."""
        of_secrets = (change.before for change in self.found.whole if self._is_secret(change.path))
        secret_contents = {entry.ref for entry in of_secrets if entry and entry.kind == "file" and entry.size}
        for row in self.rows:
            if row.kind == "repository":
                yield row, Patch(remark(f"{row.change} {row.path} ({row.tally})"), row.tally)
                continue
            (change,) = row.changes
            is_secret = self._is_secret(change.path) or bool(
                change.after and change.after.ref in secret_contents
            )
            old, new = self._side(change.before), self._side(change.after)
            yield row, patch_for(row.path, old, new, is_secret=is_secret, is_raw=is_raw)

    def _is_secret(self, path: str) -> bool:
        """A repository's own settings can hold a password."""
        name = paths.basename(path)
        is_git_config = name in ("config", "config.worktree") and repository_of(path) is not None
        return is_git_config or is_secret_name(name) or paths.within_any(path, self.found.secrets)

    def _side(self, entry: Entry | None) -> Side | None:
        if entry is None:
            return None
        return Side(entry, self.read(entry, MAX_SHOWN_BYTES) if entry.kind in ("file", "link") else None)


def diff(store: Store, reference: str, typed: Typed) -> DiffReport:
    subject = run_changes.find(reference, store)
    found = run_changes.changes_of(store, subject, typed)
    rows = rows_of(found, found.changes)
    notes = [*found.notes, *run_changes.skipped_notes(found)]
    if doubted := [row.path for row in rows if row.is_uncertain]:
        notes.append(
            f"changed after the run was last seen, so perhaps not by it: {run_changes.listing(doubted)}"
        )
    if found.is_live:
        notes.append(f"run {subject.id} is live, so these are its changes so far")
    return DiffReport(subject.id, found, rows, notes, store.snapshots.read)


def rows_of(found: Changes, changes: Sequence[Change]) -> list[Row]:
    """A folder that came or went with what is in it needs no row. Nor does a file in `.git`, unless named."""
    implied = {paths.parent(change.path) for change in changes}
    rows, repositories = list[Row](), dict[str, list[Change]]()
    for change in changes:
        entry, repository = change.after or change.before, repository_of(change.path)
        assert entry is not None
        is_named = any(paths.within(change.path, p) and repository_of(paths.parent(p)) for p in found.chosen)
        if repository and not is_named:
            repositories.setdefault(repository, []).append(change)
        elif change.change == "modified" or change.path not in implied:
            rows.append(Row(found.name(change.path), change.change, entry.kind, [change]))
    for path, inside in repositories.items():
        word = next((change.change for change in inside if change.path == path), "modified")
        rows.append(Row(found.name(path), word, "repository", inside))
    return rows


def skipped_fields(found: Changes) -> list[dict[str, object]]:
    return [
        {"path": storable(found.name(s.path)), "reason": s.why, "change": s.change} for s in found.skipped
    ]
