"""One undo: look at the tree, plan, keep what will be replaced, record all that, and only then restore.

The record is a pair of snapshots, of the tree as it is and as it will be. So an undo is undone like a run.
"""

import binascii
import contextlib
import functools
import os
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence

from msgspec.structs import replace

from agent_run._policy import paths
from agent_run._policy.snapshots.model import Change, Entry, Refusal, Undone, is_directory, is_file, same
from agent_run._policy.snapshots.tree import Children, Tree, compare
from agent_run._policy.snapshots.undo_plan import CHANGED_SINCE, Request, plan_undo
from agent_run._sandbox.host.git.git_index import Index
from agent_run._sandbox.host.git.git_scopes import Unreadable
from agent_run._state import slots
from agent_run._state.snapshots import listings, taking
from agent_run._state.snapshots.cursor import Cursor
from agent_run._state.snapshots.failures import Damaged, SnapshotError, is_disk_full
from agent_run._state.snapshots.jobs import Job
from agent_run._state.snapshots.records import Snapshot
from agent_run._state.snapshots.restoring import Restorer, Twins
from agent_run._state.snapshots.undo_log import UndoLog

_MAX_INDEX_BYTES = 256 << 20
_NO_ROOM = "there is no room to keep a copy of it"
_NOT_KEPT = "its earlier contents were not kept"
_DAMAGED = "its copy in the snapshot is damaged"


