"""Kept homes: the directories that runs have as $HOME from one launch to the next.

homes/KEY/home/        what a run sees. An agent has filled it, so no link in it is ever followed
homes/KEY/about.json   whose home it is. Its time of change is the last use
homes/KEY/lock         byte 0 is shared by the runs that use it; byte 1 is held while it is furnished
"""

import contextlib
import errno
import fcntl
import json
import os
import stat
from collections.abc import Iterator, Sequence
from typing import TypeVar

import msgspec
from msgspec import Struct

from agent_run._policy import homes, paths
from agent_run._policy.mount_tree import Mount
from agent_run._policy.policy import Home
from agent_run._sandbox.host.files import entries, read_bytes, trace
from agent_run._sandbox.posix import scratch
from agent_run._sandbox.posix.wire import closing
from agent_run._state import slots
from agent_run.errors import Error, LaunchError, describe

_FORMAT_VERSION = 1
_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_REMOVED = ".removed"
_WAIT_SECONDS = 5.0
_TRIES_TO_HOLD = 10
_DEEPEST_MEASURED = 100
_MAKE_ROOM = "Make room. To see what each home takes: agent-ctl homes"


class _Versioned(Struct, frozen=True):
    version: int


_Shape = TypeVar("_Shape", bound=_Versioned)


class About(_Versioned, frozen=True):
    home: Home
    workspace: str  # of the last run that used it
    links: dict[str, str] = {}  # those that we made, by their paths in the home


