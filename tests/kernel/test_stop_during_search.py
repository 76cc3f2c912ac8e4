"""A launch that is stopped while it searches the workspace does not finish the search first."""

import signal

import pytest

from support.account import CODING, succeeded, wait_until

# Each directory takes long to list and no processor time, as on a network share.
SLOW_LAUNCHER = """
import os, sys, time
from importlib.metadata import entry_points
scandir = os.scandir
def slow(path):
    if "/slow/" in os.fsdecode(path):
        with open("../listed", "a") as log:
            log.write(".")
        time.sleep(0.2)
    return scandir(path)
os.scandir = slow
sys.exit(entry_points(group="console_scripts")["agent-run"].load()())
"""
DIRECTORIES = 400


@pytest.mark.parametrize("how", ["signal", "stop", "off"])
def test_a_stop_cuts_the_search_short(me, how):
    for number in range(DIRECTORIES):
        (me.workspace / f"slow/{number}").mkdir(parents=True)
    listed = me.workspace.parent / "listed"
    wrapper = me.spawn("python", "-c", SLOW_LAUNCHER, *CODING, "--", "touch", "ran")
    wait_until(listed.exists)
    if how == "signal":
        wrapper.send_signal(signal.SIGTERM)
    else:
        succeeded(me.ctl("off") if how == "off" else me.ctl("stop", me.ps()[0]["id"]))
    _, said = wrapper.communicate(timeout=120)
    assert len(listed.read_text()) < DIRECTORIES and not (me.workspace / "ran").exists()
    assert "searching" not in said and wrapper.returncode != 0
    assert how != "signal" or wrapper.returncode == 128 + signal.SIGTERM
