"""Sorts out the changes that are dated after a run's end, where there is evidence of whose they are."""

import contextlib
import os
from collections.abc import Sequence

from msgspec.structs import replace

from agent_run._policy import paths
from agent_run._policy.snapshots.git import repository_of
from agent_run._policy.snapshots.model import Change, is_file
from agent_run._sandbox.host.git import git_index
from agent_run._sandbox.system.birth_time import birth_time
from agent_run._state.actions.recording import Life

_MERGED_BACK = ("config", "config.worktree", "commondir")


def sort_out(changes: Sequence[Change], life: Life) -> tuple[list[Change], list[str]]:
    """Returns the changes that are or may be the run's, and the paths that someone else has made."""
    ended_at, kept, newer = life.marks.seen_ending_at(), list[Change](), list[str]()
    for change in changes:
        if not change.uncertain:
            kept.append(change)
        elif repository_of(change.path):  # a new file stays, to show that the repository was used
            is_harmless = _was_merged_back(change, life) or _stages_nothing_new(change, life)
            kept.append(replace(change, uncertain=not is_harmless))
        elif ended_at and _was_born_after(change, ended_at):
            newer.append(change.path)
        else:
            kept.append(change)
    return kept, newer


def _was_born_after(change: Change, when: float) -> bool:
    if change.before or not change.after:
        return False
    return (birth_time(change.path, change.after.inode) or 0) > when


def _was_merged_back(change: Change, life: Life) -> bool:
    """A stop can return before the run's git settings have been merged back."""
    with contextlib.suppress(OSError):
        is_a_setting = paths.basename(change.path) in _MERGED_BACK
        return is_a_setting and os.lstat(change.path).st_ctime <= (life.marks.get("finished") or 0)
    return False


def _stages_nothing_new(change: Change, life: Life) -> bool:
    """`git status` rewrites the index, and an editor or a prompt runs it the moment that a run ends."""
    if paths.basename(change.path) != "index" or not (change.after and is_file(change.after)):
        return False
    content = life.store.snapshots.read(change.after, git_index.MAX_INDEX_BYTES)
    return content is not None and git_index.equals_a_tree(content)
