"""Builds a run's root directory from its Plan's mounts, and moves into it.

Sources and mount points are opened without following symbolic links. A path that another run swaps for a
link after the Plan was made therefore fails the launch, and cannot redirect a mount.
"""

from __future__ import annotations

import _socket
import errno
import os
import stat
import struct
from collections.abc import Sequence

from agent_run._sandbox.linux import libc
from agent_run._sandbox.posix import wire

_RDONLY, _NOSUID, _NODEV, _NOEXEC = 1, 2, 4, 8
_MS_PRIVATE = 1 << 18
_OPEN_TREE_CLONE = 1
_AT_SYMLINK_NOFOLLOW = 0x100
_MOVE_BY_DESCRIPTORS = 0x04 | 0x40
_FSCONFIG_SET_STRING, _FSCONFIG_CMD_CREATE = 1, 6
_MNT_DETACH = 2
_STAND_IN = ".hidden"

_BIND_ATTRIBUTES = {
    "read": _RDONLY | _NOSUID | _NODEV,
    "write": _NOSUID | _NODEV,
    # Read-only stops chmod on the node, but not its use.
    "device": _RDONLY | _NOSUID | _NOEXEC,
    "socket": _RDONLY | _NOSUID | _NODEV | _NOEXEC,
}


def enter_new_root(mounts: Sequence[wire.MountSpec], guest_socket: int = -1) -> None:
    """`mounts` has parents first, and the root itself at its head. The socket is bound, and closed here."""
    old_root = libc.open_path("/")
    _set_attributes(old_root, 0, libc.AT_RECURSIVE, propagation=_MS_PRIVATE)
    root = _new_filesystem("tmpfs", _NOSUID | _NODEV, mode="755")
    # Stacked on the old root, it hides nothing from us: absolute paths still start beneath it.
    _move(root, old_root)
    os.close(old_root)
    os.close(os.open(_STAND_IN, os.O_CREAT | os.O_EXCL, 0, dir_fd=root))
    to_seal = [root]
    umask = os.umask(0o022)
    for mount in mounts[1:]:
        try:
            if mount["kind"] == "guest":
                _listen(root, mount["path"][1:], guest_socket)
            else:
                _place(root, mount, to_seal)
        except OSError as error:
            raise OSError(error.errno, error.strerror, f"mounting {mount['path']}") from None
    os.umask(umask)
    os.unlink(_STAND_IN, dir_fd=root)
    os.fchdir(root)
    for tree in to_seal:
        _set_attributes(tree, _RDONLY, 0)
        os.close(tree)
    libc.syscall("pivot_root", b".", b".")
    libc.syscall("umount2", b".", _MNT_DETACH)
    os.chdir("/")


def _place(root: int, mount: wire.MountSpec, to_seal: list[int]) -> None:
    kind, inside = mount["kind"], mount["path"][1:]
    if mount.get("create"):
        _make_parents(root, inside)
    if kind == "link" and not mount.get("create"):
        os.close(_attach(root, mount, _detached_link(root, mount["content"])))
    elif kind == "link":
        os.symlink(mount["content"], inside, dir_fd=root)
    elif kind == "file":
        with open(os.open(inside, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o644, dir_fd=root), "wb") as file:
            file.write(os.fsencode(mount.get("content", "")))
    elif kind in _BIND_ATTRIBUTES:
        if mount.get("pins"):
            _pin(root, mount)
        os.close(_attach(root, mount, _bind(mount.get("source", mount["path"]), _BIND_ATTRIBUTES[kind])))
    elif not mount.get("create") and not _exists(root, inside):
        return  # nothing there to cover
    elif kind == "empty":
        to_seal.append(_attach(root, mount, _private_tree(root, mount)))
    else:
        os.close(_attach(root, mount, _private_tree(root, mount)))


def _detached_link(root: int, target: str) -> int:
    """A symbolic link that can be mounted over a file. Its name must stay, or it could not be mounted."""
    _make_parents(root, name := f".agent-run/links/{os.urandom(6).hex()}")
    os.symlink(target, name, dir_fd=root)
    flags = _OPEN_TREE_CLONE | os.O_CLOEXEC | _AT_SYMLINK_NOFOLLOW
    return libc.syscall("open_tree", root, name.encode(), flags)


