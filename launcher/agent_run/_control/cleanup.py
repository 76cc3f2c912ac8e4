"""`agent-ctl gc`: tidies the state directory. It deletes history only when given an age."""

from __future__ import annotations

import contextlib
import os
import time

from msgspec import Struct

from agent_run._sandbox.host.files import entries
from agent_run._state.actions.finishing import catch_up, reap_orphans
from agent_run._state.history import output_log
from agent_run._state.history.events import timestamp
from agent_run._state.history.history import History
from agent_run._state.live.run import LiveRun
from agent_run._state.store import Store

# Younger drafts may belong to a launch that is under way.
_DRAFT_SECONDS = 60


class CleanupReport(Struct, frozen=True):
    lost: list[str]
    forgotten: int
    stray_files: int
    damaged_history: str | None


def collect_garbage(state: Store, journal: History, older_than: float | None) -> CleanupReport:
    damaged = journal.set_aside_if_damaged()
    lost = reap_orphans(state, journal)
    catch_up(state, journal)
    database = journal.for_reading()
    forgotten = [] if older_than is None else database.forget_before(timestamp(time.time() - older_than))
    for run_id in forgotten:
        output_log.remove(state.output_log(run_id))
    return CleanupReport(lost, len(forgotten), _remove_strays(state), damaged)


def _remove_strays(state: Store) -> int:
    """What a process left behind by dying between two steps."""
    removed = 0
    for entry in (entry for path in (state.path, state.live, state.spool) for entry in entries(path)):
        run = LiveRun(state, entry.name.removesuffix(".wake"))
        is_stray = ".tmp" in entry.name or (entry.path == run.fifo and not run.exists())
        with contextlib.suppress(FileNotFoundError):
            if is_stray and time.time() - entry.stat().st_mtime > _DRAFT_SECONDS:
                os.unlink(entry.path)
                removed += 1
    return removed
