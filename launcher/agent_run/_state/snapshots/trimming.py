"""Keeps the store under its cap: drops the oldest owners, and sweeps out the contents that only they had."""

import contextlib
import os
import stat
from collections.abc import Callable, Collection

from msgspec import Struct

from agent_run._state import slots
from agent_run._state.snapshots import jobs, listings
from agent_run._state.snapshots.contents import Contents
from agent_run._state.snapshots.failures import Damaged, Interruption
from agent_run._state.snapshots.listings import MODE
from agent_run._state.snapshots.records import RECORD_BYTES, Records

_WAIT_SECONDS = 2.0
_REFILLED = 0.9  # of the cap, so that not every run needs a sweep


class Trimmed(Struct, frozen=True):
    dropped: tuple[str, ...] = ()  # owners
    freed: int = 0


def trim(store: str, keep: Callable[[], Collection[str]], cap: int, drop: Collection[str]) -> Trimmed:
    """It does nothing while the store stays in use, and leaves the work to the next time."""
    contents, records = Contents(store), Records(store)
    with jobs.open_lock(store) as lock:
        jobs.clear_abandoned(store, Interruption())
        if not slots.try_lock(lock, _WAIT_SECONDS):
            return Trimmed()
        sizes, owners, live = dict(contents.all()), records.owners(), set(keep())
        others = [owner for owner in reversed(owners) if owner not in live and owner not in drop]
        safe = [*live.intersection(owners), *others[:1]]
        room = cap if contents.size() <= cap else int(cap * _REFILLED)
        needed, kept, size = set[bytes](), set[str](), 0
        walked = set[bytes]()  # apart from `needed`, since a file can have the same contents as a listing
        for owner in (*safe, *others[1:]):
            more = _refs_of(owner, records, contents, walked) - needed
            added = sum(sizes.get(ref, 0) for ref in more) + RECORD_BYTES * len(records.labels(owner))
            if size + added > room and owner not in safe:
                break
            needed |= more
            kept.add(owner)
            size += added
        dropped = tuple(owner for owner in owners if owner not in kept)
        for owner in dropped:  # first, so that no snapshot is ever left without its contents
            records.remove(owner)
        records.forget_latest_of_the_dropped()
        for ref in (unused := sizes.keys() - needed):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(contents.path_of(ref))
        with contextlib.suppress(OSError):
            contents.count(size, afresh=True)
        return Trimmed(dropped, sum(sizes[ref] for ref in unused))


def _refs_of(owner: str, records: Records, contents: Contents, walked: set[bytes]) -> set[bytes]:
    pending, refs = list[bytes](), set[bytes]()
    for label in records.labels(owner):
        with contextlib.suppress(Damaged):
            pending += snapshot.tops.values() if (snapshot := records.get(owner, label)) else ()
    while pending:
        if (ref := pending.pop()) in walked:
            continue
        walked.add(ref)
        refs.add(ref)
        with contextlib.suppress(Damaged):
            listing = listings.decode(contents.read(ref))
            for row, inner in zip(listing.rows, listing.refs, strict=True):
                if stat.S_ISREG(row[MODE]):
                    refs.add(inner)
                elif stat.S_ISDIR(row[MODE]) and inner:
                    pending.append(inner)
    return refs
