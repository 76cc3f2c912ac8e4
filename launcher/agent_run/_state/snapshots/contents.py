"""The content store: file contents and directory listings, each kept once, under its digest."""

import contextlib
import os
from collections.abc import Iterator

from agent_run._sandbox.host.files import entries
from agent_run._sandbox.posix.wire import closing
from agent_run._state import slots
from agent_run._state.snapshots import blocks
from agent_run._state.snapshots.failures import OUR_OWN_TROUBLE, Damaged, Interruption

EMPTY = blocks.digest_of(b"")  # it needs no file


def _read_whole(path: str) -> bytes:
    """In three system calls if it is small, since every snapshot reads a listing for each directory."""
    file = os.open(path, os.O_RDONLY)
    try:
        pieces = [os.read(file, blocks.BLOCK)]
        while len(pieces[-1]) == blocks.BLOCK:
            pieces.append(os.read(file, blocks.BLOCK))
        return b"".join(pieces)
    finally:
        os.close(file)


class Contents:
    def __init__(self, directory: str) -> None:
        self._objects, self._usage = f"{directory}/objects", f"{directory}/usage"

    def path_of(self, ref: bytes) -> str:
        name = ref.hex()
        return f"{self._objects}/{name[:2]}/{name[2:]}"

    def read(self, ref: bytes) -> bytes:
        if ref == EMPTY:
            return b""
        try:
            content = _read_whole(self.path_of(ref))
        except OSError as error:
            if error.errno in OUR_OWN_TROUBLE:
                raise
            content = b""
        if blocks.digest_of(content) != ref:
            raise Damaged(
                f"a snapshot's part is missing or damaged, so it cannot be used: {self.path_of(ref)}"
            )
        return content

    def is_sound(self, ref: bytes, interruption: Interruption) -> bool:
        """Whether it is there, and still what was stored."""
        try:
            with closing([os.open(self.path_of(ref), os.O_RDONLY)]) as (file,):
                return blocks.digest(file, os.fstat(file).st_size, interruption) == ref
        except OSError:
            return ref == EMPTY

    def starts_with(self, ref: bytes, other: int, size: int, interruption: Interruption) -> bool:
        """Whether its first `size` bytes are those of another file."""
        with closing([os.open(self.path_of(ref), os.O_RDONLY)]) as (file,):
            return blocks.digest(file, size, interruption) == blocks.digest(other, size, interruption)

    def copy_out(self, ref: bytes, target: int, interruption: Interruption) -> None:
        if ref != EMPTY:
            with closing([os.open(self.path_of(ref), os.O_RDONLY)]) as (file,):
                blocks.copy(file, os.fstat(file).st_size, target, interruption)

    def move_in(self, ref: bytes, draft: str) -> None:
        try:
            os.replace(draft, path := self.path_of(ref))
        except FileNotFoundError:
            for directory in (self._objects, os.path.dirname(path)):
                os.makedirs(directory, 0o700, exist_ok=True)
            os.replace(draft, path)

    def all(self) -> Iterator[tuple[bytes, int]]:
        """Each ref, with the bytes that it takes on disk."""
        for folder in entries(self._objects):
            for one in entries(folder.path):
                with contextlib.suppress(OSError, ValueError):
                    yield bytes.fromhex(folder.name + one.name), one.stat().st_blocks * 512

    def size(self) -> int:
        """From a tally, which errs on the high side until the next sweep."""
        with contextlib.suppress(OSError), open(self._usage, "rb") as file:
            return sum(int(word) for word in file.read().split() if word.isdigit())
        return 0

    def count(self, added: int, *, afresh: bool = False) -> None:
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | (os.O_TRUNC if afresh else 0)
        with slots.opened(self._usage, flags) as file:
            os.write(file, b" %d\n" % added)


class Batch:
    """New contents. They wait in a job's own directory, so a job that fails leaves nothing in the store."""

    def __init__(self, contents: Contents, directory: str, interruption: Interruption) -> None:
        self._contents, self._directory, self._interruption = contents, directory, interruption
        self._drafts: dict[bytes, str] = {}
        self._sound = {EMPTY}
        self._bytes = self._made = 0

    def has(self, ref: bytes) -> bool:
        """Damaged contents count as missing, so they are mended by storing them again."""
        if ref in self._drafts or ref in self._sound:
            return True
        if is_sound := self._contents.is_sound(ref, self._interruption):
            self._sound.add(ref)
        return is_sound

    def add(self, content: bytes) -> bytes:
        if not self.has(ref := blocks.digest_of(content)):
            with self._draft() as (draft, file):
                blocks.write_all(file, content)
                self._keep(ref, draft, file)
        return ref

    def add_file(self, source: int, size: int, *, is_likely_known: bool) -> bytes:
        if size <= blocks.BLOCK:
            return self.add(os.pread(source, size, 0))
        if is_likely_known and self.has(ref := blocks.digest(source, size, self._interruption)):
            return ref
        with self._draft() as (draft, file):
            if self.has(ref := blocks.copy(source, size, file, self._interruption)):
                os.unlink(draft)
            else:
                self._keep(ref, draft, file)
        return ref

    @contextlib.contextmanager
    def _draft(self) -> Iterator[tuple[str, int]]:
        if not self._made:
            os.makedirs(self._directory, 0o700, exist_ok=True)
        self._made += 1
        draft = f"{self._directory}/{self._made}"
        with slots.opened(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL) as file:
            try:
                yield draft, file
            except OSError:
                os.unlink(draft)
                raise

    def _keep(self, ref: bytes, draft: str, file: int) -> None:
        self._drafts[ref] = draft
        self._bytes += os.fstat(file).st_blocks * 512

    def commit(self) -> None:
        if self._drafts:
            self._contents.count(self._bytes)
        for ref, draft in self._drafts.items():
            self._interruption.check()
            self._contents.move_in(ref, draft)
        self._sound.update(self._drafts)
        self._drafts, self._bytes = {}, 0
