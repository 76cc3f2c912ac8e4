"""Searches the workspace for secrets, and for files that the host would later execute."""

from __future__ import annotations

import os
from collections.abc import Iterable

from agent_run.host.files import entries
from agent_run.host.git import Repository
from agent_run.policy import catalog, paths


class Search:
    def __init__(self, trees: Iterable[str], *, skipped: Iterable[str] = ()) -> None:
        self.repositories: list[Repository] = []
        self.executed: list[str] = []
        self._secret_files: list[str] = []
        self._seen = set(skipped)
        # Deepest first, so that a tree inside another is searched to its own full depth.
        for tree in sorted(trees, reverse=True):
            self._visit(tree, catalog.SEARCH_DEPTH)
        for repository in self.repositories:
            self.executed += repository.executed_paths()

    def _visit(self, directory: str, depth: int) -> None:
        if directory in self._seen:
            return
        self._seen.add(directory)
        for entry in entries(directory):
            name = entry.name
            if name == ".git":
                self.repositories.append(Repository(directory))
            elif name in catalog.PROTECTED_NAMES:
                self.executed.append(entry.path)
            elif name[0] == "." and catalog.is_secret_name(name) and os.path.isfile(entry.path):
                self._secret_files.append(entry.path)
            elif depth and entry.is_dir(follow_symlinks=False) and name not in catalog.NOT_SEARCHED:
                self._visit(entry.path, depth - 1)

    def repository_of(self, path: str) -> Repository | None:
        holders = [repository for repository in self.repositories if paths.within(path, repository.top)]
        return max(holders, key=lambda repository: len(repository.top), default=None)

    def secrets(self) -> list[str]:
        return [
            path
            for path in self._secret_files
            if not ((repository := self.repository_of(path)) and repository.has_committed(path))
        ]


def identities(executed: Iterable[str]) -> dict[str, int]:
    """Inode numbers by path. A new number means that the file was replaced, and its mount lost."""
    found = {}
    for path in executed:
        try:
            found[path] = os.stat(path).st_ino
        except OSError:
            found[path] = 0  # a link to nothing, so far
    return found


def match_hide_patterns(patterns: Iterable[str], workspace: str) -> list[str]:
    """As in .gitignore: a pattern with no slash matches at any depth; others start at the workspace."""
    import fnmatch
    import glob

    found, names = [], []
    for pattern in (pattern.rstrip("/") or "/" for pattern in patterns):
        if "/" in pattern:
            matches = glob.glob(pattern, root_dir=workspace, recursive=True, include_hidden=True)
            found += [os.path.join(workspace, match) for match in (*matches, pattern)]
        else:
            names.append(pattern)
    for directory, subdirectories, files in os.walk(workspace) if names else ():
        everything = subdirectories + files
        matched = {match for name in names for match in fnmatch.filter(everything, name)}
        matched.update(name for name in names if name in everything)
        found += [paths.join(directory, name) for name in matched]
        subdirectories[:] = [name for name in subdirectories if name not in matched]
    return sorted({path for path in found if os.path.exists(path)})
