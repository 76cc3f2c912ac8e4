"""A supervisor's reads and writes on an open file that a run holds too."""

import subprocess
import sys

PROGRAM = """
import os
from agent_run._sandbox.posix.bounded_close import try_at_once

def read_after_the_run_has_cleared_the_flag():
    os.set_blocking(reader, True)
    return os.read(reader, 1)

reader, writer = os.pipe()
try:
    try_at_once(reader, read_after_the_run_has_cleared_the_flag)
except BlockingIOError:
    print("gave up")
"""


def test_a_call_gives_up_even_if_the_flag_is_cleared_at_the_last_moment():
    program = f"import sys; sys.path[:0] = {sys.path!r}\n{PROGRAM}"  # apart, since it takes over SIGALRM
    assert subprocess.check_output([sys.executable, "-c", program], timeout=60) == b"gave up\n"
