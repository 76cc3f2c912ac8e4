"""For the throwaway guest only: scripts/test-guest. These tests run the kernel out of memory on purpose."""

import json
import os
from pathlib import Path

import pytest

from support.account import refusal, succeeded

HOST = os.environ.get("AGENT_RUN_TEST_HOST")
pytestmark = pytest.mark.skipif(not HOST, reason="needs the guest")

ALLOCATE = "data = b'x' * (120 << 20); print('survived')"

# Defined rather than skipped, so that --no-skips passes on every host.
if HOST in ("docker-like", "docker", "docker-unconfined", "podman"):

    @pytest.mark.parametrize("option", ["--memory=60M", "--pids=9", "--cpus=1"])
    def test_a_limit_is_refused_with_dockers_flags(me, option):
        line = refusal(me.run(option, "true"))
        assert "is mounted read-only" in line and "docker run --memory" in line and "systemd" not in line

    def test_without_a_limit_the_run_goes_ahead_and_records_the_lack(me):
        succeeded(me.run("true"))
        (launched,) = me.events("--type", "launched")
        assert launched["cgroup"] is None and "cgroup" in launched["missing"]

    def test_a_python_caller_is_refused_too(me):
        me.check("""
            with pytest.raises(agent_run.Unenforceable, match="docker run --memory"):
                agent_run.Sandbox(memory="60M")
        """)

else:

    def test_a_memory_kill_is_named_and_swap_is_no_way_out(me):
        assert len(Path("/proc/swaps").read_text().splitlines()) > 1
        assert succeeded(me.run_python(ALLOCATE, "--memory", "300M")) == "survived\n"
        done = me.run_python(ALLOCATE, "--memory", "60 MiB", "--restart=on-crash", "--max-restarts=1")
        assert (done.returncode, done.stdout) == (137, "") and "out of memory" in done.stderr
        events = me.events()
        assert [event["code"] for event in events if event["type"] == "crashed"] == ["oom", "oom"]
        roomy, tight = (event["usage"]["peak_memory_bytes"] for event in events if event["type"] == "ended")
        assert roomy > 120 << 20 and 50 << 20 < tight < 62 << 20

    def test_sigkill_alone_is_not_taken_for_a_memory_kill(me):
        assert me.run("--memory", "60M", "sh", "-c", "kill -KILL $$").returncode == 137
        assert [event["code"] for event in me.events("--type", "crashed")] == ["signal"]

    def test_pids(me):
        done = me.run_shell("for i in 1 2 3 4 5 6; do sleep 20 & echo $i; done", "--pids", "4")
        assert done.stdout.split() == ["1", "2", "3"] and "fork" in done.stderr

    def test_cpus(me):
        succeeded(me.run_python("import time\nwhile time.process_time() < 0.5: pass", "--cpus", "0.2"))
        usage = me.events("--type", "ended")[-1]["usage"]
        assert usage["cpu_seconds"] >= 0.5 and usage["cpu_seconds"] / usage["wall_seconds"] < 0.3

    def test_a_memory_kill_in_a_sandbox_ends_only_that_command(me):
        codes = me.check(f"""
            with agent_run.Sandbox(profile="readonly", memory="60M") as box:
                print(json.dumps([box.exec(["python", "-c", {ALLOCATE!r}]).code, box.exec(["false"]).code]))
        """)
        assert json.loads(codes) == ["oom", "exit"] and me.ps("-a")[0]["outcome"] == "exited"


if HOST in ("v2", "hybrid"):

    def test_the_private_temp_directory_counts_as_memory(me):
        done = me.run("--memory", "30M", "dd", "if=/dev/zero", "of=/tmp/big", "bs=1M", "count=90")
        assert done.returncode == 137 and "out of memory" in done.stderr
