"""What history holds."""

import os
import time
from typing import Any

from msgspec import Struct, field

from agent_run._policy.lifecycle.model import ENDINGS, Usage
from agent_run.errors import Error

EVENT_TYPES = (
    *ENDINGS,
    "launched", "launch-refused", "stop-requested", "paused", "unpaused", "denied", "restart-scheduled",
    "gave-up", "parked", "protected-path-changed", "sandbox-toggled", "ended", "exec", "exec-ended",
    "connected", "on-stop", "token-revoked", "queued", "resumed", "approval-requested", "approval",
    "effect-unknown", "effect-resolved", "breaker-opened", "receipt", "undone", "granted", "used",
    "discarded", "budget-warning", "budget-changed",
)  # fmt: skip


class HistoryUnavailable(Error):
    """For now: it is locked, say, or the disk is full."""


class HistoryDamaged(Error):
    pass


class RunView(Struct, frozen=True, kw_only=True):
    """A run as `ps --json` and `show --json` give it."""

    id: str
    name: str | None
    agent: str
    tenant: str | None
    command: tuple[str, ...]
    grants: tuple[str, ...]
    workspace: str
    isolation: str
    detached: bool
    sandbox: bool
    started: str
    state: str
    attempt: int
    supervisor_pid: int
    cgroup: str | None = None
    grace_remaining: float | None = None
    outcome: str | None = None
    reason: str | None = None
    exit_code: int | None = None
    exit_status: int | None = None
    ended: str | None = None
    usage: Usage | None = None
    spent: dict[str, float] = {}
    parent: str | None = None
    token: str | None = None
    for_run: str | None = None
    budgets: tuple[str, ...] = ()
    logged: bool = False  # it was launched with --log

    @property
    def has_output_log(self) -> bool:
        return self.detached or self.logged


class Entry(Struct, frozen=True):
    """An event on its way into history.

    A supervisor and agent-ctl may both report the same thing. They give it the same key, and the first
    one stands. Nothing is added about a run once its closing entry is in.
    """

    key: str
    event: dict[str, Any]
    run_id: str | None = None
    view: RunView | None = None
    life: str = ""  # each resume begins another, which has a closing entry of its own
    stored_policy: str | None = field(default=None, name="recipe")


def ending_key(run_id: str, attempt: int) -> str:
    return f"{run_id}:{attempt}:ending"


def closing_key(run_id: str, life: str = "") -> str:
    return f"{run_id}:end{life}"


def new_id(size: int = 6) -> str:
    return os.urandom(size).hex()


def timestamp(seconds: float | None = None) -> str:
    whole, fraction = divmod(max(0.0, time.time() if seconds is None else seconds), 1)
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(whole)) + f".{int(fraction * 1e6):06d}Z"


def event(kind: str, run: str | None, code: str | None, reason: str, /, **fields: Any) -> dict[str, Any]:
    return {"time": timestamp(), "type": kind, "run": run, "code": code, "reason": reason, **fields}
