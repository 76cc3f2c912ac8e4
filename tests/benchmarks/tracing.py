"""What --trace costs."""

import functools

from benchmarks.measure import interleave, report, timed
from support.account import CODING, succeeded

JOBS = {
    "a launch": "true",
    "Python importing 5 large modules": "python -c 'import asyncio, json, sqlite3, ssl, unittest'",
    "200 short processes": "for n in $(seq 200); do /bin/true; done",
    "20,000 calls of stat": """python -c 'import os; [os.stat(".") for _ in range(20000)]'""",
}


def tracing(account):
    def launch(script, *options):
        succeeded(account.run(*CODING, *options, "--", "sh", "-c", script))

    for name, script in JOBS.items():
        ways = {"untraced": (), "traced": ("--trace",)}
        launches = {way: timed(functools.partial(launch, script, *more)) for way, more in ways.items()}
        report(f"Tracing: {name}", interleave(launches, 10), {})


BENCHMARKS = [tracing]
