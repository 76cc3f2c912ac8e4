"""A run's file system, as a set of mounts. The nearest mount at or above a path decides about it."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct, structs

from agent_run._policy import paths
from agent_run._policy.known_paths import SCRATCH

Kind = Literal[
    "read",  # the host's file or tree, read-only
    "write",  # the host's file or tree
    "device",
    "socket",
    "guest",  # the socket on which the supervisor answers the run
    "scratch",  # a private, throwaway directory
    "empty",  # a read-only directory that holds only the mounts beneath it
    "hidden",  # an unreadable stand-in
    "masked",  # a file in a writable tree that init shows as empty, though no rule closes it
    "proc",
    "proc-read",
    "devpts",
    "mqueue",
    "link",
    "file",
]
FROM_HOST = ("read", "write")
_OURS = ("scratch", "empty")


class Mount(Struct, frozen=True, omit_defaults=True):
    path: str
    kind: Kind
    why: str
    content: str = ""  # a link's target, or a file's text
    pins: tuple[str, ...] = ()  # paths in a writable tree that cannot be renamed or removed
    create: bool = False  # the mount point must be made, in a directory of ours and never on the host
    source: str = ""  # where the host has it, or under landlock its stand-in, if not at `path`


def as_served(mounts: Iterable[Mount]) -> list[Mount]:
    """With each stand-in that init serves turned into the mount that a program takes it for."""

    def served(mount: Mount) -> Mount:
        if mount.kind == "empty" and mount.source and mount.path in SCRATCH:
            return structs.replace(mount, kind="scratch")
        return structs.replace(mount, kind="empty") if mount.kind == "masked" else mount

    return list(map(served, mounts))


class MountTree:
    def __init__(self, mounts: Iterable[Mount] = ()) -> None:
        self._mounts = {mount.path: mount for mount in mounts}
        self._below: dict[str, dict[str, None]] | None = None  # the paths beneath each one, once asked for

    def put(self, path: str, kind: Kind, why: str, content: str = "", *, source: str = "") -> None:
        if self._below is not None:
            _add_below(self._below, path)
        self._mounts[path] = Mount(path, kind, why, content, source=source)

    def covering(self, path: str) -> Mount:
        while path not in self._mounts:
            path = paths.parent(path)
        return self._mounts[path]

    def shows(self, path: str) -> bool:
        """Whether the run sees the host's own file at this path."""
        return self.covering(path).kind in FROM_HOST

    def beneath(self, tree: str) -> list[Mount]:
        if self._below is None:
            self._below = {}
            for path in self._mounts:
                _add_below(self._below, path)
        return [self._mounts[path] for path in self._below.get(tree, ())]

    def remove(self, mounts: Iterable[Mount]) -> None:
        for mount in mounts:
            del self._mounts[mount.path]
            if self._below is not None:
                for step in paths.ancestors(mount.path):
                    del self._below[step][mount.path]

    def put_new(self, path: str, kind: Kind, why: str, content: str) -> None:
        """Add a link or a file, if that takes no change to the host and displaces nothing."""
        if path not in self._mounts and self.covering(path).kind in _OURS and not self.beneath(path):
            self.put(path, kind, why, content)

    def finish(self, fixed: Iterable[str]) -> tuple[Mount, ...]:
        """The mounts, parents first, with pins that keep each `fixed` path where it is."""
        pins: dict[str, set[str]] = {}
        for path in {step for end in fixed for step in (end, *paths.ancestors(end))}:
            tree = self.covering(path)
            if tree.kind == "write" and tree.path != path:
                pins.setdefault(tree.path, set()).add(path)
        return tuple(
            structs.replace(
                mount,
                pins=tuple(sorted(pins.get(path, ()), reverse=True)),
                create=self.covering(paths.parent(path)).kind in _OURS,
            )
            for path, mount in sorted(self._mounts.items(), key=lambda item: item[0].split("/"))
        )


def _add_below(below: dict[str, dict[str, None]], path: str) -> None:
    for step in paths.ancestors(path):
        below.setdefault(step, {})[path] = None
