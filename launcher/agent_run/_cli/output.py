"""Printing reports. Nothing reaches a terminal except through `printable`, or as ASCII JSON."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Sequence

import msgspec

from agent_run._text import printable


def line(text: str = "") -> None:
    encoding = sys.stdout.encoding
    sys.stdout.write(printable(text).encode(encoding, "backslashreplace").decode(encoding) + "\n")


def document(value: object, *, indent: int | None = 2) -> None:
    sys.stdout.write(json.dumps(value, indent=indent, default=_as_builtin) + "\n")


def _as_builtin(value: msgspec.Struct) -> dict[str, object]:
    return msgspec.structs.asdict(value)


def table(rows: Iterable[Sequence[object]], indent: str = "") -> None:
    cells = [[printable("-" if cell is None else str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        line(indent + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
