"""max_concurrent: launches of one agent type take turns, oldest first."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from msgspec.structs import replace

from agent_run._policy.lifecycle.model import Admit
from agent_run._state.live.record import Record
from agent_run._state.live.run import LiveRun, live_records, locked

if TYPE_CHECKING:
    from agent_run._supervisor.supervisor import Supervisor

_LOCK_SECONDS = 0.5
_LONGEST_RECHECK_SECONDS = 30.0


def _peers(supervisor: Supervisor) -> list[Record]:
    return [
        record
        for record in live_records(supervisor.state)
        if record.identity.agent == supervisor.identity.agent
        and not (record.identity.ancestors or record.identity.for_run)
        and LiveRun(supervisor.state, record.identity.id).is_supervised()
    ]


def _in_line(records: list[Record]) -> list[str]:
    waiting = (record for record in records if record.status.lifecycle.phase == "queued")
    return [record.identity.id for record in waiting if not (record.pause or record.is_stopping)]


def take_turn(supervisor: Supervisor) -> None:
    """A run that ends wakes the next.

    One that is lost cannot, so those near the front also look now and then.
    """
    own, status = supervisor.identity.id, supervisor.status
    with locked(supervisor.state, f"\0queue {supervisor.identity.agent}", _LOCK_SECONDS) as is_ours:
        peers = _peers(supervisor)
        line = _in_line(peers)
        ahead = line.index(own) if own in line else None
        running = sum(record.status.lifecycle.phase not in ("queued", "ended") for record in peers)
        is_turn = (
            is_ours and ahead is not None and running + ahead < (supervisor.launch.policy.max_concurrent or 0)
        )
        if is_turn:
            supervisor.registration.publish(
                replace(status, lifecycle=replace(status.lifecycle, phase="starting"))
            )
    if is_turn:
        supervisor.feed(Admit())
    else:
        seconds = min(1 + (ahead or 0) / 4, _LONGEST_RECHECK_SECONDS)
        supervisor.reactor.call_at(time.monotonic() + seconds, supervisor.on_wakeup)


def wake_the_next(supervisor: Supervisor) -> None:
    for run_id in _in_line(_peers(supervisor))[: supervisor.launch.policy.max_concurrent]:
        LiveRun(supervisor.state, run_id).wake()
