"""The doctor's findings."""

from __future__ import annotations

import logging
import sys

from msgspec import Struct

from agent_run._cli.doctor import fixes
from agent_run._cli.doctor.checks import Check, Checker, plan_for
from agent_run._cli.doctor.targets import Targets, prepared_targets
from agent_run.errors import SEE_DOCTOR, Unenforceable


class Report(Struct, frozen=True):
    isolation: str | None  # None: every launch is refused
    landlock_abi: int
    missing: tuple[str, ...]
    warnings: tuple[str, ...]
    checks: list[Check]

    @property
    def is_sound(self) -> bool:
        return self.isolation is not None and all(check.status != "FAILS" for check in self.checks)


def examine(isolation: str) -> Report:
    logging.getLogger("agent_run").disabled = True  # the report says the same, once
    with prepared_targets() as targets:
        backends = []
        if sys.platform == "darwin":
            backends.append(_backend(targets, "seatbelt", fixes.FOR_SEATBELT))
        else:
            signs = fixes.read_clues()
            backends.append(_backend(targets, "namespaces", fixes.for_namespaces(signs)))
            backends.append(_backend(targets, "landlock", fixes.for_landlock(signs)))
        try:
            plan, facts = plan_for(targets, isolation)
        except Unenforceable as error:
            return Report(None, 0, (), (_cause(error),), backends)
        checks = Checker(targets, plan, facts).checks()
    return Report(plan.isolation, plan.landlock_abi, plan.missing, plan.warnings, backends + checks)


def _backend(targets: Targets, name: str, fix: str) -> Check:
    try:
        plan_for(targets, name)
    except Unenforceable as error:
        return Check(name, "missing", _cause(error), fix)
    return Check(name, "holds", "this backend can be used here")


def _cause(error: Unenforceable) -> str:
    return str(error).removesuffix(SEE_DOCTOR)
