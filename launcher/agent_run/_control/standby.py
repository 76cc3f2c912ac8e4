"""The standby process. It finishes a run if the supervisor dies, and then runs the run's follow-ups.

For a run with a snapshot it also records the end, if the supervisor cannot.
"""

import contextlib
import os
import time
from typing import TYPE_CHECKING

from agent_run._control import followups, lookup
from agent_run._control.ended_run import locked
from agent_run._sandbox.host.account import actor
from agent_run._sandbox.posix.polling import is_readable, wait_until
from agent_run._sandbox.posix.starting import close_all_but
from agent_run._sandbox.posix.wire import Channel
from agent_run._state import standing  # noqa: F401  (now, while the launcher is as it was)
from agent_run._state.actions import on_stop
from agent_run._state.actions.finishing import reap
from agent_run._state.live import spending  # noqa: F401  (likewise)
from agent_run._state.live.run import LiveRun
from agent_run._state.store import Store
from agent_run._supervisor.terminal.writer import line_of, write_all
from agent_run.errors import Error

if TYPE_CHECKING:
    from agent_run._control.end_watch import EndWatch

_RECHECK_SECONDS = 1.0


def main() -> None:
    """The supervisor's channel is standard input."""
    close_all_but()
    os.chdir("/")
    supervisor = Channel(os.dup(0))
    greeting, handles = supervisor.receive_value()
    if greeting is None:  # the supervisor died before it could say which run this is
        os._exit(0)
    root, run_id, environment, given = greeting
    os.environ.update(environment)

    def say(text: str) -> None:
        if not supervisor.send(f"say {text}", wait=False):
            write_all(2, line_of(text))

    store = Store(root, say)
    run, spare = store.runs[run_id], Store(root, say)
    backed_up = spare.runs.reach_through_handles(run_id, handles)  # in case its files get deleted
    word, watch = _wait_for_end(supervisor, store, run)
    if not word:
        if watch:
            watch.on_supervisor_death()
        deadline = time.monotonic() + 2
        wait_until(lambda: not run.is_supervised(), deadline)
        if not (run.read() or _has_ended(store, run_id)):
            with contextlib.suppress(Error):
                spare.create()
            reap(spare, backed_up)
        reap(store, run)
        # agent-ctl may have got there first, and still be running --on-stop.
        wait_until(lambda: not run.exists() or run.is_supervised(), deadline + on_stop.TIMEOUT_SECONDS, 0.05)
    if watch:
        watch.record_in_background()
    if word != "leave" and any(effect.state == "held" for effect in store.ledger.open_in(run_id)):
        lock = locked(store, run_id, given)
        list(followups.run_pending(store, run_id, lock, f"the launch by {actor()}", say))
    os._exit(0)


def _wait_for_end(supervisor: Channel, store: Store, run: LiveRun) -> "tuple[str, EndWatch | None]":
    """Returns the supervisor's last word, which is empty if it died, and the watch if it asked for one."""
    watch = None
    while True:
        if not is_readable(supervisor.fileno(), _RECHECK_SECONDS):
            # If the supervisor is stuck, agent-ctl ends the run and removes its record.
            if not run.exists() and _has_ended(store, run.id) and not is_readable(supervisor.fileno()):
                return "ended", watch
            if watch:
                watch.note_if_alive()
            continue
        word, life, descriptors = supervisor.receive()
        if word == "watch":
            from agent_run._control.end_watch import EndWatch

            watch = EndWatch(store, run, life, descriptors[0])
            watch.note_if_alive()
        elif word == "load":
            from agent_run._state.protected.putting_back import load_repairs

            load_repairs()
        elif word == "record" and watch:
            watch.record_in_background()
        else:
            return word, watch


def _has_ended(store: Store, run_id: str) -> bool:
    """A record can also go missing because someone deleted it."""
    with contextlib.suppress(Error, OSError):
        return lookup.find_ended(run_id, store).ended is not None
    return False
