"""One live run's files: a record, and a FIFO that its supervisor holds open.

A byte in the FIFO wakes the supervisor. On Linux the supervisor also keeps a backup of the record in memory,
so that the run can still be reached if these files are deleted, replaced or damaged.
"""

import contextlib
import errno
import os
import stat

from agent_run._sandbox.posix.polling import wait_until
from agent_run._sandbox.system import processes
from agent_run._state import slots
from agent_run._state.live.record import (
    Record,
    amended,
    content_of,
    identity_in,
    read_record,
    salvage,
    write_slot,
)

# The FIFO has this mode from its making until the record is in place.
REGISTERING_MODE = 0o700


class LiveRun:
    """A handle that holds nothing open, so that there can be any number of them."""

    def __init__(self, directory: str, run_id: str) -> None:
        self.id = run_id
        self.path, self.fifo = f"{directory}/{run_id}.run", f"{directory}/{run_id}.wake"
        self.socket = f"{directory}/{run_id}.sock"  # where a sandbox takes commands, or a terminal is joined
        self.tally = f"{directory}/{run_id}.spent"
        self.amendments = f"{directory}/{run_id}.amendments"
        self._files = (self.socket, self.tally, self.path, self.amendments, self.fifo)
        self._backup: str | None = None

    def reach_through(self, record: int, fifo: int, backup: int) -> None:
        """From now on, use the very files that the supervisor has open, wherever they are."""
        self.path, self.fifo, self._backup = (f"/proc/self/fd/{number}" for number in (record, fifo, backup))

    def exists(self) -> bool:
        return os.path.getsize(self._backup) > 0 if self._backup else os.path.lexists(self.path)

    def wait_until_removed(self, deadline: float) -> bool:
        return wait_until(lambda: not self.exists(), deadline)

    def wait_until_unsupervised(self, deadline: float) -> bool:
        return wait_until(lambda: not self.is_supervised(), deadline)

    def read(self) -> Record | None:
        """None if it has ended, or if the record cannot be read; `exists` tells which."""
        if self._backup and not self.exists():
            return None
        with contextlib.suppress(OSError, slots.Damaged), slots.opened(self.path, os.O_RDONLY) as descriptor:
            return amended(read_record(descriptor), self.amendments)
        if self._backup:
            with contextlib.suppress(slots.Damaged), slots.opened(self._backup, os.O_RDONLY) as backup:
                return amended(salvage(self._content(), read_record(backup)), self.amendments)
        return None

    def is_paused(self) -> bool:
        """As the record has it now. The supervisor hears of a change a moment later."""
        record = self.read()
        return record is not None and record.pause is not None

    def _content(self) -> bytes:
        with contextlib.suppress(OSError), slots.opened(self.path, os.O_RDONLY) as descriptor:
            return content_of(descriptor)
        return b""

    def write(self, slot: str, value: object) -> None:
        with contextlib.suppress(FileNotFoundError), slots.opened(self.path, os.O_WRONLY) as descriptor:
            write_slot(descriptor, slot, value)

    def supervisor(self) -> processes.ProcessId | None:
        """The record may still name it when its slots are damaged."""
        with contextlib.suppress(slots.Damaged):
            return identity_in(self._content()).supervisor
        return None

    def is_supervised(self) -> bool:
        """A reader of the FIFO proves it, even from another container. Without one, the process decides."""
        try:
            with slots.opened(self.fifo, os.O_WRONLY) as descriptor:
                if stat.S_ISFIFO(os.fstat(descriptor).st_mode):
                    return True
        except OSError as error:
            if error.errno not in (errno.ENXIO, errno.ENOENT, errno.EISDIR):
                return True
        supervisor = None if self._backup else self.supervisor()
        return supervisor is not None and not processes.wait_for_exit(supervisor, 0)

    def is_registering(self) -> bool:
        """Its supervisor has then started nothing, and has yet to read the switch at the gate."""
        with contextlib.suppress(OSError):
            return os.stat(self.fifo).st_mode == stat.S_IFIFO | REGISTERING_MODE and not self.exists()
        return False

    def wake(self) -> None:
        with contextlib.suppress(OSError), slots.opened(self.fifo, os.O_WRONLY) as descriptor:
            os.write(descriptor, b"!")

    def remove(self) -> None:
        if self._backup:
            os.truncate(self._backup, 0)
        slots.remove(*self._files)
