"""The changes that bring a tree back to its baseline. None follows a link, deletes, or writes in place."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator

from msgspec import structs

from agent_run._policy import paths
from agent_run._policy.baseline import Baseline, Item
from agent_run._policy.lifecycle.model import Log
from agent_run._sandbox.host.git import git_write_back
from agent_run._sandbox.host.no_follow import read_file, write_new
from agent_run._sandbox.system.file_systems import pinned
from agent_run._state.protected.recording import is_as_recorded
from agent_run._state.protected.shelf import Shelf, Step
from agent_run._state.snapshots.cursor import Cursor, make_good, remove_draft
from agent_run._state.snapshots.notes import Notes

CONFIGS = ("config", "config.worktree")
MOST_ONE_BY_ONE = 100  # past this many strangers their directory goes as a whole, which takes no time


class Repairs:
    def __init__(self, trees: list[str], shelf: Shelf, notes_directory: str) -> None:
        self.shelf, self._trees = shelf, trees
        self.logs: list[Log] = []  # about git's settings
        self.failures: dict[str, OSError] = {}
        self._notes = Notes(notes_directory)
        for number, note in self._notes.left():
            make_good(note, self._notes)
            self._notes.remove(number)

    @contextlib.contextmanager
    def trying(self, path: str) -> Iterator[None]:
        """One path that resists must not keep the others from being repaired."""
        try:
            yield
        except OSError as error:
            self.failures.setdefault(path, error)

    @contextlib.contextmanager
    def _in(self, directory: str) -> Iterator[int]:
        with Cursor(self._trees, self._notes) as cursor:
            yield cursor.enter(directory)

    @contextlib.contextmanager
    def _changing(self, directory: str) -> Iterator[tuple[int, str]]:
        """Yields a name for a draft too."""
        with Cursor(self._trees, self._notes) as cursor:
            yield cursor.enter_to_write(directory), cursor.draft_name

    def status(self, path: str) -> os.stat_result | None:
        """None too if the way to it leads through a link."""
        try:
            with self._in(paths.parent(path)) as directory:
                return os.lstat(paths.basename(path), dir_fd=directory)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                return None
            raise

    def is_directory(self, path: str) -> bool:
        return bool((status := self.status(path)) and stat.S_ISDIR(status.st_mode))

    def names_in(self, directory: str) -> list[str]:
        with self._in(directory) as opened:
            return sorted(os.listdir(opened))

    def read(self, path: str, limit: int) -> bytes | None:
        """None unless it is a readable, regular file within the limit."""
        with contextlib.suppress(OSError), self._in(paths.parent(path)) as directory:
            return read_file(paths.basename(path), directory, limit=limit)
        return None

    def set_aside(self, path: str, root: str) -> None:
        with contextlib.suppress(FileNotFoundError), self._changing(paths.parent(path)) as (directory, _):
            if not self.shelf.take(path, root, directory):
                with self._changing(paths.parent(root)) as (beside_root, _):
                    self.shelf.rename_in_place(path, root, directory, beside_root)

    def move_back(self, now: str, path: str) -> None:
        if paths.within(now, path):  # it would be set aside along with what has taken its place
            now = self._move_out_of_the_way(now, path)
        self._make_way_to(path)
        self.set_aside(path, path)
        self.shelf.note(Step("put-back", path, path))
        self._rename(now, path)

    def respell(self, path: str) -> None:
        """Where case is ignored, the run may have renamed it to another spelling of the same name."""
        self.shelf.note(Step("put-back", path, path))
        self._rename(self._move_out_of_the_way(path, path), path)

    def _move_out_of_the_way(self, now: str, beside: str) -> str:
        self._rename(now, interim := f"{beside}.moved-{os.urandom(3).hex()}")
        return interim

    def set_mode(self, path: str, root: str, mode: int) -> None:
        """Of a directory."""
        name = paths.basename(path)
        with self._in(paths.parent(path)) as directory, pinned(name, directory, stat.S_IFDIR) as found:
            if stat.S_IMODE(found.status.st_mode) != mode:
                self.shelf.note(Step("put-back", path, root))
                found.chmod(mode)

    def _rename(self, now: str, path: str) -> None:
        with self._changing(paths.parent(now)) as (old, _), self._changing(paths.parent(path)) as (new, _):
            os.rename(paths.basename(now), paths.basename(path), src_dir_fd=old, dst_dir_fd=new)

    def restore(self, baseline: Baseline, root: str) -> None:
        self._make_way_to(root)
        for path in sorted(path for path in baseline.items if paths.within(path, root)):
            with self.trying(path):
                item = baseline.items[path]
                if item.kind == "directory":
                    self._restore_directory(baseline, path, root)
                elif item.kind != "unwatched":
                    self._restore_file(baseline, path, root)

    def _make_way_to(self, path: str) -> None:
        steps = [step for step in paths.ancestors(path) if paths.within_any(paths.parent(step), self._trees)]
        for step in reversed(steps):
            if not self.is_directory(step):
                self.set_aside(step, step)
                with self._changing(paths.parent(step)) as (directory, _):
                    os.mkdir(paths.basename(step), dir_fd=directory)

    def _restore_directory(self, baseline: Baseline, path: str, root: str) -> None:
        item = baseline.items[path]
        if self.is_directory(path) and not self._is_flooded(baseline, path):
            self.set_mode(path, root, item.mode)
            for stranger in self._strangers(baseline, path):
                with self.trying(stranger):
                    self.set_aside(stranger, root)
        else:
            self.replace(path, root, item)

    def _strangers(self, baseline: Baseline, directory: str) -> list[str]:
        found = (f"{directory}/{name}" for name in self.names_in(directory))
        return [path for path in found if path not in baseline.items]

    def _is_flooded(self, baseline: Baseline, directory: str) -> bool:
        inside = (item for path, item in baseline.items.items() if paths.within(path, directory))
        is_crowded = len(self._strangers(baseline, directory)) > MOST_ONE_BY_ONE
        return is_crowded and all(item.kind == "directory" or item.content is not None for item in inside)

    def _restore_file(self, baseline: Baseline, path: str, root: str) -> None:
        item, name = baseline.items[path], paths.basename(path)
        if self._is_as(path, item):
            return
        if item.content is None:
            self.set_aside(path, root)
            raise OSError(errno.ENODATA, "it was too large to copy, or could not be read")
        is_in_git = paths.parent(path) in baseline.git_directories
        if item.kind == "file" and name in CONFIGS and is_in_git:
            self.keep_harmless_settings(path, item)
        else:
            self.replace(path, root, item)

    def keep_harmless_settings(self, path: str, before: Item) -> None:
        """The file becomes what it was, with those of the run's changes that any backend keeps."""
        at_start = before.content or b""
        of_run = self.read(path, len(at_start) + git_write_back.MAX_GROWTH)
        wanted, logs = git_write_back.harmless_version(path, at_start, of_run)
        self.logs += logs
        if not self._is_as(path, item := structs.replace(before, content=wanted)):
            self.replace(path, path, item)

    def _is_as(self, path: str, item: Item) -> bool:
        with self._in(paths.parent(path)) as directory:
            return is_as_recorded(item, paths.basename(path), directory)

    def replace(self, path: str, root: str, item: Item) -> None:
        """What is there goes even if the disk has no room for what should be."""
        with self._changing(paths.parent(path)) as (directory, draft):
            try:
                try:
                    _make(item, draft, directory)
                finally:
                    self.set_aside(path, root)
                self.shelf.note(Step("put-back", path, root))
                os.rename(draft, paths.basename(path), src_dir_fd=directory, dst_dir_fd=directory)
            finally:
                remove_draft(draft, directory)


def _make(item: Item, name: str, directory: int) -> None:
    if item.kind == "link":
        os.symlink(item.content or b"", name, dir_fd=directory)
    elif item.kind == "directory":
        os.mkdir(name, 0o700, dir_fd=directory)
    else:
        write_new(name, item.content or b"", directory)
    with contextlib.suppress(OSError):  # only root may give a file away
        os.chown(name, *item.owner, dir_fd=directory, follow_symlinks=False)
    if item.kind != "link":
        with pinned(name, directory, stat.S_IFDIR if item.kind == "directory" else stat.S_IFREG) as made:
            made.chmod(item.mode)
