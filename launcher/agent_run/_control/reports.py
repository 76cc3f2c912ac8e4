"""What the Operator's verbs return. A `note` is a sentence that the person should see."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from msgspec import Struct

from agent_run._state.actions.stopping import KillReport
from agent_run._state.actions.stopping import Survivors as Survivors
from agent_run._state.history.events import RunView
from agent_run._state.live.record import Record
from agent_run._state.switch import Flip, Scope

if TYPE_CHECKING:
    from agent_run._state.history.ledger import Effect


# ruff: noqa: RUF012  (msgspec copies these defaults)


class StopReport(KillReport):
    already_ended: list[RunView] = []  # named, and over before the stop came
    unmatched: list[str] = []  # names that mean no run here
    dismissed: list[str] = []  # runs that `on --resume` would have brought back
    unknown_effects: list[Effect] = []

    def fields(self) -> dict[str, Any]:
        """As JSON gives it."""
        fields = {"stopped": [record.identity.id for record in self.stopped], "left": self.left}
        return fields | {"problems": self.problems, "unknown_effects": [e.id for e in self.unknown_effects]}

    @property
    def notes(self) -> list[str]:
        return [*self.problems, *unknown_notes(self.unknown_effects)]


class OffReport(StopReport):
    flip: Flip | None = None  # the one that stands, or None if launches could not be blocked
    is_new: bool = False


class RevokeReport(StopReport):
    token: str = ""
    is_recorded: bool = False  # later launches are refused
    is_known: bool = True  # this machine minted the token, or has seen it


class PauseReport(Struct):
    already_ended: list[RunView]
    has_found: bool
    changed: list[Record] = []
    failed: list[Record] = []
    unmatched: list[str] = []
    notes: list[str] = []


class ResumeReport(Struct, kw_only=True):
    resumed: list[str] = []
    failed: list[str] = []
    unknown_effects: list[Effect] = []
    notes: list[str] = []

    def fields(self) -> dict[str, Any]:
        unknown = [effect.id for effect in self.unknown_effects]
        return {"resumed": self.resumed, "failed": self.failed, "unknown_effects": unknown}


class OnReport(ResumeReport):
    scope: Scope
    changed: bool
    still_off: list[Flip]
    followups: list[Effect] = []  # the releases and deferred commands that were run, with their receipts


class StatusReport(Struct):
    state: str
    switches: list[Flip]
    live_runs: int
    breakers: list[dict[str, Any]] = []
    awaiting_approval: list[str] = []
    awaiting_hosts: list[dict[str, Any]] = []
    budgets: list[dict[str, Any]] = []  # the standing ones
    claims_owed: list[str] = []
    outbox_owed: list[str] = []
    unknown_effects: list[Effect] = []
    needs_attention: list[dict[str, str]] = []  # each with a `kind` and a `reason`


class CleanupReport(Struct):
    lost: list[str]
    damaged_history: str | None
    forgotten: int = 0
    kept: list[str] = []  # old enough, but with something unsettled
    stray_files: int = 0
    snapshots_dropped: int = 0  # runs
    snapshot_bytes: int = 0  # that are left


# What can need a person: something that waits for a decision, or a fault.
DECISIONS = ("approval", "host", "unknown-effect", "budget", "breaker", "follow-up")
FAULTS = ("switch", "lease", "history", "record", "policy", "relay")
_MOST_NAMED = 10


def unknown_notes(effects: list[Effect]) -> list[str]:
    notes = [
        f"the result of {effect.title} in run {effect.run} is unknown. Find out what happened, then: "
        f"agent-ctl resolve {effect.id} done|failed"
        for effect in effects[:_MOST_NAMED]
    ]
    more = len(effects) - len(notes)
    return notes + [f"{more} more results are unknown. See: agent-ctl status --json"] * bool(more)
