"""A git repository in the workspace: what the host would execute from it, and what a worktree needs."""

import functools
import os

from agent_run._policy import known_paths, paths
from agent_run._policy.facts import Worktree
from agent_run._sandbox.host import git_config, git_index
from agent_run._sandbox.host.files import entries, is_closed, read_text, trace

_CHANGED_BY_A_COMMIT = ("objects", "refs", "logs", "reftable")
_CONSULTED = ("HEAD", "config", "packed-refs", "shallow", "info", "hooks")


def _is_out_of_reach(path: str) -> bool:
    return any(map(is_closed, paths.ancestors(os.path.normpath(path))))


class Repository:
    def __init__(self, top: str) -> None:
        self.top = top
        self._dot_git = paths.join(top, ".git")
        self._is_pointer = not os.path.isdir(self._dot_git)
        self.directory = self._dot_git
        if self._is_pointer:
            target = read_text(self._dot_git).removeprefix("gitdir:").strip()
            self.directory = trace(os.path.join(top, target))[0] if target else self._dot_git

    def directories(self) -> list[str]:
        worktrees = f"{self.directory}/worktrees"
        return [self.directory, worktrees, *(entry.path for entry in entries(worktrees))]

    def executed_paths(self) -> list[str]:
        """Those that exist, of the paths that decide what git runs."""
        found = [self._dot_git] if self._is_pointer else []
        found += [f"{self.directory}/{name}" for name in known_paths.PROTECTED_IN_GIT]
        admins = self.directories()
        found += [f"{admin}/{name}" for admin in admins for name in known_paths.PROTECTED_IN_WORKTREE_ADMIN]
        common = os.path.join(self.directory, read_text(f"{self.directory}/commondir").strip())
        settings, included = git_config.read([f"{common}/config"], self.directory)
        hooks = f"{common}/hooks"
        if elsewhere := settings.get("core.hookspath"):
            hooks = os.path.join(self.top, os.path.expanduser(elsewhere))
            found.append(hooks)
        found += included + [entry.path for entry in entries(hooks) if entry.is_symlink()]
        kept = {path for path in (hooks, *included) if _is_out_of_reach(path)}
        return [path for path in dict.fromkeys(found) if path in kept or os.path.lexists(path)]

    def linked_worktree(self) -> Worktree | None:
        """An agent can write the pointer, so it counts only if the repository points back."""
        admin = self.directory
        common = paths.parent(paths.parent(admin))
        back_pointer = read_text(f"{admin}/gitdir").strip()
        if (
            not self._is_pointer
            or not back_pointer
            or paths.basename(paths.parent(admin)) != "worktrees"
            or trace(os.path.join(admin, back_pointer))[0] != self._dot_git
            or trace(os.path.join(admin, read_text(f"{admin}/commondir").strip()))[0] != common
            or paths.within(admin, self.top)
        ):
            return None
        present = {entry.name for entry in entries(common) if not entry.is_symlink()}
        if not present >= {"HEAD", "objects", "refs"}:
            return None
        changed, consulted = (
            tuple(f"{common}/{name}" for name in names if name in present)
            for names in (_CHANGED_BY_A_COMMIT, _CONSULTED)
        )
        return Worktree(common, (*changed, admin), consulted)

    @functools.cached_property
    def _tracked(self) -> dict[bytes, bytes]:
        return git_index.tracked_files(self.directory)

    def has_committed(self, path: str) -> bool:
        """Whether git holds this very content, so that hiding the file would hide nothing."""
        object_id = self._tracked.get(os.fsencode(paths.relative(path, self.top)))
        return object_id is not None and git_index.holds_content(object_id, path)

    def tracks_files_in(self, directory: str) -> bool:
        prefix = os.fsencode(paths.relative(directory, self.top)) + b"/"
        return any(name.startswith(prefix) for name in self._tracked)
