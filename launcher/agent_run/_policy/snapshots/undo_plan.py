"""Decides what an undo does, from three trees: before the run, at its end, and now.

A path goes back only if the run changed it, and it is still as the run left it. A path that is back already
needs nothing, which is why an undo that was cut short can be run again.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from msgspec import Struct

from agent_run._policy import paths
from agent_run._policy.snapshots import git
from agent_run._policy.snapshots.model import (
    Change,
    Comparison,
    Entry,
    Refusal,
    Skipped,
    Undone,
    is_directory,
    same,
)
from agent_run._policy.snapshots.tree import Tree, compare

CHANGED_SINCE = "it has changed since the run ended"
_MAYBE_CHANGED = "it changed after the run ended, and before that end was recorded"
_IN_THE_WAY = "something else now stands in the place of its folder"
_HOLDS_MORE = "it is now a folder that holds more than the run put there"
_STAYS = "it holds something that stays"
_USED_SINCE = "the repository has been used since the run ended, and going back would lose that work"
_ONLY_PART = "putting back only a part of a repository's history can corrupt it"


class Request(Struct, frozen=True):
    before: Tree
    after: Tree
    now: Tree
    ran: Comparison  # what the run did
    only: Sequence[str]
    force: bool
    half_done: Collection[str]  # paths that an earlier undo may have left in neither state
    # Whether a git index, by its path, stages the same in this tree as it does now.
    stages_the_same: Callable[[str, Tree], bool]


def plan_undo(request: Request, obstacles: Mapping[str, Refusal]) -> Undone:
    """`obstacles` are the paths that are known to be impossible to put back."""
    return _Planner(request, obstacles).plan()


class _Planner:
    def __init__(self, request: Request, obstacles: Mapping[str, Refusal]) -> None:
        self._request, self._obstacles = request, obstacles
        self._before, self._now = request.before, request.now
        self._steps: dict[str, Change] = {}
        self._refused: dict[str, Refusal] = {}
        self._blocked: set[str] = set()  # where a directory is needed, and cannot be had
        self._repositories: dict[str, str | None] = {}  # by directory
        self._ran = request.ran
        self._changes = {change.path: change for change in self._ran.changes}

    def plan(self) -> Undone:
        loose, repositories = self._sort_by_repository()
        for repository, changes in repositories.items():
            loose += self._whole_or_nothing(repository, changes)
        for change in sorted(loose, key=lambda one: one.path):
            if self._is_chosen(change.path):
                self._put_back(change)
        skipped = [one for one in self._ran.skipped if self._is_chosen(one.path) or self._leads_on(one.path)]
        skipped += self._spare_directories_in_use()
        steps = [self._steps[path] for path in sorted(self._steps)]
        return Undone(steps, [self._refused[path] for path in sorted(self._refused)], skipped)

    def _is_chosen(self, path: str) -> bool:
        return not self._request.only or paths.within_any(path, self._request.only)

    def _leads_on(self, path: str) -> bool:
        return any(paths.within(chosen, path) for chosen in self._request.only)

    def _refuse(self, path: str, why: str, *, can_force: bool = True) -> None:
        self._refused[path] = Refusal(path, why, can_force)

    def _is_back(self, path: str) -> bool:
        return same(self._changes[path].before, self._now.at(path))

    def _conflict(self, change: Change) -> str:
        """Empty if the path is known to be as the run left it."""
        if change.path in self._request.half_done:
            return ""
        if change.uncertain:
            return _MAYBE_CHANGED
        return "" if same(change.after, self._now.at(change.path)) else CHANGED_SINCE

    def _put_back(self, change: Change) -> None:
        path, now = change.path, self._now.at(change.path)
        if now and now.skipped:
            self._refuse(path, now.skipped, can_force=False)
        elif same(change.before, now):
            return
        elif not self._request.force and (conflict := self._conflict(change)):
            self._refuse(path, conflict)
        elif path in self._obstacles:
            self._refused[path] = self._obstacles[path]
        elif change.before and not self._make_way_to(path):
            self._refuse(path, _IN_THE_WAY, can_force=not self._request.force)
        else:
            self._steps[path] = Change(path, now, change.before)

    def _outcome(self, path: str) -> Entry | None:
        return self._steps[path].after if path in self._steps else self._now.at(path)

    def _make_way_to(self, path: str) -> bool:
        """Bring back the directories above a path, whether or not they were asked for."""
        missing = []
        while path not in self._now.roots and not is_directory(self._outcome(path := paths.parent(path))):
            missing.append(path)
            if path in self._blocked or not self._may_replace(path):
                self._blocked.update(missing)
                return False
        for path in missing:
            self._steps[path] = Change(path, self._now.at(path), self._before.at(path))
            self._refused.pop(path, None)
        return True

    def _may_replace(self, path: str) -> bool:
        if not is_directory(self._before.at(path)):
            return False
        if self._now.at(path) is None:
            return True
        is_the_runs = path in self._changes and not self._conflict(self._changes[path])
        return path not in self._obstacles and (is_the_runs or self._request.force)

    def _spare_directories_in_use(self) -> list[Skipped]:
        """A directory can go only if all that it holds goes."""
        doomed = [step for step in self._steps.values() if removes_directory(step)]
        for step in doomed:
            if step.after and self._request.force:
                self._clear(step.path)
        spared = []
        for path in sorted((path for path, step in self._steps.items() if removes_directory(step)))[::-1]:
            if all(f"{path}/{name}" in self._steps for name in self._now.children(self._now.at(path))):
                continue
            if self._steps.pop(path).after:
                self._refuse(path, _HOLDS_MORE, can_force=not self._request.force)
            else:
                spared.append(Skipped(path, _STAYS, "added"))
        return spared[::-1]

    def _clear(self, directory: str) -> None:
        for path, entry in self._now.walk(directory):
            if not entry.skipped and path not in self._obstacles:
                self._steps.setdefault(path, Change(path, entry, None))

    def _sort_by_repository(self) -> tuple[list[Change], dict[str, list[Change]]]:
        """The changes that stand alone, and those to each repository's history."""
        loose, repositories = [], dict[str, list[Change]]()
        for change in self._ran.changes:
            repository = self._repository_of(change.path)
            if repository and self._is_history(change.path, repository):
                repositories.setdefault(repository, []).append(change)
            else:
                loose.append(change)
        return loose, repositories

    def _repository_of(self, path: str) -> str | None:
        """The outermost that holds a path, or is that path."""
        way = []
        while path not in self._repositories and path != "/":
            way.append(path)
            path = paths.parent(path)
        repository = self._repositories.get(path)
        for step in reversed(way):
            if not repository and paths.within_any(step, self._before.roots) and self._is_repository(step):
                repository = step
            if step is not way[0]:
                self._repositories[step] = repository
        return repository

    def _is_repository(self, path: str) -> bool:
        if paths.basename(path) in git.REPOSITORY_NAMES or git.repository_of(path):
            return True
        trees = (self._before, self._request.after)
        return any(git.is_bare_repository(tree.children(tree.at(path))) for tree in trees)

    def _is_history(self, path: str, repository: str) -> bool:
        """Where the run made or deleted the repository, all of it belongs together."""
        was_there = all(is_directory(tree.at(repository)) for tree in (self._before, self._request.after))
        return not was_there or git.is_history(path, repository)

    def _whole_or_nothing(self, repository: str, changes: list[Change]) -> list[Change]:
        """The changes to go ahead with. Half of a history would name objects that are gone."""
        needed = [change for change in changes if not self._is_back(change.path)]
        if not any(self._is_chosen(change.path) for change in needed):
            return []
        if self._request.force:
            needed = self._differences(self._before, repository)
        if obstacle := next(
            (self._obstacles[one.path] for one in needed if one.path in self._obstacles), None
        ):
            self._refused[obstacle.path] = obstacle
            self._refuse(repository, _ONLY_PART, can_force=obstacle.can_force)
        elif self._request.force:
            return needed
        elif not all(self._is_chosen(change.path) for change in needed):
            self._refuse(repository, _ONLY_PART)
        elif self._was_used(repository, needed):
            self._refuse(repository, _USED_SINCE)
        else:
            return [Change(one.path, one.before, self._now.at(one.path)) for one in needed]
        return []

    def _differences(self, tree: Tree, repository: str) -> list[Change]:
        changes = compare(tree, self._now, [repository]).changes
        return [change for change in changes if self._is_history(change.path, repository)]

    def _was_used(self, repository: str, needed: Iterable[Change]) -> bool:
        """`git status` rewrites the index, but that is nobody's work."""
        after, stages_the_same = self._request.after, self._request.stages_the_same
        uncertain = {change.path for change in needed if change.uncertain and not is_directory(change.after)}
        since = {change.path for change in self._differences(after, repository)}
        for path in (uncertain | since).difference(self._request.half_done):
            trees = [self._before] if path in uncertain else [self._before, after]
            is_refreshed = paths.basename(path) == "index" and any(
                stages_the_same(path, one) for one in trees
            )
            if not is_refreshed and not (path in self._changes and self._is_back(path)):
                return True
        return False


def removes_directory(step: Change) -> bool:
    return is_directory(step.before) and not is_directory(step.after)
