"""What else can end a run: its token, its ancestors, and a stop of the run that it follows."""

import contextlib
import signal
import time
from collections.abc import Iterator

from agent_run._policy.lifecycle.model import Cause, Lifecycle, Stop
from agent_run._state import revocations
from agent_run._state.live.record import Identity, Record
from agent_run._state.store import Store
from agent_run._supervisor.request import Relaunch
from agent_run.errors import LAUNCHER_FAILED, STOPPED_BY_OPERATOR, Error

_PARENT_LOST = Cause("lost", "parent-lost", "its parent's supervisor died", LAUNCHER_FAILED)
# The monotonic clock stands still while the machine sleeps, and a token's does not.
_EXPIRY_RECHECK_SECONDS = 10.0
_DISMISSED = Cause("user-killed", "kill", "a person stopped its run", STOPPED_BY_OPERATOR, mode="emergency")


def stops(store: Store, record: Record, relaunch: Relaunch) -> Iterator[Stop]:
    identity, lifecycle = record.identity, record.status.lifecycle
    if identity.held_token and (cause := revocations.standing(store, identity.held_token)):
        yield Stop(cause)
    if relaunch.is_deferred and not lifecycle.released:
        with contextlib.suppress(Error):
            if store.history.open().is_dismissed(relaunch.run_id):
                yield Stop(_DISMISSED)
    for run in (store.runs[ancestor] for ancestor in identity.ancestors):
        above = run.read()
        if above is None or not run.is_supervised():
            yield Stop(_PARENT_LOST)
        elif above.stops:
            yield from above.stops
        elif (outer := above.status.lifecycle).cause:
            yield Stop(outer.cause, outer.kill_at, signal.SIGTERM)


def next_check(identity: Identity, lifecycle: Lifecycle) -> float | None:
    """When to see again whether the token has expired."""
    if identity.held_token is None or lifecycle.phase in ("killing", "ended"):
        return None
    return time.monotonic() + min(identity.held_token.expires - time.time(), _EXPIRY_RECHECK_SECONDS)


def is_held_from_above(store: Store, identity: Identity) -> bool:
    records = (store.runs[ancestor].read() for ancestor in identity.ancestors)
    return any(record and record.pause for record in records)
