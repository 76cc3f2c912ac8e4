"""Laying the samples into an account. samples/make.py says what they are."""

import base64
import binascii
import contextlib
import gzip
import json
import os
import sqlite3
from pathlib import Path

SAMPLES = Path(__file__).parent / "samples"
NKEY_FILE = "broker-login"


def releases_with(scene):
    found = sorted(path.parent.name for path in SAMPLES.glob(f"*/{scene}"))
    assert found, f"there is no sample of {scene}"
    return found


def machine_directory(account):
    """Worked out here, since a release that looked elsewhere would miss every earlier switch."""
    path = Path("/etc/machine-id")
    machine = path.read_text().strip() if path.exists() else ""
    return account.state / "v1" / (machine if machine.isalnum() else f"host-{os.uname().nodename}")


def furnish(account):
    """The files that stored policies and memberships name."""
    account.write("agent.py", (SAMPLES / "agent.py").read_bytes())
    account.write("private.txt", "private")
    account.write(account.outside / "data/granted.txt", "granted")
    account.write(account.outside / "other.txt", "other")
    seed = b"\x95\x00" + bytes(32)  # a user's, all zeros
    account.write(NKEY_FILE, base64.b32encode(seed + binascii.crc_hqx(seed, 0).to_bytes(2, "little"))[:58])


class Scene:
    """One release's files, in the account's state directory. `server` is the port that @SERVER@ gets."""

    def __init__(self, account, release, name, server=None):
        self.path, self.state = SAMPLES / release / name, machine_directory(account)
        self._values = {"@ROOT@": str(account.directory)}
        if server:
            self._values["@SERVER@"] = f"127.0.0.1:{server}"
        furnish(account)
        for directory in ("cache", "live", "logs", "spool"):
            (self.state / directory).mkdir(parents=True)
        for source in filter(Path.is_file, (self.path / "state").rglob("*")):
            self._lay(source, self.state / source.relative_to(self.path / "state"))

    def _lay(self, source, target):
        target.parent.mkdir(exist_ok=True)
        if source.suffix == ".sql":
            with contextlib.closing(sqlite3.connect(target.with_suffix(".db"))) as database:
                database.executescript(self._read(source).decode())
        elif source.suffix == ".gz":
            target.with_suffix("").write_bytes(self._read(source))
        else:
            target.write_bytes(self._read(source))
        if source.name.endswith(".run.gz"):
            os.mkfifo(target.with_name(source.name.replace(".run.gz", ".wake")))

    def _read(self, source):
        data = gzip.decompress(source.read_bytes()) if source.suffix == ".gz" else source.read_bytes()
        for placeholder, value in self._values.items():
            data = data.replace(placeholder.encode(), value.encode())
        return data

    def reported(self):
        """Each command that the release was given, and what it answered."""
        return [json.loads(line) for line in self._read(self.path / "reported.jsonl").splitlines()]


def ask(account, words):
    """The exit status and the answer of an agent-ctl command."""
    done = account.ctl(*words, *["--json"] * (words[0] != "logs"))
    assert not done.stderr, done.stderr
    if words[0] == "events":
        return done.returncode, [json.loads(line) for line in done.stdout.splitlines()]
    return done.returncode, done.stdout if words[0] == "logs" else json.loads(done.stdout)


def cut_to(found, expected):
    """`found`, less the keys that `expected` lacks at any depth: a later release may add some."""
    if isinstance(found, dict) and isinstance(expected, dict):
        return {key: cut_to(found[key], expected[key]) for key in expected if key in found}
    if isinstance(found, list) and isinstance(expected, list) and len(found) == len(expected):
        return list(map(cut_to, found, expected))
    return found
