"""Which backend this host allows, and how to get the stronger one."""

from __future__ import annotations

import os

from agent_run._sandbox.landlock.syscalls import FIRST_USABLE_ABI
from agent_run._sandbox.linux import landlock_rules, libc, marker
from agent_run._sandbox.linux.spawning import Spawner
from agent_run.errors import SEE_DOCTOR, Unenforceable


def choose(wanted: str, spawner: Spawner) -> str:
    libc.check_machine()
    if wanted == "seatbelt":
        raise Unenforceable("the seatbelt backend exists only on macOS. Use: --isolation auto")
    no_namespaces = spawner.namespace_problem()
    if wanted != "landlock" and no_namespaces is None:
        return "namespaces"
    no_landlock = landlock_problem()
    if wanted != "namespaces" and no_landlock is None:
        return "landlock"
    if "AGENT_RUN_ID" in os.environ:
        raise Unenforceable("runs cannot be nested. Start this one from outside")
    reasons = [
        *([f"this host will not create namespaces ({no_namespaces})"] if wanted != "landlock" else []),
        *([no_landlock or ""] if wanted != "namespaces" else []),
    ]
    raise Unenforceable(", and ".join(reasons) + SEE_DOCTOR)


def landlock_problem() -> str | None:
    if (abi := landlock_rules.abi()) == 0:
        return "Landlock is turned off, filtered out, or not in this kernel"
    if abi < FIRST_USABLE_ABI:
        return "this kernel's Landlock is too old; it takes Linux 5.19"
    if "AGENT_RUN_ID" in os.environ or not marker.is_available():
        return "the landlock backend needs `ulimit -Hx` to be unlimited, and no run around it"
    return None
