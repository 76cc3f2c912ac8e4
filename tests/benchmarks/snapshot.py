"""A snapshot of a large tree, beside a bare walk of that tree."""

import os
import shutil
import time

from benchmarks.measure import interleave, report, timed, verdict
from benchmarks.search import FILES, SHAPES, make_tree
from support.account import succeeded

MAX_MEGABYTES = 150


def walk(top):
    pending = [top]
    while pending:
        with os.scandir(pending.pop()) as entries:
            for entry in entries:
                entry.stat(follow_symlinks=False)
                if entry.is_dir(follow_symlinks=False):
                    pending.append(entry.path)


TAKE = """
import resource, sys, time
from agent_run._state.store import Store
store = Store()
store.create()
start = time.perf_counter(), time.process_time()
from agent_run._policy.snapshots.model import Scope
if before := store.snapshots.get(sys.argv[2], "before"):
    store.snapshots.take_after(before, "after")
else:
    store.snapshots.take(sys.argv[2], "before", Scope((sys.argv[1],)))
print(time.perf_counter() - start[0], time.process_time() - start[1], store.snapshots.size())
print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
"""


def snapshot(account):
    runs = []

    def at_launch():
        runs.append(os.urandom(6).hex())
        return take()

    def take():
        """In a new process, imports included. Elapsed and processor seconds, the store's bytes, and KiB."""
        done = account.call("python", "-c", TAKE, account.workspace, runs[-1])
        return [float(word) for word in succeeded(done).split()]

    def bare_walk():
        start = time.process_time()
        return timed(lambda: walk(account.workspace))(), time.process_time() - start

    for name, counts in {"a flat tree": (100,), "a monorepo": SHAPES["a monorepo"]}.items():
        make_tree(account, counts, lambda number: f"int number = {number};\n")
        time.sleep(0.1)
        first = at_launch()
        later = {"a later snapshot": at_launch, "the one at the end of its run": take}
        samples = interleave({"os.scandir and stat": bare_walk, **later}, 10)
        for position, clock in enumerate(("elapsed", "processor")):
            title = f"Snapshot: {name}, {FILES:,} files in {sum(counts):,} directories, {clock} time"
            seconds = {label: [row[position] for row in rows] for label, rows in samples.items()}
            report(title, seconds, dict.fromkeys(later, 2))
        peak = max(row[3] for label in later for row in samples[label]) * 1024 / 1e6
        sizes = [row[2] for row in samples["a later snapshot"]]
        print(f"  the first took {first[0]:.1f} s, {first[1]:.1f} s of them on the processor")
        print(f"  and {first[3] * 1024 / 1e6:.0f} MB of memory")
        print(f"  a later one took {peak:.0f} MB{verdict(peak, MAX_MEGABYTES)}")
        print(f"  and a run added {sizes[-1] - sizes[-2]:,.0f} bytes to the store")
        shutil.rmtree(account.workspace)
        account.workspace.mkdir()


BENCHMARKS = (snapshot,)
