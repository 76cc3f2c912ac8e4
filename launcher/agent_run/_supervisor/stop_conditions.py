"""What else can end a run: its token, its budgets and its ancestors."""

from __future__ import annotations

import signal
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from agent_run._policy.lifecycle.model import Cause, Stop
from agent_run._state import revocations
from agent_run._state.live import spending
from agent_run._state.live.run import LiveRun
from agent_run.errors import LAUNCHER_FAILED

if TYPE_CHECKING:
    from agent_run._supervisor.supervisor import Supervisor

_PARENT_LOST = Cause("lost", "parent-lost", "its parent's supervisor died", LAUNCHER_FAILED)
# The monotonic clock stands still while the machine sleeps, and a token's does not.
_EXPIRY_RECHECK_SECONDS = 10.0


def stops(supervisor: Supervisor) -> Iterator[Stop]:
    identity, now = supervisor.identity, time.monotonic()
    if token := identity.held_token:
        if cause := revocations.standing(supervisor.state, token):
            yield Stop(cause)
        else:
            seconds = min(token.expires - time.time(), _EXPIRY_RECHECK_SECONDS)
            supervisor.reactor.call_at(now + seconds, supervisor.refresh)
    if supervisor.launch.policy.budgets and (cause := spending.overdrawn(supervisor.quotas[0])):
        yield Stop(cause, now + supervisor.status.lifecycle.rules.grace, signal.SIGTERM)
    for run in (LiveRun(supervisor.state, ancestor) for ancestor in identity.ancestors):
        record = run.read()
        if record is None or not run.is_supervised():
            yield Stop(_PARENT_LOST)
        elif record.stops:
            yield from record.stops
        elif (lifecycle := record.status.lifecycle).cause:
            yield Stop(lifecycle.cause, lifecycle.kill_at, signal.SIGTERM)


def is_held_by_an_ancestor(supervisor: Supervisor) -> bool:
    records = (LiveRun(supervisor.state, ancestor).read() for ancestor in supervisor.identity.ancestors)
    return any(record and record.pause for record in records)
