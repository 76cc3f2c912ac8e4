"""The commonest calls on the run's private /tmp, which init makes itself. That beats a redirect.

Init is not under the command's Landlock rules. So it opens a place with no link followed, which proves that
the file lies where its name says, and it opens or changes files only in the private directories. It only
looks at others, which Landlock lets the run do too.
"""

from __future__ import annotations

import errno
import fcntl
import os
import stat

from agent_run._sandbox.landlock.broker.call import Call, Umask, failure, name_of
from agent_run._sandbox.landlock.broker.path_view import PathView, Place
from agent_run._sandbox.linux import libc

_AT_REMOVEDIR, _AT_STATX_SYNC_TYPE = 0x200, 0x6000
_STAT_BYTES, _STATX_BYTES = 144 if libc.MACHINE == "x86_64" else 128, 256
_TMPFILE = os.O_TMPFILE & ~os.O_DIRECTORY


def answer(view: PathView, call: Call, places: list[Place], index: int) -> bool:
    """False if the caller must make the call itself. `index` is that of the argument after the first path."""
    place, name = places[0], call.name
    if not all(place.is_plain for place in places):
        return False
    try:
        if name in ("stat", "lstat", "newfstatat", "statx"):
            _describe(call, _handle(call, place.real), index)
        elif name in ("access", "faccessat", "faccessat2"):
            return _check_access(call, _handle(call, place.real), call.integer(index))
        elif name in ("readlink", "readlinkat"):
            if not stat.S_ISLNK(os.fstat(link := _handle(call, place.real)).st_mode):
                raise failure(errno.EINVAL)
            give_link(call, os.readlink(b"", dir_fd=link), index)
        elif name in ("open", "openat"):
            is_ours = view.is_private(place.real) or place.seen in view.masked
            return is_ours and _open(call, place.real, call.integer(index), call.integer(index + 1))
        else:
            return all(view.is_private(_split(place.real)[0]) for place in places) and _change(
                call, places, index
            )
    except OSError as error:
        if error.errno == errno.ELOOP:  # a link has appeared
            return False
        raise
    return True


def give_link(call: Call, target: bytes, index: int) -> None:
    """Answers readlink."""
    if (size := call.integer(index + 1)) <= 0:
        raise failure(errno.EINVAL)
    call.write(index, target[:size])
    call.notification.succeed(len(target[:size]))


def _handle(call: Call, real: bytes) -> int:
    return call.hold(libc.open_path(os.fsdecode(real)))


def _split(real: bytes) -> tuple[bytes, bytes]:
    """The name keeps its slash."""
    folder = real.rstrip(b"/").rpartition(b"/")[0]
    return folder, real[len(folder) + 1 :]


def _describe(call: Call, file: int, index: int) -> None:
    if call.name == "statx":
        flags, status = (
            libc.AT_EMPTY_PATH | call.integer(2) & _AT_STATX_SYNC_TYPE,
            libc.buffer(bytes(_STATX_BYTES)),
        )
        libc.syscall("statx", file, b"", flags, call.integer(3), status)
        call.write(4, status.raw)
    else:
        libc.syscall("newfstatat", file, b"", status := libc.buffer(bytes(_STAT_BYTES)), libc.AT_EMPTY_PATH)
        call.write(index, status.raw)
    call.notification.succeed()


def _check_access(call: Call, file: int, mode: int) -> bool:
    """Python does not say why access is refused, so the caller finds that out."""
    if is_allowed := os.access(name_of(file), mode):
        call.notification.succeed()
    return is_allowed


def _open(call: Call, real: bytes, flags: int, mode: int) -> bool:
    """Only a file or a directory, since opening anything else can block. An O_PATH handle cannot be given."""
    if flags & (os.O_PATH | _TMPFILE):
        return False
    try:
        existing = _handle(call, real)
    except FileNotFoundError:
        if not flags & os.O_CREAT:
            raise
        return _create(call, real, flags, mode)
    if stat.S_IFMT(os.fstat(existing).st_mode) not in (stat.S_IFREG, stat.S_IFDIR):
        return False
    # Without waiting, as someone may hold a lease on it.
    file = call.hold(os.open(name_of(existing), flags & ~os.O_NOFOLLOW | os.O_NONBLOCK))
    fcntl.fcntl(file, fcntl.F_SETFL, flags)
    call.notification.give(file, flags)
    return True


def _create(call: Call, real: bytes, flags: int, mode: int) -> bool:
    above, name = _split(real)
    folder = _handle(call, above)
    try:
        with Umask(call):
            file = call.hold(os.open(name, flags | os.O_EXCL, mode & 0o7777, dir_fd=folder))
    except FileExistsError:
        return False
    try:
        call.notification.give(file, flags)
    except OSError as error:
        if error.errno == errno.EMFILE:  # the kernel would have made no file, and the caller may try again
            os.unlink(name, dir_fd=folder)
        raise
    return True


def _change(call: Call, places: list[Place], index: int) -> bool:
    """None of these calls follows a link in its last step."""
    kind = call.name.removesuffix("at")
    if kind not in ("mkdir", "rmdir", "unlink", "symlink", "rename") or (
        call.name == "unlinkat" and call.integer(2) & ~_AT_REMOVEDIR
    ):
        return False
    (folder, name), *others = [
        (_handle(call, above), last) for above, last in (_split(p.real) for p in places)
    ]
    if kind == "mkdir":
        with Umask(call):
            os.mkdir(name, call.integer(index) & 0o7777, dir_fd=folder)
    elif kind == "rmdir" or (call.name == "unlinkat" and call.integer(2)):
        os.rmdir(name, dir_fd=folder)
    elif kind == "unlink":
        os.unlink(name, dir_fd=folder)
    elif kind == "symlink":
        os.symlink(call.text(0), name, dir_fd=folder)
    else:
        os.rename(name, others[0][1], src_dir_fd=folder, dst_dir_fd=others[0][0])
    call.notification.succeed()
    return True
