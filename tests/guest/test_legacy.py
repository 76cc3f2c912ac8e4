"""Hybrid and v1-only hosts, where cgroup-utils is the witness. For the throwaway guest only."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest

from support.account import processes_with, refusal, succeeded, wait_until
from support.hostile import is_writing, start_stubborn

HOST = os.environ.get("AGENT_RUN_TEST_HOST")
pytestmark = pytest.mark.skipif(not HOST, reason="needs the guest")


def witnessed(controller, pid):
    """What cgroup-utils reads in the cgroup that the kernel says holds the process."""
    from cgutils.cgroup import get_cgroup

    rows = [line.split(":") for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines()]
    (path,) = [path for _, names, path in rows if controller in names.split(",")]
    seen = get_cgroup(f"/sys/fs/cgroup/{controller}{path}")
    assert "/agent-run-" in path and pid in seen.pids
    return seen.get_configs() | seen.get_stats()


def command_of(run):
    return int(Path(run["cgroup"], "work/main/cgroup.procs").read_text().split()[0])


def leftovers():
    return subprocess.check_output(["find", "/sys/fs/cgroup/", "-name", "agent-run-*"]).split()


def logged_in(account, *command):
    variables = [f"{name}={value}" for name, value in account.environment.items()]
    line = shlex.join(["env", "-C", str(account.workspace), *variables, *command])
    start = ["systemd-run", "--quiet", "--pipe", "runuser", "-l", "tester", "-c", line]
    return subprocess.run(start, capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=120)


# Defined rather than skipped, so that --no-skips passes on every host.
if HOST in ("hybrid", "v1"):

    def test_cgroup_utils_reads_our_limits_and_they_outlast_a_reload(me):
        wrapper, run = me.start_sleeper("--memory=64M", "--pids=20", "--cpus=0.5")
        subprocess.run(["systemctl", "daemon-reload"], check=True)
        memory, pids, cpu = (witnessed(name, command_of(run)) for name in ("memory", "pids", "cpu"))
        assert memory["limit_in_bytes"] == memory["memsw.limit_in_bytes"] == 64 << 20
        assert (int(pids["max"]), pids["current"]) == (20, 1)
        assert (cpu["cfs_quota_us"], cpu["cfs_period_us"]) == (50_000, 100_000)
        succeeded(me.ctl("kill", "--all"))
        assert wrapper.wait(60) == 123 and not leftovers()

    def test_an_ordinary_user_is_refused_a_v1_limit(account_of):
        line = refusal(logged_in(account_of(1000), "agent-run", "--memory=64M", "true"))
        assert line.endswith("Run as root, or boot with systemd.unified_cgroup_hierarchy=1")

    def test_an_ordinary_user_gets_a_cgroup_only_where_v2_is_mounted(account_of):
        tester = account_of(1000)
        succeeded(logged_in(tester, "agent-run", "true"))
        cgroup = tester.events("--type", "launched")[0]["cgroup"]
        assert cgroup is None if HOST == "v1" else "/user@1000.service/app.slice/agent-run-spawner-" in cgroup
        wait_until(lambda: not leftovers())


if HOST == "v1":

    def test_the_freezer_pauses_and_a_kill_reaches_the_frozen(me):
        wrapper, run = start_stubborn(me)
        succeeded(me.ctl("pause", "--all"))
        assert witnessed("freezer", command_of(run))["state"] == "FROZEN" and not is_writing(me)
        succeeded(me.ctl("unpause", "--all"))
        wait_until(lambda: is_writing(me))
        succeeded(me.ctl("pause", "--all"))
        written = (me.workspace / "beats").stat().st_size
        succeeded(me.ctl("off"))
        assert processes_with(me.marker) == [] and (me.workspace / "beats").stat().st_size == written
        assert wrapper.wait(60) == 123 and not leftovers()

    @pytest.mark.parametrize("isolation", ["namespaces", "landlock"])
    def test_a_paused_run_dies_with_its_supervisor(me, isolation):
        wrapper, run = start_stubborn(me, "--isolation", isolation)
        succeeded(me.ctl("pause", "--all"))
        written = (me.workspace / "beats").stat().st_size
        wrapper.kill()
        wait_until(lambda: not Path(run["cgroup"], "work/main/cgroup.procs").read_text(), 20)
        assert (me.workspace / "beats").stat().st_size == written
        assert me.ps("-a")[0]["outcome"] == "lost" and not leftovers()

    def test_a_commands_timeout_finds_its_daemon_and_spares_the_sandbox(me):
        me.check("""
            with agent_run.Sandbox(profile="coding") as box:
                assert box.exec(["sh", "-c", f"setsid {SLEEPER} & {SLEEPER}"], timeout=3).code == "timeout"
                assert alive() == 0 and box.exec(["true"]).exit_code == 0
        """)
        assert not leftovers()
