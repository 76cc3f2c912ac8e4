import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.account import CODING, refusal, succeeded, wait_until

QUICKLY = ("--restart", "on-crash", "--backoff", "10ms")


def test_a_crash_restarts_until_it_succeeds(account):
    done = account.run(
        *QUICKLY, "sh", "-c", "echo $AGENT_RUN_ID $AGENT_RUN_ATTEMPT; [ $AGENT_RUN_ATTEMPT = 3 ]"
    )
    (run,) = account.ps("-a")
    assert succeeded(done).splitlines() == [f"{run['id']} {attempt}" for attempt in (1, 2, 3)]
    assert account.types() == ["launched", "crashed", "restart-scheduled"] * 2 + [
        "launched",
        "exited",
        "ended",
    ]
    assert (run["attempt"], run["outcome"], run["exit_code"]) == (3, "exited", 0)


def test_it_gives_up_at_the_ceiling(account):
    done = account.run(*QUICKLY, "--max-restarts", "2", "sh", "-c", "kill -SEGV $$")
    assert done.returncode == 139 and "gave up after 2 restarts" in done.stderr
    assert account.types()[-3:] == ["crashed", "gave-up", "ended"]
    first, second = (event["delay"] for event in account.events("--type", "restart-scheduled"))
    assert first < second


@pytest.mark.parametrize("status", [123, 130, 137, 143])
def test_a_status_that_looks_like_a_stop_is_still_a_crash(me, status):
    assert me.run("sh", "-c", f"exit {status}").returncode == status
    assert me.types() == ["launched", "crashed", "ended"]


def test_the_timeout_spans_restarts(account):
    done = account.run("--restart", "on-crash", "--backoff", "100", "--timeout", "1", "false")
    assert done.returncode == 124 and account.ps("-a")[0]["outcome"] == "limit-exceeded"


def test_a_stop_between_attempts(account):
    run = account.detach("--restart", "on-crash", "--backoff", "100", "false")
    wait_until(lambda: account.show(run)["state"] == "backoff")
    succeeded(account.ctl("stop", run))
    assert account.types() == ["launched", "crashed", "restart-scheduled", "stop-requested", "ended"]
    assert account.show(run)["outcome"] == "user-killed"


def test_the_policy_is_frozen_at_launch(account):
    profile = account.write("agent.toml", 'restart = "on-crash"\nbackoff = 0\nmax_restarts = 1')
    wrapper, _ = account.start("--profile", profile, "sh", "-c", "echo up; read x; : >made; exit 1", stdin=-1)
    profile.write_text('extends = "coding"')
    wrapper.communicate("\n\n")
    assert account.ps("-a")[0]["attempt"] == 2 and not (account.workspace / "made").exists()


def test_a_command_that_cannot_be_executed_is_not_retried(account):
    account.write("notes", "text")
    for detach in ((), ("--detach",)):
        assert "not found" in refusal(account.run(*QUICKLY, *detach, "no-such-program"), 127)
        assert "cannot be executed" in refusal(account.run(*QUICKLY, *detach, "./notes"), 126)
    assert {(run["attempt"], run["exit_code"]) for run in account.ps("-a")} == {(1, None)}


@pytest.mark.thorough
def test_a_supervisor_leaks_no_descriptor_across_attempts(account):
    script = "case $AGENT_RUN_ATTEMPT in 2 | 60) echo up; read x;; esac; exit 1"
    options = ("--restart", "on-crash", "--backoff", "0", "--max-restarts", "59")
    wrapper, _ = account.start(*options, "sh", "-c", script, stdin=-1)
    early = len(os.listdir(f"/proc/{wrapper.pid}/fd"))
    print(file=wrapper.stdin, flush=True)
    assert wrapper.stdout.readline()
    wait_until(lambda: len(os.listdir(f"/proc/{wrapper.pid}/fd")) == early, 5)


@pytest.mark.thorough
def test_nothing_leaks_after_500_runs(me):
    def mounts():
        return Path("/proc/self/mountinfo").read_text()

    def launch(number):
        script = ("true", "false", "setsid sleep 60 &", "kill -KILL $$")[number % 4]
        return me.run(*CODING, "sh", "-c", script, env={"TMPDIR": str(me.outside)}).returncode

    before = mounts()
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(launch, range(500))) == [0, 1, 0, 137] * 125
    ids = {run["id"] for run in me.ps("-a")}
    cgroups = [
        name for _, names, _ in os.walk("/sys/fs/cgroup") for name in names if name.startswith("agent-run-")
    ]
    assert len(ids) == 500 and not ids & {name.split("-")[2] for name in cgroups}
    assert mounts() == before
    assert os.listdir(me.outside) == os.listdir(me.workspace) == []
    files = {path.name for path in me.state.rglob("*") if not path.is_dir() and path.parent.name != "cache"}
    assert files <= {"switch", "history.db", "history.db-wal", "history.db-shm"}
