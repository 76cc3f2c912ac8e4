"""What a dormant standby becomes if its supervisor dies. It ends the run and puts protected paths back."""

import os
import time

from agent_run._sandbox.posix.starting import close_all_but
from agent_run._state.actions.finishing import reap
from agent_run._state.protected.putting_back import finish_left_over
from agent_run._state.store import Store
from agent_run._supervisor.terminal.writer import line_of, write_all

_SECONDS_TO_DIE = 2


def _say(text: str) -> None:
    write_all(2, line_of(text))


def main() -> None:
    close_all_but()
    os.chdir("/")
    store = Store(warn=_say)
    run = store.runs[os.environ.pop("AGENT_RUN_ORPHAN")]
    if run.wait_until_unsupervised(time.monotonic() + _SECONDS_TO_DIE):
        reap(store, run)
        finish_left_over(store)  # if its record was deleted
