"""Answers the questions that learning a profile asks about this machine. It only looks."""

import functools
import os
import stat
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from agent_run._policy import paths
from agent_run._policy.facts import GUARDS
from agent_run._policy.learning.model import Place
from agent_run._policy.policy import Policy
from agent_run._sandbox import backends
from agent_run._sandbox.host.files import Budget, entries, is_closed, trace
from agent_run._sandbox.host.git import git_executed
from agent_run._sandbox.host.git.git_scopes import UserConfig
from agent_run._sandbox.host.git.repository import Repository
from agent_run._sandbox.host.survey import Surroundings

MAX_ENTRIES = 200_000
_SEARCH_SECONDS = 5
_KINDS: dict[int, Any] = {
    stat.S_IFDIR: "folder",
    stat.S_IFSOCK: "socket",
    stat.S_IFCHR: "device",
    stat.S_IFBLK: "disk",
    stat.S_IFIFO: "pipe",
}


class LearningHost:
    def __init__(self, policies: Sequence[Policy], state: Sequence[str], credentials: Sequence[str]) -> None:
        backend = backends.named(backends.candidates("auto")[0])
        around = Surroundings(os.environ, backend.assumed_kernel, state, credentials=credentials)
        # What a launch with no grants would guard. Runs that agree in these three agree in that.
        distinct = {(policy.workspace, policy.hide, policy.profile_files): policy for policy in policies}
        surveys = [backend.survey(replace(policy, grants=()), around) for policy in distinct.values()]
        guards = {name: tuple(g for facts in surveys for g in getattr(facts, name)) for name in GUARDS}
        self.facts, self.known = replace(surveys[-1], **guards), backend.planner.known
        self._git_user = UserConfig(os.environ)
        named = [
            *os.get_exec_path(),
            *self.facts.import_path,
            *git_executed.outside_repositories(self._git_user),
        ]
        named += [word for policy in policies for word in policy.on_stop if os.path.isfile(word)]
        self.executed: Sequence[str] = [trace(path)[0] for path in named if path.startswith("/")]
        self._budget = Budget("", _SEARCH_SECONDS)
        self._place, self._listing = functools.cache(_place), functools.lru_cache(8)(self._list)
        self._executed_in = functools.cache(self._of_repository)

    def look(self, path: str) -> Place:
        return self._place(path)

    def contents(self, folder: str) -> Sequence[str] | None:
        return self._listing(folder)

    def run_by_git(self, path: str) -> Sequence[str]:
        return [executed for top in (path, *paths.ancestors(path)) for executed in self._executed_in(top)]

    def _list(self, folder: str) -> list[str] | None:
        found, pending = list[str](), [folder]
        while pending:
            if len(found) > MAX_ENTRIES or self._budget.is_spent() or is_closed(pending[-1]):
                return None
            listed = entries(pending.pop())
            found += [entry.path for entry in listed]
            pending += [entry.path for entry in listed if entry.is_dir(follow_symlinks=False)]
        return sorted(found)

    def _of_repository(self, top: str) -> list[str]:
        if not os.path.lexists(paths.join(top, ".git")):
            return []
        return [trace(path)[0] for path in Repository(top, self._git_user).executed_paths()]


def _place(path: str) -> Place:
    real, links = trace(path)
    route = tuple(link.path for link in links)
    try:
        return Place(real, _KINDS.get(stat.S_IFMT(os.stat(real).st_mode), "file"), route)
    except OSError:
        return Place(real, "missing", route)
