"""The two commands, from a shell. Most of their time is Python's start, and imports."""

import struct
import time

from benchmarks import peers
from benchmarks.measure import interleave, report, timed
from support.account import CODING, SECRET, succeeded

LIBRARIES = """
import contextlib, ctypes, os, re, signal
from agent_run import _startup
_startup.load_msgspec()
import sqlite3
os._exit(0)
"""
# It notes the time for as long as it runs, but for a minute at most.
CLOCK = """
import mmap, struct, time
with open("clock", "r+b") as file:
    clock, end = mmap.mmap(file.fileno(), 8), time.monotonic() + 60
print("up", flush=True)
while (now := time.monotonic()) < end:
    clock[:] = struct.pack("d", now)
    time.sleep(0.0002)
"""


def command(account, *words, **options):
    return timed(lambda: succeeded(account.call(*words, **options)))


def cold_run(account):
    """All in the same rounds, so that each is measured once."""
    account.write(account.outside / "bin/claude", "#!/bin/true\n", 0o755)
    agent = {"PATH": f"{account.outside}/bin:{account.environment['PATH']}", "ANTHROPIC_API_KEY": SECRET}
    true = ("--", "/bin/true")
    measurements = {
        "codex sandbox": command(account, *peers.codex_words()),
        "agent-run": command(account, "agent-run", *CODING, *true),
        "srt": command(account, *peers.srt_words(account)),
        "Python, loading only our libraries": command(account, "python", "-c", LIBRARIES),
        "with landlock": command(account, "agent-run", *CODING, "--isolation", "landlock", *true),
        "with a host grant": command(account, "agent-run", *CODING, "--grant", "network:example.com", *true),
        "a guarded profile": command(account, "agent-run", "--profile", "guarded-claude", env=agent),
    }
    samples = list(interleave(measurements, 40).items())
    report("A new sandbox from a shell", dict(samples[:4]), {"agent-run": 1})
    report("Other launches", dict([samples[1], *samples[4:]]), {"with a host grant": 1.2})


def status(account):
    account.start_sleeper()
    measurements = {
        "python -c pass": command(account, "python", "-c", "pass"),
        "agent-ctl status": command(account, "agent-ctl", "status"),
    }
    report("Status, with one live run", interleave(measurements, 60), {"agent-ctl status": 3.5})


def off_latency(account):
    clock, whole = account.write("clock", bytes(8)), []

    def last_instruction():
        succeeded(account.ctl("on"))
        wrapper, _ = account.start(*CODING, "python", "-c", CLOCK)
        start = time.monotonic()
        succeeded(account.ctl("off"))
        whole.append(time.monotonic() - start)
        assert wrapper.wait() == 123
        return struct.unpack("d", clock.read_bytes())[0] - start

    measurements = {
        "python -c pass": command(account, "python", "-c", "pass"),
        "until the run's last instruction": last_instruction,
        "until it returns": whole.pop,
    }
    report("From the start of agent-ctl off", interleave(measurements, 30), {})


BENCHMARKS = (cold_run, status, off_latency)
