"""Builds a run's root directory from its Plan's mounts, and moves into it.

Sources and mount points are opened without following symbolic links. A path that another run swaps for a
link after the Plan was made therefore fails the launch, and cannot redirect a mount.
"""

from __future__ import annotations

import _socket
import os
import stat
from collections.abc import Iterable, Sequence

from agent_run._sandbox.linux import libc
from agent_run._sandbox.namespaces import mount_calls as calls
from agent_run._sandbox.namespaces.mount_calls import BIND_ATTRIBUTES, NODEV, NOEXEC, NOSUID, RDONLY
from agent_run._sandbox.namespaces.stand_ins import Backstage, stand_in
from agent_run._sandbox.posix import wire

_MS_PRIVATE = 1 << 18
_MNT_DETACH = 2
_BACKSTAGE = "/proc"  # every run has one, which then covers it


def enter_new_root(mounts: Sequence[wire.MountSpec], guest_socket: int = -1) -> Backstage:
    """`mounts` has parents first, and the root itself at its head. The socket is bound, and closed here."""
    old_root = libc.open_path("/")
    calls.set_attributes(old_root, 0, libc.AT_RECURSIVE, propagation=_MS_PRIVATE)
    root = calls.new_filesystem("tmpfs", NOSUID | NODEV, mode="755")
    # Stacked on the old root, it hides nothing from us: absolute paths still start beneath it.
    calls.move(root, old_root)
    os.close(old_root)
    place: wire.MountSpec = {"path": _BACKSTAGE, "kind": "scratch", "create": True}
    backstage = Backstage(
        calls.attach(root, place, calls.new_filesystem("tmpfs", NOSUID | NODEV, mode="700"))
    )
    to_seal = [root]
    to_fill = _directories_above(mount["path"] for mount in mounts if mount.get("create"))
    umask = os.umask(0o022)
    for mount in mounts[1:]:
        try:
            if mount["kind"] == "guest":
                _listen(root, mount["path"][1:], guest_socket)
            else:
                _place(root, mount, backstage, to_fill, to_seal)
        except OSError as error:
            raise OSError(error.errno, error.strerror, f"mounting {mount['path']}") from None
    os.umask(umask)
    os.fchdir(root)
    for tree in to_seal:
        calls.set_attributes(tree, RDONLY, 0)
        os.close(tree)
    libc.syscall("pivot_root", b".", b".")
    libc.syscall("umount2", b".", _MNT_DETACH)
    os.chdir("/")
    return backstage


def _directories_above(paths: Iterable[str]) -> set[str]:
    found = set[str]()
    for path in paths:
        while (path := path.rpartition("/")[0]) and path not in found:
            found.add(path)
    return found


def _place(
    root: int, mount: wire.MountSpec, backstage: Backstage, to_fill: set[str], to_seal: list[int]
) -> None:
    kind, inside = mount["kind"], mount["path"][1:]
    if mount.get("create"):
        calls.make_parents(root, inside)
    if kind == "link" and not mount.get("create"):
        os.close(calls.attach(root, mount, backstage.link(mount["content"])))
    elif kind == "link":
        os.symlink(mount["content"], inside, dir_fd=root)
    elif kind == "file":
        content = mount.get("content", "")
        calls.write_file(root, inside, content, 0o755 if content.startswith("#!") else 0o644)
    elif kind in BIND_ATTRIBUTES:
        if mount.get("pins"):
            _pin(root, mount)
        os.close(
            calls.attach(root, mount, calls.bind(mount.get("source", mount["path"]), BIND_ATTRIBUTES[kind]))
        )
    elif not mount.get("create") and not calls.exists(root, inside):
        return  # nothing there to cover
    elif kind in ("empty", "hidden"):
        mode = stat.S_IFDIR if mount.get("create") and kind == "empty" else _mode_of(mount["path"])
        tree = calls.attach(root, mount, stand_in(mount, mode, backstage))
        # There can be more of these than open files, so only one that has yet to be filled stays open.
        if kind == "empty" and mount["path"] in to_fill:
            to_seal.append(tree)
        else:
            if kind == "empty":  # any other is born so
                calls.set_attributes(tree, RDONLY, 0)
            os.close(tree)
    else:
        os.close(calls.attach(root, mount, _private_tree(mount)))


def _mode_of(path: str) -> int:
    try:
        return os.stat(path).st_mode
    except OSError:
        return stat.S_IFREG


def _listen(root: int, inside: str, descriptor: int) -> None:
    calls.make_parents(root, inside)
    os.fchdir(root)
    listener = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM, 0, descriptor)
    listener.bind(inside)
    listener.listen(_socket.SOMAXCONN)
    listener.close()


def _private_tree(mount: wire.MountSpec) -> int:
    kind, path = mount["kind"], mount["path"]
    if kind in ("proc", "proc-read"):
        return calls.new_filesystem("proc", NOSUID | NODEV | NOEXEC | (RDONLY if kind == "proc-read" else 0))
    if kind == "mqueue":
        return calls.new_filesystem("mqueue", NOSUID | NODEV | NOEXEC)
    if kind == "devpts":
        return calls.new_filesystem("devpts", NOSUID | NOEXEC, mode="620", ptmxmode="666", max="256")
    return calls.new_filesystem("tmpfs", NOSUID | NODEV, mode=_usual_mode(path))


def _usual_mode(path: str) -> str:
    if path.endswith(("/tmp", "/shm")):
        return "1777"
    return "700" if path.startswith("/run/user/") else "755"


def _pin(root: int, mount: wire.MountSpec) -> None:
    """Make paths in a writable tree impossible to rename or remove.

    The kernel refuses both for anything that is a mount point anywhere in the namespace. So the pins go on
    a copy of the tree that the real one then covers: mount points in plain sight would make every
    rename across them fail with EXDEV.
    """
    covered = calls.attach(root, mount, calls.bind(mount["path"], BIND_ATTRIBUTES["read"]))
    for path in mount["pins"]:
        tree = calls.bind(path, BIND_ATTRIBUTES["read"])
        target = libc.open_path(path[len(mount["path"]) + 1 :], covered)
        calls.move(tree, target)
        os.close(tree)
        os.close(target)
    os.close(covered)
