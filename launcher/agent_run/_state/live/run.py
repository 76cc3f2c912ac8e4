"""The live runs: for each, a record, and a FIFO that its supervisor holds open.

A byte in the FIFO wakes the supervisor. A FIFO with no reader shows that it has died, whatever has become
of its pid since, and across reboots.
"""

from __future__ import annotations

import binascii
import contextlib
import errno
import os
from collections.abc import Iterator, Sequence

from agent_run._state import slots
from agent_run._state.live.record import Identity, Record, Status, initial_content, read_record, write_slot
from agent_run._state.store import Store
from agent_run.errors import Error, PolicyError

_NAME_LOCK_SECONDS = 10.0


class LiveRun:
    """A handle that holds nothing open, so that there can be any number of them."""

    def __init__(self, state: Store, run_id: str) -> None:
        self.state, self.id = state, run_id
        self.path = f"{state.live}/{run_id}.run"
        self.fifo = f"{state.live}/{run_id}.wake"
        self.socket = f"{state.live}/{run_id}.sock"  # where a sandbox takes commands
        self.tally = f"{state.live}/{run_id}.spent"

    def exists(self) -> bool:
        return os.path.lexists(self.path)

    def read(self) -> Record | None:
        """None if it has ended, or if the record cannot be read; `exists` tells which."""
        try:
            with slots.opened(self.path, os.O_RDONLY) as descriptor:
                return read_record(descriptor)
        except (OSError, slots.Damaged):
            return None

    def write(self, slot: str, value: object) -> None:
        with contextlib.suppress(FileNotFoundError), slots.opened(self.path, os.O_WRONLY) as descriptor:
            write_slot(descriptor, slot, value)

    def is_supervised(self) -> bool:
        try:
            os.close(os.open(self.fifo, os.O_WRONLY | os.O_NONBLOCK))
        except OSError as error:
            return error.errno not in (errno.ENXIO, errno.ENOENT)
        return True

    def wake(self) -> None:
        with contextlib.suppress(OSError), slots.opened(self.fifo, os.O_WRONLY) as descriptor:
            os.write(descriptor, b"!")

    def remove(self) -> None:
        for path in (self.socket, self.tally, self.path, self.fifo):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)


def live_runs(state: Store) -> list[LiveRun]:
    try:
        names = os.listdir(state.live)
    except FileNotFoundError:
        return []
    except OSError as error:
        raise Error(f"the live runs in {state.live} cannot be listed: {error.strerror}. Mend it") from None
    return [LiveRun(state, name.removesuffix(".run")) for name in sorted(names) if name.endswith(".run")]


def scan(state: Store) -> tuple[list[Record], list[LiveRun]]:
    """The records, oldest first, and the runs whose record is damaged."""
    found = [(run, run.read()) for run in live_runs(state)]
    records = sorted((record for _, record in found if record), key=lambda record: record.identity.started)
    return records, [run for run, record in found if record is None and run.exists()]


def live_records(state: Store) -> list[Record]:
    return scan(state)[0]


def descendants(state: Store, records: Sequence[Record]) -> list[Record]:
    """Their sub-agents. One that registers after this looks at its ancestors before it starts."""
    ids = {record.identity.id for record in records}
    if not any("delegate" in record.identity.grants for record in records):
        return []
    return [
        r for r in live_records(state) if r.identity.id not in ids and ids.intersection(r.identity.ancestors)
    ]


class Registration:
    """The supervisor's own end. It still works after agent-ctl has removed the files."""

    def __init__(self, state: Store, identity: Identity, status: Status) -> None:
        self.run = LiveRun(state, identity.id)
        with contextlib.ExitStack() as undo:
            undo.callback(self.run.remove)
            try:
                os.mkfifo(self.run.fifo, 0o600)
                self.wakeups = os.open(self.run.fifo, os.O_RDWR | os.O_NONBLOCK)
                undo.callback(os.close, self.wakeups)
                with _name_claimed(state, identity.name):
                    slots.create(self.run.path, initial_content(identity, status))
                self._descriptor = os.open(self.run.path, os.O_RDWR)
            except OSError as error:
                raise state.unwritable(error) from None
            undo.pop_all()

    def read(self) -> Record:
        return read_record(self._descriptor)

    def publish(self, status: Status) -> None:
        write_slot(self._descriptor, "status", status)

    def close(self) -> None:
        os.close(self._descriptor)
        os.close(self.wakeups)


@contextlib.contextmanager
def locked(state: Store, subject: str, seconds: float) -> Iterator[bool]:
    """Each subject has a byte of its own to lock, so that only those who share one wait for each other."""
    with slots.opened(f"{state.path}/names.lock", os.O_RDWR | os.O_CREAT) as lock:
        yield slots.try_lock(lock, seconds, byte=binascii.crc32(subject.encode()))


@contextlib.contextmanager
def _name_claimed(state: Store, name: str | None) -> Iterator[None]:
    if name is None:
        yield
        return
    with locked(state, name, _NAME_LOCK_SECONDS) as is_ours:
        if not is_ours:
            raise Error(f"another launch is stuck while claiming the name {name!r}. Try again")
        for record in live_records(state):
            holder = record.identity
            if (
                holder.name == name
                and LiveRun(state, holder.id).is_supervised()
                and not record.is_killed_and_gone()
            ):
                raise PolicyError(
                    f"the name {name!r} belongs to the live run {holder.id}. "
                    f"Choose another, or stop that one: agent-ctl stop {holder.id}"
                )
        yield
