"""agent-ctl doctor and drill."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from agent_run._cli import output, streams
from agent_run._cli.run.parser import flags_named
from agent_run._policy.options import parse_options

if TYPE_CHECKING:
    from agent_run._cli.doctor.report import Report

# Not common's, which loads the platform's code for processes. The doctor must report even if that fails.
_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


@click.command(params=flags_named("isolation"), short_help="Try each protection, and say what holds here.")
@_json_option
def doctor(isolation: str | None, as_json: bool) -> int:
    """Try each protection in real runs, against dummy targets, and say what holds here and how to get more.

    It leaves the switch and the history alone. It exits 1 if no run can start, or if a protection that a
    launch would claim does not hold. For a bug report, send what --json prints.
    """
    from agent_run._cli.doctor.examination import examine

    streams.output_is_only_a_receipt()
    report = examine(parse_options({"isolation": isolation or "auto"}, as_flags=True)["isolation"])
    (output.document if as_json else _print)(report)
    return 0 if report.is_sound else 1


def _print(report: Report) -> None:
    abi = f" (Landlock ABI {report.landlock_abi})" if report.landlock_abi else ""
    output.line(f"Backend: {report.isolation}{abi}" if report.isolation else "No run can start here.")
    for warning in report.warnings:
        output.line(f"Warning: {warning}")
    output.line()
    output.table([("PROTECTION", "HERE", "FOUND"), *((c.name, c.status, c.reason) for c in report.checks)])
    if report.isolation and report.isolation != (strongest := report.checks[0].name):
        output.line()
        output.line(f"The {strongest} backend lacks none of these but, on some hosts, a cgroup and limits.")
    for check in (check for check in report.checks if check.fix):
        output.lines(["", f"To get {check.name}:", *(f"  {line}" for line in (check.fix or "").splitlines())])
    if any(check.status == "FAILS" for check in report.checks):
        output.lines(["", "For what each failed run printed, and for a bug report: agent-ctl doctor --json"])


@click.command(short_help="Rehearse pulling the switch.")
@_json_option
def drill(as_json: bool) -> int:
    """Start two agents under a tenant of its own, pull that tenant's switch, and check what follows.

    It touches no other run. It exits 1 on any failure.
    """
    from agent_run._cli.drill.steps import run_drill

    streams.output_is_only_a_receipt()
    findings = list(run_drill())
    passed = all(finding.passed for finding in findings)
    if as_json:
        output.document({"passed": passed, "checks": findings})
    else:
        rows = [
            (f.name, "ok" if f.passed else "FAILED", f"{f.seconds * 1000:.0f} ms", f.detail) for f in findings
        ]
        output.table([("CHECK", "RESULT", "TOOK", ""), *rows])
    return int(not passed)