class KeptHome:
    def __init__(self, directory: str) -> None:
        self._directory, self.path = directory, f"{directory}/home"
        self._about, self._lock = f"{directory}/about.json", f"{directory}/lock"
        self._held = -1  # the lock, while we use the home

    def about(self) -> About | None:
        """None if it is too new to read, or damaged, which costs the home none of its files."""
        about = self._read_about(About)
        return about if about and about.version <= _FORMAT_VERSION else None

    def _is_too_new(self) -> bool:
        versioned = self._read_about(_Versioned)
        return versioned is not None and versioned.version > _FORMAT_VERSION

    def _read_about(self, shape: type[_Shape]) -> _Shape | None:
        try:
            return msgspec.convert(json.loads(read_bytes(self._about, 16 << 20)), shape)
        except (ValueError, msgspec.ValidationError, RecursionError):
            return None

    def _write_about(self, about: About) -> None:
        with open(draft := f"{self._about}.tmp", "w", encoding="ascii") as file:
            json.dump(msgspec.to_builtins(about), file)  # unlike msgspec, it takes paths that are not UTF-8
        os.replace(draft, self._about)

    def label(self) -> str:
        if about := self.about():
            return homes.label_of(about.home)
        return f"{'newer' if self._is_too_new() else 'damaged'}:{os.path.basename(self._directory)}"

    def last_used(self) -> float:
        return os.path.getmtime(self._about) if os.path.exists(self._about) else 0.0

    def size(self) -> int:
        """The bytes that it takes on disk."""
        return _size_of(self.path, None, set(), _DEEPEST_MEASURED)

    @contextlib.contextmanager
    def in_use(self, home: Home, workspace: str) -> Iterator[None]:
        """Makes it if it is new. Nothing can remove it meanwhile."""
        self._check_usable()
        with contextlib.ExitStack() as stack:
            try:
                self._hold(stack)
                with self._furnishing():
                    earlier = self.about()
                    made = earlier.links if earlier else {}
                    self._write_about(About(_FORMAT_VERSION, home, workspace, made))
                    os.makedirs(self.path, 0o700, exist_ok=True)
            except OSError as error:
                is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
                fix = _MAKE_ROOM if is_full else "Mend that, or use --home throwaway"
                raise LaunchError(f"the home cannot be kept: {describe(error)}. {fix}") from None
            try:
                yield
            finally:
                with contextlib.suppress(OSError):
                    os.utime(self._about)

    def _check_usable(self) -> None:
        if self._is_too_new():
            raise LaunchError(f"the home {self.path} was made by a newer agent-run. Upgrade this one")
        for path in filter(os.path.islink, (self._directory, self.path)):
            raise LaunchError(
                f"{path} is a link, and other runs could see the home where it leads. Put the directory "
                f"back. To keep homes on another disk, move and link all of {paths.parent(self._directory)}"
            )

    def _hold(self, stack: contextlib.ExitStack) -> None:
        """A removal may take the directory away between our opening its lock and getting it."""
        for _ in range(_TRIES_TO_HOLD):
            os.makedirs(os.path.dirname(self._directory), 0o700, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                os.mkdir(self._directory, 0o700)
            with contextlib.suppress(FileNotFoundError):
                lock = stack.enter_context(slots.opened(self._lock, os.O_RDWR | os.O_CREAT))
                if not slots.try_lock(lock, _WAIT_SECONDS, kind=fcntl.F_RDLCK):
                    raise LaunchError("the home is being removed. Launch again once that has finished")
                if os.path.samestat(os.fstat(lock), os.stat(self._lock)):
                    self._held = lock
                    return
        raise LaunchError(f"{self._lock} cannot be opened. Delete it, or use --home throwaway")

    @contextlib.contextmanager
    def _furnishing(self) -> Iterator[None]:
        with slots.opened(self._lock, os.O_RDWR | os.O_CREAT) as lock:
            if not slots.try_lock(lock, _WAIT_SECONDS, byte=1):
                raise LaunchError("another launch is stuck while it prepares this home. See: agent-ctl ps")
            yield

    def is_in_use(self) -> bool:
        with contextlib.suppress(FileNotFoundError), slots.opened(self._lock, os.O_RDONLY) as lock:
            return slots.is_locked(lock, 0)
        return False

    def furnish(self, wanted: Sequence[Mount]) -> list[str]:
        """For a home that we hold. Adds the files and links that it lacks, and drops links of earlier runs.

        Where a run has put something else in the way, that stays as it is. Returns what to say about that.
        """
        os.chmod(self.path, 0o700)  # a run can change its mode, but cannot replace it
        with self._furnishing(), closing([os.open(self.path, _DIRECTORY)]) as (top,):
            about = self.about()
            links = {one.path: one.content for one in wanted if one.kind == "link"}
            made = about.links if about else {}
            if not slots.is_locked(self._held, 0):  # no other run may need them
                for path in (path for path in made if path not in links):
                    _remove_link(top, path, made[path])
                made = {}
            if about and about.links != made | links:
                self._write_about(msgspec.structs.replace(about, links=made | links))
            for one in wanted:
                self._add(top, one)
            granted = (one for one in wanted if one.why == homes.GRANTED)
            return [homes.in_the_way(one) for one in granted if not _leads_there(top, one)]

    def _add(self, top: int, wanted: Mount) -> None:
        with _parent_of(top, wanted.path, create=True) as (parent, name):
            if parent is None:
                return
            if wanted.kind == "link":
                with contextlib.suppress(OSError):
                    os.rmdir(name, dir_fd=parent)  # an empty one, such as held the links of an earlier run
                os.symlink(wanted.content, name, dir_fd=parent)
                return
            if os.access(name, os.F_OK, dir_fd=parent, follow_symlinks=False):
                return
            # Written where no run can reach it, so that it appears whole or not at all.
            slots.remove(draft := f"{self._directory}/draft")
            slots.create(draft, os.fsencode(wanted.content))
            os.link(draft, name, dst_dir_fd=parent)
            slots.remove(draft)

    def remove(self) -> bool:
        """False if a run is using it."""
        with slots.opened(self._lock, os.O_RDWR | os.O_CREAT) as lock:
            if not slots.try_lock(lock, 0):
                return False
            os.rename(self._directory, aside := f"{self._directory}.{os.urandom(6).hex()}{_REMOVED}")
        scratch.remove(aside)
        if os.path.lexists(aside):
            raise Error(f"some of the home's files could not be deleted. Delete them yourself: {aside}")
        return True


class Homes:
    def __init__(self, directory: str) -> None:
        self._directory = trace(directory)[0]

    def __getitem__(self, home: Home) -> KeptHome:
        return KeptHome(f"{self._directory}/{homes.key_of(home)}")

    def all(self) -> list[KeptHome]:
        found = (one for one in entries(self._directory) if one.is_dir(follow_symlinks=False))
        return [KeptHome(one.path) for one in found if not one.name.endswith(_REMOVED)]

    def finish_removals(self) -> None:
        """Of those that were interrupted."""
        for one in entries(self._directory):
            if one.name.endswith(_REMOVED):
                scratch.remove(one.path)


_IN_THE_WAY = (FileExistsError, FileNotFoundError, NotADirectoryError, PermissionError)


@contextlib.contextmanager
def _parent_of(top: int, path: str, *, create: bool) -> Iterator[tuple[int | None, str]]:
    """Yields the directory that holds a path, or None if the way there is not plain directories."""
    *steps, name = path.split("/")
    with contextlib.ExitStack() as stack:
        parent: int | None = top
        for step in steps:
            with contextlib.suppress(*_IN_THE_WAY):
                if create:
                    os.mkdir(step, 0o700, dir_fd=parent)
            try:
                (parent,) = stack.enter_context(closing([os.open(step, _DIRECTORY, dir_fd=parent)]))
            except OSError:
                parent = None
                break
        with contextlib.suppress(*_IN_THE_WAY):
            yield parent, name


def _target_of(top: int, path: str) -> str | None:
    with contextlib.suppress(OSError), _parent_of(top, path, create=False) as (parent, name):
        if parent is not None:
            return os.readlink(name, dir_fd=parent)
    return None


def _leads_there(top: int, link: Mount) -> bool:
    """Another run that shares the home may have a link further up, which serves as well."""
    path, target = link.path, link.content
    while path and _target_of(top, path) != target:
        path, target = os.path.dirname(path), os.path.dirname(target)
    return bool(path)


def _remove_link(top: int, path: str, target: str) -> None:
    if _target_of(top, path) == target:
        with contextlib.suppress(OSError), _parent_of(top, path, create=False) as (parent, name):
            if parent is not None:
                os.unlink(name, dir_fd=parent)


def _size_of(name: str, parent: int | None, counted: set[int], depth: int) -> int:
    """What cannot be read, or lies absurdly deep, is left out."""
    size = 0
    with contextlib.suppress(OSError):
        status = os.lstat(name, dir_fd=parent)
        size = 0 if status.st_ino in counted else status.st_blocks * 512
        if not stat.S_ISDIR(status.st_mode):
            counted.update([status.st_ino] if status.st_nlink > 1 else [])
        elif depth:
            with closing([os.open(name, _DIRECTORY, dir_fd=parent)]) as (directory,):
                size += sum(_size_of(child, directory, counted, depth - 1) for child in os.listdir(directory))
    return size
