"""Landlock: a second wall behind the mounts, and the only one against host sockets in a visible tree."""

from __future__ import annotations

import errno
import fcntl
import os
import stat
import struct

from agent_run.linux import libc

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from agent_run.linux.wire import MountSpec

_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR = 1, 2, 4, 8
_MAKE_CHAR, _MAKE_BLOCK = 1 << 6, 1 << 11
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
    "device": _USE_DEVICE,
    "devpts": _USE_DEVICE,
    "socket": _RESOLVE_UNIX,
    "proc": _READ | _WRITE_FILE | _TRUNCATE,
}
_RIGHTS_KNOWN_SINCE_ABI = ((9, 17), (5, 16), (3, 15), (2, 14))
_SCOPE_ABSTRACT_SOCKETS_AND_SIGNALS = 3
_RULE_PATH_BENEATH = 1


def abi() -> int:
    """0 where the kernel has no Landlock, or has it turned off."""
    try:
        return libc.syscall("landlock_create_ruleset", None, 0, 1)
    except OSError:
        return 0


class Ruleset:
    def __init__(self, abi: int, mounts: Sequence[MountSpec]) -> None:
        """To be called inside the new root."""
        self._handled = next((1 << bits) - 1 for since, bits in _RIGHTS_KNOWN_SINCE_ABI if abi >= since)
        attributes = struct.pack("3Q", self._handled, 0, _SCOPE_ABSTRACT_SOCKETS_AND_SIGNALS * (abi >= 6))
        self.descriptor = libc.syscall("landlock_create_ruleset", attributes, len(attributes), 0)
        self._allow_path("/", _READ)
        for mount in mounts:
            if mount["kind"] in _RIGHTS:
                self._allow_path(mount["path"], _RIGHTS[mount["kind"]])

    def allow_reopening(self, descriptor: int) -> None:
        """Let /dev/stdout and its kin work, with no more access than the descriptor has already."""
        mode = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
        reading = _READ_FILE if mode != os.O_WRONLY else 0
        writing = _WRITE_FILE | _TRUNCATE if mode != os.O_RDONLY else 0
        try:
            self._allow(descriptor, reading | writing)
        except OSError as error:
            if error.errno != errno.EBADFD:  # pipes and sockets, which need no rule
                raise

    def enforce(self) -> None:
        libc.syscall("landlock_restrict_self", self.descriptor, 0)

    def _allow_path(self, path: str, rights: int) -> None:
        try:
            descriptor = libc.open_path(path)
        except (FileNotFoundError, PermissionError):
            return  # out of the run's reach anyway
        self._allow(descriptor, rights)
        os.close(descriptor)

    def _allow(self, descriptor: int, rights: int) -> None:
        if not stat.S_ISDIR(os.fstat(descriptor).st_mode):
            rights &= _FOR_FILES
        if rights & self._handled:
            rule = struct.pack("=Qi", rights & self._handled, descriptor)
            libc.syscall("landlock_add_rule", self.descriptor, _RULE_PATH_BENEATH, rule, 0)
