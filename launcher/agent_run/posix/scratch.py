"""The directory that holds an attempt's private home and temp directory, where no mount can."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence

from agent_run.errors import Unenforceable
from agent_run.policy import paths
from agent_run.policy.view import Mount

_PREFIX = "agent-run-"
_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def choose(caller: Mapping[str, str], granted: Sequence[str]) -> str:
    """Short, as sockets are made in it. Not /tmp first: that is the one that people grant to other runs."""
    places = [os.path.realpath(path) for path in ("/var/tmp", "/tmp", caller.get("TMPDIR") or "/tmp")]
    usable = [path for path in places if os.path.isdir(path) and os.access(path, os.W_OK | os.X_OK)]
    if not usable:
        raise Unenforceable("neither /var/tmp nor /tmp can be written. Set TMPDIR to a directory that can")
    no_exec = getattr(os, "ST_NOEXEC", 0)
    best = min(usable, key=lambda path: (paths.within_any(path, granted), os.statvfs(path).f_flag & no_exec))
    return paths.join(best, _PREFIX + os.urandom(6).hex())


def create(root: str, mounts: Sequence[Mount]) -> None:
    os.mkdir(root, 0o700)
    for mount in (mount for mount in mounts if paths.within(mount.path, root)):
        os.makedirs(mount.path if mount.kind == "scratch" else paths.parent(mount.path), 0o700, exist_ok=True)
        if mount.kind == "link":
            os.symlink(mount.content, mount.path)
        elif mount.kind == "file":
            with open(mount.path, "xb") as file:
                file.write(os.fsencode(mount.content))


def remove(root: str) -> None:
    """For once the run is gone. Directories move to the top before they are emptied, so any depth will do."""
    with contextlib.suppress(OSError):
        top = os.open(root, _DIRECTORY)
        try:
            pending, spare_names = os.listdir(top), map(str, itertools.count())
            while pending:
                name = pending.pop()
                with contextlib.suppress(OSError, NotImplementedError):
                    pending += _remove_directory(top, name, spare_names)
        finally:
            os.close(top)
        os.rmdir(root)


def _remove_directory(top: int, name: str, spare_names: Iterator[str]) -> list[str]:
    """Returns the names that its own directories now have."""
    _open_up(name, top)
    directory, moved = os.open(name, _DIRECTORY, dir_fd=top), []
    try:
        with os.scandir(directory) as entries:
            found = [(entry.name, entry.is_dir(follow_symlinks=False)) for entry in entries]
        for child, is_directory in found:
            if is_directory:
                _open_up(child, directory)
                moved.append(next(spare_names))
                os.rename(child, moved[-1], src_dir_fd=directory, dst_dir_fd=top)
            else:
                os.unlink(child, dir_fd=directory)
    finally:
        os.close(directory)
    os.rmdir(name, dir_fd=top)
    return moved


def _open_up(name: str, parent: int) -> None:
    if os.lstat(name, dir_fd=parent).st_mode & 0o700 != 0o700:
        os.chmod(name, 0o700, dir_fd=parent, follow_symlinks=False)
