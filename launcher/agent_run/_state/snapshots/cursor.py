"""Moves about a hostile tree by directory descriptors: it follows no link, and any depth will do.

Where a mode shuts the owner out, the cursor changes it for as long as it is inside. It leaves a note first,
so that the mode is put back even if the process is killed.
"""

import contextlib
import os
import stat
from collections.abc import Collection, Iterator
from typing import Self

from msgspec import Struct

from agent_run._sandbox.posix.wire import closing
from agent_run._sandbox.system.caller import DIRECTORY_HANDLE
from agent_run._sandbox.system.file_systems import Pinned, pinned
from agent_run._state.snapshots.notes import Note, Notes

_NO_LINK = os.O_DIRECTORY | os.O_NOFOLLOW
_MAX_OPEN = 16
_TO_READ, _TO_WRITE = stat.S_IRUSR | stat.S_IXUSR, stat.S_IRWXU


class _Level(Struct, gc=False):
    path_length: int
    descriptor: int  # -1 while it is too far up to be held open
    status: os.stat_result
    is_inside: bool  # of a root. The directories above one are only passed through
    notes: tuple[int, ...] = ()
    is_opened_up: bool = False
    is_writable: bool = False


class Cursor:
    def __init__(self, roots: Collection[str], notes: Notes) -> None:
        self._roots, self._notes = roots, notes
        self._path, self._levels = "", list[_Level]()
        self.draft_name = f".agent-run-undo-{os.urandom(6).hex()}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        while self._levels:
            self._ascend()

    @property
    def status(self) -> os.stat_result:
        """Of the directory that was entered last, as it was found."""
        return self._levels[-1].status

    def enter(self, path: str) -> int:
        """The descriptor is good until the next move. The root directory is the empty path."""
        while self._levels and not (path == self._path or path.startswith(f"{self._path}/")):
            self._ascend()
        if not self._levels:
            top = os.open("/", DIRECTORY_HANDLE)
            self._path, self._levels = "", [_Level(0, top, os.fstat(top), False)]
        for name in path[len(self._path) :].split("/")[1:]:
            self._descend(name)
        return self._levels[-1].descriptor

    def enter_to_write(self, path: str) -> int:
        """A file called `draft_name` may then be made there. It will not be left behind."""
        descriptor, level = self.enter(path), self._levels[-1]
        if not level.is_writable:
            self._open_up(level, _TO_WRITE)
            level.notes += (self._notes.add(Note(f"{path}/{self.draft_name}")),)
            level.is_writable = True
        return descriptor

    def _descend(self, name: str) -> None:
        parent, path = self._levels[-1], f"{self._path}/{name}"
        is_inside = parent.is_inside or path in self._roots
        try:
            flags = _NO_LINK | (os.O_RDONLY if is_inside else DIRECTORY_HANDLE)
            descriptor = os.open(name, flags, dir_fd=parent.descriptor)
            level = _Level(len(path), descriptor, os.fstat(descriptor), is_inside)
        except PermissionError:
            if not is_inside:
                raise
            with pinned(name, parent.descriptor, stat.S_IFDIR) as found:
                level = _Level(len(path), self._open_despite_mode(found, path), found.status, True)
        self._path = path
        self._levels.append(level)
        if len(self._levels) > _MAX_OPEN and (far := self._levels[-_MAX_OPEN - 1]).descriptor >= 0:
            os.close(far.descriptor)
            far.descriptor = -1
        if level.status.st_mode & _TO_READ != _TO_READ:
            self._open_up(level, _TO_READ)

    def _open_up(self, level: _Level, bits: int) -> None:
        mode = stat.S_IMODE(level.status.st_mode)
        if not level.is_inside or mode & bits == bits or level.status.st_uid != os.geteuid():
            return
        if not os.access(".", bits >> 6, dir_fd=level.descriptor):
            level.notes += (self._notes.add(Note(self._path, mode | bits, mode, level.status.st_ino)),)
            os.fchmod(level.descriptor, mode | bits)
            level.is_opened_up = True

    def _open_despite_mode(self, found: Pinned, path: str) -> int:
        mode = stat.S_IMODE(found.status.st_mode)
        note = self._notes.add(Note(path, mode | stat.S_IRUSR, mode, found.status.st_ino))
        found.chmod(mode | stat.S_IRUSR)
        try:
            return found.open()
        finally:
            found.chmod(mode)
            self._notes.remove(note)

    def _ascend(self) -> None:
        level = self._levels.pop()
        with closing([level.descriptor]):
            if self._levels and self._levels[-1].descriptor < 0:
                self._reopen(self._levels[-1], level)
            with contextlib.suppress(OSError):
                if level.is_opened_up:
                    os.fchmod(level.descriptor, stat.S_IMODE(level.status.st_mode))
                for note in level.notes:
                    self._notes.remove(note)
        self._path = self._path[: self._levels[-1].path_length] if self._levels else ""

    def _reopen(self, parent: _Level, child: _Level) -> None:
        """If the child has been moved meanwhile, the next move starts from the top."""
        flags = _NO_LINK | (os.O_RDONLY if parent.is_inside else DIRECTORY_HANDLE)
        with contextlib.suppress(OSError):
            descriptor = os.open("..", flags, dir_fd=child.descriptor)
            if os.path.samestat(os.fstat(descriptor), parent.status):
                parent.descriptor = descriptor
                return
            os.close(descriptor)
        self._levels.clear()

    @contextlib.contextmanager
    def reading(self, path: str, own_links: int = 1) -> Iterator[tuple[int, os.stat_result]]:
        """Opens a regular file, and yields it with the status that it was found in.

        `own_links` counts its names in the tree. If it has more, its mode is not ours to change.
        """
        directory, _, name = path.rpartition("/")
        with pinned(name, self.enter(directory), stat.S_IFREG) as found:
            try:
                file = found.open()
            except PermissionError:
                if found.status.st_nlink > own_links or found.status.st_uid != os.geteuid():
                    raise
                file = self._open_despite_mode(found, path)
        with closing([file]):
            yield file, found.status


def make_good(note: Note, notes: Notes) -> None:
    """Do what a process that has gone had still to do."""
    directory, _, name = note.path.rpartition("/")
    with contextlib.suppress(OSError), Cursor((), notes) as cursor:
        parent = cursor.enter(directory)
        if note.mode_now is None:
            remove_draft(name, parent)
            return
        with contextlib.closing(Pinned(name, parent)) as found:
            mode = found.status.st_mode
            if found.status.st_ino == note.inode and stat.S_IMODE(mode) == note.mode_now:
                found.chmod(note.mode_before)


def remove_draft(name: str, directory: int) -> None:
    with contextlib.suppress(FileNotFoundError):
        is_directory = stat.S_ISDIR(os.lstat(name, dir_fd=directory).st_mode)
        (os.rmdir if is_directory else os.unlink)(name, dir_fd=directory)
