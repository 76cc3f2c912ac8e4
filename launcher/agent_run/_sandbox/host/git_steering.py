"""Files in a git directory that can make the host's git execute a program or use another address.

Git must be able to write these in a run, so they are not protected. A change to one is reported.
"""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator

from agent_run._policy import paths
from agent_run._sandbox.host import git_config
from agent_run._sandbox.host.files import entries
from agent_run._sandbox.host.no_follow import read_file

# Git executes `git-merge-NAME` for any other, and takes a name with a slash for a path in the working tree.
_BUILT_IN_STRATEGIES = ("ort", "recursive", "resolve", "octopus", "ours", "subtree")


def change_times(executed: Iterable[str]) -> dict[str, int]:
    """`executed` is what the host may execute, and so holds each repository's configuration."""
    times = {}
    for common in {paths.parent(path) for path in executed if paths.basename(path) == "config"}:
        for path in (*_remotes_in_files(common), *_unfinished_commands(common)):
            with contextlib.suppress(OSError):
                times[path] = os.stat(path).st_ctime_ns
    return times


def _remotes_in_files(common: str) -> list[str]:
    """The old way to define a remote, which git tries for a name that the configuration lacks."""
    return [entry.path for name in ("remotes", "branches") for entry in entries(f"{common}/{name}")]


def _unfinished_commands(common: str) -> Iterator[str]:
    """What `--continue` would take a program from."""
    for directory in (common, *(entry.path for entry in entries(f"{common}/worktrees"))):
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
