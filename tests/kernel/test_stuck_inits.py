"""Without a cgroup, a stop gives a landlock run's init a few seconds before it kills that too."""

import ctypes
import os
import threading

import pytest

from soak import proc
from support.account import succeeded

NAMES = ("sh -c echo up", "sleep 100")
PTRACE_SEIZE, PTRACE_INTERRUPT, WALL = 0x4206, 0x4207, 0x40000000


def reap_as_tracer(pid):
    while os.WIFSTOPPED(os.waitpid(pid, WALL)[1]):
        pass


@pytest.mark.thorough
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can trace an init")
def test_off_ends_many_runs_whose_inits_are_stuck(user):
    libc = ctypes.CDLL(None)
    for _ in range(5):
        wrapper, _ = user.start_sleeper("--isolation", "landlock")
        (command,) = [one for one in proc.descendants(wrapper.pid) if one.command().startswith(NAMES)]
        init = int(proc.stat(command.pid)[1])
        assert libc.ptrace(PTRACE_SEIZE, init, 0, 0) == libc.ptrace(PTRACE_INTERRUPT, init, 0, 0) == 0
        threading.Thread(target=reap_as_tracer, args=[init], daemon=True).start()
    assert "5 runs ended" in succeeded(user.ctl("off"))
