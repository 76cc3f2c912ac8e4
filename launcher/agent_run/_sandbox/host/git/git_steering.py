"""Files in a git directory that can make the host's git execute a program, use another address, or
write somewhere else.

Git must be able to write these in a run, so they are not protected. A change to one is reported.
"""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator

from agent_run._policy import paths
from agent_run._sandbox.host.files import entries
from agent_run._sandbox.host.git import git_config
from agent_run._sandbox.host.no_follow import read_file

# Git executes `git-merge-NAME` for any other, and takes a name with a slash for a path in the working tree.
_BUILT_IN_STRATEGIES = ("ort", "recursive", "resolve", "octopus", "ours", "subtree")
# Git writes to files in these, and would follow a link there, to ~/.bashrc for example.
_WRITTEN_TREES = ("logs", "refs", "rr-cache", "rebase-merge", "rebase-apply", "sequencer")


def change_times(executed: Iterable[str]) -> dict[str, int]:
    """`executed` is what the host may execute, and so holds each repository's configuration."""
    found: list[str] = []
    for directory in _git_directories(executed):
        found += _remotes_in_files(directory)
        found += _unfinished_commands(directory)
        beside = (*entries(directory), *entries(f"{directory}/info"))
        found += [entry.path for entry in beside if entry.is_symlink()]
    return _change_times(found)


def deep_links(executed: Iterable[str]) -> dict[str, int]:
    """Git makes no link in these places, so a launch need not spend time on finding the earlier ones."""
    found = []
    trees = (f"{directory}/{name}" for directory in _git_directories(executed) for name in _WRITTEN_TREES)
    pending = [tree for tree in trees if not os.path.islink(tree)]
    while pending:
        for entry in entries(pending.pop()):
            if entry.is_symlink():
                found.append(entry.path)
            elif entry.is_dir():
                pending.append(entry.path)
    return _change_times(found)


def _git_directories(executed: Iterable[str]) -> Iterator[str]:
    for common in {paths.parent(path) for path in executed if paths.basename(path) == "config"}:
        yield common
        yield from (entry.path for entry in entries(f"{common}/worktrees"))


def _change_times(found: Iterable[str]) -> dict[str, int]:
    times = {}
    for path in found:
        with contextlib.suppress(OSError):
            times[path] = os.lstat(path).st_ctime_ns
    return times


def _remotes_in_files(directory: str) -> list[str]:
    """The old way to define a remote, which git tries for a name that the configuration lacks."""
    return [entry.path for name in ("remotes", "branches") for entry in entries(f"{directory}/{name}")]


def _unfinished_commands(directory: str) -> Iterator[str]:
    """What `--continue` would take a program from."""
    for name, names_a_program in _CONTINUED_FROM.items():
        path = f"{directory}/{name}"
        try:
            is_harmless = not os.path.exists(path) or not names_a_program(os.fsdecode(read_file(path)))
        except (OSError, ValueError):
            is_harmless = False
        if not is_harmless:
            yield path


def _has_exec_line(todo: str) -> bool:
    return bool(re.search(r"(?m)^[ \t\r]*+(x|exec)\s", todo))


def _is_other_strategy(name: str) -> bool:
    return name.strip() not in _BUILT_IN_STRATEGIES


def _sets_other_strategy(options: str) -> bool:
    strategies = (value for key, value in git_config.parse(options) if key == "options.strategy")
    return any(_is_other_strategy(name or "") for name in strategies)


_CONTINUED_FROM = {
    "rebase-merge/git-rebase-todo": _has_exec_line,
    "rebase-merge/strategy": _is_other_strategy,
    "rebase-apply/strategy": _is_other_strategy,
    "sequencer/opts": _sets_other_strategy,
}
