"""What a snapshot leaves out: folders that a tool rebuilds, and what the user's globs match."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Sequence

from agent_run._policy import paths

REBUILT = "a tool rebuilds it"
BY_GLOB = "it matches --snapshot-skip"
LEFT_OUT = "it is not the run's to change"
UNREADABLE = "it cannot be read"
SPECIAL = "it is a socket, a device or the kernel's"
MOUNTED = "it has been mounted or unmounted"
MOVED = "it has been moved here from a path that is skipped"
TOO_DEEP = "it lies too deep"
TOO_MANY = "the rest of this folder has too many entries"

_REBUILT_NAMES = frozenset({
    "node_modules", "__pycache__", ".venv", ".tox", ".nox", ".mypy_cache", ".pytest_cache", ".ruff_cache",
    ".gradle", ".next", ".nuxt", ".svelte-kit", ".turbo", ".parcel-cache",
})  # fmt: skip
# These names can hold source too, so the tool's own marker must be there. A marker alone is not enough:
# one run could plant it in `src`, and so hide what the next run does there.
_MARKERS = {"target": "CACHEDIR.TAG", "venv": "pyvenv.cfg", "env": "pyvenv.cfg", ".env": "pyvenv.cfg"}
_VENV_PREFIXES = (".venv", "venv")


def _marker_of(name: str) -> str | None:
    return "pyvenv.cfg" if name.startswith(_VENV_PREFIXES) else _MARKERS.get(name)


class _Glob:
    """As in .gitignore: with no slash it matches a name at any depth, else a path from the workspace."""

    def __init__(self, text: str, workspace: str) -> None:
        self.takes_back = text.startswith("!")
        text = text.removeprefix("!")
        self._needs_directory = text.endswith("/")
        self.is_name = "/" not in text.rstrip("/")
        self.parts = [part for part in text.split("/") if part not in ("", ".")]
        while self.parts[:1] == [".."]:
            workspace, self.parts = paths.parent(workspace), self.parts[1:]
        self._starts = ["/", workspace] if text.startswith("/") else [workspace]

    def matches(self, path: str, is_directory: bool) -> bool:
        if not self.parts or (self._needs_directory and not is_directory):
            return False
        if self.is_name:
            return fnmatch.fnmatchcase(paths.basename(path), self.parts[0])
        starts = (start for start in self._starts if path != start and paths.within(path, start))
        return any(self._matches_steps(paths.relative(path, start).split("/")) for start in starts)

    def _matches_steps(self, steps: list[str]) -> bool:
        reached = {0}  # how many steps the parts so far can have matched
        for part in self.parts:
            if part == "**":
                reached = set(range(min(reached), len(steps) + 1))
            else:
                reached = {n + 1 for n in reached if n < len(steps) and fnmatch.fnmatchcase(steps[n], part)}
            if not reached:
                return False
        return len(steps) in reached


class Skips:
    def __init__(self, globs: Iterable[str], roots: Sequence[str]) -> None:
        self._globs = [_Glob(text, workspace) for workspace in roots[:1] for text in globs]
        self._ways_to_roots = {path for root in roots for path in (root, *paths.ancestors(root))}
        endings = [fnmatch.translate(glob.parts[-1]) for glob in self._globs if glob.parts]
        # A quick test of a name, which spares most files the full one. None if no file can be skipped.
        self.may_match = re.compile("|".join(endings)).match if endings else None

    def why(self, path: str, is_directory: bool, holds: Callable[[str], bool]) -> str:
        """Empty if the path is not skipped. `holds` says whether it has a file of some name in it."""
        leads_to_root = path in self._ways_to_roots
        for glob in reversed(self._globs):
            if not (glob.is_name and leads_to_root) and glob.matches(path, is_directory):
                return "" if glob.takes_back else BY_GLOB
        if not is_directory or leads_to_root:
            return ""
        name = paths.basename(path)
        is_rebuilt = name in _REBUILT_NAMES or ((marker := _marker_of(name)) and holds(marker))
        return REBUILT if is_rebuilt else ""
