"""How the things that a traced run attempts reach the judge: as records in a pipe."""

import os
import select

_FIELDS = 5


def encode(action: str, follows: bool, path: bytes, program: bytes, detail: bytes = b"") -> bytes | None:
    """None if it is too long for a pipe to take in one piece."""
    record = b"\0".join((action.encode(), b"1" if follows else b"", path, program, detail, b""))
    return record if len(record) <= select.PIPE_BUF else None


def decode(data: bytes) -> tuple[list[tuple[str, bool, str, str, str]], bytes]:
    """The whole records, and what is left over."""
    fields = data.split(b"\0")
    end = (len(fields) - 1) // _FIELDS * _FIELDS
    rows = (map(os.fsdecode, fields[start : start + _FIELDS]) for start in range(0, end, _FIELDS))
    records = [(action, bool(follows), path, name, detail) for action, follows, path, name, detail in rows]
    return records, b"\0".join(fields[end:])
