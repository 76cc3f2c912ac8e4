"""Whether a live run may go on. It is read from files, so a stuck supervisor cannot hide a stop."""

from msgspec import Struct

from agent_run._policy.lifecycle.model import Cause
from agent_run._state.live.record import Identity
from agent_run._state.store import Store
from agent_run.errors import LIMIT_EXCEEDED


class StopCheck(Struct, frozen=True):
    stopped_by: Cause | None
    is_paused: bool


def check_for_stop(store: Store, run_id: str) -> StopCheck | None:
    """None once the run has ended, or has lost its supervisor."""
    run = store.runs[run_id]
    record = run.read()
    if record is None or not run.is_supervised():
        return None
    cause = record.stops[0].cause if record.stops else record.status.lifecycle.cause
    if cause is None:
        flip = store.switch.blocking(record.identity.agents, record.identity.tenant)
        cause = flip.cause() if flip and flip.state == "off" else None
    if cause is None and store.has_budgets():
        reason = _spent_standing_budget(store, record.identity)
        cause = Cause("limit-exceeded", "budget", reason, LIMIT_EXCEEDED) if reason else None
    return StopCheck(cause, record.pause is not None)


def _spent_standing_budget(store: Store, identity: Identity) -> str | None:
    """As its supervisor judges it: the run that took the very last of a budget may finish."""
    from agent_run._state.standing import Unreadable

    for found in store.budgets.covering(identity.agents, identity.tenant):
        if isinstance(found, Unreadable) or found.account.ends(identity.family, found.now, is_calling=False):
            return found.refusal()
    return None
