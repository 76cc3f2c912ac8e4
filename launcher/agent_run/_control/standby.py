"""The standby outlives a supervisor, so that what is owed after a run need not wait for agent-ctl."""

from __future__ import annotations

import os
import time

from agent_run._control import followups
from agent_run._sandbox.host.account import actor
from agent_run._sandbox.posix.polling import is_readable
from agent_run._sandbox.posix.starting import close_all_but
from agent_run._sandbox.posix.wire import Channel
from agent_run._state.actions import on_stop
from agent_run._state.actions.finishing import reap
from agent_run._state.history.history import History
from agent_run._state.history.ledger import Ledger
from agent_run._state.live import spending  # noqa: F401  (now, while the launcher is as it was)
from agent_run._state.live.run import LiveRun
from agent_run._state.store import Store
from agent_run._supervisor.frontends.detached import line_of
from agent_run._supervisor.frontends.writer import write_all

_RECHECK_SECONDS = 1.0


def main() -> None:
    """The supervisor's channel is standard input."""
    close_all_but()
    os.chdir("/")
    supervisor = Channel(os.dup(0))
    (root, run_id, environment, given), _ = supervisor.receive_value()
    os.environ.update(environment)

    def say(text: str) -> None:
        if not supervisor.send(f"say {text}", wait=False):
            write_all(2, line_of(text))

    state = Store(root)
    run, journal = LiveRun(state, run_id), History(state.path, say)
    # If the supervisor is wedged, agent-ctl ends the run and removes its record.
    while run.exists() and not is_readable(supervisor.fileno(), _RECHECK_SECONDS):
        pass
    if is_readable(supervisor.fileno()) and not supervisor.receive()[0]:
        deadline = time.monotonic() + 2
        while run.is_supervised() and time.monotonic() < deadline:
            time.sleep(0.002)
        reap(state, journal, run)
        while (
            run.exists() and not run.is_supervised() and time.monotonic() < deadline + on_stop.TIMEOUT_SECONDS
        ):
            time.sleep(0.05)  # agent-ctl got there first
    if any(effect.state == "held" for effect in Ledger(journal.for_reading()).open_in(run_id)):
        followups.settle(state, journal, run_id, given, f"the launch by {actor()}", say)
    os._exit(0)
