"""The system calls that find, describe and remove IPC objects, with the layout of what they return."""

import os
import struct

from agent_run._sandbox.linux import libc

IPC_PRIVATE, IPC_CREAT, IPC_EXCL = 0, 0o1000, 0o2000
IPC_RMID, IPC_SET, IPC_STAT, IPC_INFO = 0, 1, 2, 3
# How every status begins: key, uid, gid, cuid, cgid and mode.
PERMISSIONS = struct.Struct("i5I")
_LARGEST_RESULT = 120


class Kind:
    """Shared memory, semaphore sets or message queues: each is a table of System V's."""

    def __init__(self, name: str, status_bytes: int, stat: int, plain_commands: range) -> None:
        self.name, self.status_bytes = name, status_bytes
        # As SHM_STAT, SHM_INFO and SHM_STAT_ANY. A STAT takes a place in the table, and returns an id.
        self.stat, self.usage, self.stat_any = stat, stat + 1, stat + 2
        self.plain_commands = plain_commands  # its others, which all take an id

    def get(self, key: int, size: int = 0, flags: int = 0) -> int:
        """With the defaults, it finds an object whatever its mode."""
        return libc.syscall(f"{self.name}get", key, *([] if self.name == "msg" else [size]), flags)

    def control(self, target: int, command: int, given: bytes = b"") -> tuple[int, bytearray]:
        """Returns the call's result, and what it has written."""
        data = libc.buffer(given.ljust(_LARGEST_RESULT, b"\0"))
        result = libc.syscall(f"{self.name}ctl", target, *([0] if self.name == "sem" else []), command, data)
        return result, bytearray(data.raw)


SEGMENTS = Kind("shm", 112, 13, range(11, 13))  # SHM_LOCK and SHM_UNLOCK
SEMAPHORES = Kind("sem", 104 if libc.MACHINE == "x86_64" else 88, 18, range(11, 18))  # GETPID to SETALL
MESSAGES = Kind("msg", 120, 11, range(0))


def open_queue(name: bytes, flags: int, mode: int = 0, attributes: bytes | None = None) -> int:
    """A POSIX message queue. The name has no slash, and the mode is taken as it is."""
    umask = os.umask(0)
    try:
        return libc.syscall("mq_open", name, flags, mode, attributes)
    finally:
        os.umask(umask)


def unlink_queue(name: bytes) -> None:
    libc.syscall("mq_unlink", name)
