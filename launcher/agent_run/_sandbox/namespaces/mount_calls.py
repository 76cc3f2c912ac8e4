"""The kernel's mount calls. A tree is a descriptor for a mount, which need not be attached yet."""

from __future__ import annotations

import errno
import os
import stat
import struct

from agent_run._sandbox.linux import libc
from agent_run._sandbox.posix import wire

RDONLY, NOSUID, NODEV, NOEXEC = 1, 2, 4, 8
_OPEN_TREE_CLONE, _AT_SYMLINK_NOFOLLOW = 1, 0x100
_MOVE_BY_DESCRIPTORS = 0x04 | 0x40
_FSCONFIG_SET_STRING, _FSCONFIG_CMD_CREATE = 1, 6

BIND_ATTRIBUTES = {
    "read": RDONLY | NOSUID | NODEV,
    "write": NOSUID | NODEV,
    # Read-only stops chmod on the node, but not its use.
    "device": RDONLY | NOSUID | NOEXEC,
    "socket": RDONLY | NOSUID | NODEV | NOEXEC,
}


def attach(root: int, mount: wire.MountSpec, tree: int) -> int:
    inside = mount["path"][1:]
    if mount.get("create"):
        try:
            (os.mkdir if stat.S_ISDIR(os.fstat(tree).st_mode) else os.mknod)(inside, dir_fd=root)
        except OSError:
            if not exists(root, inside):
                raise
    target = libc.open_path(inside, root)
    move(tree, target)
    os.close(target)
    return tree


def make_parents(root: int, inside: str) -> None:
    directory = inside.rpartition("/")[0]
    if directory and not exists(root, directory):
        make_parents(root, directory)
        os.mkdir(directory, dir_fd=root)


def exists(root: int, inside: str) -> bool:
    try:
        os.lstat(inside, dir_fd=root)
    except OSError as error:
        if error.errno != errno.ENOENT:
            raise
        return False
    return True


def write_file(directory: int, name: str, content: str, mode: int) -> None:
    with wire.closing([os.open(name, os.O_CREAT | os.O_EXCL | os.O_WRONLY, mode, dir_fd=directory)]) as (
        file,
    ):
        data = os.fsencode(content)
        while data:
            data = data[os.write(file, data) :]


def bind(path: str, attributes: int) -> int:
    with wire.closing([libc.open_path(path)]) as (source,):
        tree = clone_tree(source)
    set_attributes(tree, attributes, libc.AT_RECURSIVE)
    return tree


def clone_tree(source: int, entry: str = "") -> int:
    """Of the source itself, or of an entry in it, even if that is a link."""
    flags = _OPEN_TREE_CLONE | os.O_CLOEXEC | libc.AT_EMPTY_PATH | libc.AT_RECURSIVE | _AT_SYMLINK_NOFOLLOW
    return libc.syscall("open_tree", source, entry.encode(), flags)


def new_filesystem(kind: str, attributes: int, **options: str) -> int:
    context = libc.syscall("fsopen", kind.encode(), 1)
    for key, value in {"source": kind, **options}.items():
        libc.syscall("fsconfig", context, _FSCONFIG_SET_STRING, key.encode(), value.encode(), 0)
    libc.syscall("fsconfig", context, _FSCONFIG_CMD_CREATE, None, None, 0)
    tree = libc.syscall("fsmount", context, 1, attributes)
    os.close(context)
    return tree


def set_attributes(tree: int, attributes: int, flags: int, propagation: int = 0, cleared: int = 0) -> None:
    packed = struct.pack("4Q", attributes, cleared, propagation, 0)
    libc.syscall("mount_setattr", tree, b"", libc.AT_EMPTY_PATH | flags, packed, len(packed))


def move(tree: int, target: int) -> None:
    libc.syscall("move_mount", tree, b"", target, b"", _MOVE_BY_DESCRIPTORS)
