"""What a supervisor tells a Python caller."""

from collections.abc import Iterable
from typing import Any

from agent_run._policy.denial_advice import advise, symptoms
from agent_run._policy.lifecycle.model import Cause
from agent_run._policy.syscalls import Denial
from agent_run._supervisor.run_state import Launch
from agent_run.errors import Error, describe, sandbox_ended

Reply = dict[str, Any]


def refusal(error: Exception) -> Reply:
    return {"type": "refused", "code": getattr(error, "code", Error.code), "reason": describe(error)}


def closed(run_id: str, cause: Cause) -> Reply:
    return refusal(sandbox_ended(run_id, cause.outcome, cause.reason))


def result(cause: Cause, exit_code: int | None, denials: Iterable[Denial], launch: Launch) -> Reply:
    backend, has_crashed = launch.backend, cause.outcome == "crashed"
    is_unstarted = exit_code is None and has_crashed
    signs = symptoms(launch.policy, backend.write_refusal, backend.planner.lacks) if has_crashed else []
    return {
        "type": "result",
        "outcome": cause.outcome,
        "code": cause.code,
        "reason": cause.reason,
        "exit_code": cause.exit_status if is_unstarted else exit_code,
        "exit_status": cause.exit_status,
        "is_unstarted": is_unstarted,
        "denials": list(dict.fromkeys(map(advise, denials))),
        "symptoms": signs,
    }
