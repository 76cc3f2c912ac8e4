"""Searches the workspace for secrets, and for files that the host would later execute."""

import os
import stat
from collections.abc import Iterable, Iterator, Mapping

from agent_run._policy import known_paths, paths
from agent_run._policy.names import fold
from agent_run._policy.secret_names import is_secret_name
from agent_run._sandbox.host import tree_index
from agent_run._sandbox.host.files import Budget, entries, is_closed, trace
from agent_run._sandbox.host.git import git_executed
from agent_run._sandbox.host.git.git_scopes import UserConfig
from agent_run._sandbox.host.git.repository import Repository
from agent_run._sandbox.host.index_cache import IndexCache
from agent_run._sandbox.posix.spelling import listed_name

_FIX = "Choose a smaller one with --workspace"
_UNPACKING_SECONDS = 10
_PATIENCE_SECONDS = 2


class Search:
    def __init__(
        self,
        trees: Iterable[str],
        *,
        caller: Mapping[str, str] = os.environ,
        skipped: Iterable[str] = (),
        cache: str = "",
        must_finish: bool = True,
        with_programs: bool = True,
        reads_settings: bool = True,
    ) -> None:
        """`cache` is a directory. A search that need not finish gives a warning when its time is up.

        `with_programs` adds those that git's settings name, which a run that writes nothing cannot change.
        Without `reads_settings` it finds only what its name gives away.
        """
        self.user = UserConfig(caller)
        self.repositories: list[Repository] = []
        self.bare: list[Repository] = []
        self.parts: list[str] = []  # the git directories that are not bare, whether or not a tree names them
        self.executed: list[str] = []
        self.executed_by_git: list[str] = []
        self.settings_files: list[str] = []  # with those that do not exist yet
        self.named_from: dict[str, str] = {}  # the top of the outermost repository that names each
        self.closed: list[str] = []  # directories that could hold anything
        self._unfinished: list[str] = []
        self._budget, self._cache = Budget(_FIX), cache
        self._for_depths = None if must_finish else Budget(_FIX, _PATIENCE_SECONDS)
        self._secret_files: list[str] = []
        self._above: dict[str, Repository] = {}
        searched = self._search_all(trees, paths.Trees(skipped))
        self._by_top = {repository.top: repository for repository in self.repositories}
        if reads_settings:
            self._read_settings(searched, with_programs=with_programs)
        for path in (*self.executed, *self._secret_files):
            if not os.access(path, os.F_OK):  # a link, perhaps through a directory that was closed
                self.closed += filter(is_closed, paths.ancestors(trace(path)[0]))

    def _search_all(self, trees: Iterable[str], skipped: paths.Trees) -> list[str]:
        """Returns the trees that needed a search of their own."""
        searched, covered, closed = list[str](), paths.Trees(), paths.Trees()
        for tree in sorted(set(trees)):
            if not covered.hold(tree) or skipped.hold(tree) or closed.hold(tree):
                count = len(self.closed)
                self._search(tree, skipped.inside(tree))
                searched.append(tree)
                covered.add(tree)
                for path in self.closed[count:]:
                    closed.add(path)
        return searched

    def _read_settings(self, trees: list[str], *, with_programs: bool) -> None:
        for repository in (*self.repositories, *self.bare):
            self._budget.check()
            for path in repository.executed_paths(with_programs=with_programs):
                self.executed_by_git.append(path)
                top = self.named_from.get(path, repository.top)
                self.named_from[path] = min(top, repository.top, key=len)
            self.closed += filter(is_closed, repository.directories())
        self.executed_by_git += self._named_from_above(trees)
        if with_programs:
            self.executed_by_git += git_executed.outside_repositories(self.user, trees)
        self.executed += self.executed_by_git
        readers = (*self.repositories, *self.bare, *self._above.values())
        self.settings_files = [*self.user.files, *(path for one in readers for path in one.settings_files)]

    def _named_from_above(self, trees: list[str]) -> list[str]:
        """A repository that holds a tree may keep its hooks or scripts in it."""
        above = {top for tree in trees for top in paths.ancestors(tree)} - self._by_top.keys()
        for top in sorted(top for top in above if os.path.lexists(paths.join(top, ".git"))):
            self._above[top] = Repository(top, self.user)
        named = (path for repository in self._above.values() for path in repository.executed_paths())
        searched = paths.Trees(trees)
        return [path for path in named if searched.hold(trace(path)[0])]

    def _search(self, tree: str, skipped: list[str]) -> None:
        left_out = frozenset(map(os.fsencode, skipped))
        cache = IndexCache(self._cache, tree, left_out) if self._cache else None
        earlier = cache.load() if cache else None
        index = earlier or tree_index.new_index(tree)
        refresh = tree_index.Refresh(index, left_out, self._budget, self._for_depths)
        if cache and refresh.has_changed:
            cache.save(refresh.index, refresh.entries_read)
        if refresh.unread:
            self._give_up(os.fsdecode(refresh.unread[0]), len(refresh.unread))
        self.closed += sorted(map(os.fsdecode, refresh.closed))
        for directory, names in sorted(refresh.index.notable.items()):
            for name in names:
                self._classify(os.fsdecode(directory), os.fsdecode(name))

    def _give_up(self, directory: str, count: int) -> None:
        self._budget.check()
        self._unfinished.append(
            f"the search for secrets stopped after {_PATIENCE_SECONDS} seconds, so none is hidden in "
            f"{directory} or {count - 1} other directories. The next launch searches on. {_FIX}"
        )

    def _classify(self, directory: str, name: str) -> None:
        path = paths.join(directory, name)
        if name == ".git":
            self.repositories.append(Repository(directory, self.user))
        elif name == tree_index.GIT_HEAD:
            if _belongs_to_a_work_tree(directory):
                self.parts.append(directory)
            else:
                self.bare.append(Repository(directory, self.user, is_bare=True))
        elif _is_branch(path):
            return
        elif name in known_paths.PROTECTED_NAMES:
            self.executed.append(path)
        elif is_secret_name(name) and not _is_in_npm_package(path):
            self._secret_files.append(path)

    @property
    def warnings(self) -> list[str]:
        """What has been left unsearched or unread so far."""
        readers = (*self.repositories, *self.bare, *self._above.values())
        problems = (problem for repository in readers for problem in repository.problems)
        return list(dict.fromkeys([*self._unfinished, *self.user.problems, *problems]))

    def repository_of(self, path: str) -> Repository | None:
        tops = (top for top in (path, *paths.ancestors(path)) if top in self._by_top)
        return self._by_top.get(next(tops, ""))

    def is_tracked(self, path: str) -> bool:
        """By any repository above it, even one beyond the searched trees."""
        for top in paths.ancestors(path):
            if os.path.lexists(paths.join(top, ".git")):
                if top not in self._above:
                    self._above[top] = self._by_top.get(top) or Repository(top, self.user)
                if self._above[top].tracks(path):
                    return True
        return False

    def secrets(self) -> list[str]:
        found = {path: self.repository_of(path) for path in self._secret_files if os.path.isfile(path)}
        return [path for path, home in found.items() if not (home and home.has_committed(path))]


