"""Hashes and copies the contents of files, without reading or filling their holes."""

import errno
import hashlib
import os
from collections.abc import Iterator

from agent_run._sandbox.system.file_systems import reflink
from agent_run._state.snapshots.failures import Interruption

BLOCK = 64 << 10  # part of the stored format
_PAGE = 4096
_ZEROS = bytes(BLOCK)


def _blocks(file: int, size: int, interruption: Interruption) -> Iterator[tuple[int, bytes]]:
    """Those that are not all zeros, with their offsets. So it does not matter where the holes are."""
    offset = 0
    while offset < size:
        interruption.check()
        if size > BLOCK:
            try:
                offset = os.lseek(file, offset, os.SEEK_DATA) // BLOCK * BLOCK
            except OSError as error:
                if error.errno == errno.ENXIO:  # only a hole is left
                    return
                if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # a file system that knows no holes
                    raise
        if not (block := os.pread(file, wanted := max(min(BLOCK, size - offset), 0), offset)):
            return
        if not _ZEROS.startswith(block):
            yield offset, block.ljust(wanted, b"\0")  # as a copy has it, if the file has shrunk meanwhile
        offset += BLOCK


def digest(file: int, size: int, interruption: Interruption, copy_to: int | None = None) -> bytes:
    """Of the first `size` bytes. They can be copied to an empty file on the way."""
    hashed, written = hashlib.sha256(b"%d:" % size), 0
    for offset, block in _blocks(file, size, interruption):
        hashed.update(b"%d:" % offset)
        hashed.update(block)
        if copy_to is not None:
            written = _write_sparsely(copy_to, block, offset)
    if copy_to is not None and written != size:
        os.ftruncate(copy_to, size)
    return hashed.digest()


def digest_of(content: bytes) -> bytes:
    """The same as `digest` gives for a file that holds this."""
    if len(content) <= BLOCK and not _ZEROS.startswith(content):
        return hashlib.sha256(b"%d:0:%b" % (len(content), content)).digest()
    hashed = hashlib.sha256(b"%d:" % len(content))
    for offset in range(0, len(content), BLOCK):
        if not _ZEROS.startswith(block := content[offset : offset + BLOCK]):
            hashed.update(b"%d:" % offset)
            hashed.update(block)
    return hashed.digest()


def copy(source: int, size: int, target: int, interruption: Interruption) -> bytes:
    """Returns the digest of what the target, an empty file open for reading too, now holds."""
    if size > _PAGE and reflink(source, target):
        return digest(target, os.fstat(target).st_size, interruption)
    return digest(source, size, interruption, target)


def _write_sparsely(file: int, block: bytes, offset: int) -> int:
    """Returns where the last write ended."""
    step = _PAGE if _ZEROS[:_PAGE] in block else BLOCK
    end = 0
    for start in range(0, len(block), step):
        if not _ZEROS.startswith(piece := block[start : start + step]):
            write_all(file, piece, offset + start)
            end = offset + start + len(piece)
    return end


def write_all(file: int, content: bytes, offset: int = 0) -> None:
    while content:
        written = os.pwrite(file, content, offset)
        content, offset = content[written:], offset + written
