"""Asking which descriptors can be read. Unlike select, poll takes any descriptor's number."""

from __future__ import annotations

import select

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence


def readable(descriptors: Sequence[int], seconds: float | None = None) -> list[int]:
    poller = select.poll()
    for descriptor in descriptors:
        poller.register(descriptor, select.POLLIN)
    return [
        descriptor for descriptor, _ in poller.poll(None if seconds is None else max(0.0, seconds) * 1000)
    ]


def is_readable(descriptor: int, seconds: float = 0.0) -> bool:
    return bool(readable([descriptor], seconds))
