"""Small agents that use agent_run.guest."""

import textwrap

PRELUDE = """
import os, signal, sys, time
from agent_run import guest
def say(*words):
    print(*words, flush=True)
def until(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.01)
"""


def agent(code):
    """Without site-packages, so that the module is the one that every run is given."""
    return ("python", "-S", "-c", PRELUDE + textwrap.dedent(code))
