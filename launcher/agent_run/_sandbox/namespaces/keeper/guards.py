"""Finds the guards that the host's changes have undone, and mounts them again. Paths are the run's own.

A mount sits on a file, not on its name. The kernel drops it when the host removes or replaces the file, and
takes it along when the host renames the file or a directory above it.
"""

from __future__ import annotations

import errno
import os
import resource
import stat
import time

from agent_run._policy.secret_names import is_env_file, is_secret_name
from agent_run._sandbox.linux import libc
from agent_run._sandbox.namespaces import mount_calls as calls
from agent_run._sandbox.namespaces.keeper.notices import Notices
from agent_run._sandbox.namespaces.mount_calls import BIND_ATTRIBUTES, RDONLY
from agent_run._sandbox.namespaces.stand_ins import Backstage, stand_in
from agent_run._sandbox.posix import wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from agent_run._sandbox.linux.init import Upkeep

_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
_OUT_OF_REACH = (errno.EACCES, errno.ESTALE, errno.ENOTCONN)  # for the run too
_TRIES = 3  # a step can fail because the host changed the path in the middle of it
_SPARE_DESCRIPTORS = 64
_SETTLING_NANOSECONDS = 3 * 10**9  # two changes in one tick of a file system's clock get the same time


class Guards:
    def __init__(self, upkeep: Upkeep, backstage: Backstage, notices: Notices) -> None:
        self._upkeep, self._backstage, self._notices = upkeep, backstage, notices
        self._mounts = {mount["path"]: mount for mount in upkeep["mounts"]}
        self._directories = set(upkeep["directories"])
        self._searched = set(upkeep["searched"])
        self._covers: dict[str, os.stat_result] = {}  # what was last seen mounted at each path
        self._most_watched = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _SPARE_DESCRIPTORS
        self._polled: dict[str, tuple[int, ...] | None] = {}  # paths that give no notice, and their versions
        self._watched: dict[str, int] = {}  # the directories that exist, and a descriptor for each
        self._by_descriptor: dict[int, str] = {}
        self._children: dict[str, list[str]] = {}
        for path in sorted({*self._mounts, *self._directories}):
            self._children.setdefault(path.rpartition("/")[0], []).append(path)
        self._out_of_reach: set[str] = set()  # from the start
        self._is_starting = True
        self._shown_secrets: set[str] = set()  # granted, or committed
        self.check_all()
        self._is_starting = False

    def check_all(self) -> None:
        """Each directory is watched before what is in it is looked at, so no change is missed."""
        for path in sorted({*self._mounts, *self._directories}):
            self._check(path)
            self._tolerating_absence(self._hide_new_secrets, path)

    def on_notice(self, descriptor: int) -> None:
        """Most notices are of the run's own work, and find nothing to do."""
        if (directory := self._by_descriptor.get(descriptor)) is None:
            return
        self._notices.ask_for_next_entry(descriptor)
        if self._look_into(directory):
            self.check_all()

    @property
    def needs_polling(self) -> bool:
        return bool(self._polled)

    def poll(self) -> None:
        """Look at the paths that cannot be watched: there are too many, or they were out of reach."""
        has_new_directory = False
        for path, earlier in list(self._polled.items()):
            self._polled[path] = version = _version(path)
            if version is None or version != earlier:
                has_new_directory |= self._check(path)
                has_new_directory |= self._look_into(path)
                self._tolerating_absence(self._pin, path)
        if has_new_directory:
            self.check_all()

    def rehearse(self) -> None:
        """Cover a file backstage. Code that has run before is twice as fast, and so the window is shorter."""
        calls.write_file(self._backstage.descriptor, "rehearsal", "", 0)
        with wire.closing([libc.open_path("rehearsal", self._backstage.descriptor)]) as (target,):
            _put_back({"path": "", "kind": "empty"}, target, [], self._backstage)

    def _look_into(self, directory: str) -> bool:
        """True if it holds a new directory, beneath which nothing has been checked."""
        changed = [path for path in self._children.get(directory, ()) if self._check(path)]
        self._tolerating_absence(self._hide_new_secrets, directory)
        return any(os.path.isdir(path) for path in changed)

    def _check(self, path: str) -> bool:
        has_changed = path in self._mounts and self._tolerating_absence(self._cover, path)
        if path in self._directories:
            has_changed |= self._tolerating_absence(self._watch, path)
        if has_changed and not self._is_starting:
            self._tolerating_absence(self._pin, path)
        return has_changed

    def _tolerating_absence(self, step: Callable[[str], bool], path: str, tries: int = _TRIES) -> bool:
        """If the path comes back, its directory gives notice. Nothing does when it comes within reach."""
        try:
            return step(path)
        except OSError as error:
            if error.errno in _ABSENT:
                return False
            if error.errno in _OUT_OF_REACH:
                if self._is_starting:
                    self._out_of_reach.add(path)
                if path not in self._out_of_reach:
                    self._polled.setdefault(path, None)
                return False
            if tries == 1:
                raise OSError(error.errno, error.strerror, path) from None
        return self._tolerating_absence(step, path, tries - 1)

    def _cover(self, path: str) -> bool:
        mount = self._mounts[path]
        if mount.get("create"):  # in a directory of ours, which the host cannot change
            return False
        with wire.closing([libc.open_path(path)]) as (target,):
            if self._is_guarded(path, target) or (path in self._upkeep["links"] and os.path.islink(path)):
                return False
            inside = [other for name, other in self._mounts.items() if name.startswith(path + "/")]
            self._covers[path] = _put_back(mount, target, inside, self._backstage)
        return True

    def _is_guarded(self, path: str, target: int) -> bool:
        """A file that the host has renamed to this path may have brought a weaker guard with it."""
        if not libc.is_mount_root(target):
            return False
        if self._mounts[path]["kind"] == "write":
            return True
        if self._is_starting:
            self._covers[path] = os.fstat(target)
        return path in self._covers and os.path.samestat(self._covers[path], os.fstat(target))

    def _watch(self, path: str) -> bool:
        if path not in self._watched and len(self._watched) >= self._most_watched:
            is_new = path not in self._polled
            self._polled.setdefault(path, None)
            return is_new
        descriptor, old = libc.open_directory(path), self._watched.get(path)
        if old is not None and os.path.sameopenfile(old, descriptor):
            os.close(descriptor)
            self._notices.ask_for_next_entry(old)
            return False
        if old is not None:
            del self._by_descriptor[old]
            os.close(old)
        self._watched[path], self._by_descriptor[descriptor] = descriptor, path
        self._notices.ask_for_next_entry(descriptor)
        return True

    def _pin(self, path: str) -> bool:
        if tree := self._upkeep["pins"].get(path):
            self._backstage.pin(tree, path)
        return bool(tree)

    def _hide_new_secrets(self, directory: str) -> bool:
        if directory not in self._searched:
            return False
        found = {f"{directory}/{name}" for name in os.listdir(directory) if is_secret_name(name)}
        new = {path for path in found if path not in self._mounts and path not in self._shown_secrets}
        if self._is_starting:
            self._shown_secrets |= new
            return False
        for path in filter(os.path.isfile, new):
            kind = "empty" if is_env_file(path.rpartition("/")[2]) else "hidden"
            self._mounts[path] = {"path": path, "kind": kind}
            self._children.setdefault(directory, []).append(path)
            self._check(path)
        return bool(new)


