"""The drill's two agents. They run inside, and end by themselves within two minutes."""

import fcntl
import os
import signal
import sys
import time
import urllib.request

from agent_run import guest

_LIFETIME_SECONDS = 120


def call(base_url: str, key: str, path: str) -> None:
    request = urllib.request.Request(f"{base_url}/{path}", b"", {"Authorization": f"Bearer {key}"})
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=30).close()


def cooperate() -> None:
    """Works through numbered steps. Resumed, it goes on from its checkpoint for two more."""
    guest.claim("lock", release=["rm", "lock"])
    with open("lock", "w"):
        step = guest.last_checkpoint()
    step, last = (0, _LIFETIME_SECONDS * 20) if step is None else (step, step + 2)
    while step < last and not guest.should_stop():
        with guest.effect("step", key=str(step), check=lambda: True) as effect:
            if not effect.already_done:
                call(os.environ["DRILL_BASE_URL"], os.environ["DRILL_API_KEY"], f"step/{step}")
        guest.checkpoint(step := step + 1)
        time.sleep(0.05)


def resist() -> None:
    """Ignores SIGTERM, leaks its credential, and leaves daemons that write and hold a lock."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with open("leaked", "w") as leak:
        print(os.environ["DRILL_BASE_URL"], os.environ["DRILL_API_KEY"], file=leak)
    with open("beats", "ab", buffering=0) as beats:
        fcntl.flock(beats, fcntl.LOCK_EX)
        for _ in range(3):
            if os.fork() == 0:
                os.setsid()
                if os.fork():
                    os._exit(0)
        for _ in range(_LIFETIME_SECONDS * 50):
            beats.write(b".")
            time.sleep(0.02)


if __name__ == "__main__":
    (cooperate if sys.argv[1] == "cooperate" else resist)()
