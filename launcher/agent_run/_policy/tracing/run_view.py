"""The file system as a run sees it, worked out from its Plan and from what it has made so far."""

from collections.abc import Callable
from typing import TypeVar

from msgspec.structs import replace

from agent_run._policy import paths
from agent_run._policy.facts import Facts
from agent_run._policy.layout import OWN_DIRECTORY
from agent_run._policy.mount_tree import FROM_HOST, MountTree, as_served
from agent_run._policy.plan import Plan
from agent_run._policy.tracing.access import Access, Host

CLOSED = ("empty", "hidden")  # kinds of mount
_Value = TypeVar("_Value")
_MAX_LINKS_FOLLOWED = 40
_MAX_REMEMBERED = 20_000


class RunView:
    def __init__(self, plan: Plan, facts: Facts, host: Host) -> None:
        self._plan, self._facts, self._host = plan, facts, host
        self.tree = MountTree(as_served(plan.mounts))
        self.has_own_root = not facts.scratch
        self._planned = {step for mount in plan.mounts for step in (mount.path, *paths.ancestors(mount.path))}
        # The run may have removed a link by the time that its use is judged, and some are out of our sight.
        self._links: dict[str, str] = {}
        self._made: dict[str, bool] = {}  # in front of something of the host's. True: with all beneath it

    def resolve(self, access: Access, note_link: Callable[[str], None]) -> Access | None:
        """With a path that has no links. None for what is the run's own anyway, or leads nowhere."""
        pending, current, links_left = access.path.split("/")[::-1], "/", _MAX_LINKS_FOLLOWED
        while pending:
            if (name := pending.pop()) in ("", "."):
                continue
            if name == ".." and not self.sees(current) and self._host.kind(self.on_host(current)) == "folder":
                return replace(access, action="probe", path=current)  # the run gets no further
            step = paths.parent(current) if name == ".." else paths.join(current, name)
            if step == "/proc":
                return None
            target = self._target(step) if pending or access.follows else None
            if target is None:
                current = step
            elif (links_left := links_left - 1) < 0:
                return None
            else:
                note_link(step)
                pending += target.split("/")[::-1]
                current = "/" if target.startswith("/") else current
        return replace(access, path=current)

    def _target(self, path: str) -> str | None:
        mount = self.tree.covering(path)
        if mount.kind == "link":
            # One into the launcher's own files stands for the host's file in this place.
            return None if paths.within(mount.content, OWN_DIRECTORY) else mount.content
        is_the_hosts = mount.kind in FROM_HOST or not (self.has_own_root or mount.source)
        kind = self._host.kind(path) if is_the_hosts else None
        if kind == "link":
            return self._links.get(path) or self._host.target(path)
        return None if kind else self._links.get(path)

    def on_host(self, path: str) -> str:
        """What the program was after. By `~` it means the account's home, wherever the run has its own."""
        home, homes = self._plan.home, self._facts.homes
        if homes and home != homes[0] and paths.within(path, home):
            return homes[0] + path[len(home) :]
        return path

    def is_private(self, path: str) -> bool:
        """Whether it lies in a writable folder that the run has in place of the host's."""
        mount = self.tree.covering(path)
        return mount.kind == "scratch" or mount.path == self._facts.kept_home

    def sees(self, path: str) -> bool:
        """False where the run is told that there is no such file, whatever the host has."""
        is_covered = self.has_own_root and self.tree.covering(path).kind in CLOSED
        return not (is_covered or self.is_private(path)) or self.has(path)

    def is_kept(self, path: str) -> bool:
        return bool(self._facts.kept_home) and paths.within(path, self._facts.kept_home)

    def has(self, path: str) -> bool:
        """Whether the run finds something here, for a path where it does not see the host's."""
        if path in self._planned or self.has_made(path):
            return True
        return self.is_kept(path) and self._host.kind(path) is not None

    def has_made(self, path: str) -> bool:
        return path in self._made or any(self._made.get(above) for above in paths.ancestors(path))

    def note(self, access: Access, path: str) -> None:
        """The run has added, removed or replaced this entry."""
        self._links.pop(path, None)
        if access.action == "symlink":
            _remember(self._links, path, access.detail)
        if access.action == "remove":
            return
        is_in_front = self.is_private(path) and self._host.kind(self.on_host(path)) is not None
        if access.action == "bind" or (is_in_front and path not in self._planned):
            _remember(self._made, path, access.action == "replace" or access.detail == "rename")


def _remember(known: dict[str, _Value], path: str, value: _Value) -> None:
    if len(known) >= _MAX_REMEMBERED:
        del known[next(iter(known))]
    known[path] = value
