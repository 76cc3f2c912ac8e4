"""Tries each backend, and then each protection under the one that a launch would choose."""

import os

from agent_run._cli.doctor.checks import Checker
from agent_run._cli.doctor.evidence import evidence_of_error
from agent_run._cli.doctor.report import Check, Report
from agent_run._cli.doctor.targets import Targets
from agent_run._sandbox import backends
from agent_run._sandbox.host.resolve import resolve_policy
from agent_run._state.store import Store
from agent_run._supervisor.preparation import Prepared, preview
from agent_run._supervisor.request import LaunchRequest
from agent_run.errors import SEE_DOCTOR, Unenforceable, describe


def try_backends(targets: Targets, isolation: str, directory: str | None) -> Report:
    found = [_backend(targets, name) for name in backends.candidates("auto")]
    try:
        prepared = _plan_for(targets, isolation)
    except Exception as error:
        return Report(None, 0, (), (_cause(error),), found)
    plan, checks = prepared.plan, Checker(targets, prepared).checks(directory)
    profile = _profile(prepared)
    return Report(plan.isolation, plan.landlock_abi, plan.missing, plan.warnings, found + checks, profile)


def _profile(prepared: Prepared) -> dict[str, object] | None:
    try:
        native = prepared.backend.native_profile(prepared.plan)
    except Exception as error:
        return {"error": describe(error)}
    return {"text": native[0], "parameters": native[1]} if native else None


def _plan_for(targets: Targets, isolation: str) -> Prepared:
    """Raises Unenforceable if this host cannot have that backend."""
    policy = resolve_policy({"workspace": targets.workspace, "isolation": isolation}, None, ["true"], "/")
    request = LaunchRequest(cwd="/", environment=dict(os.environ), umask=0o022)
    return preview(policy, request, Store())


def _backend(targets: Targets, name: str) -> Check:
    try:
        backend = backends.named(name)
        if cause_and_fix := backend.host_problem():
            return Check(name, "missing", *cause_and_fix)
        _plan_for(targets, name)
    except Unenforceable as error:
        return Check(name, "missing", _cause(error), backends.named(name).how_to_get())
    except Exception as error:
        return Check(name, "FAILS", describe(error), evidence=(evidence_of_error("planning a run", error),))
    return Check(name, "holds", "this backend can be used here")


def _cause(error: Exception) -> str:
    return describe(error).removesuffix(SEE_DOCTOR)
