"""The supervisor's own end of its run's files."""

import contextlib
import os
from collections.abc import Iterator

from agent_run._sandbox.system import processes
from agent_run._state import slots
from agent_run._state.live import amendments
from agent_run._state.live import record as record_file
from agent_run._state.live.record import Identity, Record, Status
from agent_run._state.live.run import REGISTERING_MODE
from agent_run._state.store import Store
from agent_run.errors import Error, PolicyError

_NAME_LOCK_SECONDS = 10.0


class Registration:
    """It still works after the files have been removed."""

    def __init__(self, store: Store, identity: Identity, status: Status) -> None:
        """From here on, `off` can find the run."""
        self.run = run = store.runs[identity.id]
        content = record_file.initial_content(identity, status)
        with contextlib.ExitStack() as undo:
            undo.callback(run.remove)
            try:
                os.mkfifo(run.fifo, REGISTERING_MODE)
                self.wakeups = os.open(run.fifo, os.O_RDWR | os.O_NONBLOCK)
                undo.callback(os.close, self.wakeups)
                if identity.amendments_version:
                    amendments.create(run.amendments)
                with _name_claimed(store, identity.name):
                    slots.create(run.path, content)
                os.fchmod(self.wakeups, 0o600)
                self._record = os.open(run.path, os.O_RDWR)
            except OSError as error:
                raise store.unwritable(error) from None
            undo.pop_all()
        name = f"{store.runs.backup_prefix()}{run.id} {self._record} {self.wakeups}"
        self.backup = processes.pin_file(name)
        if self.backup is not None:
            os.write(self.backup, content)
            run.reach_through(self._record, self.wakeups, self.backup)

    def read(self, own: Record) -> Record:
        """`own` is what the supervisor knows, which stands in for whatever is damaged."""
        record = self._read(own)
        return record if self.backup is None else record_file.with_kills_in(self.backup, record)

    def _read(self, own: Record) -> Record:
        try:
            record = record_file.read_record(self._record)
            is_out_of_reach = self.backup is None and os.fstat(self._record).st_nlink == 0
            if not is_out_of_reach or record.is_stopping or record.drain:
                return record_file.amended(record, self.run.amendments)
            # Put back, so that it ends like any damaged one.
            slots.create(self.run.path, record_file.content_of(self._record))
        except (OSError, slots.Damaged):
            with contextlib.suppress(OSError):
                return record_file.salvage(record_file.content_of(self._record), own)
        return record_file.salvage(b"", own)

    def publish(self, status: Status) -> None:
        if self.backup is not None and os.fstat(self.backup).st_size:
            record_file.write_slot(self.backup, "status", status)
        record_file.write_slot(self._record, "status", status)

    def close(self) -> None:
        for descriptor in filter(None, (self.backup, self._record, self.wakeups)):
            os.close(descriptor)


@contextlib.contextmanager
def _name_claimed(store: Store, name: str | None) -> Iterator[None]:
    if name is None:
        yield
        return
    with store.lock(name, _NAME_LOCK_SECONDS) as is_ours:
        if not is_ours:
            raise Error(f"another launch is stuck while claiming the name {name!r}. Try again")
        for record in store.runs.scan_thoroughly()[0]:
            holder = record.identity
            is_namesake = holder.name == name and store.runs[holder.id].is_supervised()
            if is_namesake and not record.is_killed_and_gone():
                raise PolicyError(
                    f"the name {name!r} belongs to the live run {holder.id}. "
                    f"Choose another, or stop that one: agent-ctl stop {holder.id}"
                )
        yield
