"""The snapshot engine, in the tests' own process."""

import contextlib
import itertools
import os
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

import agent_run._state.snapshots.undoing  # noqa: F401  (an ordinary user may be unable to import it)
from agent_run._policy.snapshots.model import Scope
from agent_run._state.snapshots.snapshots import Snapshots
from support import trees

USER = 54321
ACCOUNTS = ["root", "user"] if os.geteuid() == 0 else ["user"]
_CHANGING = {os.rename, os.replace, os.unlink, os.rmdir, os.mkdir, os.chmod, os.fchmod, os.link, os.symlink}
_CHANGING |= {os.pwrite, os.ftruncate}


@contextlib.contextmanager
def bench_of(account):
    directory = Path(os.path.realpath(tempfile.mkdtemp(prefix="agent-run-snapshots-")))
    with contextlib.ExitStack() as stack:
        stack.callback(trees.remove, directory)
        if account == "user" and os.geteuid() == 0:
            os.chown(directory, USER, USER)
            os.setresgid(USER, USER, 0)
            stack.callback(os.setresgid, 0, 0, 0)
            os.setresuid(USER, USER, 0)
            stack.callback(os.setresuid, 0, 0, 0)
        yield Bench(directory)


class Bench:
    """A tree, a store, and beside them files that nothing may read or change."""

    def __init__(self, directory):
        self.directory, self.tree, self.outside = directory, directory / "tree", directory / "outside"
        self.store = directory / "state/snapshots"
        self.snapshots = Snapshots(str(self.store), str(directory / "state"))
        self.tree.mkdir()
        self.outside.mkdir()
        (self.outside / "secret").write_text("dummy-secret")
        (self.outside / "shared").write_text("shared")
        self._runs = itertools.count(1)

    def write(self, files):
        for name, content in files.items():
            (self.tree / name).parent.mkdir(parents=True, exist_ok=True)
            (self.tree / name).write_bytes(content if isinstance(content, bytes) else content.encode())

    def start(self, *more_roots, is_unwanted=lambda: False, **options):
        scope = Scope((str(self.tree), *map(str, more_roots)), **options)
        self.before = self.snapshots.take(f"run{next(self._runs)}", "before", scope, is_unwanted=is_unwanted)
        return self.before

    def end(self, **options):
        self.after = self.snapshots.take_after(self.before, "after", **options)

    def undo(self, *paths, **options):
        paths = [str(self.tree / path) for path in paths]
        return self.snapshots.undo(self.before, self.after, paths=paths, **options)

    def redo(self, **options):
        return self.snapshots.undo(*self.snapshots.undos(self.before.owner)[-1], **options)

    def names(self, items):
        return [os.path.relpath(item.path, self.tree) for item in items]

    def changes(self):
        changes = self.snapshots.compare(self.before, self.after).changes
        return dict(zip(self.names(changes), (change.change for change in changes), strict=True))

    def skipped(self):
        return self.names(self.snapshots.compare(self.before, self.after).skipped)

    def describe(self):
        return trees.describe(self.tree)

    def stored(self):
        return list(self.store.glob("objects/*/*"))


def settle():
    """Wait until the files' clock has moved on, so that the stat cache trusts what is there."""
    time.sleep(0.03)


def killed_at(count, action):
    """Runs the action in a child, which is killed after that many changes. False if it got through."""
    if (child := os.fork()) == 0:
        calls = itertools.count(1)

        def on_call(frame, event, function):
            is_change = event == "c_return" and function.__module__ == "posix" and function in _CHANGING
            if is_change and next(calls) == count:
                os.kill(os.getpid(), signal.SIGKILL)

        try:
            sys.setprofile(on_call)
            action()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0
