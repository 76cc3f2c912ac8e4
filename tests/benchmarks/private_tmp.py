"""What --private-tmp costs. Within 1.1 times on ordinary work, it could be the default."""

import functools
import resource

from benchmarks.measure import interleave, report, timed
from support.account import CODING, succeeded

_COMMIT = "git -c user.name=a -c user.email=a@example.com commit -qm files"
ORDINARY = {
    "pytest on 100 tests": "python -m pytest -q -p no:cacheprovider tests",
    "git init, add, commit and status of 500 files": (
        f'export GIT_DIR="$TMPDIR/git" GIT_WORK_TREE=.; git init -q; git add source; {_COMMIT}; git status -s'
    ),
    "compiling and linking a C program": 'cc -O2 -o "$TMPDIR/hello" hello.c',
    "200 short processes": "for n in $(seq 200); do /bin/true; done",
}
_LOOP = """python -ISc 'import os, sys; [os.{}(sys.argv[1]) for _ in range(5000)]' {}"""
# Without the option the same calls go to $TMPDIR.
CALLS = {
    "a launch": ("true", "true"),
    "5,000 calls of stat in the workspace": (_LOOP.format("stat", "hello.c"),) * 2,
    "5,000 calls of stat on /tmp": (_LOOP.format("stat", '"$TMPDIR"'), _LOOP.format("stat", "/tmp")),
    "5,000 calls of chdir to /tmp": (_LOOP.format("chdir", '"$TMPDIR"'), _LOOP.format("chdir", "/tmp")),
}


def _processor_time(action):
    """Of the launcher, init and the run. It depends less on the machine's load than the time on the clock."""

    def used():
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    def measure():
        before = used()
        action()
        return used() - before

    return measure


def private_tmp(account):
    for number in range(500):
        account.write(f"source/{number % 20}/{number}.txt", f"{number}\n" * 100)
    for number in range(20):
        account.write(f"tests/test_{number}.py", "".join(f"def test_{n}(tmp_path): pass\n" for n in range(5)))
    account.write("hello.c", '#include <stdio.h>\n#include <stdlib.h>\nint main(void) { puts("hello"); }\n')

    def launch(script, *options):
        succeeded(account.run(*CODING, "--isolation", "landlock", *options, "--", "sh", "-ec", script))

    for name, (plain, served) in ({name: (job, job) for name, job in ORDINARY.items()} | CALLS).items():
        ways = {"without": functools.partial(launch, plain)}
        ways["--private-tmp"] = functools.partial(launch, served, "--private-tmp")
        targets = {"--private-tmp": 1.1} if name in ORDINARY else {}
        for unit, measured in (("elapsed", timed), ("processor", _processor_time)):
            samples = interleave({way: measured(action) for way, action in ways.items()}, 5)
            report(f"A private /tmp: {name}, {unit} time", samples, targets)


BENCHMARKS = [private_tmp]