def _belongs_to_a_work_tree(git_directory: str) -> bool:
    is_part = "/.git/modules/" in git_directory or "/.git/worktrees/" in git_directory
    return is_part or paths.basename(git_directory) == listed_name(paths.parent(git_directory), ".git")


def _is_branch(path: str) -> bool:
    """Git keeps a branch in a file of the same name, such as refs/heads/refresh.token."""
    in_git = "/" + path.rpartition(".git/")[2] if ".git/" in path else ""
    return "/refs/" in in_git and not paths.basename(path).startswith(".")


def _is_in_npm_package(path: str) -> bool:
    """It must have been unpacked along with package.json, so a run cannot make that up afterwards."""
    before, marker, inside = path.rpartition("/node_modules/")
    package = "/".join(inside.split("/")[:-1][: 2 if inside.startswith("@") else 1])
    if not (marker and package):
        return False
    try:
        unpacked = os.stat(f"{before}{marker}{package}/package.json").st_ctime
        return abs(os.lstat(path).st_ctime - unpacked) < _UNPACKING_SECONDS
    except OSError:
        return False


def came_with_a_package(path: str) -> bool:
    """Packages often ship their authors' editor settings. Those are watched, but left writable, since a
    protected path could not be removed when the package is.
    """
    if paths.basename(path) not in known_paths.PROTECTED_NAMES:
        return False
    return "/" in path.partition("/site-packages/")[2] or _is_in_npm_package(path)


def identities(executed: Iterable[str], *, are_writable: bool) -> dict[str, int]:
    """A number for each path, 0 for a link to nothing. It changes if the file is replaced, which loses its
    mount. For files that no backend keeps read-only, it changes when they do.
    """
    found = {}
    for path in executed:
        try:
            is_writable = are_writable or came_with_a_package(path)
            found[path] = hash((*_versions(path),)) if is_writable else os.stat(path).st_ino
        except OSError:
            found[path] = 0
    return found


def _versions(path: str) -> Iterator[tuple[str, int, int]]:
    """No program can set a change time. Of a submodule's repository, only what git executes counts."""
    pending, budget = [path], Budget(_FIX)
    while pending:
        budget.check()
        status = (os.stat if pending[-1] == path else os.lstat)(current := pending.pop())
        if not stat.S_ISDIR(status.st_mode):
            yield current, status.st_ino, status.st_ctime_ns
            continue
        found = {entry.name: entry.path for entry in entries(current)}
        is_repository = {"HEAD", "objects"} <= found.keys()
        wanted = (name for name in found if not is_repository or fold(name) in known_paths.PROTECTED_IN_GIT)
        pending += sorted(found[name] for name in wanted)
