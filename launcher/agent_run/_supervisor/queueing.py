"""max_concurrent: launches of one agent type take turns, oldest first."""

from msgspec.structs import replace

from agent_run._policy.lifecycle.model import Admit
from agent_run._state.live.record import Record
from agent_run._supervisor.run_state import RunState

_LOCK_SECONDS = 0.5
_LONGEST_RECHECK_SECONDS = 30.0


def _peers(run: RunState) -> list[Record]:
    alike = (record for record in run.store.runs.records() if record.identity.agent == run.identity.agent)
    queueing = (record for record in alike if not (record.identity.ancestors or record.identity.for_run))
    return [record for record in queueing if run.store.runs[record.identity.id].is_supervised()]


def _in_line(records: list[Record]) -> list[str]:
    waiting = (record for record in records if record.status.lifecycle.phase == "queued")
    return [record.identity.id for record in waiting if not (record.pause or record.is_stopping)]


def take_turn(run: RunState) -> float | None:
    """Start the run if its turn has come. Otherwise, returns the seconds until it should look again.

    A run that ends wakes the next. One that is lost cannot, so those near the front also look now and then.
    """
    own, status = run.identity.id, run.status
    with run.store.lock(f"\0queue {run.identity.agent}", _LOCK_SECONDS) as is_ours:
        peers = _peers(run)
        line = _in_line(peers)
        ahead = line.index(own) if own in line else None
        running = sum(record.status.lifecycle.phase not in ("queued", "ended") for record in peers)
        is_turn = is_ours and ahead is not None and running + ahead < (run.policy.max_concurrent or 0)
        if is_turn:
            run.registration.publish(replace(status, lifecycle=replace(status.lifecycle, phase="starting")))
    if not is_turn:
        return min(1 + (ahead or 0) / 4, _LONGEST_RECHECK_SECONDS)
    run.feed(Admit())
    return None


def wake_the_next(run: RunState) -> None:
    for run_id in _in_line(_peers(run))[: run.policy.max_concurrent]:
        run.store.runs[run_id].wake()
