"""Finds what a run wrote where it looks kept, and is not: in the folders that stand in for the host's."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from agent_run._policy import known_paths, paths
from agent_run._policy.layout import PRIVATE_HOME
from agent_run._policy.lifecycle.model import Log
from agent_run._policy.mount_tree import Mount, MountTree, as_served
from agent_run._policy.plan import Plan
from agent_run._policy.policy import Policy
from agent_run._sandbox.posix.wire import closing
from agent_run._supervisor.preparation import Prepared

_MAX_ENTRIES = 5000  # so that no tree can hold up the end of a run
_MAX_DEPTH = 12
_MAX_FROM_A_FOLDER = 3
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_SHARED_BY_TOOLS = (".config", ".local", ".local/share")


class DiscardedFiles:
    """Init opens each place for us, so that we can look into it when the run's mounts are gone."""

    def __init__(self) -> None:
        self._places: list[str] = []
        self._opened: dict[str, int] = {}
        self._beneath: dict[str, str] = {}  # for a place in a stand-in that init serves, its name in there

    def places(self, plan: Plan, policy: Policy) -> list[str]:
        """The homes and, in a temp directory, the folders on the way to what the run was given."""
        view = MountTree(as_served(plan.mounts))
        scratches = [mount for mount in plan.mounts if mount.kind == "scratch"]
        places = {mount.path for mount in scratches if mount.path == plan.home or mount.why == PRIVATE_HOME}
        homes = places if plan.namespaces else ()  # elsewhere the run's own directories stand apart
        for given in {mount.path for mount in plan.mounts}.intersection([*policy.readable, *homes]):
            temp = view.covering(paths.parent(given))
            while temp.kind == "empty" and temp.path != "/" and policy.private_tmp and not plan.namespaces:
                temp = view.covering(paths.parent(temp.path))
            if temp.kind == "scratch" and temp.path in known_paths.SCRATCH:
                top = paths.join(temp.path, paths.relative(given, temp.path).partition("/")[0])
                if top != given or given == policy.workspace:
                    places.add(temp.path if top == given else top)
        self._places = sorted(places)
        served = {
            place: temp
            for temp in view.beneath("/")
            for place in places - {plan.home}
            if temp.source and temp.kind == "scratch" and paths.within(place, temp.path)
        }
        self._beneath = {place: place[len(temp.path) + 1 :] for place, temp in served.items()}
        return [served[place].source if place in served else place for place in self._places]

    def on_opened(self, index: int, descriptor: int) -> None:
        self._opened[self._places[index]] = descriptor

    def report(self, prepared: Prepared) -> Log | None:
        """For when the run's processes are gone."""
        search = _Search(prepared.plan)
        for path, descriptor in self._opened.items():
            if not (name := self._beneath.get(path)):
                search.in_stand_in(descriptor, path)  # opening it again fails if the run has closed it
                continue
            with (
                contextlib.suppress(OSError),
                closing([os.open(name, _FOLDER, dir_fd=descriptor)]) as (folder,),
            ):
                search.in_stand_in(folder, path)
        if not search.found:
            return None
        from agent_run._policy.discarded import discarded_log

        return discarded_log(search.found, prepared.plan, prepared.facts, is_complete=search.is_complete)

    def close(self) -> None:
        while self._opened:
            os.close(self._opened.popitem()[1])


class _Search:
    """It follows no link, and looks at none of the host's files, any of which could hang."""

    def __init__(self, plan: Plan) -> None:
        self._home, self._planned = plan.home, {mount.path: mount for mount in plan.mounts}
        self._passages = {above for path in self._planned for above in paths.ancestors(path)}
        if any(mount.source and mount.path in known_paths.SCRATCH for mount in plan.mounts):
            # In a stand-in that init serves, a closed directory is one more folder of the run's own.
            self._planned = {path: mount for path, mount in self._planned.items() if mount.kind != "empty"}
        self._passages |= {paths.join(plan.home, name) for name in _SHARED_BY_TOOLS}
        self._entries_left = _MAX_ENTRIES
        self.found: dict[str, list[str]] = {}  # by the topmost thing that the run made

    @property
    def is_complete(self) -> bool:
        return self._entries_left > 0

    def in_stand_in(self, directory: int, path: str) -> None:
        for entry, inside in self._entries(directory, path):
            if planned := self._planned.get(inside):
                if planned.kind in ("file", "link") and _was_changed(directory, entry, planned):
                    self.found[inside] = [inside]
            elif path in known_paths.SCRATCH:
                # Nobody expects a temp directory to last, but `git worktree add ../NAME` did not ask for one.
                is_temporary = entry.name.startswith("tmp")  # as mktemp names them
                if inside not in self._passages and not is_temporary and _is_checkout(directory, entry):
                    self.found[inside] = [inside + "/"]
            elif inside in self._passages:
                with _opened(directory, entry) as opened:
                    for folder in opened:
                        self.in_stand_in(folder, inside)
            elif files := self._files(directory, entry, inside, _MAX_DEPTH):
                self.found[inside] = files

    def _files(self, parent: int, entry: os.DirEntry[str], path: str, depth: int) -> list[str]:
        """A few files, or else their folder with a slash, which spares looking at the rest."""
        from agent_run._policy.caches import is_cache

        if is_cache(path, self._home):  # which a worktree may be named like, after its branch
            return [path + "/"] if _is_checkout(parent, entry) else []
        if entry.is_file(follow_symlinks=False):
            return [path]
        files: list[str] = []
        with _opened(parent, entry) as opened:
            for folder in opened:
                if not depth:
                    return [path + "/"]
                for child, inside in self._entries(folder, path):
                    files += self._files(folder, child, inside, depth - 1)
                    if len(files) > _MAX_FROM_A_FOLDER or (files[1:] and any(f[-1] == "/" for f in files)):
                        return [path + "/"]
        return files

    def _entries(self, directory: int, path: str) -> Iterator[tuple[os.DirEntry[str], str]]:
        # The run may have closed any of it, and that must not keep the attempt from finishing.
        with contextlib.suppress(OSError), os.scandir(directory) as entries:
            for entry in entries:
                self._entries_left -= 1
                if self._entries_left <= 0:
                    return
                yield entry, paths.join(path, entry.name)


def _opened(parent: int, entry: os.DirEntry[str]) -> closing:
    """Holds nothing if it is no folder, or if the run has closed it."""
    try:
        return closing([os.open(entry.name, _FOLDER, dir_fd=parent)])
    except OSError:
        return closing([])


def _is_checkout(parent: int, entry: os.DirEntry[str]) -> bool:
    with _opened(parent, entry) as opened:
        return any(os.access(".git", os.F_OK, dir_fd=folder, follow_symlinks=False) for folder in opened)


def _was_changed(parent: int, entry: os.DirEntry[str], planned: Mount) -> bool:
    """For what the launcher put there, such as ~/.gitconfig."""
    if not entry.is_file(follow_symlinks=False):
        return False
    content = os.fsencode(planned.content)
    try:
        with closing([os.open(entry.name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)]) as (
            file,
        ):
            return planned.kind == "link" or os.read(file, len(content) + 1) != content
    except OSError:
        return False
