"""Records an attempt's IPC objects before they exist, so that they can be removed whenever init dies.

Each object has a slot, and the journal is one byte for each slot. The object's key or name on the host is a
digest of the slot and of the attempt's random directory. So the journal names nothing by itself: no content
can aim a removal at a chosen object, and an id that has passed to another object is never used.
"""

import _blake2
import errno
import os
from collections.abc import Callable

from agent_run._sandbox.linux import ipc_calls
from agent_run._sandbox.linux.ipc_calls import IPC_CREAT, IPC_EXCL, IPC_RMID, Kind

_SLOTS = 2048  # for each table
_KINDS = (ipc_calls.SEGMENTS, ipc_calls.SEMAPHORES, ipc_calls.MESSAGES)
_POSIX_QUEUES = len(_KINDS)  # the last table
_JOURNAL_BYTES = (_POSIX_QUEUES + 1) * _SLOTS
_FREE, _TAKEN = 0, 1


def _digest(path: str, slot: int) -> bytes:
    attempt = os.path.basename(os.path.dirname(path))
    return _blake2.blake2b(os.fsencode(f"{attempt} {slot}"), digest_size=16).digest()


def _key(path: str, slot: int) -> int:
    """Negative, which IPC_PRIVATE and most keys that programs choose are not."""
    return -1 - int.from_bytes(_digest(path, slot)) % 2**31


def _queue_name(path: str, slot: int) -> bytes:
    return b"agent-run-" + _digest(path, slot).hex().encode()


class Journal:
    """Init's side. It makes every object of the run's."""

    def __init__(self, path: str) -> None:
        self._path, self._slots = path, bytearray(_JOURNAL_BYTES)
        self._file: int | None = None

    def key(self, slot: int) -> int:
        return _key(self._path, slot)

    def queue_name(self, slot: int) -> bytes:
        return _queue_name(self._path, slot)

    def create(self, kind: Kind, size: int, flags: int) -> tuple[int, int]:
        """Returns the slot and the id of a new System V object."""

        def make(slot: int) -> int:
            return kind.get(self.key(slot), size, flags | IPC_CREAT | IPC_EXCL)

        # A key that is someone else's must not be recorded even for a moment, in which init could be killed.
        return self._fill_slot(_KINDS.index(kind), make, lambda slot: _is_in_use(kind, self.key(slot)))

    def create_queue(self, flags: int, mode: int, attributes: bytes | None) -> tuple[int, int]:
        """Returns the slot of a new POSIX queue, and a descriptor for it."""

        def make(slot: int) -> int:
            return ipc_calls.open_queue(
                self.queue_name(slot), flags | os.O_CREAT | os.O_EXCL, mode, attributes
            )

        return self._fill_slot(_POSIX_QUEUES, make, lambda _: False)

    def release(self, slot: int) -> None:
        """For once its object has gone."""
        self._mark(slot, _FREE)

    def _fill_slot(
        self, table: int, make: Callable[[int], int], is_in_use: Callable[[int], bool]
    ) -> tuple[int, int]:
        slot, end = table * _SLOTS - 1, (table + 1) * _SLOTS
        while (slot := self._slots.find(_FREE, slot + 1, end)) >= 0:
            if is_in_use(slot):
                continue
            self._mark(slot, _TAKEN)
            try:
                return slot, make(slot)
            except OSError as error:
                self.release(slot)
                if error.errno != errno.EEXIST:
                    raise
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def _mark(self, slot: int, state: int) -> None:
        if self._file is None:
            self._file = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            os.fchmod(self._file, 0o600)  # whatever the umask
        os.pwrite(self._file, bytes([state]), slot)
        self._slots[slot] = state


def index_of(slot: int) -> int:
    """Its place within its own table."""
    return slot % _SLOTS


def _is_in_use(kind: Kind, key: int) -> bool:
    try:
        kind.get(key)
    except FileNotFoundError:
        return False
    return True


def remove_objects(path: str) -> None:
    """Never fails, and may be repeated: whoever ends a run has more to do after it."""
    try:
        file = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            slots = os.read(file, _JOURNAL_BYTES)
        finally:
            os.close(file)
    except OSError:
        return
    for slot in (slot for slot, state in enumerate(slots) if state == _TAKEN):
        try:
            if (table := slot // _SLOTS) == _POSIX_QUEUES:
                ipc_calls.unlink_queue(_queue_name(path, slot))
            else:
                _KINDS[table].control(_KINDS[table].get(_key(path, slot)), IPC_RMID)
        except OSError:
            continue  # it has gone already, or was never made
