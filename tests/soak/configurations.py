"""The four configurations, and the account under which each can be had on this host."""

import json
import os
import tempfile
from pathlib import Path
from typing import NamedTuple

from support.account import Account
from support.installation import can_run

_ORDINARY_UID = 54321


class Configuration(NamedTuple):
    backend: str
    has_cgroup: bool


CONFIGURATIONS = {
    "namespaces+cgroup": Configuration("namespaces", True),
    "namespaces": Configuration("namespaces", False),
    "landlock+cgroup": Configuration("landlock", True),
    "landlock": Configuration("landlock", False),
}


def choose_uid(name: str, venv: Path, base: Path) -> int | str:
    """The uid whose runs have this configuration, or why there is none."""
    wanted, uid = CONFIGURATIONS[name], os.geteuid()
    if uid == 0 and not wanted.has_cgroup:
        uid = _ORDINARY_UID
    if not can_run(venv / "bin/python", uid):
        return f"uid {uid} cannot run the installed Python"
    account = Account(uid, venv, Path(tempfile.mkdtemp(dir=base)))
    problem = mismatch(account, wanted)
    if problem and os.geteuid() != 0:
        return f"{problem}. Root can try both with and without a cgroup"
    return problem or uid


def mismatch(account: Account, wanted: Configuration) -> str | None:
    """Launches one run, and compares its record with what was wanted."""
    done = account.run("--isolation", wanted.backend, "--", "true")
    if done.returncode != 0:
        return done.stderr.strip()
    events = map(json.loads, account.ctl("events", "--json").stdout.splitlines())
    (launched,) = [event for event in events if event["type"] == "launched"]
    found = Configuration(launched["isolation"], bool(launched["cgroup"]))
    if found == wanted:
        return None
    return f"a run of uid {account.uid} has {found.backend} and {'a' if found.has_cgroup else 'no'} cgroup"
