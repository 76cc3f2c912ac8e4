"""The standby process. It finishes a run if the supervisor dies, and then runs the run's follow-ups."""

import contextlib
import os
import time

from agent_run._control import followups, lookup
from agent_run._control.ended_run import locked
from agent_run._sandbox.host.account import actor
from agent_run._sandbox.posix.polling import is_readable, wait_until
from agent_run._sandbox.posix.starting import close_all_but
from agent_run._sandbox.posix.wire import Channel
from agent_run._state.actions import on_stop
from agent_run._state.actions.finishing import reap
from agent_run._state.live import spending  # noqa: F401  (now, while the launcher is as it was)
from agent_run._state.store import Store
from agent_run._supervisor.terminal.writer import line_of, write_all
from agent_run.errors import Error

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

    store = Store(root, say)
    run, spare = store.runs[run_id], Store(root, say)
    backed_up = spare.runs.reach_through_supervisor(run_id, os.getppid())  # in case its files get deleted
    # If the supervisor is stuck, agent-ctl ends the run and removes its record.
    while not is_readable(supervisor.fileno(), _RECHECK_SECONDS):
        if not run.exists() and _has_ended(store, run_id):
            break
    if is_readable(supervisor.fileno()) and not supervisor.receive()[0]:
        deadline = time.monotonic() + 2
        wait_until(lambda: not run.is_supervised(), deadline)
        if not (run.read() or _has_ended(store, run_id)):
            with contextlib.suppress(Error):
                spare.create()
            reap(spare, backed_up)
        reap(store, run)
        # agent-ctl may have got there first, and still be running --on-stop.
        wait_until(lambda: not run.exists() or run.is_supervised(), deadline + on_stop.TIMEOUT_SECONDS, 0.05)
    if any(effect.state == "held" for effect in store.ledger.open_in(run_id)):
        lock = locked(store, run_id, given)
        list(followups.run_pending(store, run_id, lock, f"the launch by {actor()}", say))
    os._exit(0)


def _has_ended(store: Store, run_id: str) -> bool:
    """A record can also go missing because someone deleted it."""
    with contextlib.suppress(Error, OSError):
        return lookup.find_ended(run_id, store).ended is not None
    return False
