"""Brings the protected paths back to an attempt's baseline, once its processes are gone.

Anyone may do that, and do it again: the baseline stays on disk until the result has been logged.
"""

from __future__ import annotations

import contextlib
import errno
import os
import time
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from agent_run._policy import paths
from agent_run._policy.baseline import Baseline
from agent_run._policy.lifecycle.model import Log
from agent_run._sandbox.host.files import Budget, trace
from agent_run._sandbox.host.git.git_executed import callers_settings
from agent_run._sandbox.host.workspace import Search
from agent_run._state import slots
from agent_run._state.history.events import event
from agent_run._state.protected import baselines
from agent_run._state.protected.recording import changed_roots, is_in_place, respelt, with_inner_directories
from agent_run._state.store import Store
from agent_run._text import storable
from agent_run.errors import Error, describe

if TYPE_CHECKING:
    from agent_run._state.protected.repairs import Repairs

_TURN_SECONDS = 0.5  # whoever stopped the run may be waiting
_MAX_ROUNDS = 10  # each can uncover more, as when a `commondir` has hidden a repository's own settings
_MAX_NAMED = 50
_STEERING = ("commondir", "config", "config.worktree")
_POINTERS = ("gitdir", "modules", "objects/info/alternates")  # these execute nothing themselves


class PutBack:
    def __init__(self, store: Store, path: str) -> None:
        """`path` holds the baseline."""
        self._store, self._path = store, path
        self._name = baselines.name_of(path)
        self._notes = f"{store.baselines}/{self._name}.notes"
        self._shelf = f"{store.set_aside}/{self._name}"
        self._started: Repairs | None = None
        self._searched_after = -1  # this many steps
        self._anywhere = (-1, list[str]())  # likewise, with the git directories that were found
        self._must_be_repeated = False
        self.baseline: Baseline | None = None
        self.search: Search | None = None  # of the trees as they are left

    def carry_out(self, seconds_to_search: float = float("inf")) -> list[Log]:
        """Returns what a person should be told, apart from directories that are closed."""
        deadline = time.monotonic() + seconds_to_search
        try:
            self.baseline = baselines.load(self._path)
        except FileNotFoundError:
            return []  # someone else has done it
        except (OSError, ValueError) as error:
            reason = f"protected paths were not put back, as their copy cannot be read ({describe(error)})"
            return [_unsearched(reason, [])]
        try:
            with baselines.turn(self._store, _TURN_SECONDS):
                self.baseline = self._restore_known(self.baseline)
            with Budget.all_spent_when(lambda: time.monotonic() > deadline):
                self._clean_new(self.baseline)
        except Exception as error:  # whatever the run has left, it must still end
            self.search = None
            reason = f"not every protected path could be checked and put back ({describe(error)})"
            if time.monotonic() > deadline:
                self._must_be_repeated = True
                reason = "the search for new hooks was cut short. To finish it, run agent-ctl gc"
            return [*self._results(), _unsearched(reason, self.baseline.search.trees)]
        return self._results()

    def _results(self) -> list[Log]:
        if not (self._started or os.path.exists(self._shelf)):
            return []
        from agent_run._state.protected.telling import logs_for

        repairs = self._repairs
        is_disk_full = any(e.errno in (errno.ENOSPC, errno.EDQUOT) for e in repairs.failures.values())
        self._must_be_repeated |= is_disk_full
        return logs_for(repairs, will_be_repeated=is_disk_full)

    def unsearched(self) -> list[Log]:
        """For whoever stands in for the supervisor, which reports this along with the rest."""
        if not (self.baseline and self.search):
            return []
        closed = list(filter(self.baseline.is_writable, self.search.closed))
        return [_unsearched("directories could not be searched for new hooks", closed)] if closed else []

    def forget(self) -> None:
        """For once the result has been logged."""
        if not self._must_be_repeated:
            with baselines.turn(self._store, _TURN_SECONDS), contextlib.suppress(OSError):
                slots.remove(self._path)
                if self._started:
                    self._started.shelf.remove_if_empty()
                os.rmdir(self._notes)

    @property
    def _repairs(self) -> Repairs:
        """Most attempts need none, and never load the code."""
        if self._started is None:
            from agent_run._state.protected.repairs import Repairs
            from agent_run._state.protected.shelf import Shelf

            assert self.baseline is not None
            self._started = Repairs(self.baseline.trees, Shelf(self._shelf), self._notes)
        return self._started

    def _restore_known(self, baseline: Baseline) -> Baseline:
        """This takes no search, unless a git directory has moved."""
        if not any(map(os.path.isdir, baseline.trees)):
            return baseline
        for path in respelt(baseline):
            with self._repairs.trying(path):
                self._repairs.respell(path)
        are_in_place = all(is_in_place(path, wanted) for path, wanted in baseline.git_directories.items())
        if not (are_in_place and all(map(os.path.lexists, baseline.pointers))):
            from agent_run._state.protected import moves

            baseline = moves.settle(baseline, self._repairs, self._directories_anywhere)
        known = list(baseline.git_directories)
        self._clean_settings(baseline, known)
        for root in changed_roots(baseline):
            with self._repairs.trying(root):
                self._repairs.restore(baseline, root)
        self._set_aside_programs(baseline, [f"{one}/hooks" for one in baseline.git_directories], known, None)
        return baseline

    def _clean_new(self, baseline: Baseline) -> None:
        budget = Budget("The run made too many repositories")
        for _ in range(_MAX_ROUNDS):
            try:
                search, failure = self._searched(), None
            except Error as error:  # perhaps over the very settings that are yet to be cleaned
                search, failure = self._search(reads_settings=False), error
            count = self._step_count
            with baselines.turn(self._store, _TURN_SECONDS):
                self._clean_found(baseline, search, budget)
            if count == self._step_count:
                if failure:
                    raise failure
                return
        raise Error("new ones kept appearing")

    def _clean_found(self, baseline: Baseline, search: Search, budget: Budget) -> None:
        """Settings go first, or a run could have any directory set aside by naming it in one."""
        count = self._step_count
        directories = with_inner_directories([*baseline.git_directories, *_git_directories(search)])
        self._clean_settings(baseline, _within(budget, directories))
        for path in _within(budget, list(filter(baseline.is_guarded, search.closed))):
            from agent_run._state.protected import repositories

            with contextlib.suppress(OSError):  # it is then reported as unsearched
                repositories.open_up(path, baseline, self._repairs)
        hooks = [f"{directory}/hooks" for directory in directories]
        named = ([], []) if _may_name_programs(baseline) else (search.settings_files, search.executed_by_git)
        for executed in (named[0], [*hooks, *named[1]]):
            if count == self._step_count:
                self._set_aside_programs(baseline, _within(budget, executed), directories, search)

    @property
    def _step_count(self) -> int:
        return self._started.shelf.count if self._started else 0

    def _searched(self) -> Search:
        if self.search is None or self._searched_after != self._step_count:
            self.search = None
            self.search, self._searched_after = self._search(), self._step_count
        return self.search

    def _search(self, *, reads_settings: bool = True) -> Search:
        assert self.baseline is not None
        scope, cache = self.baseline.search, self._store.cache
        return Search(
            scope.trees,
            caller=scope.variables,
            skipped=scope.skipped,
            cache=cache,
            reads_settings=reads_settings,
        )

    def _directories_anywhere(self) -> list[str]:
        if self._anywhere[0] != self._step_count:
            self._anywhere = self._step_count, []
            with contextlib.suppress(Error):
                self._anywhere = self._step_count, _git_directories(self._search(reads_settings=False))
        return self._anywhere[1]

    def _clean_settings(self, baseline: Baseline, directories: Iterable[str]) -> None:
        for directory in directories:
            if any(_is_new(f"{directory}/{name}", baseline) for name in _STEERING):
                from agent_run._state.protected import repositories

                with self._repairs.trying(directory):
                    repositories.clean_new_settings(directory, baseline, self._repairs)

    def _set_aside_programs(
        self, baseline: Baseline, executed: Iterable[str], directories: list[str], search: Search | None
    ) -> None:
        of_git = {f"{one}/{name}" for one in directories for name in (*_STEERING, *_POINTERS)}
        hooks = {f"{directory}/hooks" for directory in directories}
        for named in executed:
            path, top = _place(named, baseline), search.named_from.get(named, "/") if search else "/"
            if path in of_git or paths.basename(path) == ".git" or not _is_new(path, baseline):
                continue
            if any(paths.within(known, path) for known in (*baseline.items, *baseline.granted)):
                continue
            from agent_run._state.protected import repositories

            with self._repairs.trying(path):
                if path in hooks or not repositories.is_older(path, top, baseline, self._repairs):
                    templates = _templates(search) if search else []
                    repositories.set_aside_new_programs(path, path in hooks, templates, self._repairs)


