"""A state directory with every kind of file, on a small file system, and what can be done to it."""

import contextlib
import errno
import os
import re
import shutil
import sqlite3
import subprocess
from collections.abc import Iterator
from pathlib import Path
from random import Random

from soak import Lane
from soak.commands import commands_of

_SMALL_DISK = "small"
# The commands that read each kind of file. They may refuse, but not crash or hang.
_READERS = {
    "budgets": [("budget", "ls")],
    "ends": [("diff", "earlier")],
    "history.db": [("show", "earlier"), ("effects", "earlier"), ("metrics",)],
    "homes": [("homes",)],
    "logs": [("logs", "earlier")],
    "minted": [("token", "list")],
    "revoked": [("token", "list")],
    "snapshots": [("diff", "earlier"), ("undo", "earlier", "--dry-run")],
    "token.key": [("token", "mint")],
}


@contextlib.contextmanager
def small_disk(directory: Path, uid: int) -> Iterator[None]:
    """Only root can mount one, and the frame gives root a mount namespace of the lane's own."""
    (disk := directory / _SMALL_DISK).mkdir()
    if os.geteuid() != 0:
        yield
        return
    options = f"size=6m,nr_inodes=300,mode=700,uid={uid}"
    subprocess.run(["mount", "-t", "tmpfs", "-o", options, "soak", disk], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


class State:
    def __init__(self, lane: Lane) -> None:
        """A fresh copy of the lane's sample."""
        self._disk = lane.directory / _SMALL_DISK
        self.path, self._ballast = self._disk / "state", self._disk / "ballast"
        if not lane.account.state.exists():
            _make_sample(lane)
        shutil.copytree(lane.account.state, self.path)

    @property
    def can_fill(self) -> bool:
        return self._disk.is_mount()

    def fill(self, random: Random) -> str:
        """Returns what there is no more of."""
        assert self.can_fill
        what = random.choice(["blocks", "blocks", "inodes"])
        self._ballast.mkdir()
        try:
            with open(self._ballast / "blocks", "wb", buffering=0) as file:
                for number in range(1000):
                    file.write(bytes(1 << 20)) if what == "blocks" else (self._ballast / str(number)).touch()
        except OSError as error:
            if error.errno == errno.ENOSPC:
                return what
            raise
        raise AssertionError("the disk did not fill")

    def free(self) -> None:
        shutil.rmtree(self._ballast, ignore_errors=True)

    def damage(self, random: Random) -> tuple[str, str]:
        """Returns the kind of file, and what was done. Each kind that is there has the same chance."""
        by_kind: dict[str, list[Path]] = {}
        for directory, _, names in os.walk(self.path):
            for path in (Path(directory, name) for name in sorted(names)):
                by_kind.setdefault(self._kind_of(path), []).append(path)
        # A live run's own files matter most.
        kinds = (
            sorted(by_kind) + [kind for kind in sorted(by_kind) if kind.startswith(("live", "switch"))] * 2
        )
        kind = random.choice(kinds)
        path, harm = random.choice(by_kind[kind]), random.choice(list(_HARMS))
        harm = harm if path.is_file() or "deleted" in harm else "deleted"
        with contextlib.suppress(FileNotFoundError):  # its owner has just removed it
            _HARMS[harm](path, random)
        return kind, harm

    def _kind_of(self, path: Path) -> str:
        owner, first, *rest = path.relative_to(self.path / "v1").parts
        if owner == "homes" or ".tmp" in path.name:
            return "homes" if owner == "homes" else "a draft"
        if first == "live":
            return f"live/*{path.suffix}"
        return f"{first}/{rest[0]}" if first == "snapshots" else re.sub(r"[0-9a-f]{12}", "*", first)

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)


def readers_of(kind: str) -> list[tuple[str, ...]]:
    return next((readers for start, readers in _READERS.items() if kind.startswith(start)), [])


def _overwrite(path: Path, offset: int, content: bytes) -> None:
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(content)


def _flip_bits(path: Path, random: Random) -> None:
    """Padding is passed over, since most of a slot is that."""
    content = path.read_bytes()[: 1 << 18]
    places = [found.start() for found in re.finditer(rb"[^ \0]", content)]
    for place in random.sample(places, min(len(places), random.choice([1, 4, 16]))):
        _overwrite(path, place, bytes([content[place] ^ 1 << random.randrange(8)]))


_HARMS = {
    "deleted": lambda path, random: path.unlink(),
    "deleted with its directory": lambda path, random: shutil.rmtree(path.parent, ignore_errors=True),
    "emptied": lambda path, random: os.truncate(path, 0),
    "cut short": lambda path, random: os.truncate(path, int(random.random() * path.stat().st_size)),
    "zeroed": lambda path, random: _overwrite(path, 0, bytes(path.stat().st_size)),
    "overwritten": lambda path, random: _overwrite(path, 0, random.randbytes(random.choice([8, 100, 5000]))),
    "bits flipped": _flip_bits,
}


def _make_sample(lane: Lane) -> None:
    """Fills the lane's own state directory."""
    account = lane.account
    with commands_of(account) as commands:
        earlier = ("--name=earlier", "--snapshot", "--log", "--home=kept", "--env=API_KEY=dummy")
        account.write("kept.txt", "as it was\n")
        script = "echo changed | tee kept.txt ~/note"
        grants = ("--isolation", lane.backend, "--grant=workspace_rw,subprocess")
        commands.succeed("agent-run", *grants, *earlier, "--", "sh", "-c", script)
        commands.succeed("agent-ctl", "budget", "set", "--tenant=capped", "turns=1000/1h")
        tokens = [commands.succeed("agent-ctl", "token", "mint") for _ in range(2)]
        commands.succeed("agent-ctl", "token", "revoke", account.write(account.outside / "token", tokens[0]))
        commands.succeed("agent-ctl", "off")
        commands.wait_until_all_ended()
        # While the history is locked, the event goes to the spool.
        with contextlib.closing(sqlite3.connect(account.state_file("history.db"))) as history:
            history.execute("BEGIN IMMEDIATE")
            commands.succeed("agent-ctl", "on", is_cold=True)
