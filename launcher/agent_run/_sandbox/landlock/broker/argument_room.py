"""Where in a thread's memory the arguments of a redirected call can go.

A little always fits beneath its stack pointer. But a goroutine's stack may end a few hundred bytes below,
with another's next to it. So more than that goes to the far end of the main thread's stack.
"""

from __future__ import annotations

import os

_RED_ZONE_BYTES = 128
_FITS_ANY_STACK_BYTES = 256
_DEPTH_BYTES = (8 << 20) - (64 << 10)  # just within the usual limit of a stack
_SPARE_BYTES = 4 << 20

_taken: dict[int, int] = {}  # sizes by their distance from that end, as threads share it


class Room:
    """It is taken for as long as this object lives, which a killed thread can cut short."""

    def __init__(self, thread: int, memory: int, stack_pointer: int, size: int) -> None:
        self._offset: int | None = None
        self.end = stack_pointer - _RED_ZONE_BYTES & ~7
        if size <= _FITS_ANY_STACK_BYTES:
            return
        floor, offset = _far_end(thread, memory, stack_pointer), _first_gap(size)
        if floor is not None and offset + size <= _SPARE_BYTES:
            self._offset, self.end, _taken[offset] = offset, floor + offset + size, size

    def __del__(self) -> None:
        if self._offset is not None:
            del _taken[self._offset]


def _first_gap(size: int) -> int:
    offset = 0
    for start in sorted(_taken):
        if start - offset >= size:
            break
        offset = start + _taken[start]
    return offset


def _far_end(thread: int, memory: int, stack_pointer: int) -> int | None:
    """None for a thread that is on the main stack, and if that has grown so far itself, or cannot."""
    with open(f"/proc/{thread}/maps", "rb") as file:
        line = next((line for line in file if line.split()[5:] == [b"[stack]"]), None)
    if line is None:
        return None
    start, end = (int(address, 16) for address in line.split()[0].split(b"-"))
    if start <= stack_pointer < end or start < (floor := end - _DEPTH_BYTES):
        return None
    try:
        return floor if os.pread(memory, 1, floor) else None  # which grows it
    except OSError:
        return None