def _unsearched(reason: str, places: list[str]) -> Log:
    named = [storable(path) for path in places[:_MAX_NAMED]]
    text = f"{storable(reason)}. Review before use: {', '.join(named) or 'all that the run could write'}"
    return Log("protected-path-changed", "unsearched", text, {"paths": named})


def _within(budget: Budget, found: list[str]) -> Iterator[str]:
    for path in dict.fromkeys(found):
        budget.check()
        yield path


def _git_directories(search: Search) -> list[str]:
    """A `.git` file can name any directory, and git uses none that lacks a HEAD."""
    repositories = (*search.repositories, *search.bare)
    found = dict.fromkeys(trace(path)[0] for one in repositories for path in (one.directory, one.common))
    heads = [path for path in found if paths.basename(path) == ".git" or _may_exist(f"{path}/HEAD")]
    commons = [trace(one.common)[0] for one in repositories if trace(one.directory)[0] in heads]
    return with_inner_directories([*heads, *commons, *search.parts])


def _may_exist(path: str) -> bool:
    try:
        os.lstat(path)
    except (OSError, ValueError) as error:
        return isinstance(error, PermissionError)
    return True


def _is_new(path: str, baseline: Baseline) -> bool:
    return baseline.is_guarded(path) and not baseline.covers(path) and _may_exist(path)


