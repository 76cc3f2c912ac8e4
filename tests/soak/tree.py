"""The tree that gets stopped, and the observer of it, which asks only the kernel."""

import contextlib
import fcntl
import os
import struct
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from random import Random

from soak import Failure, Lane, proc

# What tree.c does for each letter: it forks a child that stays put, starts a group, daemonises, forks a
# chain, hops from pid to pid, hops from session to session, lives on in a thread, or waits in vfork.
CHILDREN = "pgddchHtv"
CRASH = "x"
_FLOCK = struct.Struct("hhqqi4x")


@contextlib.contextmanager
def prepare(directory: Path, uid: int) -> Iterator[None]:
    """Builds the tree's program."""
    (directory / "bin").mkdir()
    source = Path(__file__).with_name("tree.c")
    try:
        subprocess.run(["cc", "-O1", "-pthread", "-o", directory / "bin/tree", source], check=True)
    except FileNotFoundError:
        raise RuntimeError("this trial needs a C compiler. Install the package gcc") from None
    yield


class Tree:
    """All the attempts of one launch. Its processes append to a journal, and share a lock on it."""

    def __init__(self, lane: Lane, random: Random, kinds: str) -> None:
        self._journal, self._path = tempfile.mkstemp(dir=lane.account.workspace, prefix="journal-")
        self.command = [str(lane.directory / "bin/tree"), self._path, str(random.randrange(2**31)), kinds]
        self.grants = ["workspace_rw", "subprocess", f"read:{lane.directory / 'bin'}"]

    def has_started(self) -> bool:
        return self._size() > 0

    def must_be_gone(self) -> None:
        """For the moment at which a stop returns."""
        self._size_at_stop = self._size()
        wanted = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
        if _FLOCK.unpack(fcntl.fcntl(self._journal, fcntl.F_OFD_GETLK, wanted))[0] != fcntl.F_UNLCK:
            raise Failure(f"a process survived the stop. {self._describe()}")

    def must_be_silent(self) -> None:
        """For any time after that."""
        if self._size() != self._size_at_stop:
            later = os.pread(self._journal, 40, self._size_at_stop).decode()
            raise Failure(f"a process wrote {later!r} after the stop had returned. {self._describe()}")

    def journal(self) -> str:
        """S for each start, G once it is fully grown, X for a crash, h for a hop, and dots between."""
        return os.pread(self._journal, self._size(), 0).decode()

    def close(self) -> None:
        os.close(self._journal)
        os.unlink(self._path)

    def _size(self) -> int:
        return os.fstat(self._journal).st_size

    def _describe(self) -> str:
        program = " ".join(self.command)
        left = [pid for pid in proc.pids() if proc.Process(pid, 0).command() == program]
        states = [f"{pid} ({fields[0].decode()})" for pid in left if (fields := proc.stat(pid))]
        return f"The tree was {self.command[-1]!r}. Still in /proc: {', '.join(states) or 'none'}"


def watch_until_next_trial(lane: Lane, trees: list[Tree]) -> None:
    """These get one more look when the next trial ends, as the last trial's do now."""
    for tree in lane.kept.pop("trees", ()):
        try:
            tree.must_be_silent()
        except Failure as failure:
            raise Failure(f"in this lane's previous trial, {failure}") from None
        tree.close()
    lane.kept["trees"] = trees
