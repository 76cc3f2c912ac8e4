"""What a run may do to a sub-agent of its own: stop, kill, pause and unpause it."""

import signal
import time
from typing import Any

from agent_run._policy.lifecycle.model import Stop
from agent_run._state.actions import pausing
from agent_run._state.actions.stopping import user_cause
from agent_run._supervisor import stop_conditions
from agent_run._supervisor.run_state import RunState


def obey(run: RunState, order: dict[str, Any]) -> bool:
    """For the sub-agent's supervisor. False if a pause did not take hold. It never lifts another's pause."""
    actor, files, verb = f"run {run.identity.ancestors[0]}", run.registration.run, order["verb"]
    run.refresh()
    is_done = True
    pause = run.registration.read(run.record).pause
    # A clean stop would thaw it, for as long a grace as its parent likes.
    if verb == "kill" or (verb == "stop" and pause and pause.code != "caller"):
        run.feed(Stop(user_cause("emergency", actor, order["reason"])))
    elif verb == "stop":
        grace = run.lifecycle.rules.grace if order["grace"] is None else order["grace"]
        run.feed(Stop(user_cause("clean", actor, order["reason"]), time.monotonic() + grace, signal.SIGTERM))
    elif verb == "pause":
        is_done = run.lifecycle.cause is None and pausing.pause(run.store, files, actor, "caller")
    elif not stop_conditions.is_held_from_above(run.store, run.identity):
        pausing.unpause(run.store, files, actor, "caller")
    return is_done