def _place(path: str, baseline: Baseline) -> str:
    """Where it lies. Only the host's own links are followed: one that the run made counts itself."""
    real, links = trace(path)
    of_run = (
        link.path for link in links if baseline.is_writable(link.path) and link.path not in baseline.items
    )
    return next((link for link in of_run if paths.basename(link) != ".git"), real)


def _may_name_programs(baseline: Baseline) -> bool:
    """A run that was granted a configuration may also make the programs that it names there."""
    return any(paths.basename(path) in _STEERING for path in baseline.granted)


def _templates(search: Search) -> list[str]:
    """Where the caller's own `git init` takes hooks from."""
    settings = (one for one in callers_settings(search.user) if one.key == "init.templatedir" and one.value)
    return [f"{search.user.expand(one.value or '')}/hooks" for one in settings]


def load_repairs() -> None:
    """For a run that could change the launcher's own code before it is needed."""
    from agent_run._state.protected import moves, repositories, telling  # noqa: F401


def finish_left_over(store: Store) -> None:
    """For attempts whose run has gone without this, as after a power cut or on a full disk."""
    left = [path for path in baselines.pending(store) if not store.runs[baselines.run_of(path)].exists()]
    if not left:
        return
    with Store(store.root) as thorough:
        thorough.runs.scan_thoroughly()  # a run may be alive, and only its record deleted
        left = [path for path in left if not thorough.runs[baselines.run_of(path)].exists()]
    for path in left:
        job, run_id = PutBack(store, path), baselines.run_of(path)
        for log in (*job.carry_out(), *job.unsearched()):
            store.log(event(log.type, run_id, log.code, log.reason, **log.fields), run_id)
            store.history.report(log.reason)
        job.forget()
