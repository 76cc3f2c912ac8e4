"""For the throwaway guest only: scripts/test-guest. These tests run the kernel out of memory on purpose."""

import os
from pathlib import Path

import pytest

from support.account import processes_with, refusal, succeeded, wait_until
from support.hostile import is_writing, start_stubborn

pytestmark = pytest.mark.skipif(not os.environ.get("AGENT_RUN_TEST_GUEST"), reason="needs the guest")

ALLOCATE = "data = b'x' * (120 << 20); print('survived')"
IS_PURE_V2 = os.path.exists("/sys/fs/cgroup/cgroup.controllers")


@pytest.fixture
def scoped(me):
    """Launches as the refusal of a limit advises."""
    if me.uid:
        me.environment["XDG_RUNTIME_DIR"] = f"/run/user/{me.uid}"
    me.prefix = ["systemd-run", *(["--user"] if me.uid else []), "--quiet", "--scope", "-p", "Delegate=yes"]
    return me


def test_a_memory_kill_is_named_and_swap_is_no_way_out(scoped):
    assert len(Path("/proc/swaps").read_text().splitlines()) > 1
    assert succeeded(scoped.run_python(ALLOCATE, "--memory", "300M")) == "survived\n"
    done = scoped.run_python(ALLOCATE, "--memory", "60 MiB", "--restart=on-crash", "--max-restarts=1")
    assert (done.returncode, done.stdout) == (137, "") and "out of memory" in done.stderr
    assert [event["code"] for event in scoped.events("--type", "crashed")] == ["oom", "oom"]
    roomy, tight = (event["usage"]["peak_memory_bytes"] for event in scoped.events("--type", "ended"))
    assert roomy > 120 << 20 and 50 << 20 < tight < 62 << 20


def test_the_private_temp_directory_counts_as_memory(scoped):
    done = scoped.run("--memory", "30M", "dd", "if=/dev/zero", "of=/tmp/big", "bs=1M", "count=90")
    assert done.returncode == 137 and "out of memory" in done.stderr


def test_sigkill_alone_is_not_taken_for_a_memory_kill(scoped):
    assert scoped.run("--memory", "60M", "sh", "-c", "kill -KILL $$").returncode == 137
    assert [event["code"] for event in scoped.events("--type", "crashed")] == ["signal"]


def test_pids_and_cpus(scoped):
    forks = "for i in 1 2 3 4 5 6; do sleep 20 & done"
    assert scoped.run_shell(forks, "--pids", "20").returncode == 0
    assert "fork" in scoped.run_shell(forks, "--pids", "4").stderr
    succeeded(scoped.run_python("import time\nwhile time.process_time() < 0.5: pass", "--cpus", "0.2"))
    usage = scoped.events("--type", "ended")[-1]["usage"]
    assert usage["cpu_seconds"] / usage["wall_seconds"] < 0.3


def test_a_limit_that_a_login_session_cannot_enforce_is_refused_with_the_fix(me):
    done = me.run("--memory", "60M", "true")
    if IS_PURE_V2:
        assert "Delegate=yes" in refusal(done)
    else:
        assert succeeded(done) == ""


def test_pause_and_off_from_another_cgroup(scoped):
    wrapper, run = start_stubborn(scoped, "--pids", "200")
    scoped.prefix = []
    assert run["cgroup"]
    succeeded(scoped.ctl("pause", "--all"))
    assert not is_writing(scoped, 1)
    succeeded(scoped.ctl("off"))
    assert processes_with(scoped.marker) == [] and wrapper.wait(60) == 123
    wait_until(lambda: not os.path.exists(run["cgroup"]))


def test_a_memory_kill_in_a_sandbox_ends_only_that_command(me):
    if IS_PURE_V2:  # a Python caller shares its cgroup, which then lends no controller
        me.check("with pytest.raises(agent_run.Unenforceable): agent_run.Sandbox(memory='60M')")
        return
    me.check(f"""
        with agent_run.Sandbox(profile="readonly", memory="60M") as box:
            assert box.exec(["python", "-c", {ALLOCATE!r}]).code == "oom"
            assert box.exec(["false"]).code == "exit"
    """)
    assert me.ps("-a")[0]["outcome"] == "exited"
