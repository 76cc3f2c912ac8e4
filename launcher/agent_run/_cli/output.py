"""Printing reports. Nothing reaches a terminal except through `printable`, or as ASCII JSON."""

import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import msgspec

from agent_run._cli import streams
from agent_run._text import printable

T = TypeVar("T")


def lines(texts: Iterable[str]) -> None:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    streams.write("".join(printable(text) + "\n" for text in texts).encode(encoding, "backslashreplace"))


def line(text: str = "") -> None:
    lines([text])


def document(value: object, *, indent: int | None = 2) -> None:
    import json

    streams.write(json.dumps(value, indent=indent, default=msgspec.structs.asdict).encode() + b"\n")


def long_list(values: Iterable[object]) -> None:
    """The same text as `document` gives, without holding it all."""
    import json

    opening = "["
    for piece in _in_pieces(values):
        text = json.dumps(piece, indent=2, default=msgspec.structs.asdict)
        streams.write((opening + text[1:-2]).encode())
        opening = ","
    streams.write(b"[]\n" if opening == "[" else b"\n]\n")


def table(rows: Iterable[Sequence[object]], indent: str = "", *, optional: str = "") -> None:
    """The column that has `optional` at its head is left out if it has nothing else."""
    packed, widths = list[str](), list[int]()
    left_out: int | None = None
    for row in rows:
        if optional and not packed:
            left_out = row.index(optional)
        elif left_out is not None and row[left_out] is not None:
            left_out = None
        cells = [printable("-" if cell is None else str(cell)) for cell in row]
        widths = [max(pair) for pair in zip(map(len, cells), widths or [0] * len(cells), strict=True)]
        packed.append("\t".join(cells))  # far smaller than a list, and no printable cell has a tab
    shown = [index != left_out for index in range(len(widths))]
    for piece in _in_pieces(packed):
        padded = (itertools.compress(map(str.ljust, row.split("\t"), widths), shown) for row in piece)
        lines(indent + "  ".join(row).rstrip() for row in padded)


def _in_pieces(values: Iterable[T]) -> Iterator[list[T]]:
    rest = iter(values)
    return iter(lambda: list(itertools.islice(rest, 500)), [])