class Undo:
    def __init__(
        self,
        job: Job,
        before: Snapshot,
        after: Snapshot | None,
        ended_at: int | None,
        changes: Sequence[Change] | None,
    ) -> None:
        self._job, self._scope = job, before.scope
        self._roots = list(before.tops)
        for root in self._roots:
            if not slots.try_lock(job.lock, 5, byte=1 + binascii.crc32(os.fsencode(root)) // 2):
                raise SnapshotError("another undo is at work on the same files. Try again when it has ended")
        self._log = UndoLog(job.records, before)
        self._before = job.tree_of(before)
        if changes:
            self._before = self._before.edited({one.path: one.before for one in changes}, self._remember)
        ended = job.tree_of(after) if after else None
        tops = taking.look(job, before.scope, self._before, ended or self._before, (after or before).tops)
        self._now = listings.tree_of(tops, job.load)
        self._after = ended or self._now
        self._ran = compare(self._before, self._after, (), ended_at)
        if changes is not None:
            self._ran = replace(self._ran, changes=sorted(changes, key=lambda one: one.path))
        self._kept: dict[str, Entry] = {}
        self._half_done = [path for path in self._log.half_done() if self._is_as_an_undo_left_it(path)]

    def _is_as_an_undo_left_it(self, path: str) -> bool:
        """For a path that an undo was cut short at. A person may have been there since."""
        now, wanted, left = self._now.at(path), self._before.at(path), self._after.at(path)
        if now is None or is_directory(now) or (left and now.ref and now.ref == left.ref):
            return True
        if not (wanted and is_file(wanted) and is_file(now) and now.size <= wanted.size):
            return False
        job = self._job
        with (
            contextlib.suppress(OSError),
            Cursor(self._roots, job.notes) as cursor,
            cursor.reading(path) as (file, _),
        ):
            return not now.size or job.contents.starts_with(wanted.ref, file, now.size, job.interruption)
        return False

    def _remember(self, children: Children) -> bytes:
        return self._job.remember(listings.listing_of(children).encode())

    def run(self, only: Sequence[str], *, force: bool, dry_run: bool, cap: int) -> Undone:
        trees = self._before, self._after, self._now
        request = Request(*trees, self._ran, only, force, self._half_done, self._stages_the_same)
        plan = plan_undo(request, {})
        obstacles = dict(self._unusable(plan.changes))
        persons = self._persons_files(plan.changes) if force else set()
        for path, why in self._keep(plan.changes, persons, cap, dry_run):
            if path in persons:
                obstacles[path] = _not_without_a_copy(path, why)
            elif not force:
                obstacles[path] = Refusal(path, why, can_force=True)
        if obstacles:
            plan = plan_undo(request, obstacles)
        if dry_run:
            return plan
        if not plan.changes:
            self._log.finish()
            return plan
        try:
            number = self._record(plan.changes)
        except OSError as error:
            if not (force and is_disk_full(error)):
                raise
            obstacles |= {path: _not_without_a_copy(path, _NO_ROOM) for path in persons}
            plan, number = plan_undo(request, obstacles), None
        restorer = Restorer(self._job, self._scope.roots, self._twins(plan.changes), self._log.changing)
        failed = {refusal.path: refusal for refusal in restorer.run(plan.changes)}
        self._log.finish()
        done = [change for change in plan.changes if change.path not in failed]
        refused = sorted([*plan.refused, *failed.values()], key=lambda one: one.path)
        return Undone(done, refused, plan.skipped, number)

    def _unusable(self, steps: Sequence[Change]) -> Iterator[tuple[str, Refusal]]:
        """The files that cannot be put back, because the store does not have what they held."""
        for step in steps:
            if not (step.after and is_file(step.after)):
                continue
            if not step.after.ref:
                yield step.path, Refusal(step.path, _NOT_KEPT)
            elif not self._job.batch.has(step.after.ref):
                self._job.records.forget_latest()
                yield step.path, Refusal(step.path, _DAMAGED)

    def _persons_files(self, steps: Sequence[Change]) -> set[str]:
        """Those that the steps replace, and that are not known to be as the run left them."""
        left = {one.path: one.after for one in self._ran.changes if not one.uncertain}
        files = (step for step in steps if is_file(step.before) and step.path not in self._half_done)
        return {step.path for step in files if not same(left.get(step.path), step.before)}

    def _keep(
        self, steps: Sequence[Change], first: Container[str], cap: int, dry_run: bool
    ) -> Iterator[tuple[str, str]]:
        """Stores the files that the steps replace. Yields those that it cannot, each with the reason."""
        batch = self._job.batch
        files = [(step.path, step.before) for step in steps if step.before and is_file(step.before)]
        files = [(path, entry) for path, entry in files if not (entry.ref and batch.has(entry.ref))]
        room = min(cap, taking.room_in(self._job.store))
        fitting = []
        for path, entry in sorted(files, key=lambda pair: (pair[0] not in first, pair[1].cost)):
            if entry.cost > room:
                yield path, _NO_ROOM
                continue
            room -= entry.cost
            if not dry_run:
                fitting.append((path, entry))
        with Cursor(self._roots, self._job.notes) as cursor:
            for path, entry in sorted(fitting, key=lambda pair: pair[0]):
                if why := self._keep_file(cursor, path, entry):
                    yield path, why

    @functools.cached_property
    def _names_in_tree(self) -> Counter[int]:
        """How many each hard-linked file has, by inode."""
        entries = (entry for root in self._roots for _, entry in self._now.walk(root))
        return Counter(entry.inode for entry in entries if entry.links > 1 and is_file(entry))

    def _keep_file(self, cursor: Cursor, path: str, entry: Entry) -> str:
        own_links = self._names_in_tree[entry.inode] if entry.links > 1 else 1
        try:
            with cursor.reading(path, own_links) as (file, found):
                if (found.st_ino, found.st_size) != (entry.inode, entry.size):
                    return CHANGED_SINCE
                ref = self._job.batch.add_file(file, entry.size, is_likely_known=entry.links > 1)
        except OSError as error:
            if isinstance(error, PermissionError) and entry.links > own_links:
                return ""  # it lives on under its other name
            return _NO_ROOM if is_disk_full(error) else f"no copy of it can be kept: {error.strerror}"
        self._kept[path] = replace(entry, ref=ref)
        return ""

    def _record(self, steps: Sequence[Change]) -> int:
        replaced = self._now.edited(self._kept | self._replaced_earlier(), self._remember)
        result = self._now.edited({step.path: step.after for step in steps}, self._remember)
        tops = [listings.tops_of(tree, self._remember) for tree in (replaced, result)]
        for listing in self._job.unsaved.values():
            self._job.batch.add(listing)
        self._job.batch.commit()
        return self._log.begin(*tops)

    def _replaced_earlier(self) -> dict[str, Entry | None]:
        """An undo that was cut short and its second run are one, so this takes over what that kept."""
        if not (pair := self._log.unfinished()):
            return {}
        replaced, result = map(self._job.tree_of, pair)
        done = {}
        for change in compare(replaced, result).changes:
            now = self._now.at(change.path)
            if change.path in self._half_done or same(change.after, now):
                done[change.path] = change.before
            elif is_file(change.before) and not same(change.before, now):
                self._log.start_another()  # one record cannot keep both what was there and what is
                return {}
        return done

    def _twins(self, steps: Sequence[Change]) -> Twins:
        """The other names of hard-linked files that are to come back, where those are as they were."""
        wanted = {
            step.after.stamp for step in steps if step.after and step.after.links > 1 and is_file(step.after)
        }
        twins: Twins = {}
        for root in self._roots if wanted else ():
            for path, entry in self._before.walk(root):
                now = self._now.at(path) if entry.stamp in wanted else None
                if now and same(entry, now) and now.links <= entry.links:
                    twins[entry.stamp] = path, now.inode
        return twins

    def _stages_the_same(self, path: str, tree: Tree) -> bool:
        def read_stored(name: str) -> bytes:
            entry = tree.at(paths.join(paths.parent(path), name))
            if not (entry and is_file(entry) and entry.size <= _MAX_INDEX_BYTES):
                raise Unreadable("it is missing")
            return self._job.contents.read(entry.ref)

        def read_now(name: str) -> bytes:
            beside = paths.join(paths.parent(path), name)
            with Cursor(self._roots, self._job.notes) as cursor, cursor.reading(beside) as (file, found):
                return os.pread(file, min(found.st_size, _MAX_INDEX_BYTES), 0)

        for id_bytes in (20, 32):
            with contextlib.suppress(OSError, Unreadable, Damaged):
                return _Staged(read_stored, id_bytes).summary() == _Staged(read_now, id_bytes).summary()
        return False


def _not_without_a_copy(path: str, why: str) -> Refusal:
    """Force can do without a copy of the run's files, but not of a person's."""
    return Refusal(path, f"{CHANGED_SINCE}, and {why}. Mend that or delete it, and undo again")


class _Staged(Index):
    """A git index, read from wherever we say."""

    def __init__(self, read: Callable[[str], bytes], id_bytes: int) -> None:
        super().__init__("", id_bytes, lambda count, path: None)
        self._read_file = read

    def _read(self, name: str) -> bytes:
        return self._read_file(name)

    def summary(self) -> dict[bytes, tuple[int, bytes, int]]:
        return {name: (one.mode, one.object_id, one.flags) for name, one in self.entries.items()}
