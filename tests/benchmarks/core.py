"""Working inside a run, killing, and memory."""

import os
import select
import time
from pathlib import Path

from agent_run._control import lookup
from agent_run._state.actions import stopping
from agent_run._state.store import Store
from benchmarks.measure import interleave, report, timed, verdict
from support.account import CODING, succeeded, wait_until

LANDLOCK = ("--isolation", "landlock")
TREE = "for i in $(seq 99); do sleep 60 & done; echo up; wait"
WORK = {
    "computing": "sum(i * i for i in range(2_000_000))",
    "compiling the standard library's email package": (
        "[compile(path.read_bytes(), '', 'exec') for path in Path(os.__file__).parent.glob('email/**/*.py')]"
    ),
    "git status and diff, 10 times": (
        "[subprocess.run(['git', word, '--short' + 'stat' * (word == 'diff')], stdout=-3, check=True)"
        " for word in ('status', 'diff') * 10]"
    ),
    "opening and reading 20,000 small files": "[open(f'src/{i % 500}', 'rb').read() for i in range(20_000)]",
    "setting the times of 500 files": "[os.utime(f'src/{i}') for i in range(500)]",
}


def work(account):
    account.shell("git init -q; mkdir src; for i in $(seq 0 499); do echo $i >src/$i; done; git add -A")
    account.shell("git -c user.name=b -c user.email=b@example.com commit -qm files")
    for title, statement in WORK.items():
        code = "import os, subprocess, time; from pathlib import Path; start = time.perf_counter()"
        words = ("python", "-c", f"{code}; {statement}; print(time.perf_counter() - start)")
        measurements = {
            "outside": lambda words=words: float(succeeded(account.call(*words))),
            "inside": lambda words=words: float(succeeded(account.run(*CODING, *words))),
            "with landlock": lambda words=words: float(succeeded(account.run(*CODING, *LANDLOCK, *words))),
        }
        report(f"Work: {title}", interleave(measurements, 100), {"inside": 1.05})


def guest(account):
    code = "import timeit; from agent_run import guest; print(timeit.timeit({}, number={}) / {})"
    print("\nInside a run")
    for call, count in (("guest.should_stop", 100_000), ("lambda: guest.checkpoint(1)", 300)):
        seconds = float(succeeded(account.run_python(code.format(call, count, count))))
        print(f"  {call:30} {seconds * 1e6:8.1f} microseconds")


def cgroup_parent(account):
    wrapper, run = account.start_sleeper()
    succeeded(account.ctl("kill", "--all"))
    wrapper.wait()
    if not run["cgroup"]:
        print("\nKilling: not measured, as this account can have no cgroup")
    return run["cgroup"] and Path(run["cgroup"]).parent


def time_raw_kill(cgroups):
    start = time.perf_counter()
    for cgroup in cgroups:
        (cgroup / "cgroup.kill").write_text("1")
    for cgroup in cgroups:
        while "populated 1" in (cgroup / "cgroup.events").read_text():
            select.select([], [], [], 0.0002)
    return time.perf_counter() - start


def kill(account):
    if (parent := cgroup_parent(account)) is None:
        return
    store, cause = Store(), stopping.user_cause("emergency", "benchmark", None)

    def raw():
        (cgroup := parent / f"benchmark-{os.getpid()}").mkdir()
        try:
            tree = account.spawn("sh", "-c", f"echo 0 >{cgroup}/cgroup.procs; {TREE}")
            tree.stdout.readline()
            time.sleep(0.2)
        finally:
            seconds = time_raw_kill([cgroup])
            cgroup.rmdir()
        tree.communicate()
        return seconds

    def find_and_kill(run):
        stopping.kill_runs(
            store, lookup.select(lookup.Selection([run]), store).live, cause, stopping.KillReport()
        )

    def ours():
        wrapper, run = account.start(*CODING, "sh", "-c", TREE)
        time.sleep(0.1)
        seconds = timed(lambda: find_and_kill(run["id"]))()
        assert wrapper.wait() == 123
        return seconds

    samples = interleave({"a write to cgroup.kill": raw, "the kill call, verified": ours}, 20)
    report("Kill: 100 processes, until the cgroup is empty", samples, {"the kill call, verified": 2})


def memory(account):
    wrapper, _ = account.start_sleeper("--restart", "on-crash")
    pids = [wrapper.pid, *Path(f"/proc/{wrapper.pid}/task/{wrapper.pid}/children").read_text().split()]
    rollups = [Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids]
    megabytes = sum(int(text.split("Pss:")[1].split()[0]) for text in rollups) * 1024 / 1e6
    print(f"\nMemory\n  the four processes of a run: {megabytes:.1f} MB (PSS){verdict(megabytes, 30)}")
    succeeded(account.ctl("kill", "--all"))
    wait_until(lambda: wrapper.poll() is not None)


BENCHMARKS = (guest, work, kill, memory)
