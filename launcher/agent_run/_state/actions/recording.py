"""The two snapshots of each life of a run: one before its command starts, and one after it has ended."""

import contextlib
import os
from collections.abc import Callable

from agent_run._sandbox.host.files import entries
from agent_run._state import slots
from agent_run._state.actions.end_marks import EndMarks
from agent_run._state.actions.finishing import marks_directory, marks_path
from agent_run._state.snapshots.records import Snapshot
from agent_run._state.store import Store

_STANDBY_SECONDS = 5.0


class Life:
    """A launch or a resume, with all its restarts."""

    def __init__(self, store: Store, run_id: str, life: str) -> None:
        self.store, self.run_id = store, run_id
        self.marks = EndMarks(marks_path(store, run_id, life))
        self.before_label, self._after_label = f"before{life}", f"after{life}"

    def before(self) -> Snapshot | None:
        return self.store.snapshots.get(self.run_id, self.before_label)

    def after(self, before: Snapshot, is_unwanted: Callable[[], bool] = lambda: False) -> Snapshot:
        """For once it has ended. Anyone may take it, however late: what is newer than the end is doubted."""
        snapshots, ended_at = self.store.snapshots, self.ended_at(before)
        return snapshots.take_after(before, self._after_label, ended_at=ended_at, is_unwanted=is_unwanted)

    def ended_at(self, before: Snapshot) -> float:
        return self.marks.ended_at() or before.taken_at

    def wait_for_standby(self) -> None:
        """It holds a lock until it has marked and recorded the end."""
        with contextlib.suppress(OSError), slots.opened(self.marks.path, os.O_WRONLY) as file:
            slots.try_lock(file, _STANDBY_SECONDS)


def lives_of(store: Store, run_id: str) -> list[Life]:
    """Those that were to have a snapshot, though it may have been too large, or dropped. In no order."""
    names = (entry.name for entry in entries(marks_directory(store, run_id)))
    lives = {"", *(name.removeprefix("life") for name in names if name.isalnum())}
    found = (Life(store, run_id, life) for life in lives)
    return [life for life in found if os.path.exists(life.marks.path) or life.before()]


def live_run_ids(store: Store) -> list[str]:
    return [run.id for run in store.runs.all()]


def keep_within_cap(store: Store, *kept: str) -> None:
    """Drop the oldest snapshots, though never those of a live run, or of the runs named."""
    store.snapshots.trim(lambda: [*kept, *live_run_ids(store)])
