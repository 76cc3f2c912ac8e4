"""Many runs, much output, and a long history."""

import contextlib
import functools
import os
import signal
import statistics
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from msgspec.structs import replace

import agent_run
from agent_run._state.history.events import Entry, closing_key, event, new_id
from agent_run._state.store import Store
from benchmarks.core import cgroup_parent, time_raw_kill
from benchmarks.measure import interleave, report, timed
from support.account import CODING, Account, succeeded, wait_until

TEN_PROCESSES = "for i in 1 2 3 4 5 6 7 8 9; do sleep 120 & done; echo up; wait"
GIBIBYTE = ("dd", "if=/dev/zero", "bs=1M", "count=1024", "status=none")


def off(account):
    if cgroup_parent(account) is None:
        return

    def start_runs():
        succeeded(account.ctl("on"))
        wrappers = [account.spawn("agent-run", *CODING, "sh", "-c", TEN_PROCESSES) for _ in range(100)]
        assert all(wrapper.stdout.readline() for wrapper in wrappers)
        time.sleep(0.5)
        return wrappers

    def allowance():
        wrappers, status = start_runs(), timed(lambda: succeeded(account.ctl("status")))
        seconds = 2 * statistics.median(status() for _ in range(5))
        cgroups = [Path(run["cgroup"]) for run in account.ps()]
        for wrapper in wrappers:
            wrapper.send_signal(signal.SIGSTOP)  # so that only the kernel's work is timed
        time.sleep(0.2)
        seconds += time_raw_kill(cgroups)
        for wrapper in wrappers:
            wrapper.send_signal(signal.SIGCONT)
            wrapper.communicate()
        return seconds

    def ours():
        wrappers = start_runs()
        seconds = timed(lambda: succeeded(account.ctl("off")))()
        assert {wrapper.communicate() and wrapper.returncode for wrapper in wrappers} == {123}
        return seconds

    samples = interleave({"2 x status, plus raw kills of such runs": allowance, "agent-ctl off": ours}, 9)
    report("The switch: 100 runs of 10 processes", samples, {"agent-ctl off": 1})


def output(account):
    def from_first_to_last(read_chunks):
        """The launch is measured elsewhere."""
        arrivals = []
        read_chunks(lambda chunk: arrivals.append((time.perf_counter(), len(chunk))))
        assert sum(size for _, size in arrivals) == 1 << 30
        return arrivals[-1][0] - arrivals[0][0]

    def pipe_from(*words):
        def read_chunks(take):
            process = account.spawn(*words)
            while chunk := os.read(process.stdout.fileno(), 1 << 18):
                take(chunk)
            process.communicate()

        return read_chunks

    def api(take):
        agent_run.run(GIBIBYTE, workspace=account.workspace, on_output=take)

    sources = {
        "a bare pipe": pipe_from(*GIBIBYTE),
        "agent-run": pipe_from("agent-run", *GIBIBYTE),
        "agent_run.run": api,
    }
    measurements = {name: functools.partial(from_first_to_last, source) for name, source in sources.items()}
    report("1 GiB of output", interleave(measurements, 15), dict.fromkeys(list(measurements)[1:], 1.11))
    tracemalloc.start()
    api(len)
    print(f"  peak memory in the caller: {tracemalloc.get_traced_memory()[1] / 2**20:.0f} MiB")
    tracemalloc.stop()


def history(account):
    old = Account(account.uid, account.venv, account.directory / "old")
    succeeded(old.run("true"))
    with contextlib.closing(Store(str(old.state), print).history) as journal:
        (view,) = journal.for_reading().ended_runs()
        for _ in range(100):
            entries = []
            for run_id in (new_id() for _ in range(1000)):
                for key, kind in (
                    (f"{run_id}:1", "launched"),
                    (f"{run_id}:2", "exited"),
                    (closing_key(run_id), "ended"),
                ):
                    entries.append(
                        Entry(key, event(kind, run_id, None, ""), run_id, replace(view, id=run_id))
                    )
            journal.append(entries)
    for words in (("agent-run", "/bin/true"), ("agent-ctl", "ps")):
        measurements = {
            name: timed(lambda one=one, words=words: succeeded(one.call(*words)))
            for name, one in (("a new history", account), ("100,000 ended runs", old))
        }
        report(f"History: {' '.join(words)}", interleave(measurements, 40), {"100,000 ended runs": 1.1})


def sandboxes(account):
    def open_one(_):
        return agent_run.Sandbox(profile="coding", workspace=account.workspace)

    start = time.perf_counter()
    with ThreadPoolExecutor(4) as pool:
        boxes = list(pool.map(open_one, range(200)))
        seconds = time.perf_counter() - start
        answered = sum(pool.map(lambda box: box.exec(["/bin/true"]).exit_code == 0, boxes))
    print(f"\nSandboxes\n  {len(account.ps())} open at once after {seconds:.1f} s; {answered} ran a command")
    agent_run.switch.off()
    wait_until(lambda: not account.ps())


BENCHMARKS = (off, output, history, sandboxes)
