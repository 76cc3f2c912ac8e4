"""Landlock rules from a Plan's mounts: a second wall behind real mounts, or the only one."""

from __future__ import annotations

import errno
import fcntl
import os
import stat
import struct
from collections.abc import Iterable, Sequence

from agent_run._sandbox.linux import libc
from agent_run._sandbox.linux.rule_targets import RuleTargets, check_still_readable
from agent_run._sandbox.posix import wire
from agent_run._sandbox.posix.wire import closing

_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR = 1, 2, 4, 8
_MAKE_CHAR, _MAKE_SOCK, _MAKE_BLOCK, _REFER = 1 << 6, 1 << 9, 1 << 11, 1 << 13
_TRUNCATE, _IOCTL_DEV, _RESOLVE_UNIX = 1 << 14, 1 << 15, 1 << 16
_FOR_FILES = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE | _IOCTL_DEV | _RESOLVE_UNIX
_READ = _EXECUTE | _READ_FILE | _READ_DIR
# Sockets that the run made itself are exempt from RESOLVE_UNIX, so only `socket:` needs that right.
_WRITE = ((1 << 15) - 1) & ~(_MAKE_CHAR | _MAKE_BLOCK)
_USE_DEVICE = _READ_FILE | _WRITE_FILE | _TRUNCATE | _IOCTL_DEV
_RIGHTS = {
    "read": _READ,
    "write": _WRITE,
    "scratch": _WRITE,
    "mqueue": _WRITE,  # without this rule mq_open fails, although it names no path
    "device": _USE_DEVICE,
    "devpts": _USE_DEVICE,
    "socket": _RESOLVE_UNIX,
    "guest": _RESOLVE_UNIX,
    "proc": _READ | _WRITE_FILE | _TRUNCATE,
    "proc-read": _READ,
}
_RIGHTS_KNOWN_SINCE_ABI = ((9, 17), (5, 16), (3, 15), (2, 14))
_SCOPE_ABSTRACT_SOCKETS, _SCOPE_SIGNALS = 1, 2
ABI_WITH_UDP = 10
_PORT_RIGHTS_KNOWN_SINCE_ABI = ((ABI_WITH_UDP, 4), (4, 2), (0, 0))  # to bind and to connect: TCP, then UDP
_EVERYTHING = -1


def abi() -> int:
    """0 where the kernel has no Landlock, or has it turned off."""
    try:
        return libc.syscall("landlock_create_ruleset", None, 0, 1)
    except OSError:
        return 0


def behind_mounts(abi: int, mounts: Sequence[wire.MountSpec]) -> Ruleset:
    """To be called inside the new root."""
    ruleset = Ruleset(abi, _EVERYTHING, _SCOPE_ABSTRACT_SOCKETS | _SCOPE_SIGNALS)
    ruleset.toolchains = _toolchains(mounts)
    ruleset.allow_path("/", _READ)
    for mount in mounts:
        ruleset.allow_path(mount["path"], _RIGHTS.get(mount["kind"], 0))
    return ruleset


def around_init(abi: int, mounts: Sequence[wire.MountSpec]) -> Ruleset:
    """The layer that all commands share, so that they reach each other's sockets. Init binds under it too."""
    ruleset = Ruleset(abi, _MAKE_SOCK | _REFER | _RESOLVE_UNIX, _SCOPE_ABSTRACT_SOCKETS | _SCOPE_SIGNALS)
    for mount in mounts:
        ruleset.allow_path(mount["path"], _RIGHTS.get(mount["kind"], 0))
    return ruleset


def without_mounts(
    abi: int,
    mounts: Sequence[wire.MountSpec],
    listed: Sequence[str],
    *,
    alone: bool,
    is_offline: bool = False,
) -> Ruleset:
    """Each command's own layer. One that is `alone` has no other command to signal."""
    ruleset = Ruleset(abi, ~_RESOLVE_UNIX, _SCOPE_SIGNALS if alone else 0, denies_ports=is_offline)
    ruleset.toolchains = _toolchains(mounts)
    holes = _Holes([mount["path"] for mount in mounts if mount["kind"] in ("hidden", "empty")], listed)
    for mount in mounts:
        _allow_all_but(ruleset, mount["path"], _RIGHTS.get(mount["kind"], 0), holes)
    # A new terminal's other end comes from init, since /dev/pts also holds the account's own terminals.
    ruleset.allow_path(os.path.realpath("/dev/ptmx"), _USE_DEVICE)
    return ruleset


def _toolchains(mounts: Sequence[wire.MountSpec]) -> tuple[str, ...]:
    return tuple(f"{mount['path']}/" for mount in mounts if mount.get("why") == "a toolchain")


class _Holes:
    """The closed paths, by the directories on the way to them."""

    def __init__(self, closed: Sequence[str], listed: Sequence[str]) -> None:
        self.closed, self.listed = set(closed), set(listed)
        self.ways: dict[str, set[str]] = {}  # the names in each directory that are closed, or lead to a hole
        for path in closed:
            while path:
                path, _, name = path.rpartition("/")
                self.ways.setdefault(path or "/", set()).add(name)


