"""Files of fixed-size records that are overwritten in place, so that a write needs no free disk block.

A slot is one line: a checksum and JSON, padded with spaces. A blank line is an empty slot.
"""

import binascii
import contextlib
import errno
import fcntl
import os
import struct
import sys
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

import msgspec

from agent_run._sandbox.posix import portable
from agent_run._text import storable

T = TypeVar("T")

MAX_REASON_BYTES = 1000

# Both kernels have locks that belong to an open file, each with its own numbers and struct flock.
if sys.platform == "darwin":
    _F_OFD_SETLK, _F_OFD_GETLK, _LOCK_TYPE_OFFSET = 90, 92, 20
    _sync_data = os.fsync
else:
    _F_OFD_SETLK, _F_OFD_GETLK, _LOCK_TYPE_OFFSET = portable.F_OFD_SETLK, portable.F_OFD_GETLK, 0
    _sync_data = os.fdatasync


class Damaged(Exception):
    pass


def clip(reason: object) -> str:
    """Shorten text to fit a slot. An emergency stop is never refused for its wording."""
    whole = storable(str(reason))
    text = whole[:MAX_REASON_BYTES]
    while (excess := len(msgspec.json.encode(text)) - MAX_REASON_BYTES) > 0:
        text = text[: -max(1, excess // 6)]
    return text if text == whole else text[:-3] + "..."


def unpadded(value: object, size: int) -> bytes:
    """A slot's line, without its spaces and its newline."""
    body = b"" if value is None else msgspec.json.encode(value)
    line = body and b"%08x %s" % (binascii.crc32(body), body)
    if len(line) >= size:
        raise OSError(errno.EFBIG, "the record does not fit its slot")
    return line


def encode(value: object, size: int) -> bytes:
    return unpadded(value, size).ljust(size - 1) + b"\n"


def decode(slot: bytes, size: int, kind: type[T]) -> T | None:
    if len(slot) != size:
        raise Damaged
    if slot.startswith(b" ") and slot == encode(None, size):
        return None
    checksum, _, body = slot.rstrip().partition(b" ")
    if checksum != b"%08x" % binascii.crc32(body):
        raise Damaged
    try:
        return msgspec.json.decode(body, type=kind)
    except (ValueError, msgspec.DecodeError, RecursionError):
        raise Damaged from None


def read_steadily(read: Callable[[], T]) -> T:
    """A read can overlap a write, so only damage that lasts counts."""
    for pause in (0.001, 0.01, 0.05):
        try:
            return read()
        except Damaged:
            time.sleep(pause)
    return read()


def write(descriptor: int, index: int, size: int, value: object) -> None:
    if os.pwrite(descriptor, encode(value, size), index * size) != size:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def has_entries(directory: str) -> bool:
    """One that is there but cannot be listed may have some."""
    if not os.path.lexists(directory):  # the usual case
        return False
    try:
        with os.scandir(directory) as entries:
            return next(entries, None) is not None
    except OSError:
        return os.path.lexists(directory)


def remove(*paths: str) -> None:
    for path in paths:
        try:
            os.unlink(path)
        except IsADirectoryError:  # someone has put it in the file's place
            os.rename(path, f"{path}.{os.urandom(6).hex()}.damaged")
        except (FileNotFoundError, NotADirectoryError):
            pass


@contextlib.contextmanager
def drafting(path: str) -> Iterator[str]:
    """Yields where to build a file. It appears whole or not at all, and never replaces one that is there."""
    try:
        yield (draft := f"{path}.{os.urandom(6).hex()}.tmp")
        with contextlib.suppress(FileExistsError):
            os.link(draft, path)
    finally:
        remove(draft)


def create(path: str, content: bytes, *, durable: bool = False, mode: int | None = None) -> None:
    """Only its owner can read it, unless it is given a mode."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    with drafting(path) as draft, open(os.open(draft, flags, 0o600), "wb") as file:
        if mode:
            os.fchmod(file.fileno(), mode)
        file.write(content)
        if durable:
            file.flush()
            _sync_data(file.fileno())


@contextlib.contextmanager
def opened(path: str, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags | os.O_NONBLOCK, 0o600)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def sync(descriptor: int) -> None:
    os.fsync(descriptor)
    if sys.platform == "darwin":  # where fsync leaves it in the drive's cache
        with contextlib.suppress(OSError):  # not every file system can do more
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def _lock_on(byte: int, kind: int = fcntl.F_WRLCK) -> bytes:
    if sys.platform == "darwin":
        return struct.pack("qqihh", byte, 1, 0, kind, 0)
    return struct.pack("hhqqi4x", kind, 0, byte, 1, 0)


def is_locked(descriptor: int, byte: int) -> bool:
    holder = fcntl.fcntl(descriptor, _F_OFD_GETLK, _lock_on(byte))
    return bool(struct.unpack_from("h", holder, _LOCK_TYPE_OFFSET)[0] != fcntl.F_UNLCK)


def try_lock(descriptor: int, seconds: float, *, byte: int = 0, kind: int = fcntl.F_WRLCK) -> bool:
    """Held until the descriptor is closed. The wait is bounded, since the holder may be stopped."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            fcntl.fcntl(descriptor, _F_OFD_SETLK, _lock_on(byte, kind))
            return True
        except OSError as error:
            if not isinstance(error, BlockingIOError) or time.monotonic() >= deadline:
                return False
        time.sleep(0.002)
