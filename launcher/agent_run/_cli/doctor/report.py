"""The doctor's findings."""

from __future__ import annotations

import logging

from msgspec import Struct

from agent_run._cli.doctor.checks import Check, Checker, plan_for
from agent_run._cli.doctor.targets import Targets, prepared_targets
from agent_run._sandbox import backends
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
        found = [_backend(targets, name) for name in backends.candidates("auto")]
        try:
            prepared = plan_for(targets, isolation)
        except Unenforceable as error:
            return Report(None, 0, (), (_cause(error),), found)
        checks = Checker(targets, prepared).checks()
    plan = prepared.plan
    return Report(plan.isolation, plan.landlock_abi, plan.missing, plan.warnings, found + checks)


def _backend(targets: Targets, name: str) -> Check:
    try:
        plan_for(targets, name)
    except Unenforceable as error:
        return Check(name, "missing", _cause(error), backends.named(name).how_to_get())
    return Check(name, "holds", "this backend can be used here")


def _cause(error: Unenforceable) -> str:
    return str(error).removesuffix(SEE_DOCTOR)
