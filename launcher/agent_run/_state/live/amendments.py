"""What operators have allowed or refused a live run, and what its proxy waits for.

The file has a slot for the proxy's note, and then a line for each amendment. It is apart from the run's
record, so that nothing in it can keep this release, or an earlier one, from stopping the run.
"""

import contextlib
import os
from collections.abc import Iterator
from typing import TypeVar

import msgspec
from msgspec import Struct

from agent_run._state import slots

T = TypeVar("T")

FORMAT_VERSION = 1  # a run's identity names it
MAX_BYTES = 64 << 10  # of the amendments, as a stop reads them too
_NOTE_BYTES = 8192


class Full(Exception):
    pass


class Amendment(Struct, frozen=True, omit_defaults=True):
    """One `agent-ctl allow` or `refuse`."""

    grants: tuple[str, ...] = ()
    refused: tuple[str, ...] = ()  # patterns of hosts


class Question(Struct, frozen=True):
    """A host that a connection waits for, under network:@ask."""

    host: str
    port: int
    since: float


class ProxyNote(Struct, frozen=True):
    """Written by the proxy alone."""

    pid: int = 0
    applied: int = 0  # how many of the amendments it has carried out
    problem: str | None = None  # with the last of them
    questions: tuple[Question, ...] = ()


def create(path: str) -> None:
    """With room for the note, so that a full disk hides no question."""
    slots.remove(path)  # an earlier release that ends a run leaves it behind
    slots.create(path, slots.encode(None, _NOTE_BYTES))


def write_note(path: str, note: ProxyNote) -> None:
    with slots.opened(path, os.O_WRONLY) as descriptor:
        slots.write(descriptor, 0, _NOTE_BYTES, note)


@contextlib.contextmanager
def adding(path: str, amendment: Amendment) -> Iterator[None]:
    """Takes the room first, and writes the amendment after the block. For one writer at a time."""
    line = b"\n" + slots.encode(amendment, len(msgspec.json.encode(amendment)) + 10)
    with slots.opened(path, os.O_WRONLY) as descriptor:
        offset = max(os.fstat(descriptor).st_size, _NOTE_BYTES)
        if offset + len(line) > _NOTE_BYTES + MAX_BYTES:
            raise Full
        _write_at(descriptor, offset, b" " * len(line))
        yield
        _write_at(descriptor, offset, line)


def _write_at(descriptor: int, offset: int, data: bytes) -> None:
    while data:  # after a short write, the next one says what is wrong
        count = os.pwrite(descriptor, data, offset)
        data, offset = data[count:], offset + count


def read(path: str) -> tuple[tuple[Amendment, ...], ProxyNote | None]:
    """It never fails. What is missing, half written or damaged grants nothing."""
    data = b""
    with contextlib.suppress(OSError), slots.opened(path, os.O_RDONLY) as descriptor:
        data = os.pread(descriptor, _NOTE_BYTES + MAX_BYTES, 0)
    lines = (line for line in data[_NOTE_BYTES:].splitlines() if line.endswith(b"}"))
    found = (_if_whole(line, Amendment) for line in lines)
    return tuple(filter(None, found)), _if_whole(data[:_NOTE_BYTES], ProxyNote)


def _if_whole(line: bytes, kind: type[T]) -> T | None:
    with contextlib.suppress(slots.Damaged):
        return slots.decode(line, len(line), kind) if line else None
    return None
