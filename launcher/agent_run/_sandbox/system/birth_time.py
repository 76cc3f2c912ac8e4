"""When a file was made. No program can forge that on Linux."""

import contextlib
import os
import struct
import sys

if sys.platform == "darwin":

    def birth_time(path: str, inode: int) -> float | None:
        """Here a program can set it, so it proves nothing."""
        return None

else:
    from agent_run._sandbox.linux import libc

    _AT_FDCWD, _AT_SYMLINK_NOFOLLOW = -100, 0x100
    _STATX_INO_AND_BTIME, _STATX_BYTES = 0x100 | 0x800, 256
    _MASK_INODE_AND_BIRTH = "=I28xQ40xqI"

    def birth_time(path: str, inode: int) -> float | None:
        """None if the path is no longer that inode, or if its file system does not keep the time."""
        status, wanted = libc.buffer(bytes(_STATX_BYTES)), _STATX_INO_AND_BTIME
        with contextlib.suppress(OSError):
            libc.syscall("statx", _AT_FDCWD, os.fsencode(path), _AT_SYMLINK_NOFOLLOW, wanted, status)
            mask, found, seconds, nanoseconds = struct.unpack_from(_MASK_INODE_AND_BIRTH, status)
            if mask & wanted == wanted and found == inode:
                return float(seconds + nanoseconds / 1e9)
        return None
