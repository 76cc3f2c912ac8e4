"""Finds what a run wrote where it looks kept, and is not: in its throwaway home, or beside its workspace."""

import contextlib
import os
from collections.abc import Container, Iterator

from agent_run._policy import known_paths, paths
from agent_run._policy.mount_tree import MountTree
from agent_run._policy.plan import Plan
from agent_run._sandbox.posix.wire import closing

_MAX_ENTRIES = 2000  # so that no tree can hold up the end of a run
_MAX_DEPTH = 12
_MAX_NAMED = 5
_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
# Where tools keep what they can fetch or build again. So do all names that start with a dot.
_CACHES = frozenset({"node_modules", "__pycache__", "nltk_data", "scikit_learn_data", "Library"})
_GO_CACHES = ("/go/pkg", "/go/bin")


class DiscardedFiles:
    """Init opens each place for us, so that we can look into it when the run's mounts are gone."""

    def __init__(self) -> None:
        self._places: list[str] = []
        self._opened: dict[str, int] = {}

    def places(self, plan: Plan, workspace: str) -> list[str]:
        """Nobody expects a temp directory to last, so of one only the workspace's own parent counts."""
        view, temps = MountTree(plan.mounts), (*known_paths.SCRATCH, plan.tmp)
        places = set()
        for path in (plan.home, paths.parent(workspace)):
            mount = view.covering(path)
            if mount.kind == "scratch" and path not in temps:
                places.add(path if mount.path in temps else mount.path)
        self._places = sorted(places)
        return self._places

    def on_opened(self, index: int, descriptor: int) -> None:
        self._opened[self._places[index]] = descriptor

    def notice(self, plan: Plan) -> str | None:
        """For when the run's processes are gone."""
        walk, found = _Walk({mount.path for mount in plan.mounts}), list[str]()
        for path, descriptor in self._opened.items():
            found += walk.files(descriptor, path, _MAX_DEPTH)
        if not found:
            return None
        named = [_as_typed(path, plan.home) for path in sorted(found)[:_MAX_NAMED]]
        more = " and more" if len(found) > _MAX_NAMED else ""
        return (
            f"discarded what the run wrote outside its workspace: {', '.join(named)}{more}. "
            "To keep such files, add: --grant write:DIRECTORY"
        )

    def close(self) -> None:
        while self._opened:
            os.close(self._opened.popitem()[1])


def _as_typed(path: str, home: str) -> str:
    return f"~/{paths.relative(path, home)}" if paths.within(path, home) else path


class _Walk:
    """It follows no link, and passes over the paths that the launcher put there."""

    def __init__(self, planned: Container[str]) -> None:
        self._planned, self._entries_left = planned, _MAX_ENTRIES

    def files(self, directory: int, path: str, depth: int) -> Iterator[str]:
        # The run may have closed or removed any of it, and that must not keep the attempt from finishing.
        with contextlib.suppress(OSError), os.scandir(directory) as entries:
            for entry in entries:
                self._entries_left -= 1
                if self._entries_left < 0:
                    return
                inside = paths.join(path, entry.name)
                if _is_cache(inside) or inside in self._planned:
                    continue
                if entry.is_file(follow_symlinks=False):
                    yield inside
                elif entry.is_dir(follow_symlinks=False) and depth:
                    yield from self._beneath(directory, inside, depth - 1)

    def _beneath(self, parent: int, path: str, depth: int) -> Iterator[str]:
        try:
            directory = os.open(paths.basename(path), _DIRECTORY, dir_fd=parent)
        except OSError:
            return  # the run has closed it
        with closing([directory]):
            yield from self.files(directory, path, depth)


def _is_cache(path: str) -> bool:
    name = paths.basename(path)
    return name.startswith(".") or name in _CACHES or path.endswith(_GO_CACHES)
