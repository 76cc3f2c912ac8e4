"""agent-run inside a run: it asks the run's supervisor for a sub-agent."""

from __future__ import annotations

from agent_run import guest
from agent_run._cli.flags import Values
from agent_run._cli.streams import complain
from agent_run.errors import LAUNCHER_FAILED, STOPPED_BY_OPERATOR


def delegate(values: Values, command: list[str]) -> int:
    try:
        ending = guest.delegate(command, **values).wait()
    except guest.Refused as refusal:
        complain("agent-run", refusal.reason)
        return STOPPED_BY_OPERATOR if refusal.code in ("switch", "revoked", "expired") else LAUNCHER_FAILED
    if ending["code"] != "exit":
        complain("agent-run", ending["reason"])
    return int(ending["exit_status"])
