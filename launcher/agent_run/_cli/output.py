"""Printing reports. Nothing reaches a terminal except through `printable`, or as ASCII JSON."""

import sys
from collections.abc import Iterable, Sequence

import msgspec

from agent_run._cli import streams
from agent_run._text import printable


def lines(texts: Iterable[str]) -> None:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    streams.write("".join(printable(text) + "\n" for text in texts).encode(encoding, "backslashreplace"))


def line(text: str = "") -> None:
    lines([text])


def document(value: object, *, indent: int | None = 2) -> None:
    import json

    streams.write(json.dumps(value, indent=indent, default=msgspec.structs.asdict).encode() + b"\n")


def long_list(values: Sequence[object]) -> None:
    """The same text as `document` gives, without holding it all."""
    import json

    for start in range(0, len(values), 500):
        text = json.dumps(values[start : start + 500], indent=2, default=msgspec.structs.asdict)
        streams.write(("," if start else "[").encode() + text[1:-2].encode())
    streams.write(b"\n]\n" if values else b"[]\n")


def table(rows: Iterable[Sequence[object]], indent: str = "") -> None:
    cells = [[printable("-" if cell is None else str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    padded = (map(str.ljust, row, widths) for row in cells)
    lines(indent + "  ".join(row).rstrip() for row in padded)
