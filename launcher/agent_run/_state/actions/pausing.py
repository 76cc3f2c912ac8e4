"""Freezing and thawing a run from outside."""

import contextlib
import os
import time
from collections.abc import Iterator

from agent_run._sandbox.posix.polling import wait_until
from agent_run._state import slots
from agent_run._state.history.events import event
from agent_run._state.live.record import PauseNote, Record
from agent_run._state.live.run import LiveRun
from agent_run._state.store import Store

FREEZE_TIMEOUT_SECONDS = 5.0
_LOCK_SECONDS = 3.0
_CATCH_UP_SECONDS = 2.0
_WHY = {
    "operator": "by an operator",
    "job-control": "along with its wrapper",
    "parent": "along with its parent",
    "caller": "by the run that started it",
    "snapshot": "for a snapshot or a restore",
}


@contextlib.contextmanager
def _in_turn(run: LiveRun) -> Iterator[None]:
    """Keeps the note and the freezer in agreement. It goes on without the lock if the holder is stuck."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(FileNotFoundError):
            slots.try_lock(stack.enter_context(slots.opened(run.path, os.O_WRONLY)), _LOCK_SECONDS)
        yield


def pause(store: Store, run: LiveRun, actor: str, code: str = "operator") -> bool:
    """False if some process has not come to rest in time. An operator's pause outranks job control's."""
    with _in_turn(run):
        before = run.read()
        is_news = before is not None and (before.pause is None or not _outlasts(before.pause.code, code))
        if is_news:
            run.write("pause", PauseNote(actor, code))
        record = run.read()  # after the note, so that an attempt that is just starting is held either way
        if record is None:
            return not run.exists()
        tree = record.status.tree
        tree.pause()
        run.wake()
        is_at_rest = tree.wait_until_paused(time.monotonic() + FREEZE_TIMEOUT_SECONDS)
        if is_news:
            _log(store, record, "paused", actor, code)
    if code != "parent":
        below = [store.runs[child.identity.id] for child in store.runs.descendants([record])]
        is_at_rest &= all([pause(store, child, actor, "parent") for child in below])  # noqa: C419
    return is_at_rest and not tree.is_out_of_sight


def _outlasts(earlier: str, later: str) -> bool:
    """A run that has paused its sub-agent decides when that goes on, but takes over nobody else's pause."""
    return earlier in (later, "operator") or later == "caller" or (earlier, later) == ("caller", "parent")


def unpause(store: Store, run: LiveRun, actor: str, code: str = "operator") -> None:
    with _in_turn(run):
        record = run.read()
        if record is None or record.pause is None or code not in (record.pause.code, "operator"):
            return
        # Logged first: once thawed the run may end at once, and nothing is logged after its end.
        _log(store, record, "unpaused", actor, code)
        if record.note.applied < len(record.amendments):
            _let_proxy_catch_up(run, record)
        record.status.tree.unpause()
        run.write("pause", None)
        run.wake()
    for child in store.runs.descendants([record]) if code != "parent" else ():
        unpause(store, below := store.runs[child.identity.id], actor, "parent")
        below.wake()


def _let_proxy_catch_up(run: LiveRun, record: Record) -> None:
    """It must listen for the hosts that were allowed during the pause before the agent connects to them."""

    def is_ready() -> bool:
        now = run.read()
        return now is None or now.status.tree.proxy is None or now.note.applied >= len(record.amendments)

    record.status.tree.unpause_proxy()
    wait_until(is_ready, time.monotonic() + _CATCH_UP_SECONDS)


def _log(store: Store, record: Record, kind: str, actor: str, code: str) -> None:
    run_id, life = record.identity.id, record.identity.life
    store.log(event(kind, run_id, code, f"{kind} {_WHY[code]}", actor=actor), run_id, life)
