"""What a supervisor finds out about an attempt, as things to log."""

from typing import TYPE_CHECKING

from agent_run._policy.lifecycle.model import Log
from agent_run._policy.syscalls import Denial
from agent_run._supervisor.preparation import Prepared
from agent_run._text import plural, storable
from agent_run.errors import Error

if TYPE_CHECKING:
    from agent_run._supervisor.protected_attempt import ProtectedPaths

_MAX_PATHS_REPORTED = 50
_CHANGES = {
    "new": "that the host may execute appeared during the run",
    "replaced": "that the host may execute changed during the run",
    "unsearched": "could not be searched for files that the host may execute",
}


def denial_report(denial: Denial) -> Log:
    fields = {"program": denial.program, "syscall": denial.syscall, "grant": denial.grant}
    return Log("denied", denial.code, denial.reason, fields)


def pids_report(limit: int) -> Log:
    reason = f"the run reached its limit of {limit} processes and threads. Raise --pids"
    return Log("denied", "pids", reason, {})


def protected_path_reports(prepared: Prepared, protected: "ProtectedPaths | None") -> list[Log]:
    try:
        changes = protected.other_changes(prepared) if protected else prepared.changed_protected_paths()
    except Error:
        changes = {prepared.policy.workspace: "unsearched"}
    reports = []
    for change in sorted(set(changes.values())):
        found = sorted(storable(path) for path in changes if changes[path] == change)
        listed = found[:_MAX_PATHS_REPORTED]
        reason = f"{plural(len(found), 'path')} {_CHANGES[change]}. Review before use: {', '.join(listed)}"
        reports.append(Log("protected-path-changed", change, reason, {"paths": listed}))
    return reports
