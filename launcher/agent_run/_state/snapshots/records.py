"""Which snapshots there are.

owners/OWNER/LABEL   one snapshot: its scope, and the digest at the top of each root
latest/HASH          which snapshot last recorded a root, and so serves as its stat cache
"""

import contextlib
import functools
import json
import os
import re
import time
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from agent_run._policy.snapshots.model import Scope
from agent_run._sandbox.host.files import entries
from agent_run._sandbox.posix import scratch
from agent_run._state import slots
from agent_run._state.snapshots.blocks import digest_of
from agent_run._state.snapshots.failures import Damaged, SnapshotError, TooNew
from agent_run._text import quoted

VERSION = 1
RECORD_BYTES = 8192  # about what one takes on disk, with its share of the directory
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,199}")
_Time = Annotated[float, Meta(ge=0, lt=1e11)]  # seconds since 1970


class Snapshot(Struct, frozen=True):
    version: int
    owner: str  # snapshots with one owner are dropped together
    label: str
    taken_at: _Time
    scope: Scope
    hex_tops: dict[str, Annotated[str, Meta(pattern="^[0-9a-f]{64}$")]]
    ended_at: _Time | None = None  # whatever changed later is not known to be the run's
    count: int = 0  # of entries

    @property
    def tops(self) -> dict[str, bytes]:
        return {root: bytes.fromhex(ref) for root, ref in self.hex_tops.items()}


class Records:
    def __init__(self, directory: str) -> None:
        self._owners, self._latest = f"{directory}/owners", f"{directory}/latest"

    def directory_of(self, owner: str) -> str:
        return f"{self._owners}/{_checked(owner)}"

    def owners(self) -> list[str]:
        """Oldest first, by when each last got a snapshot."""
        found = []
        for one in _all_in(self._owners):
            with contextlib.suppress(FileNotFoundError):
                found.append((one.stat().st_mtime_ns, one.name))
        return [name for _, name in sorted(found) if _NAME.fullmatch(name)]

    def labels(self, owner: str) -> list[str]:
        names = (one.name for one in _all_in(self.directory_of(owner)))
        return [name for name in names if _NAME.fullmatch(name) and not name.endswith(".tmp")]

    def get(self, owner: str, label: str) -> Snapshot | None:
        try:
            with open(path := f"{self.directory_of(owner)}/{_checked(label)}", "rb") as file:
                fields = json.load(file)  # unlike msgspec, it takes paths that are not UTF-8
            if fields["version"] > VERSION:
                raise TooNew(f"the snapshot {path} was taken by a newer agent-run. Upgrade this one")
            snapshot = msgspec.convert(fields, Snapshot)
            # An undo goes by the names inside. Case does not count, as a file system may ignore it.
            if f"{snapshot.owner}/{snapshot.label}".lower() != f"{owner}/{label}".lower():
                raise ValueError("it names another snapshot")
            return snapshot
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (ValueError, TypeError, KeyError, msgspec.ValidationError, RecursionError):
            raise Damaged(f"the snapshot {path} is damaged, so it cannot be used") from None

    def add(self, snapshot: Snapshot, *, replace: bool = False) -> Snapshot:
        """Returns the one that stands, which is the first with its label."""
        for directory in (self._owners, self.directory_of(snapshot.owner)):
            os.makedirs(directory, 0o700, exist_ok=True)
        path, text = f"{directory}/{_checked(snapshot.label)}", json.dumps(msgspec.to_builtins(snapshot))
        (overwrite if replace else slots.create)(path, text.encode())
        return self.get(snapshot.owner, snapshot.label) or snapshot

    def remove(self, owner: str) -> None:
        scratch.remove(self.directory_of(owner))

    def _latest_of(self, root: str) -> str:
        return f"{self._latest}/{digest_of(os.fsencode(root)).hex()}"

    def latest_tops(self, roots: list[str]) -> dict[str, bytes]:
        """Empty if there is none since the machine started: a power cut may have damaged older copies."""
        tops, get = dict.fromkeys(roots, b""), functools.cache(self.get)  # many roots share a snapshot
        for root in roots:
            with contextlib.suppress(OSError, ValueError, SnapshotError), open(self._latest_of(root)) as file:
                owner, label = file.read().split("/")
                if (snapshot := get(owner, label)) and snapshot.taken_at > _booted_at():
                    tops[root] = bytes.fromhex(snapshot.hex_tops.get(root, ""))
        return tops

    def set_latest(self, snapshot: Snapshot) -> None:
        with contextlib.suppress(OSError):  # it only saves time
            os.makedirs(self._latest, 0o700, exist_ok=True)
            for root in snapshot.hex_tops:
                overwrite(self._latest_of(root), f"{snapshot.owner}/{snapshot.label}".encode())

    def forget_latest(self) -> None:
        """The next snapshots then read every file, and mend whatever is damaged in the store."""
        scratch.remove(self._latest)

    def forget_latest_of_the_dropped(self) -> None:
        owners = {owner.encode() for owner in self.owners()}
        for one in entries(self._latest):
            with contextlib.suppress(OSError), open(one.path, "rb") as file:
                if file.read().partition(b"/")[0] not in owners:
                    os.unlink(one.path)


def _booted_at() -> float:
    # The clock that counts sleep too. On macOS that is the monotonic one.
    return time.time() - time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


def _all_in(directory: str) -> list[os.DirEntry[str]]:
    """A failure must not pass for an empty directory, or a sweep would delete what is still needed."""
    try:
        with os.scandir(directory) as found:
            return list(found)
    except (FileNotFoundError, NotADirectoryError):
        return []


def _checked(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise SnapshotError(f"{quoted(name)} is not the name of a snapshot")
    return name


def overwrite(path: str, content: bytes) -> None:
    slots.create(draft := f"{path}.{os.urandom(6).hex()}.tmp", content)
    os.replace(draft, path)
