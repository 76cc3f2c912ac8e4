"""What a run has used."""

from __future__ import annotations

from msgspec import Struct


class Usage(Struct, frozen=True):
    """None where the host gives no figure."""

    wall_seconds: float | None = None
    cpu_seconds: float | None = None
    peak_memory_bytes: int | None = None
    peak_pids: int | None = None

    def plus(self, later: Usage) -> Usage:
        def both(name: str) -> list[int]:
            return [value for usage in (self, later) if (value := getattr(usage, name)) is not None]

        return Usage(
            round(sum(both("wall_seconds")), 3) if both("wall_seconds") else None,
            round(sum(both("cpu_seconds")), 3) if both("cpu_seconds") else None,
            max(both("peak_memory_bytes"), default=None),
            max(both("peak_pids"), default=None),
        )
