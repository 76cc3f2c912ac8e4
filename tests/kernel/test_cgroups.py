"""Memory limits are tested in the guest."""

import json
import os
import time
from pathlib import Path

import pytest

from support.account import refusal, succeeded, wait_until
from support.hostile import start_stubborn


def can_have(account, *options):
    return account.run("--dry-run", "--strict", *options, "true").returncode == 0


def need(account, *options):
    if not can_have(account, *options):
        pytest.skip(f"this account can have no cgroup {' '.join(options)} here")


def test_every_process_is_in_the_attempts_cgroup(me):
    need(me)
    _, run = start_stubborn(me)
    cgroup = Path(run["cgroup"])
    own = Path("/proc/self/cgroup").read_text().rpartition("0::")[2].strip()
    assert str(cgroup.parent).endswith(own.rstrip("/"))
    assert len((cgroup / "init/cgroup.procs").read_text().split()) == 1
    assert len((cgroup / "work/main/cgroup.procs").read_text().split()) > 1
    succeeded(me.ctl("pause", "--all"))
    assert "frozen 1" in (cgroup / "work/cgroup.events").read_text()
    assert "frozen 0" in (cgroup / "init/cgroup.events").read_text()


def test_each_attempt_has_a_fresh_one(me):
    need(me)
    me.run("--restart=on-crash", "--backoff=0", "--max-restarts=1", "false")
    first, second = (event["cgroup"] for event in me.events("--type", "launched"))
    assert first != second and not os.path.exists(first) and not os.path.exists(second)


def test_pids_counts_threads(me):
    need(me, "--pids", "5")
    code = """
        import threading, time
        try:
            for started in range(20):
                threading.Thread(target=time.sleep, args=[30], daemon=True).start()
        except RuntimeError:
            print(started)
        """
    assert succeeded(me.run_python(code, "--pids", "5")) == "4\n"
    assert succeeded(me.run_python(code)) == ""
    assert [event["code"] for event in me.events("--type", "denied")] == ["pids"]


def test_cpus_throttles(me):
    need(me, "--cpus", "0.1")
    succeeded(me.run_python("import time\nwhile time.process_time() < 0.3: pass", "--cpus", "0.1"))
    usage = me.events("--type", "ended")[0]["usage"]
    assert usage["cpu_seconds"] >= 0.3 and usage["cpu_seconds"] / usage["wall_seconds"] < 0.15


def test_the_last_event_has_usage_figures(account):
    succeeded(account.run_python("import time\nwhile time.process_time() < 0.2: pass"))
    usage = account.events()[-1]["usage"]
    assert usage["cpu_seconds"] >= 0.2 and usage["wall_seconds"] >= 0.15


def test_what_cannot_be_enforced_is_refused_or_recorded(account):
    plan = json.loads(succeeded(account.run("--dry-run", "--json", "true")))
    succeeded(account.run("true"))
    (launched,) = account.events("--type", "launched")
    assert launched["missing"] == plan["missing"] == ([] if launched["cgroup"] else ["cgroup"])
    for option in (["--pids", "9"], ["--cpus", "1"], ["--strict"]) if plan["missing"] else ():
        cause, _, fix = refusal(account.run(*option, "true")).partition(". ")
        assert f"{option[0]} needs" in cause and fix


def test_an_idle_run_wakes_none_of_the_launchers_processes(account):
    wrapper, _ = account.start_sleeper("--timeout", "1h", "--restart", "on-crash")
    pids = [wrapper.pid, *Path(f"/proc/{wrapper.pid}/task/{wrapper.pid}/children").read_text().split()]

    def switches():
        lines = [line for pid in pids for line in Path(f"/proc/{pid}/status").read_text().splitlines()]
        return [line for line in lines if "ctxt_switches" in line]

    def sleeps_through_two_seconds():
        before = switches()
        time.sleep(2)
        return switches() == before

    assert len(pids) == 4
    wait_until(sleeps_through_two_seconds, 10)
