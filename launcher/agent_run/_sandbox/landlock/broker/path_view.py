"""The file system as a run with --private-tmp sees it: some names stand for other places, as mounts would.

A path is followed here by reading links, which the run can change meanwhile. So the result is only a name to
try. Whoever uses it must check what it opens, or have the kernel do so.
"""

from __future__ import annotations

import errno
import os
from collections.abc import Sequence

from agent_run._sandbox.linux import libc
from agent_run._sandbox.posix import wire

_MAX_LINKS = 40
_MAX_STEPS = 2500  # more than any one path has. Links could add enough to keep init busy for seconds
_FROM_THE_HOST = ("read", "write", "socket", "device")


class Place:
    """Where a path leads."""

    __slots__ = ("is_displaced", "is_plain", "real", "seen")

    def __init__(self, seen: bytes, real: bytes, *, is_displaced: bool, is_plain: bool = True) -> None:
        self.seen, self.real = seen or b"/", real or b"/"  # its name for the run, and for the kernel
        self.is_displaced = is_displaced  # left to itself, the kernel would go elsewhere
        self.is_plain = is_plain  # `real` has no `..`, and had no link on its way


class PathView:
    """In here the root directory is the empty string, so that a step is always a slash and a name."""

    def __init__(self, mounts: Sequence[wire.MountSpec], listed: Sequence[str]) -> None:
        self.folders: dict[bytes, bytes] = {}  # the private directory for each shared one
        self.masked: dict[bytes, bytes] = {}  # the empty file for each hidden one
        for mount in (mount for mount in mounts if "source" in mount):
            source = os.fsencode(mount["source"])
            (self.folders if os.path.isdir(source) else self.masked)[os.fsencode(mount["path"])] = source
        self._private = tuple(source + b"/" for source in self.folders.values())
        self._writable = tuple(
            os.fsencode(mount["path"]) + b"/" for mount in mounts if mount["kind"] in ("write", "scratch")
        )
        shown = [os.fsencode(mount["path"]) for mount in mounts if mount["kind"] in _FROM_THE_HOST]
        shown += [os.path.dirname(source) for source in self.folders.values()]  # the run's own directories
        shared = tuple(folder + b"/" for folder in self.folders)
        # What is granted beneath /tmp stays the host's.
        self.granted = {path for path in (*shown, *map(os.fsencode, listed)) if path.startswith(shared)}
        self._elsewhere = {**{path: path for path in self.granted}, **self.folders, **self.masked}
        self._on_the_way = {above for path in (*self.granted, *self.folders) for above in _ancestors(path)}
        # The links that lead to a hidden file, such as a .env that several packages share.
        self.kept_links = {
            os.fsencode(link) for mount in mounts if "source" in mount for link in mount.get("pins", ())
        }
        self.pinned = {above for path in (*self._elsewhere, *self.kept_links) for above in _ancestors(path)}

    def real(self, seen: bytes) -> bytes:
        above = seen
        while above and above not in self._elsewhere:
            above = _parent(above)
        return self._elsewhere.get(above, b"") + seen[len(above) :]

    def seen(self, real: bytes) -> bytes:
        if self.is_private(real):
            for folder, source in self.folders.items():
                if (real + b"/").startswith(source + b"/"):
                    return folder + real[len(source) :]
        return real

    def is_private(self, real: bytes) -> bool:
        return (real + b"/").startswith(self._private)

    def is_writable(self, real: bytes) -> bool:
        return (real + b"/").startswith(self._writable)

    def locate(self, thread: int, directory: int, path: bytes, *, follow: bool) -> Place | None:
        """None leaves the path to the kernel. Raises OSError if it breaks off where the kernel cannot see."""
        start = b"" if path.startswith(b"/") else _link_of(thread, _name_in_proc(directory))
        if start is None or not path:
            return None
        # `native` is where the kernel would be. Once it has taken a step that we have not, it is astray.
        native, seen, is_astray, links = start, self.seen(start), False, 0
        real, pending = self.real(seen), _steps(path)
        for _ in range(_MAX_STEPS):
            if not pending:
                return Place(seen, real, is_displaced=is_astray or native != real)
            if (name := pending.pop()) in (b"", b"."):
                if not pending:  # it must be a directory
                    return Place(seen, real + b"/" + name, is_displaced=is_astray or native != real)
                continue
            # Init looks at nothing in /proc for the run, since it may see more of itself there.
            if name != b".." and (real + b"/").startswith(b"/proc/"):
                is_astray |= native != real
                pending += [name, *reversed(real.split(b"/")[2:])]
                if (start := _through_proc(thread, pending)) is None:
                    real = b"/".join([b"/proc", *reversed(pending)])
                    return Place(real, real, is_displaced=is_astray, is_plain=False)
                native, real = start, self.real(seen := self.seen(start))
                continue
            try:
                if name == b"..":
                    is_astray |= native != real
                    os.stat(real + b"/.")
                    native, seen = _parent(native), _parent(seen)
                    real, pending = self.real(seen), pending if any(pending) else [b"."]
                    continue
                step = b"/" + name
                native, seen = native + step, seen + step
                real = self._elsewhere.get(seen) or real + step
                if seen in self._on_the_way or not (follow or any(pending)):
                    continue
                target = os.readlink(real)
            except OSError as error:
                if error.errno == errno.EINVAL or (name != b".." and not any(pending)):
                    continue  # it is no link, or it is the last step and may be about to be made
                if is_astray or native != real:
                    raise
                return None
            is_astray |= native != real
            if (links := links + 1) > _MAX_LINKS:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
            is_absolute = target.startswith(b"/")
            native, seen = (b"", b"") if is_absolute else (_parent(native), _parent(seen))
            real = self.real(seen)
            pending += _steps(target)
        return None


