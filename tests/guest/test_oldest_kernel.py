"""Linux 5.10 has neither mount_setattr nor Landlock, so no backend works. For the guest only."""

import os

import pytest

from support.account import CODING, refusal, succeeded

HOST = os.environ.get("AGENT_RUN_TEST_HOST")
pytestmark = pytest.mark.skipif(not HOST, reason="needs the guest")

# Defined rather than skipped, so that --no-skips passes on every host.
if HOST == "oldest-kernel":

    @pytest.mark.parametrize("isolation", ["auto", "namespaces", "landlock"])
    def test_a_launch_is_refused_and_nothing_runs(me, isolation):
        line = refusal(me.run("--isolation", isolation, *CODING, "touch", "ran"))
        assert "agent-ctl doctor" in line and not (me.workspace / "ran").exists()

    def test_a_python_caller_is_refused(me):
        me.check("""
            with pytest.raises(agent_run.Unenforceable, match="agent-ctl doctor"):
                agent_run.run(["true"])
        """)

    def test_doctor_names_the_kernel_that_each_backend_needs(me):
        done = me.ctl("doctor")
        assert done.returncode == 1 and "No run can start" in done.stdout
        assert "Use Linux 5.12 or later" in done.stdout and "Use Linux 5.19 or later" in done.stdout

    def test_the_switch_still_works(me):
        succeeded(me.ctl("off"))
        assert "switch is off" in refusal(me.run("true"), 123)
