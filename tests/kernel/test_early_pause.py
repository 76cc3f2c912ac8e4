"""A pause can find init before it has its signal handlers."""

import pytest

from support.account import succeeded
from support.startup_code import with_startup_code

# Sends what a pause or an unpause does where there is no cgroup, while init still waits for its Plan.
SIGNALS_INIT_EARLY = """
import os, signal, sys, time
if sys.orig_argv[1].endswith("/agent-run"):
    from agent_run._sandbox.posix.wire import BROADCASTS
    from agent_run._supervisor.attempt import Attempt

    def inits():
        children = open("/proc/thread-self/children").read().split()
        return [int(pid) for pid in children if open(f"/proc/{pid}/comm").read() == "agent-run\\n"]

    def build(*arguments, as_usual=Attempt._build):
        deadline = time.monotonic() + 30
        while not inits() and time.monotonic() < deadline:
            time.sleep(0.01)
        os.kill(inits()[0], BROADCASTS[signal.Signals[os.environ["EARLY_SIGNAL"]]])
        print("signalled", flush=True)
        as_usual(*arguments)

    Attempt._build = build
"""


@pytest.mark.parametrize("name", ["SIGSTOP", "SIGCONT"])
def test_it_does_not_end_the_launch(me, backend, name):
    venv = with_startup_code(me.venv, me.outside / "venv", SIGNALS_INIT_EARLY)
    done = me.call(venv / "bin/agent-run", *backend, "--", "echo", "ran", env={"EARLY_SIGNAL": name})
    assert succeeded(done) == "signalled\nran\n"
