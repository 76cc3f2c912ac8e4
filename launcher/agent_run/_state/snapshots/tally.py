"""Adds up a tree as it is walked, and refuses one that is past the limits."""

import time
from collections import Counter

from agent_run._policy.snapshots import limits
from agent_run._policy.snapshots.model import MAX_ENTRIES, Scope
from agent_run._state.snapshots.failures import TooLarge
from agent_run._state.snapshots.listings import Listing

MAX_ENTRIES_LATER = 4 * MAX_ENTRIES
_SECONDS_TO_FIND_THE_LARGEST = 1.0
_CHARACTERS_PER_ENTRY = 128


def _weight_of(directory: str) -> int:
    """What each entry in it counts for. Paths are held in memory, so long ones must not come free."""
    return max(1, len(directory) // _CHARACTERS_PER_ENTRY)


class Tally:
    def __init__(self, scope: Scope, *, refuses: bool) -> None:
        self._scope, self._refuses = scope, refuses
        self._sizes, self._counts = Counter[str](), Counter[str]()
        self.entries = self._bytes = 0
        self._gives_up_at: float | None = None

    def has_room(self, path: str, count: int) -> bool:
        """For this many entries in one more directory."""
        count *= _weight_of(path)
        if self._refuses and self.entries + count > MAX_ENTRIES:
            self._counts[path] += count
            raise TooLarge(limits.too_many_entries(self._scope, self._counts))
        return self.entries + count <= MAX_ENTRIES_LATER

    def add(self, path: str, listing: Listing) -> None:
        self.entries += (count := len(listing.rows) * _weight_of(path))
        if not self._refuses:
            return
        self._bytes += listing.cost
        self._counts[path] += count
        self._sizes[path] += listing.cost
        if listing.cost > (large := self._scope.max_bytes // 100):  # such a file can be skipped by itself
            for name, cost in zip(listing.names(), listing.costs(), strict=True):
                if cost > large:
                    self._sizes[f"{path}/{name}"] += cost
                    self._sizes[path] -= cost
        if self._bytes > self._scope.max_bytes:  # the walk goes on for a moment, to find what is largest
            self._gives_up_at = self._gives_up_at or time.monotonic() + _SECONDS_TO_FIND_THE_LARGEST
            if time.monotonic() > self._gives_up_at:
                self.check_size()

    def check_size(self) -> None:
        if self._bytes > self._scope.max_bytes:
            raise TooLarge(limits.too_many_bytes(self._scope, self._sizes))
