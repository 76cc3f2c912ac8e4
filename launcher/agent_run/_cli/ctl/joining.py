"""agent-ctl attach --input: the checks before joining a run's terminal, and the words after."""

import os
import signal
import time

from agent_run._cli.ctl.acting import warn
from agent_run._state.history.events import RunView
from agent_run._state.store import Store
from agent_run._supervisor.terminal import client
from agent_run.errors import Error

_EXIT_SECONDS = 5.0


def join(store: Store, view: RunView) -> int | None:
    """Returns the exit status, or None if the run is over, or as good as."""
    run = store.runs[view.id]
    if view.ended:
        return None
    if view.sandbox or not (view.detached and os.path.exists(run.socket)):
        if not run.exists():
            return None
        fix = f"Launch it with --detach --tty{', or leave out --input to watch it' * view.detached}"
        raise Error(f"run {view.id} has no terminal to join. {fix}")
    if not (os.isatty(0) and os.isatty(1)):
        raise Error("--input needs a terminal as standard input and output. Over ssh, use: ssh -t")
    warn(f"joining {view.id}. To leave it running, type Ctrl-P Ctrl-Q")
    try:
        ending = client.join(run.socket)
    except (FileNotFoundError, ConnectionRefusedError):
        ending = "closed"
    # A live run hangs up only on its oldest client, when there are too many.
    if ending == "closed" and run.wait_until_unsupervised(time.monotonic() + _EXIT_SECONDS):
        return None
    warn(f"no longer attached; the run goes on. To come back: agent-ctl attach {view.id} --input")
    if isinstance(ending, signal.Signals):
        return 128 + ending
    return 0 if ending == "left" else 1
