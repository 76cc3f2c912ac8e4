"""Modes, owners, times, extended attributes and truncation: only of files that the run may write."""

import errno
import os
import stat
import struct
from collections.abc import Sequence

from agent_run._sandbox.landlock.broker.call import Call, failure, name_of
from agent_run._sandbox.linux import libc
from agent_run._sandbox.posix import portable

_AT_SYMLINK_NOFOLLOW = 0x100
_MAX_XATTR_BYTES = 65536
_NOT_ON_DISK = ("pipe:[", "socket:[", "/memfd:")

# How a call names its file, which argument holds its flags, and what it changes.
_BY_PATH, _BY_LINK, _BY_DESCRIPTOR, _AT = "path", "link", "descriptor", "at"
CALLS = {
    "chmod": (_BY_PATH, None, "mode"),
    "fchmod": (_BY_DESCRIPTOR, None, "mode"),
    "fchmodat": (_AT, None, "mode"),
    "fchmodat2": (_AT, 3, "mode"),
    "chown": (_BY_PATH, None, "owner"),
    "lchown": (_BY_LINK, None, "owner"),
    "fchown": (_BY_DESCRIPTOR, None, "owner"),
    "fchownat": (_AT, 4, "owner"),
    "utime": (_BY_PATH, None, "times"),
    "utimes": (_BY_PATH, None, "times"),
    "futimesat": (_AT, None, "times"),
    "utimensat": (_AT, 3, "times"),
    "setxattr": (_BY_PATH, None, "attribute"),
    "lsetxattr": (_BY_LINK, None, "attribute"),
    "fsetxattr": (_BY_DESCRIPTOR, None, "attribute"),
    "removexattr": (_BY_PATH, None, "no-attribute"),
    "lremovexattr": (_BY_LINK, None, "no-attribute"),
    "fremovexattr": (_BY_DESCRIPTOR, None, "no-attribute"),
    "truncate": (_BY_PATH, None, "size"),
}


class Attributes:
    def __init__(self, writable: Sequence[str]) -> None:
        self._writable = tuple(f"{path}/" for path in writable)

    def answer(self, call: Call) -> None:
        naming, flags_index, change = CALLS[call.name]
        file = _file_of(call, naming, 0 if flags_index is None else call.integer(flags_index))
        if not self._is_writable(file):
            raise failure(errno.EACCES)
        _change(call, file, change, 2 if naming == _AT else 1)
        call.notification.succeed()

    def open_truncating(self, call: Call, directory: int, path_index: int) -> None:
        """O_RDONLY with O_TRUNC, on a file that exists."""
        flags = call.integer(path_index + 1)
        file = call.resolve(directory, call.text(path_index), follow=not flags & os.O_NOFOLLOW)
        if flags & os.O_EXCL or not (self._is_writable(file) and stat.S_ISREG(os.fstat(file).st_mode)):
            raise failure(errno.EACCES)
        truncated = os.open(name_of(file), os.O_RDONLY | os.O_TRUNC | os.O_NONBLOCK)
        call.notification.give(call.hold(truncated), flags)

    def _is_writable(self, file: int) -> bool:
        """Landlock lets no file be moved or linked into these trees, so the answer cannot go stale."""
        path = os.readlink(name_of(file))
        if path.startswith(_NOT_ON_DISK):
            return not path.startswith("/") or os.fstat(file).st_nlink == 0
        return f"{path}/".startswith(self._writable)


def _file_of(call: Call, naming: str, flags: int) -> int:
    if naming == _BY_DESCRIPTOR or (naming == _AT and "time" in call.name and not call.arguments[1]):
        if call.integer(0) < 0:
            raise failure(errno.EBADF)
        return call.file(call.integer(0))
    if naming != _AT:
        return call.resolve(libc.AT_FDCWD, call.text(0), follow=naming == _BY_PATH)
    if flags & ~(_AT_SYMLINK_NOFOLLOW | libc.AT_EMPTY_PATH):
        raise failure(errno.EINVAL)
    if not (path := call.text(1)) and flags & libc.AT_EMPTY_PATH:
        return call.file(call.integer(0))
    return call.resolve(call.integer(0), path, follow=not flags & _AT_SYMLINK_NOFOLLOW)


def _change(call: Call, file: int, change: str, first: int) -> None:
    """`first` is the index of the argument that follows the file's name."""
    name = name_of(file)
    if change == "mode":
        if stat.S_ISLNK(os.fstat(file).st_mode):
            raise failure(errno.EOPNOTSUPP)
        os.chmod(name, call.arguments[first] & 0o7777)
    elif change == "owner":
        owner, group = (-1 if call.integer(i) == -1 else call.integer(i) % 2**32 for i in (first, first + 1))
        os.chown(name, owner, group)
    elif change == "times":
        libc.syscall("utimensat", libc.AT_FDCWD, name.encode(), _times(call, first), 0)
    elif change == "attribute":
        if (size := call.arguments[first + 2]) > _MAX_XATTR_BYTES:
            raise failure(errno.E2BIG)
        portable.setxattr(name, call.text(first), call.read(first + 1, size), call.integer(first + 3))
    elif change == "no-attribute":
        portable.removexattr(name, call.text(first))
    else:
        if not stat.S_ISREG(os.fstat(file).st_mode):
            raise failure(errno.EISDIR if os.path.isdir(name) else errno.EINVAL)
        # Without waiting, as someone may hold a lease on it.
        os.ftruncate(call.hold(os.open(name, os.O_WRONLY | os.O_NONBLOCK)), call.arguments[first])


def _times(call: Call, index: int) -> bytes | None:
    """As two timespecs."""
    if not call.arguments[index]:
        return None
    if call.name == "utime":
        accessed, modified = struct.unpack("2q", call.read(index, 16))
        return struct.pack("4q", accessed, 0, modified, 0)
    if call.name == "utimensat":
        return call.read(index, 32)
    accessed, accessed_micro, modified, modified_micro = struct.unpack("4q", call.read(index, 32))
    return struct.pack("4q", accessed, accessed_micro * 1000, modified, modified_micro * 1000)
