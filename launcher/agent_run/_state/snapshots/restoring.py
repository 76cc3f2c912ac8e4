"""Carries out the steps of an undo.

Each entry is built under a draft's name and renamed into place. So it appears whole, and nothing is written
through a link of either kind.
"""

import contextlib
import errno
import functools
import os
import stat
import time
from collections.abc import Callable, Sequence

from agent_run._policy import paths
from agent_run._policy.snapshots import git
from agent_run._policy.snapshots.model import Change, Entry, Refusal, is_directory, is_file
from agent_run._policy.snapshots.undo_plan import CHANGED_SINCE, removes_directory
from agent_run._sandbox.posix.wire import closing
from agent_run._sandbox.system.file_systems import pinned
from agent_run._state.snapshots.cursor import Cursor, remove_draft
from agent_run._state.snapshots.jobs import Job
from agent_run._state.snapshots.listings import row_of, storable

_SECOND = 10**9
_HELD_BACK = "another part of the repository could not be put back"

# By the stamp of a file that had several names: the path and inode of one that is in place.
Twins = dict[tuple[int, ...], tuple[str, int]]
# It is entered while a path is neither as it was nor as it should be.
HalfDone = Callable[[str], contextlib.AbstractContextManager[None]]


class _ChangedSince(Exception):
    pass


