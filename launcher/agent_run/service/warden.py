"""The warden outlives a supervisor, so that what is owed after a lost run need not wait for agent-ctl."""

from __future__ import annotations

import os
import time

from agent_run.control import stop_hook  # noqa: F401  (now, while the launcher is as it was)
from agent_run.control.registry import LiveRun
from agent_run.control.settling import reap
from agent_run.control.state_directory import StateDirectory
from agent_run.history.journal import Journal
from agent_run.posix.starting import close_all_but
from agent_run.posix.wire import Channel
from agent_run.supervisor.detached import line_of
from agent_run.supervisor.writer import write_all


def main() -> None:
    """The supervisor's channel is standard input. It hangs up only by dying."""
    close_all_but()
    os.chdir("/")
    supervisor = Channel(os.dup(0))
    (root, run_id, environment), _ = supervisor.receive_value()
    os.environ.update(environment)
    supervisor.receive()
    state = StateDirectory(root)
    run, deadline = LiveRun(state, run_id), time.monotonic() + 2
    while run.is_supervised() and time.monotonic() < deadline:
        time.sleep(0.002)
    reap(state, Journal(state.path, _say), run)
    os._exit(0)


def _say(text: str) -> None:
    write_all(2, line_of(text))
