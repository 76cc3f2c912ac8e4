"""Programs that do their best to outlast a stop. All are bounded, and end by themselves."""

import time

# Ignores SIGTERM, double-forks, calls setsid, and keeps forking: 8 lineages, for 40 seconds at most.
# The first process writes for longer, since under emulation a pause can take most of that.
STUBBORN = """
import os, signal, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
out = os.open("beats", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
deadline = time.monotonic() + 40
if os.fork() == 0:
    os.setsid()
    if os.fork() == 0:
        time.sleep(40)
    os._exit(0)
for _ in range(8):
    if os.fork() == 0:
        os.setsid()
        for _ in range(2000):
            if time.monotonic() > deadline or os.fork():
                break
            os.write(out, b".")
            time.sleep(0.02)
        os._exit(0)
while os.fstat(out).st_size < 24:
    time.sleep(0.01)
print("up", flush=True)
while time.monotonic() < deadline + 110:
    os.write(out, b".")
    time.sleep(0.002)
"""


def start_stubborn(account, *options):
    grants = ("--grant", "workspace_rw,subprocess")
    return account.start(*grants, *options, "--", "python", "-c", STUBBORN, account.marker)


def is_writing(account, seconds=0.3):
    beats = account.workspace / "beats"
    before = beats.stat().st_size
    time.sleep(seconds)
    return beats.stat().st_size > before
