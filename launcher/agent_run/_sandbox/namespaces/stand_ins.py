"""What is mounted over a hidden path: an unreadable or empty file or directory, or a link."""

from __future__ import annotations

import os
import stat

from agent_run._sandbox.linux import libc
from agent_run._sandbox.namespaces import mount_calls as calls
from agent_run._sandbox.namespaces.mount_calls import BIND_ATTRIBUTES, NODEV, NOSUID, RDONLY
from agent_run._sandbox.posix import wire


class Backstage:
    """A directory that the run cannot reach. The kernel clones only what is mounted in the namespace."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._names: dict[tuple[str, int], str] = {}  # by content and mode. They stay, or none would mount
        self._copies: dict[str, int] = {}

    def file(self, content: str, mode: int) -> int:
        """A read-only file, ready to be mounted."""
        if (key := (content, mode)) not in self._names:
            self._names[key] = os.urandom(6).hex()
            calls.write_file(self.descriptor, self._names[key], content, mode)
        return self._clone(self._names[key])

    def link(self, target: str) -> int:
        """A symbolic link, ready to be mounted over a file."""
        if (key := (target, stat.S_IFLNK)) not in self._names:
            self._names[key] = os.urandom(6).hex()
            os.symlink(target, self._names[key], dir_fd=self.descriptor)
        return self._clone(self._names[key])

    def _clone(self, name: str) -> int:
        tree = calls.clone_tree(self.descriptor, name)
        calls.set_attributes(tree, RDONLY, 0)
        return tree

    def pin(self, tree: str, path: str) -> None:
        """Keep a path that has appeared in a writable tree from being renamed, as mounts._pin does."""
        if tree not in self._copies:
            place: wire.MountSpec = {"path": f"/{os.urandom(6).hex()}", "kind": "read", "create": True}
            self._copies[tree] = calls.attach(
                self.descriptor, place, calls.bind(tree, BIND_ATTRIBUTES["read"])
            )
        with wire.closing([libc.open_path(path[len(tree) + 1 :], self._copies[tree])]) as (target,):
            if not libc.is_mount_root(target):
                with wire.closing([calls.clone_tree(target)]) as (itself,):
                    calls.move(itself, target)


def stand_in(mount: wire.MountSpec, mode: int, backstage: Backstage) -> int:
    """What covers a file or directory of this mode. An empty directory has yet to be made read-only."""
    kind, content = mount["kind"], mount.get("content", "")
    if stat.S_ISDIR(mode) and kind == "empty":
        return calls.new_filesystem("tmpfs", NOSUID | NODEV, mode="755")
    if stat.S_ISDIR(mode):
        return calls.new_filesystem("tmpfs", RDONLY, mode="0")
    if kind == "link":
        return backstage.link(content)
    if kind == "hidden" and not content:
        return backstage.file("", 0)
    return backstage.file(content, 0o755 if mode & stat.S_IXUSR else 0o644)
