"""The ways in which this host launches runs. Every test here is run for each."""

import ctypes
import os
import subprocess
import sys
from dataclasses import dataclass, field

from guarantees import table
from support.installation import NOBODY, as_account

GUESTS = {
    "v2": "namespaces",
    "old-kernel": "namespaces",
    "hybrid": "namespaces",
    "v1": "namespaces",
    "no-userns": "landlock",
    "docker-like": "landlock",
    "docker": "landlock",
    "docker-unconfined": "namespaces",
    "podman": "landlock",
    "apparmor": "landlock",
    "arm64": "namespaces",
    "shares": "namespaces",
    "musl": "namespaces",
}
# No other guest has their call numbers or their C library, so they try both backends.
GUESTS_WITH_BOTH = ("arm64", "musl")
_LANDLOCK_CREATE_RULESET, _LANDLOCK_CREATE_RULESET_VERSION = 444, 1


def _landlock_abi():
    if sys.platform != "linux":
        return 0
    return max(
        0, ctypes.CDLL(None).syscall(_LANDLOCK_CREATE_RULESET, None, 0, _LANDLOCK_CREATE_RULESET_VERSION)
    )


@dataclass(frozen=True)
class Variant:
    name: str
    isolation: str  # what is asked for
    backend: str  # what must be picked
    uid: int = os.geteuid()
    prefix: tuple[str, ...] = ()  # of every command. It must exec, as the wrapper's pid is a target
    environment: dict[str, str] = field(default_factory=dict, compare=False)
    landlock_abi: int = _landlock_abi()

    @property
    def options(self):
        return ("--isolation", self.isolation)

    @property
    def is_extra(self):
        """Without --thorough, root tries one backend with a cgroup, and the other without."""
        return self.name.startswith("landlock-abi") or (
            os.geteuid() == 0 and self.name in ("namespaces-user", "landlock-root")
        )

    def has(self, need):
        return {
            table.LINUX: self.backend != "seatbelt",
            table.OWN_LAUNCHER: self.uid == _owner_of_launcher(),
            table.SCOPED_INIT: self.backend != "namespaces" or self.landlock_abi >= 6,
        }[need]

    @property
    def rows(self):
        return [row for row in table.ROWS if all(map(self.has, row.needs))]

    def has_control(self, row):
        has_no_datagrams = self.backend == "landlock" and self.landlock_abi < 9
        return row.control is not None and not (has_no_datagrams and row.operation in table.DATAGRAMS)

    def is_known_gap(self, row):
        """One that the launch must warn of."""
        is_unscoped = self.backend == "namespaces" and self.landlock_abi < 6
        return is_unscoped and row.operation == "connect-abstract" and "network" in row.grants


def _owner_of_launcher():
    ready_made = os.environ.get("AGENT_RUN_TEST_VENV")
    return os.stat(f"{ready_made}/lib").st_uid if ready_made else os.geteuid()


def _has_user_namespaces(uid):
    command = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc", "true"]
    return subprocess.run(command, cwd="/", capture_output=True, **as_account(uid)).returncode == 0


def _variants():
    if sys.platform == "darwin":
        yield Variant("seatbelt", "auto", "seatbelt")
    elif guest := os.environ.get("AGENT_RUN_TEST_HOST"):
        yield Variant(guest, "auto", GUESTS[guest])
        if guest in GUESTS_WITH_BOTH:
            yield Variant(f"{guest}-landlock", "landlock", "landlock")
            yield Variant(
                "landlock-abi2", "landlock", "landlock", os.geteuid(), (), {"OLDER_LANDLOCK_ABI": "2"}, 2
            )
    else:
        accounts = {"root": 0, "user": NOBODY} if os.geteuid() == 0 else {"user": os.geteuid()}
        for who, uid in accounts.items():
            if _has_user_namespaces(uid):
                yield Variant(f"namespaces-{who}", "namespaces", "namespaces", uid)
            if _landlock_abi() >= 2:
                yield Variant(f"landlock-{who}", "landlock", "landlock", uid)
        # Each ABI at which the filter changes, as the last of the accounts, which may have no cgroup.
        for abi in (abi for abi in (2, 3, 6) if abi < _landlock_abi()):
            older = {"OLDER_LANDLOCK_ABI": str(abi)}
            yield Variant(f"landlock-abi{abi}", "landlock", "landlock", uid, (), older, abi)


VARIANTS = tuple(_variants())
assert VARIANTS, "no backend works on this host"
