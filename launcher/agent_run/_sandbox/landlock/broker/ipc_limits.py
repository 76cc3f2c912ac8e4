"""How much of the machine's IPC tables one run may take, and what it is told about limits and usage."""

import os
import struct

from agent_run._sandbox.linux.ipc_calls import MESSAGES, SEGMENTS, SEMAPHORES, Kind

_SHARE = 4  # a quarter
_MOST_OBJECTS = 1024
_MOST_SEMAPHORES = 2**17  # 8 MiB of kernel memory, which init allocates, and so no --memory counts
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")

# The structures shminfo64, seminfo and msginfo, and the positions of their fields.
_LAYOUTS = {SEGMENTS: struct.Struct("9Q"), SEMAPHORES: struct.Struct("10i"), MESSAGES: struct.Struct("7iH2x")}
_SHMMAX, _SHMMNI, _SHMSEG, _SHMALL = 0, 2, 3, 4
_SEMMNI, _SEMMNS, _SEMMSL, _SEMUSZ, _SEMAEM = 1, 2, 4, 7, 9
_MSGPOOL, _MSGMAP, _MSGMNI, _MSGTQL = 0, 1, 4, 6
_SHM_INFO = struct.Struct("i5Q")
_QUEUE_CONTENTS = struct.Struct("72x2Q")  # in its status: bytes and messages


def share_of(table_size: int, most: int = _MOST_OBJECTS) -> int:
    return min(-(-table_size // _SHARE), most)


def units_of(kind: Kind, size: int) -> int:
    """Pages or semaphores."""
    return -(-size // _PAGE_BYTES) if kind is SEGMENTS else size


class Limits:
    """A run's limits for one table, from the kernel's answer to IPC_INFO."""

    def __init__(self, kind: Kind, answer: bytes | bytearray) -> None:
        self._kind, self._layout = kind, _LAYOUTS[kind]
        self._fields = fields = list(self._layout.unpack_from(answer))
        self.largest_size = self.units = 0
        if kind is SEGMENTS:
            self.objects = fields[_SHMMNI] = fields[_SHMSEG] = share_of(fields[_SHMMNI])
            self.units = fields[_SHMALL] = share_of(fields[_SHMALL], 2**64)
            self.largest_size = fields[_SHMMAX]
        elif kind is SEMAPHORES:
            self.objects = fields[_SEMMNI] = share_of(fields[_SEMMNI])
            self.units = fields[_SEMMNS] = share_of(fields[_SEMMNS], _MOST_SEMAPHORES)
            self.largest_size = fields[_SEMMSL]
        else:
            self.objects = fields[_MSGMNI] = share_of(fields[_MSGMNI])

    def describe(self) -> bytes:
        """The run's answer to IPC_INFO."""
        return self._layout.pack(*self._fields)

    def describe_usage(self, statuses: dict[int, bytearray], units: int) -> bytes:
        """Its answer to SHM_INFO, SEM_INFO or MSG_INFO. The statuses are its objects', by id."""
        if self._kind is SEGMENTS:
            return _SHM_INFO.pack(len(statuses), units, *_pages_in_memory_and_swap(set(statuses)), 0, 0)
        fields = self._fields.copy()
        if self._kind is SEMAPHORES:
            fields[_SEMUSZ], fields[_SEMAEM] = len(statuses), units
        else:
            contents = [_QUEUE_CONTENTS.unpack_from(status) for status in statuses.values()]
            fields[_MSGPOOL] = len(statuses)
            fields[_MSGTQL] = sum(size for size, _ in contents)
            fields[_MSGMAP] = sum(messages for _, messages in contents)
        return self._layout.pack(*fields)


def _pages_in_memory_and_swap(segments: set[int]) -> list[int]:
    """No call gives these for one segment."""
    with open("/proc/sysvipc/shm", "rb") as file:
        header, *rows = (line.split() for line in file)
    own = [row for row in rows if int(row[header.index(b"shmid")]) in segments]
    return [sum(int(row[header.index(name)]) for row in own) // _PAGE_BYTES for name in (b"rss", b"swap")]
