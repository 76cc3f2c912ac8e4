"""Taking and restoring a live sandbox's snapshots. It is paused meanwhile, so that nothing races them."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from agent_run._control.run_changes import listing
from agent_run._control.undoing import log_undone
from agent_run._policy.snapshots.model import Scope
from agent_run._state.actions import pausing
from agent_run._state.actions.recording import keep_within_cap
from agent_run._state.history.events import new_id
from agent_run._state.store import Store
from agent_run.errors import Error

IsUnwanted = Callable[[], bool]


def take(store: Store, run_id: str, actor: str, scope: Any, is_cancelled: IsUnwanted) -> str:
    """Returns the snapshot's label."""
    label = f"step-{new_id()}"
    with _paused(store, run_id, actor, is_cancelled) as is_unwanted:
        store.snapshots.take(run_id, label, msgspec.convert(scope, Scope), is_unwanted=is_unwanted)
    keep_within_cap(store)
    return label


def restore(store: Store, run_id: str, actor: str, label: str, is_cancelled: IsUnwanted) -> None:
    if (snapshot := store.snapshots.get(run_id, label)) is None:
        raise Error(f"the sandbox {run_id} has no such snapshot. Give one that its snapshot() returned")
    with _paused(store, run_id, actor, is_cancelled) as is_unwanted:
        done = store.snapshots.undo(snapshot, None, force=True, is_unwanted=is_unwanted)
    log_undone(store, run_id, run_id, done, actor, force=True)
    keep_within_cap(store)
    if done.refused:
        left = [f"{os.path.relpath(one.path, snapshot.scope.roots[0])} ({one.why})" for one in done.refused]
        raise Error(f"the rest was restored, but not {listing(left)}")


@contextlib.contextmanager
def _paused(store: Store, run_id: str, actor: str, is_cancelled: IsUnwanted) -> Iterator[IsUnwanted]:
    """Its supervisor lets it go on, even if this process dies."""
    run = store.runs[run_id]

    def is_unwanted() -> bool:
        record = run.read()
        return is_cancelled() or record is None or record.is_stopping or record.pause is None

    if (
        (record := run.read()) is None
        or record.is_stopping
        or not pausing.pause(store, run, actor, "snapshot")
    ):
        raise Error(f"the sandbox {run_id} could not be brought to rest. Try again")
    yield is_unwanted
