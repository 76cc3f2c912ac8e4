"""A git repository in the workspace: its settings, what it tracks, and what the host would execute."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from agent_run._policy import known_paths, paths
from agent_run._policy.git_settings import NEVER, is_true
from agent_run._sandbox.host.files import Budget, entries, read_text, trace
from agent_run._sandbox.host.git import git_executed
from agent_run._sandbox.host.git.git_scopes import Config, Reader, Unreadable, UserConfig, follow, time_limit
from agent_run._sandbox.posix.spelling import listed_name

if TYPE_CHECKING:
    from agent_run._sandbox.host.git.git_index import Entry, Index


class Repository:
    """Reads its configuration and its index only when asked something that depends on them."""

    def __init__(self, top: str, user: UserConfig | None = None, *, is_bare: bool = False) -> None:
        self.top, self.is_bare = top, is_bare
        self.user = user or UserConfig(os.environ)
        self.problems: list[str] = []  # what could not be read so far, as warnings
        self._dot_git = top if is_bare else paths.join(top, listed_name(top, ".git"))
        self._is_pointer = not is_bare and not os.path.isdir(self._dot_git)
        self.directory = self._dot_git
        self._is_index_unreadable = False
        if self._is_pointer:
            target = read_text(self._dot_git).removeprefix("gitdir: ").rstrip("\r\n")
            self.directory = follow(top, target) or self._dot_git

    @functools.cached_property
    def common(self) -> str:
        """The directory with the objects and the configuration, which linked worktrees share."""
        target = read_text(f"{self.directory}/commondir").rstrip("\r\n")
        return follow(self.directory, target) or self.directory

    @functools.cached_property
    def _local(self) -> Reader:
        reader = Reader(self.user)
        reader.read(f"{self.common}/config")
        has_own = is_true(self._extension(reader, "worktreeconfig", "false"))
        reader.read(f"{self.directory}/config.worktree", () if has_own else (NEVER,))
        self.problems += reader.problems
        return reader

    @property
    def settings_files(self) -> list[str]:
        return self._local.files

    def _extension(self, local: Reader, name: str, default: str) -> str | None:
        """git takes these from the repository's own file alone."""
        wanted = (f"extensions.{name}", f"{self.common}/config")
        return [default, *(s.value for s in local.settings if (s.key, s.file) == wanted)][-1]

    @functools.cached_property
    def config(self) -> Config:
        settings = self.user.before_local.settings + self._local.settings + self.user.after_local.settings
        return Config(settings, self.directory, None if self.is_bare else self.top)

    def directories(self) -> list[str]:
        worktrees = f"{self.common}/worktrees"
        found = [self.directory, self.common, worktrees, *(entry.path for entry in entries(worktrees))]
        return list(dict.fromkeys(found))

    def executed_paths(self, *, with_programs: bool = True) -> list[str]:
        """Those that exist, of the paths that decide what git runs.

        The programs that settings name take longest to find, and matter only if something can be written.
        """
        found = [self._dot_git] if self._is_pointer else []
        found += [
            f"{own}/{name}" for own in (self.directory, self.common) for name in known_paths.PROTECTED_IN_GIT
        ]
        found.append(f"{self.common}/objects/info/alternates")
        admins = self.directories()
        found += [f"{admin}/{name}" for admin in admins for name in known_paths.PROTECTED_IN_WORKTREE_ADMIN]
        found += [f"{admin}/modules" for admin in admins]  # each worktree has submodules of its own
        found += [*self._local.files, *git_executed.hooks_in(f"{self.common}/hooks")]
        settings = git_executed.callers_settings(self.user) + self._local.settings
        budget = time_limit()
        for top in self._working_trees() if with_programs else ():
            found += git_executed.named_by(settings, self.user, budget, top, self.directory)
        for admin in admins:
            if admin != self.directory and os.path.exists(f"{admin}/config.worktree"):
                found += self._named_by_worktree(admin, budget)
        return git_executed.existing(found)

    def _named_by_worktree(self, admin: str, budget: Budget) -> list[str]:
        """Another worktree may lie beyond the searched trees, and its own settings name files in them."""
        reader = Reader(self.user)
        reader.read(f"{admin}/config.worktree")
        self.problems += reader.problems
        dot_git = follow(admin, read_text(f"{admin}/gitdir").rstrip("\r\n")) or admin
        named = git_executed.named_by(reader.settings, self.user, budget, paths.parent(dot_git), admin)
        return [*reader.files, *named]

    def _working_trees(self) -> Iterator[str]:
        yield self.top
        for setting in self._local.settings:
            if setting.key == "core.worktree":
                yield follow(self.directory, setting.value or "") or self.top

    @functools.cached_property
    def _index(self) -> Index:
        from agent_run._sandbox.host.git.git_index import Index

        is_sha256 = self._extension(self._local, "objectformat", "sha1") == "sha256"
        return Index(self.directory, 32 if is_sha256 else 20, self.user.count_read)

    def _name(self, path: str) -> bytes:
        return os.fsencode(paths.relative(path, self.top))

    def index_entry(self, path: str) -> Entry | None:
        """None too if the index cannot be read."""
        try:
            return None if self._is_index_unreadable else self._index.entry(self._name(path))
        except Unreadable as error:
            self._give_up_on_index(error)
            return None

    def tracks(self, path: str) -> bool:
        """Whether git may track this path or anything beneath it. If we cannot tell, it may."""
        try:
            return self._is_index_unreadable or self._index.covers(self._name(path))
        except Unreadable as error:
            self._give_up_on_index(error)
            return True

    def _give_up_on_index(self, error: Unreadable) -> None:
        self._is_index_unreadable = True
        self.problems.append(
            f"the git index {self.directory}/index cannot be read ({error}), so hidden files count as "
            "tracked, and git may stop at them. Check it with: git status"
        )

    def has_committed(self, path: str) -> bool:
        """Whether git holds this very content, so that hiding the file would hide nothing."""
        from agent_run._sandbox.host.git.git_index import holds_content

        real = trace(path)[0]
        entry = self.index_entry(real) if paths.within(real, self.top) else None
        return entry is not None and holds_content(entry.object_id, real)