class Restorer:
    def __init__(self, job: Job, roots: Sequence[str], twins: Twins, half_done: HalfDone) -> None:
        self._job, self._roots, self._twins, self._half_done = job, roots, twins, half_done
        self._cursor = Cursor(roots, job.notes)
        self._mtimes: dict[int, int] = {}
        self._relinked: set[int] = set()  # the inodes whose ctimes we have moved
        self._refused: dict[str, Refusal] = {}
        self._broken_repositories: set[str | None] = set()

    def run(self, steps: Sequence[Change]) -> list[Refusal]:
        self._choose_mtimes(steps)
        with self._cursor:
            for step in _in_order(steps):
                self._job.interruption.check()
                self._try(step)
        return list(self._refused.values())

    def _try(self, step: Change) -> None:
        repository = git.repository_of(step.path)
        if repository in self._broken_repositories and not step.after:
            self._refused[step.path] = Refusal(step.path, _HELD_BACK)
            return
        try:
            self._do(step)
            return
        except _ChangedSince:
            refusal = Refusal(step.path, CHANGED_SINCE, can_force=True)
        except OSError as error:
            refusal = Refusal(step.path, f"it cannot be put back: {error.strerror}")
        self._refused[step.path] = refusal
        if repository and git.is_history(step.path, repository):
            self._broken_repositories.add(repository)

    def _choose_mtimes(self, steps: Sequence[Change]) -> None:
        """Files get new mtimes, so that build tools see a change, but in their old order, for make."""
        files = [(step, step.after) for step in steps if step.after and is_file(step.after)]
        now = time.time_ns()
        # Python takes its bytecode for current if the source has the same size and whole second.
        sources = ((step.before, new) for step, new in files if step.path.endswith(".py"))
        if any(
            old and old.size == new.size and old.mtime // _SECOND == now // _SECOND for old, new in sources
        ):
            time.sleep(1 - now % _SECOND / _SECOND)
            now = max(time.time_ns(), (now // _SECOND + 1) * _SECOND)
        in_order = sorted({new.mtime for _, new in files})
        self._mtimes = {mtime: now + 100 * rank for rank, mtime in enumerate(in_order)}

    def _do(self, step: Change) -> None:
        directory, _, name = step.path.rpartition("/")
        old, new = step.before, step.after
        if old and new and is_directory(old) and is_directory(new):
            with self._half_done(step.path):
                _set_owner_and_mode(name, self._cursor.enter(directory), new)
            return
        if old and new and is_file(old) and is_file(new) and old.links == 1 and step.path in self._roots:
            self._check(name, parent := self._cursor.enter(directory), old)
            with self._half_done(step.path):
                self._rewrite(name, parent, old, new)
            return
        parent = self._cursor.enter_to_write(directory)
        if new is None:
            self._check(name, parent, old)
            _remove(name, parent, old)
            return
        draft = self._cursor.draft_name
        try:
            self._build(draft, parent, new)
            self._check(name, parent, old)
            if old and is_directory(old) != is_directory(new):
                with self._half_done(step.path):
                    _remove(name, parent, old)
                    os.rename(draft, name, src_dir_fd=parent, dst_dir_fd=parent)
            else:
                os.rename(draft, name, src_dir_fd=parent, dst_dir_fd=parent)
        except BaseException:
            remove_draft(draft, parent)
            raise
        if is_file(new) and new.links > 1:
            self._twins.setdefault(new.stamp, (step.path, os.lstat(name, dir_fd=parent).st_ino))

    def _check(self, name: str, parent: int, expected: Entry | None) -> None:
        """A last look, since a person may be at work in the tree while we are."""
        try:
            found = Entry(*storable(row_of(os.lstat(name, dir_fd=parent))))
        except FileNotFoundError:
            found = None
        if expected is None or found is None:
            if expected is not found:
                raise _ChangedSince
            return
        compared = len(found.stamp)
        if is_directory(expected):
            compared = 2  # we have changed what it holds
        elif expected.inode in self._relinked or not expected.mode & stat.S_IRUSR:
            compared -= 1  # we have moved its ctime, by adding or removing a name, or to read it
        if found.stamp[:compared] != expected.stamp[:compared]:
            raise _ChangedSince
        if expected.links > 1:
            self._relinked.add(expected.inode)

    def _build(self, draft: str, parent: int, entry: Entry) -> None:
        if is_file(entry):
            if not self._link_to_twin(draft, parent, entry):
                flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
                with closing([os.open(draft, flags, 0o600, dir_fd=parent)]) as (file,):
                    self._fill(file, entry)
            return
        if entry.kind == "link":
            os.symlink(entry.ref, os.fsencode(draft), dir_fd=parent)
        elif entry.kind == "directory":
            os.mkdir(draft, 0o700, dir_fd=parent)
        elif entry.kind == "fifo":
            os.mkfifo(draft, 0o600, dir_fd=parent)
        else:
            raise OSError(errno.ENOTSUP, "Only its own program can make a socket or a device")
        _set_owner_and_mode(draft, parent, entry)

    def _fill(self, file: int, entry: Entry) -> None:
        self._job.contents.copy_out(entry.ref, file, self._job.interruption)
        os.utime(file, ns=(self._mtimes[entry.mtime],) * 2)
        os.fchmod(file, _give_back(entry, functools.partial(os.fchown, file)))

    def _link_to_twin(self, draft: str, parent: int, entry: Entry) -> bool:
        if entry.stamp not in self._twins:
            return False
        path, inode = self._twins[entry.stamp]
        directory, _, name = path.rpartition("/")
        self._relinked.add(inode)
        with contextlib.suppress(OSError), Cursor(self._roots, self._job.notes) as other:
            os.link(name, draft, src_dir_fd=other.enter(directory), dst_dir_fd=parent, follow_symlinks=False)
            if os.lstat(draft, dir_fd=parent).st_ino == inode:
                return True
        remove_draft(draft, parent)
        return False

    def _rewrite(self, name: str, parent: int, old: Entry, new: Entry) -> None:
        """For a root that is a file. Its directory is not ours to write, and a run may have it mounted."""
        with pinned(name, parent, stat.S_IFREG) as found:
            if found.status.st_nlink > 1:
                raise _ChangedSince
            if found.status.st_uid == os.geteuid():
                found.chmod(stat.S_IMODE(old.mode) | stat.S_IRUSR | stat.S_IWUSR)
            with closing([found.open(os.O_RDWR)]) as (file,):
                os.ftruncate(file, 0)
                if os.geteuid() in (0, found.status.st_uid):
                    self._fill(file, new)
                else:
                    self._job.contents.copy_out(new.ref, file, self._job.interruption)


def _in_order(steps: Sequence[Change]) -> list[Change]:
    """Removals come first, to free the disk. But git's objects stay until no ref can need them."""
    removed = {step.path for step in steps if removes_directory(step)}
    replaced = {step.path for step in steps if step.after and removes_directory(step)}
    early, late = list[Change](), list[Change]()
    for step in reversed(steps):
        if not step.after:
            repository = git.repository_of(step.path)
            is_needed = repository and repository != step.path and repository not in removed
            can_wait = is_needed and replaced.isdisjoint(paths.ancestors(step.path))
            (late if can_wait else early).append(step)
    return [*early, *(step for step in steps if step.after), *late]


def _remove(name: str, parent: int, entry: Entry | None) -> None:
    (os.rmdir if is_directory(entry) else os.unlink)(name, dir_fd=parent)


def _set_owner_and_mode(name: str, parent: int, entry: Entry) -> None:
    with pinned(name, parent, stat.S_IFMT(entry.mode)) as found:
        mode = _give_back(entry, found.chown)
        if entry.kind != "link":
            found.chmod(mode)


def _give_back(entry: Entry, chown: Callable[[int, int], None]) -> int:
    """Sets the owner if we may, and returns the mode to set. It must not make a program run as us."""
    mode = stat.S_IMODE(entry.mode)
    try:
        chown(entry.uid, entry.gid)
    except OSError:
        with contextlib.suppress(OSError):
            chown(-1, entry.gid)
        return mode if is_directory(entry) else mode & ~(stat.S_ISUID | stat.S_ISGID)
    return mode
