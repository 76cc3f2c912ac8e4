"""Stop a run at a random moment. No process of it may be left."""

import fcntl
import time

from soak import Failure

COUNT = 100_000


def trial(lane, random):
    import agent_run

    script = "exec 3>>lock; flock -s 3; trap '' TERM; setsid sleep 20 & sleep 20"
    run = agent_run.start(["sh", "-c", script], grants=["workspace_rw", "subprocess"], isolation=lane.backend)
    time.sleep(random.uniform(0, 0.02))
    run.kill()
    with open("lock", "a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Failure("a process of the run still holds its lock") from None
    return [run.wait().outcome]
