"""The entry point of agent-run. It imports little, so that the spawner can start first."""

import gc
import os
import sys

from agent_run import _startup
from agent_run._cli.streams import complain, run_and_exit
from agent_run.errors import LAUNCHER_FAILED, LIMIT_EXCEEDED, STOPPED_BY_OPERATOR

_STARTS_NOTHING_HERE = {"--detach", "--dry-run", "--help", "-h", "--version"}


def main() -> None:
    run_and_exit("agent-run", _main)


def _main() -> int:
    gc.disable()  # imports make no garbage worth looking for
    _startup.speed_up_imports()
    is_completing, is_inside = "_AGENT_RUN_COMPLETE" in os.environ, "AGENT_RUN_SOCKET" in os.environ
    spawner = None
    if not (is_completing or is_inside or _STARTS_NOTHING_HERE.intersection(sys.argv)):
        from agent_run._sandbox.system.spawning import Spawner

        spawner = Spawner()
    _startup.load_msgspec()
    from agent_run._cli.flags import quick_parse

    parsed = None if is_completing else quick_parse(sys.argv[1:])
    if parsed is None:
        from agent_run._cli.run.parser import parse

        if (parsed := parse(sys.argv[1:])) is None:
            return 0
    values, command = parsed
    if is_inside and "dry_run" not in values:
        return _delegate(values, command)
    from agent_run._cli.run.launching import launch

    gc.freeze()
    gc.enable()
    return launch(values, command, spawner)


def _delegate(values: dict[str, object], command: list[str]) -> int:
    """Inside a run, ask that run's supervisor for a sub-agent."""
    from agent_run import guest
    from agent_run._supervisor.descriptors import notes_for_indirect_launch

    for note in notes_for_indirect_launch(command):
        complain("agent-run", note)
    try:
        ending = guest.delegate(command, **values).wait()
    except guest.Refused as refusal:
        complain("agent-run", refusal.reason)
        if refusal.code == "budget":
            return LIMIT_EXCEEDED
        return STOPPED_BY_OPERATOR if refusal.code in ("switch", "revoked", "expired") else LAUNCHER_FAILED
    if ending["code"] != "exit":
        complain("agent-run", ending["reason"])
    return int(ending["exit_status"])
