"""Keeps a file from being both in a kept home and somewhere else, as a mount of its own would.

Through such a hard link, a later run could change a file that it has no grant for.
"""

from __future__ import annotations

import os
from collections.abc import Sequence

from agent_run._sandbox.linux.landlock_rules import Ruleset
from agent_run._sandbox.posix import wire

_REFER, _IOCTL_DEV = 1 << 13, 1 << 15
_ABI_WITH_IOCTL_DEV = 5


def keep_apart(abi: int, mounts: Sequence[wire.MountSpec], home: str) -> None:
    """Landlock answers EXDEV to a link or a rename by which a file would gain a right.

    So each side gets a layer in which only it has a right, and one that means nothing for a plain file.
    Renames are barred too, since the file may have a second name already. `mv` then copies.
    """
    is_kept = any(mount["path"] == home and mount["kind"] == "write" for mount in mounts)
    if not is_kept or abi < _ABI_WITH_IOCTL_DEV:
        return
    writable = [mount["path"] for mount in mounts if mount["kind"] in ("write", "scratch")]
    devices = [mount["path"] for mount in mounts if mount["kind"] == "device"]
    devices += ["/dev/pts", os.path.realpath("/dev/ptmx")]
    for side in ([home], [path for path in writable if path != home]):
        layer = Ruleset(abi, _REFER | _IOCTL_DEV, 0)
        layer.allow_path("/", _REFER)
        for path in (*side, *devices):
            layer.allow_path(path, _IOCTL_DEV)
        layer.enforce()
        os.close(layer.descriptor)
