"""The directory that keeps what one attempt's end has set aside, with a list of what came from where.

Each line of the list is written before its step is taken, so whoever repeats the job can report all of it.
"""

import contextlib
import errno
import json
import os
import stat
from typing import Literal

import msgspec
from msgspec import Struct

from agent_run._policy import paths
from agent_run._sandbox.host.no_follow import read_file, write_new
from agent_run._sandbox.system.file_systems import Pinned
from agent_run._text import shell_word

_LIST, _README = ".steps-v1", "README"
_MAX_COPIED = 4 << 20  # from another file system. A larger file is renamed where it is
_NAME_BYTES = 100
_INTRODUCTION = """\
# agent-run took these out of protected paths when a run ended. It cannot tell the run's changes from yours.
# Read a file before you bring it back with its command. Delete this directory when you no longer need it.
"""


class Step(Struct, frozen=True):
    """`orphaned` is a copy of what was there, whose repository the run has deleted."""

    kind: Literal["set-aside", "put-back", "orphaned"]
    path: str
    root: str  # the protected path that it is part of
    kept_as: str = ""
    mode: int = 0


class Shelf:
    def __init__(self, directory: str) -> None:
        self.directory, self._steps = directory, list[Step]()
        self.count = 0  # of the steps that this process has begun
        with contextlib.suppress(OSError), open(f"{directory}/{_LIST}", "rb") as file:
            for line in file:
                with contextlib.suppress(ValueError, msgspec.ValidationError, RecursionError):
                    self._steps.append(msgspec.convert(json.loads(line), Step))

    @property
    def steps(self) -> list[Step]:
        """Those that were taken."""
        return [step for step in dict.fromkeys(self._steps) if not step.kept_as or _may_exist(step.kept_as)]

    def note(self, step: Step) -> None:
        self._steps.append(step)
        self.count += 1
        with contextlib.suppress(OSError):  # a full disk must not keep a hook in place
            os.makedirs(paths.parent(self.directory), 0o700, exist_ok=True)
            os.makedirs(self.directory, 0o700, exist_ok=True)
            with open(f"{self.directory}/{_LIST}", "a") as file:
                file.write(f"\n{json.dumps(msgspec.to_builtins(step))}")

    def take(self, path: str, root: str, directory: int) -> bool:
        """Move it here from its open directory. False if it cannot come here."""
        name, kept_as = paths.basename(path), self._new_name(path)
        with contextlib.closing(Pinned(name, directory)) as found:
            self.note(Step("set-aside", path, root, kept_as, found.status.st_mode))
            try:
                _make_movable(found)
                os.rename(name, kept_as, src_dir_fd=directory)
            except OSError as error:
                return error.errno == errno.EXDEV and _move_by_copying(name, directory, kept_as)
            _make_inert(found)
        return True

    def rename_in_place(self, path: str, root: str, directory: int, beside_root: int) -> None:
        """Out of the protected path, where no program looks for it. That takes no room."""
        name, new_name = paths.basename(path), f"{_clipped(root)}.untrusted-{os.urandom(3).hex()}"
        with contextlib.closing(Pinned(name, directory)) as found:
            self.note(Step("set-aside", path, root, f"{paths.parent(root)}/{new_name}", found.status.st_mode))
            _make_movable(found)
            os.rename(name, new_name, src_dir_fd=directory, dst_dir_fd=beside_root)
            _make_inert(found)

    def keep_orphan(self, path: str, root: str, content: bytes, mode: int) -> None:
        if not any((step.kind, step.path) == ("orphaned", path) for step in self.steps):
            self.note(Step("orphaned", path, root, kept_as := self._new_name(path), mode | stat.S_IFREG))
            _write_whole(kept_as, content)

    def _new_name(self, path: str) -> str:
        return f"{self.directory}/{_clipped(path).lstrip('.')}.{os.urandom(3).hex()}"

    def remove_if_empty(self) -> None:
        """For once its steps have been logged."""
        with contextlib.suppress(OSError):
            if os.listdir(self.directory) == [_LIST]:
                os.unlink(f"{self.directory}/{_LIST}")
                os.rmdir(self.directory)

    def write_readme(self) -> bool:
        lines = [_INTRODUCTION]
        for step in (step for step in self.steps if step.kept_as):
            kept_as, path = shell_word(step.kept_as), shell_word(step.path)
            was = "# As it was before the run, which deleted its repository:\n" * (step.kind == "orphaned")
            if stat.S_ISREG(step.mode):
                lines.append(f"{was}install -D -m {step.mode & 0o777:o} {kept_as} {path}\n")
            else:
                lines.append(f"mv -T --backup=numbered {kept_as} {path}\n")
        try:
            _write_whole(f"{self.directory}/{_README}", os.fsencode("\n".join(lines)))
        except OSError:
            return False
        return True


def _may_exist(path: str) -> bool:
    try:
        os.lstat(path)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def _clipped(path: str) -> str:
    return os.fsencode(paths.basename(path))[:_NAME_BYTES].decode(errors="ignore")


def _make_movable(found: Pinned) -> None:
    """A directory gets another parent only if it can be written."""
    if stat.S_ISDIR(mode := found.status.st_mode) and mode & stat.S_IRWXU != stat.S_IRWXU:
        found.chmod(stat.S_IMODE(mode) | stat.S_IRWXU)


def _make_inert(found: Pinned) -> None:
    """A file with a second name shares its mode with that one."""
    if stat.S_ISREG(found.status.st_mode) and found.status.st_nlink == 1:
        with contextlib.suppress(OSError):
            found.chmod(0o600)


def _move_by_copying(name: str, directory: int, kept_as: str) -> bool:
    try:
        if stat.S_ISLNK(os.lstat(name, dir_fd=directory).st_mode):
            os.symlink(os.readlink(name, dir_fd=directory), kept_as)
        else:
            _write_whole(kept_as, read_file(name, directory, limit=_MAX_COPIED))
    except OSError:
        return False
    os.unlink(name, dir_fd=directory)
    return True


def _write_whole(path: str, content: bytes) -> None:
    draft = f"{paths.parent(path)}/.draft-{os.urandom(6).hex()}"
    try:
        write_new(draft, content)
        os.rename(draft, path)
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise
