"""However a run ends, it is gone. Calls are few, as under emulation each costs seconds."""

import subprocess

import pytest

from support.account import CODING, ENDINGS, processes_with, succeeded, wait_until
from support.hostile import STUBBORN, is_writing

_LEAVES_A_DAEMON = """
import os, sys, time
read, write = os.pipe()
if os.fork() == 0:
    os.setsid()
    if os.fork() == 0:
        os.closerange(0, 3)
        os.write(write, b".")
        time.sleep(60)
    os._exit(0)
os.read(read, 1)
print("up", flush=True)
sys.stdin.read()
"""


def spawn_stubborn(account, variant, *options):
    restart = ("--restart", "on-crash", "--backoff", "0")
    command = ("python", "-IS", "-c", STUBBORN, account.marker)
    return account.spawn("agent-run", *variant.options, *CODING, *restart, *options, "--", *command)


def start_stubborn(account, variant):
    wrapper = spawn_stubborn(account, variant)
    assert wrapper.stdout.readline() == "up\n", wrapper.stderr.read()
    assert len(processes_with(account.marker)) > 1
    return wrapper


def assert_gone(account):
    assert processes_with(account.marker) == []
    assert not is_writing(account)  # a process that keeps forking can slip through a listing


def story(account):
    return [type for type in account.types() if type == "launched" or type in ENDINGS]


@pytest.mark.parametrize("command", [("kill",), ("stop", "--grace", "0.3")], ids=["kill", "stop"])
def test_a_stubborn_tree_leaves_no_survivor_and_does_not_restart(account, variant, command):
    wrapper = start_stubborn(account, variant)
    succeeded(account.ctl(*command, "--all"))
    assert_gone(account)
    assert wrapper.wait(60) == 123 and wrapper.stdout.read() == ""


def test_off_leaves_no_survivor_and_lets_nothing_start(account, variant):
    wrapper = start_stubborn(account, variant)
    succeeded(account.ctl("off"))
    assert_gone(account)
    assert wrapper.wait(60) == 123
    done = account.run(*variant.options, "echo", "ran")
    assert (done.returncode, done.stdout) == (123, "") and "switch is off" in done.stderr


def test_a_timeout_leaves_no_survivor(account, variant):
    # One that comes before the tree is up proves nothing, so a slow machine is given longer.
    for timeout in ("1", "5", "25"):
        wrapper = spawn_stubborn(account, variant, "--timeout", timeout, "--grace", "0.2")
        assert wrapper.wait(120) == 124, wrapper.stderr.read()
        if (account.workspace / "beats").exists():
            assert_gone(account)
        if wrapper.stdout.read() == "up\n":
            return
    pytest.fail("the tree never came up")


def test_nothing_is_written_while_paused_and_a_run_dies_with_its_supervisor(account, variant):
    wrapper = start_stubborn(account, variant)
    succeeded(account.ctl("pause", "--all"))
    assert not is_writing(account)
    succeeded(account.ctl("unpause", "--all"))
    wait_until(lambda: is_writing(account, 0.05))
    kill_the_supervisor(account, wrapper)


def test_a_paused_run_dies_with_its_supervisor(account, variant):
    wrapper = start_stubborn(account, variant)
    succeeded(account.ctl("pause", "--all"))
    kill_the_supervisor(account, wrapper)


def kill_the_supervisor(account, wrapper):
    wrapper.kill()
    # With no help from agent-ctl, and sooner than the tree would end by itself.
    wait_until(lambda: not processes_with(account.marker), 15)
    assert_gone(account)
    assert [run["outcome"] for run in account.ps("-a")] == ["lost"]


def test_what_a_command_leaves_behind_is_killed(account, variant):
    command = ("python", "-IS", "-c", _LEAVES_A_DAEMON, account.marker)
    wrapper = account.spawn("agent-run", *variant.options, *CODING, "--", *command, stdin=subprocess.PIPE)
    assert wrapper.stdout.readline() == "up\n", wrapper.stderr.read()
    assert len(processes_with(account.marker)) > 1
    wrapper.communicate(timeout=50)
    assert wrapper.returncode == 0 and processes_with(account.marker) == []


def test_a_crash_restarts_and_a_stop_does_not(account, variant):
    script = '[ "$AGENT_RUN_ATTEMPT" = 1 ] && exit 3; echo "$AGENT_RUN_ATTEMPT"; exec sleep 100'
    restart = ("--restart", "on-crash", "--backoff", "0")
    wrapper = account.spawn("agent-run", *variant.options, *restart, "--", "sh", "-c", script)
    assert wrapper.stdout.readline() == "2\n", wrapper.stderr.read()
    succeeded(account.ctl("stop", "--all"))
    assert wrapper.wait(60) == 123
    assert story(account) == ["launched", "crashed", "launched", "user-killed"]
