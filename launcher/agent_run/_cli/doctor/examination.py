"""Puts the doctor's report together. There is one however little works on this host.

The code that launches is imported late, since on a host that nobody has tried even that may fail.
"""

import contextlib
import logging
import os

from msgspec.structs import replace

from agent_run._cli.doctor.evidence import Redactor, evidence_of_error
from agent_run._cli.doctor.report import Check, Report
from agent_run._cli.doctor.targets import prepared_targets
from agent_run._sandbox.system.host_report import host_report
from agent_run.errors import describe


def examine(isolation: str) -> Report:
    logging.getLogger("agent_run").disabled = True  # the report says the same, once
    # All three before the targets replace this process's directory and variables.
    redact, directory = Redactor(os.environ).redact, None
    host = host_report({"current": os.getcwd, "state": _state_directory})
    with contextlib.suppress(OSError):
        directory = os.getcwd()
    try:
        from agent_run._cli.doctor.trials import try_backends

        with prepared_targets() as targets:
            report = try_backends(targets, isolation, directory)
    except Exception as error:
        evidence = evidence_of_error("loading the launcher, and making the dummy targets", error)
        report = Report(None, 0, (), (), [Check("launch", "FAILS", describe(error), evidence=(evidence,))])
    checks = [
        c if c.status == "holds" else replace(c, reason=redact(c.reason), evidence=redact(c.evidence))
        for c in report.checks
    ]
    warnings, profile = redact(report.warnings), redact(report.profile)
    return replace(report, checks=checks, warnings=warnings, host=redact(host), profile=profile)


def _state_directory() -> str:
    from agent_run._state.store import Store

    return Store().root
