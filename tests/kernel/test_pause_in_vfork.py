"""With no cgroup, a pause is SIGSTOP. A parent in vfork cannot take that until its stopped child goes on."""

from support.account import CODING, succeeded, wait_until

SPAWNS = """
import os
os.mkfifo("fifo")
print("up", flush=True)
opening = [(os.POSIX_SPAWN_OPEN, 3, "began", os.O_CREAT, 0o600), (os.POSIX_SPAWN_OPEN, 4, "fifo", 0, 0)]
os.waitpid(os.posix_spawn("/bin/true", ["true"], {}, file_actions=opening), 0)
"""


def test_a_parent_that_waits_for_a_stopped_child_to_exec_is_at_rest(user):
    wrapper, run = user.start(*CODING, "--", "python", "-ISc", SPAWNS)
    wait_until((user.workspace / "began").exists)
    for verb in ("pause", "unpause"):
        succeeded(user.ctl(verb, run["id"]))
    with open(user.workspace / "fifo", "r+b", buffering=0):
        assert wrapper.wait(30) == 0
