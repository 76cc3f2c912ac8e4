"""The snapshot store, as the rest of the launcher sees it."""

import contextlib
import os
import time
from collections.abc import Callable, Collection, Iterator, Sequence

from msgspec.structs import replace

from agent_run._policy.snapshots.model import Change, Comparison, Entry, Scope, Undone, is_file
from agent_run._policy.snapshots.tree import compare
from agent_run._sandbox.host.files import trace
from agent_run._state.snapshots import jobs, listings, taking, undo_log
from agent_run._state.snapshots.contents import Contents
from agent_run._state.snapshots.failures import Damaged, Interruption, SnapshotError, TooNew, is_disk_full
from agent_run._state.snapshots.records import RECORD_BYTES, VERSION, Records, Snapshot
from agent_run._state.snapshots.trimming import Trimmed, trim
from agent_run._text import printable
from agent_run.errors import describe

DEFAULT_CAP = 10 << 30
_NO_ROOM_TO_TAKE = "Make room, skip more with --snapshot-skip, or use --no-snapshot"
_NO_ROOM_TO_UNDO = "Nothing was changed. Make room, or use --force to go ahead without keeping a copy"


def _never() -> bool:
    return False


def _nanoseconds(seconds: float | None) -> int | None:
    return None if seconds is None else round(seconds * 1e9)


def _add(
    job: jobs.Job, owner: str, label: str, scope: Scope, tops: dict[str, bytes], ended_at: float | None
) -> Snapshot:
    hex_tops = {root: ref.hex() for root, ref in tops.items()}
    snapshot = Snapshot(VERSION, owner, label, time.time(), scope, hex_tops, ended_at, job.entries_seen)
    job.contents.count(RECORD_BYTES)
    job.records.set_latest(snapshot := job.records.add(snapshot))
    return snapshot


class Snapshots:
    """A snapshot has an owner, such as a run, and a label. An owner's snapshots are dropped together."""

    def __init__(self, directory: str, state_root: str) -> None:
        self._directory, self._state_root = directory, state_root
        self._records, self._contents = Records(directory), Contents(directory)

    @contextlib.contextmanager
    def _job(self, if_full: str, is_unwanted: Callable[[], bool] = _never) -> Iterator[jobs.Job]:
        try:
            with jobs.job(self._directory, Interruption(is_unwanted)) as job:
                yield job
        except Damaged:
            self._records.forget_latest()
            raise
        except OSError as error:
            if is_disk_full(error):
                problem = f"the disk that holds {self._directory} has no room for a snapshot. {if_full}"
            else:
                problem = f"the snapshot failed: {describe(error)}. Mend that, and try again"
            raise SnapshotError(printable(problem)) from None

    def take(
        self, owner: str, label: str, scope: Scope, *, is_unwanted: Callable[[], bool] = _never
    ) -> Snapshot:
        """Raises TooLarge, before it has copied anything, if the tree is past the limit."""
        skip = tuple(map(os.path.expanduser, scope.skip))
        scope = replace(scope, skip=skip, leave_out=(*scope.leave_out, trace(self._state_root)[0]))
        with self._job(_NO_ROOM_TO_TAKE, is_unwanted) as job:
            tops = taking.record(job, scope, None, is_wary=bool(self._records.labels(owner)))
            return _add(job, owner, label, scope, tops, None)

    def take_after(
        self,
        before: Snapshot,
        label: str,
        *,
        ended_at: float | None = None,
        is_unwanted: Callable[[], bool] = _never,
    ) -> Snapshot:
        """One to compare with `before`. Files past the limit are recorded without their contents.

        Whatever has changed since `ended_at` is not taken for the run's work.
        """
        if earlier := self.get(before.owner, label):
            return earlier
        with self._job("Make room", is_unwanted) as job:
            tops = taking.record(job, before.scope, job.tree_of(before), is_wary=True)
            return _add(job, before.owner, label, before.scope, tops, ended_at)

    def get(self, owner: str, label: str) -> Snapshot | None:
        return self._records.get(owner, label)

    def owners(self) -> list[str]:
        """Oldest first."""
        return self._records.owners()

    def compare(
        self,
        before: Snapshot,
        after: Snapshot | None,
        paths: Sequence[str] = (),
        *,
        ended_at: float | None = None,
    ) -> Comparison:
        """With no `after`, it compares with the tree as it is now."""
        with self._job("Make room") as job:
            old = job.tree_of(before)
            if after:
                return compare(old, job.tree_of(after), paths, _nanoseconds(after.ended_at))
            try:
                tops = taking.record(job, before.scope, old, is_wary=True)
            except OSError as error:
                if not is_disk_full(error):
                    raise
                tops = taking.look(job, before.scope, old, old, before.tops)
            return compare(old, listings.tree_of(tops, job.load), paths, _nanoseconds(ended_at))

    def read(self, entry: Entry, limit: int) -> bytes | None:
        """A file's contents or a link's target. None if that is over the limit, or is not in the store."""
        if entry.kind == "link":
            return entry.ref
        with contextlib.suppress(Damaged):
            if is_file(entry) and entry.ref and entry.size <= limit:
                return self._contents.read(entry.ref)
        return None

    def undo(
        self,
        before: Snapshot,
        after: Snapshot | None,
        *,
        paths: Sequence[str] = (),
        force: bool = False,
        dry_run: bool = False,
        ended_at: float | None = None,
        changes: Sequence[Change] | None = None,
        cap: int = DEFAULT_CAP,
        is_unwanted: Callable[[], bool] = _never,
    ) -> Undone:
        """Puts back what changed between the two. With no `after`, that is all that differs now.

        `changes` stands in for what the two differ by, for a run that had earlier lives too.
        """
        from agent_run._state.snapshots.undoing import Undo  # a launch has no use for it

        with self._job(_NO_ROOM_TO_UNDO, is_unwanted) as job:
            undo = Undo(job, before, after, _nanoseconds(after.ended_at if after else ended_at), changes)
            return undo.run(paths, force=force, dry_run=dry_run, cap=cap)

    def undos(self, owner: str) -> list[tuple[Snapshot, Snapshot]]:
        """The tree before and after each, oldest first. Give a pair to `undo` to take that undo back."""
        numbers = undo_log.numbers_of(self._records, owner)
        return [pair for number in numbers if (pair := undo_log.pair_of(self._records, owner, number))]

    def size(self) -> int:
        return self._contents.size()

    def trim(
        self,
        keep: Callable[[], Collection[str]],
        *,
        cap: int = DEFAULT_CAP,
        drop: Collection[str] = (),
        thorough: bool = False,
    ) -> Trimmed:
        """Drops the oldest owners until the store fits its cap, but not the newest, nor those of `keep`.

        Under the cap it sweeps only if it is to `drop` some owners, or to be `thorough`.
        """
        if not os.path.isdir(self._directory) or not (thorough or drop or self.size() > cap):
            return Trimmed()
        with contextlib.suppress(TooNew):  # we cannot tell which contents it needs
            return trim(self._directory, keep, cap, drop)
        return Trimmed()
