"""One use of the store. Any number go on at once, and only a sweep needs the store to itself.

lock        byte 0 is shared by jobs. Each also holds the byte of its own number, for as long as it lives
jobs/N/     a job's new contents, and its notes
"""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator

from agent_run._policy.snapshots.tree import Tree
from agent_run._sandbox.host.files import entries
from agent_run._sandbox.posix import scratch
from agent_run._state import slots
from agent_run._state.snapshots import listings
from agent_run._state.snapshots.blocks import digest_of
from agent_run._state.snapshots.contents import Batch, Contents
from agent_run._state.snapshots.cursor import make_good
from agent_run._state.snapshots.failures import Interrupted, Interruption, SnapshotError
from agent_run._state.snapshots.notes import Notes
from agent_run._state.snapshots.records import Records, Snapshot

_WAIT_SECONDS = 60
_FIRST_NUMBER = 1 << 32  # the bytes below are for locks on trees


class Job:
    def __init__(self, store: str, lock: int, directory: str, interruption: Interruption) -> None:
        self.store, self.lock, self.interruption = store, lock, interruption
        self.contents, self.records = Contents(store), Records(store)
        self.batch, self.notes = Batch(self.contents, directory, interruption), Notes(f"{directory}/notes")
        self.unsaved: dict[bytes, bytes] = {}  # listings that are only in memory
        self.entries_seen = 0
        self.load = listings.loader(self.read_listing)

    def remember(self, listing: bytes) -> bytes:
        self.unsaved[ref := digest_of(listing)] = listing
        return ref

    def read_listing(self, ref: bytes) -> bytes:
        return self.unsaved.get(ref) or self.contents.read(ref)

    def tree_of(self, snapshot: Snapshot) -> Tree:
        if self.records.get(snapshot.owner, snapshot.label) is None:
            raise SnapshotError(f"the snapshots of {snapshot.owner} have been dropped, to make room or by gc")
        return listings.tree_of(snapshot.tops, self.load)


@contextlib.contextmanager
def open_lock(store: str) -> Iterator[int]:
    for directory in (store, f"{store}/jobs"):
        os.makedirs(directory, 0o700, exist_ok=True)
    with slots.opened(f"{store}/lock", os.O_RDWR | os.O_CREAT) as lock:
        yield lock


@contextlib.contextmanager
def job(store: str, interruption: Interruption) -> Iterator[Job]:
    with open_lock(store) as lock:
        deadline = time.monotonic() + _WAIT_SECONDS
        while not slots.try_lock(lock, 0.01, kind=fcntl.F_RDLCK):
            interruption.check()
            if time.monotonic() > deadline:
                raise SnapshotError(f"a process that is stuck holds {store}/lock. End it, and try again")
        clear_abandoned(store, interruption)
        number = _FIRST_NUMBER + int.from_bytes(os.urandom(7))
        slots.try_lock(lock, 0, byte=number)
        directory, is_hurried = f"{store}/jobs/{number}", False
        try:
            yield Job(store, lock, directory, interruption)
        except Interrupted:
            is_hurried = True  # the next job deletes the drafts
            raise
        finally:
            _make_good(directory)
            if not is_hurried:
                scratch.remove(directory)


def clear_abandoned(store: str, interruption: Interruption) -> None:
    for one in entries(f"{store}/jobs"):
        with slots.opened(f"{store}/lock", os.O_RDWR) as lock:
            if one.name.isdecimal() and slots.try_lock(lock, 0, byte=int(one.name)):
                _make_good(one.path)
                for draft in entries(one.path):
                    interruption.check()
                    with contextlib.suppress(OSError):
                        os.unlink(draft.path)
                scratch.remove(one.path)


def _make_good(directory: str) -> None:
    notes = Notes(f"{directory}/notes")
    for number, note in notes.left():
        make_good(note, notes)
        notes.remove(number)
