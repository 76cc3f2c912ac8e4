"""The directory that holds an attempt's private home and temp directory, where no mount can."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Mapping, Sequence

from agent_run._policy import paths
from agent_run._sandbox.posix.spelling import as_listed
from agent_run._sandbox.posix.wire import closing
from agent_run.errors import Unenforceable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from agent_run._policy.mount_tree import Mount

_PREFIX = "agent-run-"
_O_PATH = 0o10000000  # Linux's
_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def _places(caller: Mapping[str, str]) -> list[str]:
    """Short, as sockets are made there. Not /tmp first: that is the one that people grant to runs."""
    places = ("/var/tmp", "/tmp", caller.get("TMPDIR") or "/tmp")
    return [as_listed(os.path.realpath(path)) for path in places]


def parents(caller: Mapping[str, str]) -> list[str]:
    """Each holds those of all the account's runs, so that one guard keeps a run out of the others'."""
    return list(filter(_is_ours, dict.fromkeys(map(_parent_in, _places(caller)))))


def _parent_in(place: str) -> str:
    return paths.join(place, f"{_PREFIX}{os.geteuid()}")


def _is_ours(path: str) -> bool:
    try:
        status = os.lstat(path)
    except OSError:
        return False
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o077


def choose(caller: Mapping[str, str]) -> str:
    no_exec = getattr(os, "ST_NOEXEC", 0)
    usable = [path for path in _places(caller) if os.access(path, os.W_OK | os.X_OK)]
    for parent in map(_parent_in, sorted(usable, key=lambda path: os.statvfs(path).f_flag & no_exec)):
        with contextlib.suppress(OSError):
            os.mkdir(parent, 0o700)
        if _is_ours(parent):
            return paths.join(parent, os.urandom(6).hex())
    raise Unenforceable("no private directory can be made in /var/tmp or /tmp. Set TMPDIR to where one can")


def create(root: str, mounts: Sequence[Mount]) -> None:
    os.mkdir(root, 0o700)
    for mount in (mount for mount in mounts if paths.within(mount.path, root)):
        os.makedirs(mount.path if mount.kind == "scratch" else paths.parent(mount.path), 0o700, exist_ok=True)
        if mount.kind == "link":
            os.symlink(mount.content, mount.path)
        elif mount.kind == "file":
            with open(mount.path, "xb") as file:
                file.write(os.fsencode(mount.content))
            if mount.content.startswith("#!"):
                os.chmod(mount.path, 0o700)


def remove(root: str) -> None:
    """For once the run is gone. Directories move to the top before they are emptied, so any depth will do.

    Another process may be removing it too, or have been killed while it did.
    """
    with contextlib.suppress(OSError):
        with closing([os.open(root, _DIRECTORY)]) as (top,):
            tried = set[str]()
            while untried := (listed := set(os.listdir(top))) - tried:
                tried = listed
                for name in untried:
                    with contextlib.suppress(OSError):
                        if stat.S_ISDIR(os.lstat(name, dir_fd=top).st_mode):
                            _remove_directory(top, name)
                        else:
                            os.unlink(name, dir_fd=top)
        os.rmdir(root)


def _remove_directory(top: int, name: str) -> None:
    """Its own directories move to the top."""
    _open_up(name, top)
    with closing([os.open(name, _DIRECTORY, dir_fd=top)]) as (directory,):
        with os.scandir(directory) as entries:
            found = [(entry.name, entry.is_dir(follow_symlinks=False)) for entry in entries]
        for child, is_directory in found:
            with contextlib.suppress(OSError):
                if is_directory:
                    _open_up(child, directory)
                    os.rename(child, os.urandom(8).hex(), src_dir_fd=directory, dst_dir_fd=top)
                else:
                    os.unlink(child, dir_fd=directory)
    os.rmdir(name, dir_fd=top)


def _open_up(name: str, parent: int) -> None:
    """Let the owner into a directory, without following a link."""
    if os.lstat(name, dir_fd=parent).st_mode & 0o700 == 0o700:
        return
    if os.uname().sysname == "Darwin":
        os.chmod(name, 0o700, dir_fd=parent, follow_symlinks=False)
        return
    # Before glibc 2.32, chmod always follows links.
    with closing([os.open(name, _DIRECTORY | _O_PATH, dir_fd=parent)]) as (handle,):
        os.chmod(f"/proc/self/fd/{handle}", 0o700)