def _allow_all_but(ruleset: Ruleset, path: str, rights: int, holes: _Holes, is_entry: bool = False) -> None:
    if path not in holes.ways or not rights:
        ruleset.allow_path(path, rights, is_entry=is_entry)
        return
    prefix = path.rstrip("/") + "/"
    if rights != _READ:
        hole = min(hole for hole in holes.closed if hole.startswith(prefix))
        raise RuntimeError(f"{hole} cannot be closed inside the writable {path}")
    if path not in holes.listed:
        ruleset.allow_path(path, _READ_DIR, is_entry=is_entry)
    for name in sorted(ruleset.allow_reading_entries(path, left_out=holes.ways[path])):
        if prefix + name not in holes.closed:
            _allow_all_but(ruleset, prefix + name, rights, holes, is_entry=True)


class Ruleset:
    def __init__(self, abi: int, rights: int, scopes: int, *, denies_ports: bool = False) -> None:
        known = next((1 << bits) - 1 for since, bits in _RIGHTS_KNOWN_SINCE_ABI if abi >= since)
        self._handled = known & rights
        ports = next((1 << bits) - 1 for since, bits in _PORT_RIGHTS_KNOWN_SINCE_ABI if abi >= since)
        attributes = struct.pack("3Q", self._handled, ports if denies_ports else 0, scopes if abi >= 6 else 0)
        self.descriptor = libc.syscall("landlock_create_ruleset", attributes, len(attributes), 0)
        self._add_rule = libc.landlock_rule_adder(self.descriptor)
        self._targets = RuleTargets()
        self.toolchains: tuple[str, ...] = ()  # nobody asked for these, so they need not be listable

    def allow_terminal(self, descriptor: int) -> None:
        self._allow(descriptor, _USE_DEVICE)

    def allow_reopening(self, descriptor: int) -> None:
        """Let /dev/stdout and its kin work, with no more access than the descriptor has already."""
        mode = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
        reading = _READ_FILE if mode in (os.O_RDONLY, os.O_RDWR) else 0
        writing = _WRITE_FILE | _TRUNCATE if mode in (os.O_WRONLY, os.O_RDWR) else 0
        try:
            self._allow(descriptor, reading | writing)
        except OSError as error:
            if error.errno != errno.EBADFD:  # pipes and sockets, which need no rule
                raise

    def enforce(self) -> None:
        """Raises Unenforceable if a rule turns out to grant nothing."""
        samples = self._targets.readable_now()
        libc.syscall("landlock_restrict_self", self.descriptor, 0)
        check_still_readable(samples)

    def stop_checking(self) -> None:
        """For when one command has passed. A tree that the host replaces later must not bar the next."""
        self._targets.forget_samples()

    def allow_path(self, path: str, rights: int, *, is_entry: bool = False) -> None:
        """A rule on a symbolic link says nothing about its target. An entry is one of many in its tree."""
        try:
            descriptors = [libc.open_path(path)] if rights & self._handled else []
        except (FileNotFoundError, PermissionError):
            return  # out of the run's reach anyway
        with closing(descriptors):
            for descriptor in descriptors:
                self._allow(descriptor, rights)
                self._keep_in_force(path, descriptor, os.fstat(descriptor), rights & self._handled, is_entry)

    def allow_reading_entries(self, directory: str, *, left_out: set[str]) -> list[str]:
        """Returns the names that it found and left out."""
        try:
            opened = libc.open_directory(directory)
        except (FileNotFoundError, PermissionError):
            return []
        with closing([opened]):
            names = os.listdir(opened)
            wanted = (name for name in names if name not in left_out)
            self._allow_reading_each(directory.rstrip("/"), opened, wanted)
        return list(left_out.intersection(names))

    def _allow_reading_each(self, directory: str, opened: int, names: Iterable[str]) -> None:
        """This loop is most of a launch beside a large directory, so it makes no call that it can spare."""
        for_directories = _READ & self._handled
        for_files = for_directories & _FOR_FILES
        needing_nothing: set[tuple[int, int, bool]] = set()
        for name in names:
            try:
                descriptor = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=opened)
            except (FileNotFoundError, PermissionError):
                continue
            try:
                status = os.fstat(descriptor)
                kind = stat.S_IFMT(status.st_mode)
                if kind == stat.S_IFLNK:
                    continue
                self._add_rule(for_directories if kind == stat.S_IFDIR else for_files, descriptor)
                # One of these stands for all, unless each must be held or tried.
                if (alike := (status.st_dev, kind, status.st_nlink > 1)) not in needing_nothing:
                    self._keep_in_force(f"{directory}/{name}", descriptor, status, for_directories, True)
                    if self._targets.keeps_rule(status):
                        needing_nothing.add(alike)
            finally:
                os.close(descriptor)

    def _keep_in_force(
        self, path: str, descriptor: int, status: os.stat_result, rights: int, is_entry: bool
    ) -> None:
        if stat.S_ISLNK(status.st_mode):
            return
        is_held = self._targets.hold(path, descriptor, status)
        # A container's /etc often has files of its host's, which few runs read.
        if rights & _READ_DIR and not (is_entry and path.startswith("/etc/")):
            files, listing = bool(rights & _READ_FILE), not f"{path}/".startswith(self.toolchains)
            self._targets.expect_readable(
                path, status, is_held=is_held, is_entry=is_entry, files=files, listing=listing
            )
        if rights & _READ_DIR and rights & _WRITE_FILE:
            self._targets.expect_mounts_beneath(path, self.toolchains)

    def _allow(self, descriptor: int, rights: int) -> None:
        if not stat.S_ISDIR(os.fstat(descriptor).st_mode):
            rights &= _FOR_FILES
        if rights & self._handled:
            self._add_rule(rights & self._handled, descriptor)
