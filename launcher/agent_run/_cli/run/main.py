"""The entry point of agent-run. It imports little, so that the spawner can start first."""

from __future__ import annotations

import gc
import os
import sys

from agent_run._cli.entry import run_and_exit
from agent_run._policy.options import quick_parse


def main() -> None:
    run_and_exit("agent-run", _main)


def _main() -> int:
    gc.disable()  # imports make no garbage worth looking for
    parsed = None if "_AGENT_RUN_COMPLETE" in os.environ else quick_parse(sys.argv[1:])
    if parsed is None:
        from agent_run._cli.run.parser import parse

        if (parsed := parse(sys.argv[1:])) is None:
            return 0
    values, command = parsed
    if "AGENT_RUN_SOCKET" in os.environ and "dry_run" not in values:
        from agent_run._cli.run.delegating import delegate

        return delegate(values, command)
    from agent_run._sandbox.system.spawning import Spawner

    spawner = None if "dry_run" in values or "detach" in values else Spawner()
    from agent_run._cli.run.launching import launch

    gc.freeze()
    gc.enable()
    return launch(values, command, spawner)
