"""--log keeps a copy of a foreground run's output, and changes nothing that its caller sees."""

import os

import pytest

from support.account import refusal, succeeded

BOTH = "for i in 1 2 3; do echo out$i; echo err$i >&2; done; exit 3"


def test_the_caller_gets_each_stream_and_the_log_gets_both(account, backend):
    done = account.run(*backend, "--log", "--name", "job", "sh", "-c", BOTH)
    errors = [line for line in done.stderr.splitlines() if not line.startswith("agent-run: ")]
    assert (done.returncode, done.stdout.split(), errors) == (
        3,
        ["out1", "out2", "out3"],
        ["err1", "err2", "err3"],
    )
    assert sorted(succeeded(account.ctl("logs", "job")).split()) == sorted(done.stdout.split() + errors)
    account.run("--name", "plain", "true")
    assert "--log" in refusal(account.ctl("logs", "plain"))


def test_one_stream_for_both_keeps_their_order_and_a_closed_one_ends_the_command(me):
    merged = me.call("sh", "-c", f"agent-run --log --name job sh -c '{BOTH}' 2>&1").stdout
    assert (
        merged.split()[:4] == ["out1", "err1", "out2", "err2"] and succeeded(me.ctl("logs", "job")) == merged
    )
    assert me.shell("agent-run --log --name yes --timeout 60 yes | head -1") == "y\n"
    assert me.show("yes")["exit_status"] == 141


@pytest.mark.thorough
def test_a_caller_that_does_not_read_holds_up_no_timeout(me):
    wrapper = me.spawn("agent-run", "--log", "--name", "job", "--timeout", "1", "yes")
    wrapper.stdout.readline()
    assert me.ctl("wait", "job").returncode == 124
    wrapper.communicate()
    assert wrapper.returncode == 124


def test_the_python_api_takes_it(me):
    me.check("""
        for _ in range(2):
            result = agent_run.run(["echo", "hello"], log=True)
            assert ctl("logs", result.run_id) == b"hello\\n" and result.stdout.strip() in ("hello", b"hello")
        with pytest.raises(agent_run.PolicyError, match="Leave out log"):
            agent_run.Sandbox(log=True).exec("true")
    """)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="it needs /dev/full")
def test_output_that_cannot_be_written_is_not_lost_in_silence(me):
    assert "cut short" in me.call("sh", "-c", "agent-run --log echo hello >/dev/full").stderr
