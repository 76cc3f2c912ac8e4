"""The whole macOS path, with real processes, on the stand-in."""

import fcntl
import os
import sys
from pathlib import Path

import pexpect
import pytest

from guarantees import test_lifecycle, test_work
from guarantees.variants import Variant
from macos import stand_in
from support import background
from support.account import CODING, refusal, succeeded
from support.servers import Web

VARIANT = Variant("stand-in", "auto", "seatbelt")
pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or VARIANT.landlock_abi < 6, reason="the stand-in needs Linux 6.12 with Landlock"
)


@pytest.fixture(scope="session")
def venv(venv):
    target = Path(os.environ["AGENT_RUN_TEST_BASE"], "mac")
    with open(f"{target}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return target if target.exists() else stand_in.install(venv, target)


@pytest.mark.parametrize("test", [name for name in vars(test_lifecycle) if name.startswith("test_")])
def test_the_lifecycle_guarantees(me, test):
    more = [("stop", "--grace", "0.3")] if "stubborn" in test else []
    getattr(test_lifecycle, test)(me, VARIANT, *more)


def test_a_sandbox(me):
    test_work.test_a_sandbox(me, VARIANT, outside="EACCES")


def test_background_commands(me):
    me.check("\n".join(["ISOLATION, OPTIONS = 'auto', {}", background.PRELUDE, background.REPL]))
    me.check("\n".join(["ISOLATION = 'auto'", background.PRELUDE, background.TERMINAL]))


def test_a_launch_passes_streams_and_status_and_says_what_it_lacks(me):
    done = me.run("sh", "-c", "read line; echo $line $AGENT_RUN_ATTEMPT; exit 7", input="in\n")
    assert (done.returncode, done.stdout) == (
        7,
        "in 1\n",
    ) and "seatbelt backend lacks private-tmp" in done.stderr
    (launched,) = me.events("--type", "launched")
    assert (launched["isolation"], launched["cgroup"]) == ("seatbelt", None)
    assert me.run("no-such-program").returncode == 127
    assert "macOS has none" in refusal(me.run("--memory=1G", "true"))


def test_the_grants_reach_the_profile(me):
    for statement, grant in [
        ("open('new', 'w')", "workspace_rw"),
        ("os.fork() or os._exit(0)", "subprocess"),
    ]:
        assert me.errno_of(statement) != "OK" and me.errno_of(statement, "--grant", grant) == "OK"


def test_a_detached_run_is_logged_and_found_by_a_relative_grant(me):
    me.write("data/file")
    run = me.detach("--grant", "read:data", "sh", "-c", "echo up; exec sleep 100")
    assert me.ctl_json("kill", "--grant", "read:data")["stopped"] == [run]
    assert me.show(run)["outcome"] == "user-killed"


def test_a_terminal_works_and_ctrl_c_is_a_stop(me):
    words = [*CODING, "sh", "-c", "test -t 0 && echo ready; exec sleep 100"]
    child = pexpect.spawn(
        str(me.venv / "bin/agent-run"), words, env=me.environment, cwd=me.workspace, timeout=60
    )
    with child:
        child.expect("ready")
        child.sendintr()
        child.expect(pexpect.EOF)
    assert me.ps("-a")[0]["outcome"] == "user-killed"


def test_the_python_api(me):
    me.check("""
        assert agent_run.run(["cat"], input=b"x" * 300_000).stdout == b"x" * 300_000
        run = agent_run.start(["sleep", "100"])
        assert agent_run.switch.off() == [run.run_id] and run.wait().outcome == "toggle-killed"
    """)


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("denies-nothing", "the profile does not deny reading the launcher's state"),
        ("no-marker", "the marker does not match"),
        ("everyone-matches", "which is no part of a run"),
        ("rejects-profile", "status 65: sandbox-exec: unbound variable"),
        ("no-listing", "its processes cannot be listed"),
    ],
)
def test_the_self_check_refuses_the_launch(me, fault, said):
    done = me.run("--grant", "workspace_rw", "touch", "ran", env={"MAC_FAULT": fault})
    assert done.returncode == 125 and said in done.stderr, done.stderr
    assert not (me.workspace / "ran").exists()
    succeeded(me.run("--grant", "workspace_rw", "touch", "ran"))
    assert (me.workspace / "ran").exists()


def test_a_sandbox_that_fails_the_self_check_does_not_open(me):
    me.environment["MAC_FAULT"] = "denies-nothing"
    me.check("""
        with pytest.raises(agent_run.Unenforceable, match="does not deny"):
            agent_run.Sandbox()
    """)


def test_the_proxy_and_a_sub_agent(me, serve):
    server = serve(Web, "127.0.0.2")
    grant = f"network:127.0.0.2:{server.port}"
    me.write(
        "fetch.py", f"import urllib.request as r; print(r.urlopen('http://127.0.0.2:{server.port}').read())"
    )
    script = f"python fetch.py; agent-run --grant {grant} python fetch.py"
    assert succeeded(me.run_shell(script, "--grant", f"delegate,{grant}")) == "b'hello'\n" * 2