def own_link(thread: int, path: bytes) -> bytes | None:
    """Where a link such as /proc/self/cwd or /proc/PID/cwd leads. None for any other path.

    Landlock lets init read only those of the run's processes, and its own.
    """
    _, top, process, name = [*path.split(b"/", 3), b"", b"", b""][:4]
    is_link = name in (b"cwd", b"root", b"exe") or (name.startswith(b"fd/") and name[3:].isdigit())
    if top != b"proc" or not is_link:
        return None
    if process in (b"self", b"thread-self", b"%d" % thread):
        return _link_of(thread, name)
    is_another = process.isdigit() and len(process) < 10 and not os.path.exists(b"/proc/self/task/" + process)
    return _link_of(int(process), name) if is_another and not process.startswith(b"0") else None


def _through_proc(thread: int, pending: list[bytes]) -> bytes | None:
    """Takes the steps from /proc through a link of the run's own, if the path goes on beyond one."""
    for count in (2, 3):
        link = b"/".join([b"/proc", *reversed(pending[-count:])])
        if any(pending[:-count]) and (target := own_link(thread, link)) is not None:
            del pending[-count:]
            return target
    return None


def _link_of(thread: int, name: bytes) -> bytes | None:
    try:
        target = os.readlink(b"/proc/%d/%s" % (thread, name))
    except OSError:
        return None
    return target.rstrip(b"/") if target.startswith(b"/") else None


def _name_in_proc(directory: int) -> bytes:
    return b"cwd" if directory == libc.AT_FDCWD else b"fd/%d" % directory


def _steps(path: bytes) -> list[bytes]:
    """The last comes first. It is empty if the path ends with a slash."""
    last, *others = reversed(path.split(b"/"))
    return [last, *filter(None, others)]


def _parent(path: bytes) -> bytes:
    return path.rpartition(b"/")[0]


def _ancestors(path: bytes) -> list[bytes]:
    return [path[:end] for end in range(1, len(path)) if path[end : end + 1] == b"/"]
