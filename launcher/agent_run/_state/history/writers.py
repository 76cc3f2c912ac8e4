"""Whether a run could have written a file, going by the file's change time, which no program can set."""

import os

from agent_run._policy import paths
from agent_run._sandbox.host.files import entries
from agent_run._sandbox.host.git.repository import Repository
from agent_run._state.history.events import RunView, timestamp
from agent_run._state.history.history import History
from agent_run._text import storable
from agent_run.errors import Error

_CLOCK_TICK = 0.02  # the kernel stamps files from a coarser clock than ours
# A resumed run has a new start, so its events count too.
_LIVE_THEN = """SELECT body FROM runs WHERE coalesce(ended, '~') >= ?1
    AND (started <= ?1 OR EXISTS (SELECT 1 FROM events WHERE run = runs.id AND time <= ?2))"""
_AFTER_THE_LAST_GAP = """SELECT time FROM events AS later WHERE seq > 1
    AND NOT EXISTS (SELECT 1 FROM events WHERE seq = later.seq - 1) ORDER BY seq DESC LIMIT 1"""
_ENDS_IN_A_GAP = """SELECT 1 FROM sqlite_sequence WHERE name = 'events'
    AND seq > (SELECT coalesce(max(seq), 0) FROM events)"""


def written_by_a_run(history: History, path: str) -> bool | None:
    """None if history cannot tell, as when `gc` has deleted that part of it."""
    try:
        changed = os.lstat(path).st_ctime
        database = history.for_reading()
        rows = database.execute(_LIVE_THEN, timestamp(changed), timestamp(changed + _CLOCK_TICK))
        trees = [tree for (body,) in rows for tree in _writable(database.decode(body, RunView))]
        if paths.within_any(storable(path), trees):
            return True
        if not all(map(os.path.lexists, trees)):  # the file may have moved here with one of them
            return None
        forgotten_until = [time for (time,) in database.execute(_AFTER_THE_LAST_GAP)]
        set_aside = (
            entry for entry in entries(os.path.dirname(history.path)) if ".db.damaged-" in entry.name
        )
        forgotten_until += [timestamp(entry.stat().st_ctime) for entry in set_aside]
        if database.execute(_ENDS_IN_A_GAP) or any(time >= timestamp(changed) for time in forgotten_until):
            return None
    except (OSError, Error):
        return None
    return False


def _writable(run: RunView) -> list[str]:
    trees = [grant.removeprefix("write:") for grant in run.grants if grant.startswith("write:")]
    if "workspace_rw" in run.grants:
        trees.append(run.workspace)
    # A linked worktree or a submodule keeps its objects elsewhere, and a run writes there too.
    if paths.within_any(run.workspace, trees) and os.path.isfile(paths.join(run.workspace, ".git")):
        trees.append(Repository(run.workspace).common)
    return trees