def _listen(root: int, inside: str, descriptor: int) -> None:
    _make_parents(root, inside)
    os.fchdir(root)
    listener = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM, 0, descriptor)
    listener.bind(inside)
    listener.listen(_socket.SOMAXCONN)
    listener.close()


def _private_tree(root: int, mount: wire.MountSpec) -> int:
    kind, path = mount["kind"], mount["path"]
    if kind in ("proc", "proc-read"):
        return _new_filesystem("proc", _NOSUID | _NODEV | _NOEXEC | (_RDONLY if kind == "proc-read" else 0))
    if kind == "devpts":
        return _new_filesystem("devpts", _NOSUID | _NOEXEC, mode="620", ptmxmode="666", max="256")
    if kind != "hidden":
        is_temp = path.endswith(("/tmp", "/shm"))
        return _new_filesystem("tmpfs", _NOSUID | _NODEV, mode="1777" if is_temp else "755")
    if os.path.isdir(path):
        return _new_filesystem("tmpfs", _RDONLY, mode="0")
    tree = libc.syscall("open_tree", root, _STAND_IN.encode(), _OPEN_TREE_CLONE | os.O_CLOEXEC)
    _set_attributes(tree, _RDONLY, 0)
    return tree


def _pin(root: int, mount: wire.MountSpec) -> None:
    """Make paths in a writable tree impossible to rename or remove.

    The kernel refuses both for anything that is a mount point anywhere in the namespace. So the pins go on
    a copy of the tree that the real one then covers: mount points in plain sight would make every
    rename across them fail with EXDEV.
    """
    covered = _attach(root, mount, _bind(mount["path"], _BIND_ATTRIBUTES["read"]))
    for path in mount["pins"]:
        tree = _bind(path, _BIND_ATTRIBUTES["read"])
        target = libc.open_path(path[len(mount["path"]) + 1 :], covered)
        _move(tree, target)
        os.close(tree)
        os.close(target)
    os.close(covered)


def _attach(root: int, mount: wire.MountSpec, tree: int) -> int:
    inside = mount["path"][1:]
    if mount.get("create") and not _exists(root, inside):
        if stat.S_ISDIR(os.fstat(tree).st_mode):
            os.mkdir(inside, dir_fd=root)
        else:
            os.mknod(inside, dir_fd=root)
    target = libc.open_path(inside, root)
    _move(tree, target)
    os.close(target)
    return tree


def _make_parents(root: int, inside: str) -> None:
    directory = inside.rpartition("/")[0]
    if directory and not _exists(root, directory):
        _make_parents(root, directory)
        os.mkdir(directory, dir_fd=root)


def _exists(root: int, inside: str) -> bool:
    try:
        os.lstat(inside, dir_fd=root)
    except OSError as error:
        if error.errno != errno.ENOENT:
            raise
        return False
    return True


def _bind(path: str, attributes: int) -> int:
    source = libc.open_path(path)
    flags = _OPEN_TREE_CLONE | os.O_CLOEXEC | libc.AT_EMPTY_PATH | libc.AT_RECURSIVE
    tree = libc.syscall("open_tree", source, b"", flags)
    os.close(source)
    _set_attributes(tree, attributes, libc.AT_RECURSIVE)
    return tree


def _new_filesystem(kind: str, attributes: int, **options: str) -> int:
    context = libc.syscall("fsopen", kind.encode(), 1)
    for key, value in {"source": kind, **options}.items():
        libc.syscall("fsconfig", context, _FSCONFIG_SET_STRING, key.encode(), value.encode(), 0)
    libc.syscall("fsconfig", context, _FSCONFIG_CMD_CREATE, None, None, 0)
    tree = libc.syscall("fsmount", context, 1, attributes)
    os.close(context)
    return tree


def _set_attributes(tree: int, attributes: int, flags: int, propagation: int = 0) -> None:
    packed = struct.pack("4Q", attributes, 0, propagation, 0)
    libc.syscall("mount_setattr", tree, b"", libc.AT_EMPTY_PATH | flags, packed, len(packed))


def _move(tree: int, target: int) -> None:
    libc.syscall("move_mount", tree, b"", target, b"", _MOVE_BY_DESCRIPTORS)
