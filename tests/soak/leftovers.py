"""Keeping all that one lane makes apart from the rest of the machine, to see what is left, and remove it."""

import contextlib
import ctypes
import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from soak import proc

_PR_SET_CHILD_SUBREAPER = 36
_CLONE_NEWNS = 0x20000
_EXIT_SECONDS = 5
_libc = ctypes.CDLL(None, use_errno=True)


class Enclosure:
    """The calling process moves into it, and must have no other children."""

    def __init__(self, base: Path, uid: int) -> None:
        self._base, self._uid = base, uid
        self._scratch = Path(f"/var/tmp/agent-run-{uid}")

    def __enter__(self) -> "Enclosure":
        with contextlib.ExitStack() as cleanup:
            _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
            top = Path(tempfile.mkdtemp(dir=self._base, prefix="lane-"))
            cleanup.callback(remove_tree, top)
            top.chmod(0o755)
            self.directory = top / "own"
            self.directory.mkdir()
            os.chown(self.directory, self._uid, -1)
            self._has_own_mounts = not top.is_relative_to("/var/tmp") and _libc.unshare(_CLONE_NEWNS) == 0
            if self._has_own_mounts:
                cleanup.enter_context(_private_var_tmp(top / "var-tmp"))
            self._cgroup = cleanup.enter_context(_own_cgroup(f"soak-{top.name}"))
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Orphans are reaped inside the block, and no process outlives it."""
        self._mounts_before, self._temp_before = self._mounts(), self._temp_entries()
        signal.signal(signal.SIGCHLD, lambda *_: _has_children())
        try:
            yield
        finally:
            while _has_children():
                for process in proc.descendants(os.getpid()):
                    proc.send_signal(process, signal.SIGKILL)
                time.sleep(0.01)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            self._remove_leftovers()

    def leftovers(self) -> list[str]:
        """For once the lane has been told to exit."""
        deadline = time.monotonic() + _EXIT_SECONDS
        while _has_children() and time.monotonic() < deadline:
            time.sleep(0.01)
        found = [f"process: {one.pid} {one.command()}" for one in proc.descendants(os.getpid())]
        found += [f"cgroup: {path}" for path in self._cgroups()]
        found += [f"mount: {path}" for path in self._mounts() - self._mounts_before]
        found += [f"temp: {path}" for path in self._left_temp_entries()]
        return found + [f"live record: {path}" for path in self.directory.glob("account/state/v1/*/live/*")]

    def _cgroups(self) -> set[Path]:
        """Those beneath our own, and those elsewhere, as in a scope, that are named after one of our runs."""
        found = {path for path in self._cgroup.iterdir() if path.is_dir()} if self._cgroup else set()
        names = {path.name for path in found}  # each hierarchy of v1 has a namesake
        for directory, _, _ in os.walk("/sys/fs/cgroup"):
            run = re.search(r"/agent-run-([0-9a-f]{12})-\d+$", directory)
            if run and (os.path.basename(directory) in names or self._state_mentions(run[1])):
                found.add(Path(directory))
        return found

    def _mounts(self) -> set[str]:
        points = {line.split()[4] for line in Path("/proc/self/mountinfo").read_text().splitlines()}
        return {point for point in points if self._has_own_mounts or point.startswith(f"{self.directory}/")}

    def _temp_entries(self) -> set[Path]:
        others = set(Path("/var/tmp").iterdir()) - {self._scratch} if self._has_own_mounts else set()
        return set(self._scratch.glob("*")) | others

    def _left_temp_entries(self) -> set[Path]:
        """In a /var/tmp that is shared, an entry is left if it stays, and no process has its home there."""
        left, deadline = self._temp_entries() - self._temp_before, time.monotonic() + _EXIT_SECONDS
        while left and not self._has_own_mounts and time.monotonic() < deadline:
            time.sleep(0.1)
            environments = b"".join(map(proc.environment, proc.pids()))
            left = {path for path in left if path.exists() and bytes(path) not in environments}
        return left

    def _state_mentions(self, text: str) -> bool:
        states = self.directory.glob("*/state")
        search = ["grep", "-rlsF", "--devices=skip", "-e", text, os.devnull, *states]
        return bool(subprocess.run(search, capture_output=True).stdout)

    def _remove_leftovers(self) -> None:
        for mount in sorted(self._mounts() - self._mounts_before, reverse=True):
            subprocess.run(["umount", "--lazy", mount], capture_output=True)
        for cgroup in self._cgroups():
            _remove_cgroup(cgroup)
        for path in self._temp_entries() - self._temp_before:
            if self._state_mentions(str(path)):
                remove_tree(path)


def remove_tree(path: Path) -> None:
    subprocess.run(["chmod", "-R", "u+rwX", path], capture_output=True)
    subprocess.run(["rm", "-rf", path], check=True)


def _has_children() -> bool:
    """It reaps those that have exited."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


@contextlib.contextmanager
def _private_var_tmp(directory: Path) -> Iterator[None]:
    """Runs keep their temp directories there. The mounts are shared, so one that leaks from a run shows."""
    directory.mkdir()
    directory.chmod(0o1777)
    for arguments in (["--make-rprivate", "/"], ["--make-rshared", "/"], ["--bind", directory, "/var/tmp"]):
        subprocess.run(["mount", *arguments], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", "/var/tmp"], check=True)


@contextlib.contextmanager
def _own_cgroup(name: str) -> Iterator[Path | None]:
    """Runs make their cgroups beneath their caller's. None if this account cannot make one."""
    parent = _current_cgroup()
    if parent is None or not os.access(parent / "cgroup.procs", os.W_OK):
        yield None
        return
    (cgroup := parent / name).mkdir()
    try:
        (cgroup / "cgroup.procs").write_text(str(os.getpid()))
        yield cgroup
    finally:
        (parent / "cgroup.procs").write_text(str(os.getpid()))
        _remove_cgroup(cgroup)


def _remove_cgroup(cgroup: Path) -> None:
    for directory, _, _ in os.walk(cgroup, topdown=False):
        os.rmdir(directory)


def _current_cgroup() -> Path | None:
    mounts = [line.split() for line in Path("/proc/self/mounts").read_text().splitlines()]
    roots = [fields[1] for fields in mounts if fields[2] == "cgroup2"]
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    paths = [line.removeprefix("0::/") for line in lines if line.startswith("0::/")]
    return Path(roots[0], paths[0]) if roots and paths else None
