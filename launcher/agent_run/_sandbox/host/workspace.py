"""Searches the workspace for secrets, and for files that the host would later execute."""

import os
import stat
from collections.abc import Iterable, Iterator

from agent_run._policy import known_paths, paths
from agent_run._sandbox.host.files import Budget, entries, is_closed, trace
from agent_run._sandbox.host.git import Repository


class Search:
    def __init__(self, trees: Iterable[str], *, skipped: Iterable[str] = ()) -> None:
        self.repositories: list[Repository] = []
        self.executed: list[str] = []
        self.closed: list[str] = []  # directories that could hold anything
        self._budget = Budget("Choose a smaller one with --workspace")
        self._secret_files: list[str] = []
        self._seen = set(skipped)
        # Deepest first, so that a tree inside another is searched to its own full depth.
        for tree in sorted(trees, reverse=True):
            self._visit(tree, known_paths.SEARCH_DEPTH)
        for repository in self.repositories:
            self._budget.check()
            self.executed += repository.executed_paths()
            self.closed += filter(is_closed, repository.directories())
        for path in (*self.executed, *self._secret_files):
            if not os.access(path, os.F_OK):  # a link, perhaps through a directory that was closed
                self.closed += filter(is_closed, paths.ancestors(trace(path)[0]))

    def _visit(self, directory: str, depth: int) -> None:
        if directory in self._seen:
            return
        self._seen.add(directory)
        self._budget.check()
        if is_closed(directory):
            self.closed.append(directory)
            return
        for entry in entries(directory):
            name = entry.name
            if name in known_paths.PROTECTED_NAMES:
                self.executed.append(entry.path)
            if name == ".git":
                self.repositories.append(Repository(directory))
            elif known_paths.is_secret_name(name) and not os.path.isdir(entry.path):
                self._secret_files.append(entry.path)
            elif depth and entry.is_dir(follow_symlinks=False) and name not in known_paths.NOT_SEARCHED:
                self._visit(entry.path, depth - 1)

    def repository_of(self, path: str) -> Repository | None:
        holders = [repository for repository in self.repositories if paths.within(path, repository.top)]
        return max(holders, key=lambda repository: len(repository.top), default=None)

    def secrets(self) -> list[str]:
        found = {path: self.repository_of(path) for path in self._secret_files if os.path.isfile(path)}
        return [path for path, home in found.items() if not (home and home.has_committed(path))]


def identities(executed: Iterable[str], *, are_writable: bool) -> dict[str, int]:
    """A number for each path, 0 for a link to nothing. It changes if the file is replaced, which loses its
    mount. For files that no backend keeps read-only, it changes when they do.
    """
    found = {}
    for path in executed:
        try:
            found[path] = hash((*_versions(path),)) if are_writable else os.stat(path).st_ino
        except OSError:
            found[path] = 0
    return found


def _versions(path: str) -> Iterator[tuple[str, int, int]]:
    """No program can set a change time. Of a submodule's repository, only what git executes counts."""
    pending, budget = [path], Budget("Choose a smaller one with --workspace")
    while pending:
        budget.check()
        status = (os.stat if pending[-1] == path else os.lstat)(current := pending.pop())
        if not stat.S_ISDIR(status.st_mode):
            yield current, status.st_ino, status.st_ctime_ns
            continue
        found = {entry.name: entry.path for entry in entries(current)}
        is_repository = {"HEAD", "objects"} <= found.keys()
        wanted = (name for name in found if not is_repository or name in known_paths.PROTECTED_IN_GIT)
        pending += sorted(found[name] for name in wanted)