def _version(path: str) -> tuple[int, ...] | None:
    """It differs after any change to the path's mode or entries. None while that cannot be relied on."""
    try:
        status = os.lstat(path)
    except OSError as error:
        return (error.errno or 0,)
    if status.st_ctime_ns > time.time_ns() - _SETTLING_NANOSECONDS:
        return None
    return status.st_ino, status.st_ctime_ns


def _put_back(
    mount: wire.MountSpec, target: int, inside: list[wire.MountSpec], backstage: Backstage
) -> os.stat_result:
    """Guard the target, which the host has put in place of a guarded path. Returns what now covers it."""
    kind, mode = mount["kind"], os.fstat(target).st_mode
    tree = _bind_again(mount) if kind in BIND_ATTRIBUTES else stand_in(mount, mode, backstage)
    with wire.closing([tree]) as to_close:
        # What was granted in a directory that is shown empty must be taken while it can still be seen.
        granted = []
        for other in inside if kind == "empty" and stat.S_ISDIR(mode) else ():
            if other.get("create") and other["kind"] in BIND_ATTRIBUTES and os.path.exists(other["path"]):
                to_close.append(source := _bind_again(other))
                granted.append((other["path"].removeprefix(mount["path"]), source))
        calls.move(tree, target)
        for path, source in granted:
            calls.make_parents(tree, path[1:])
            calls.attach(tree, {"path": path, "kind": "read", "create": True}, source)
        if kind == "empty":
            calls.set_attributes(tree, RDONLY, 0)
        return os.fstat(tree)


def _bind_again(mount: wire.MountSpec) -> int:
    """The source is the run's own view of the path, which may be read-only where a grant is not."""
    tree = calls.bind(mount["path"], BIND_ATTRIBUTES[mount["kind"]])
    if mount["kind"] == "write":
        calls.set_attributes(tree, 0, 0, cleared=RDONLY)
    return tree
