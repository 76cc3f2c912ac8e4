"""However a run ends, its changes are told from those that a person makes afterwards."""

import json
import os
import signal
import subprocess
import time

import pytest

from support.account import CODING, refusal, succeeded, wait_until
from support.tree_contents import contents

SNAPSHOT = ("--snapshot", "--name", "job")
WORK = "echo run | tee shared changed added > /dev/null; rm deleted; echo up; exec sleep 100"


def start(me, *options, script=WORK):
    for name in ("shared", "changed", "deleted"):
        me.write(name, "old\n")
    return me.start(*CODING, *SNAPSHOT, *options, "--", "sh", "-c", script)


def texts(me):
    return {path.name: path.read_text().strip() for path in me.workspace.iterdir() if path.is_file()}


def standby_of(supervisor):
    found = subprocess.check_output(["pgrep", "-P", str(supervisor), "-f", "_control.standby"])
    return int(found)


def wait_until_seen_alive(me):
    """The slot for that is the first of the file."""
    marks, now = me.state_file("ends/*/life"), time.time()
    wait_until(lambda: float(marks.read_bytes().split()[1]) > now)


@pytest.mark.parametrize("ending", ["kill", "stop", "off", "sigint", "supervisor-killed", "supervisor-stuck"])
def test_an_edit_right_after_the_end_is_a_persons(me, ending):
    wrapper, run = start(me)
    if ending == "sigint":
        wrapper.send_signal(signal.SIGINT)
        wrapper.wait()
    elif ending == "supervisor-killed":
        wrapper.kill()
        wait_until(lambda: not any(me.state.glob("v1/*/live/*.run")))
    else:
        if ending == "supervisor-stuck":
            wrapper.send_signal(signal.SIGSTOP)
        succeeded(me.ctl("off") if ending == "off" else me.ctl("stop" if ending == "stop" else "kill", "job"))
    (me.workspace / "shared").write_text("mine\n")
    done = me.ctl("undo", run["id"])
    assert done.returncode == 1 and "refused shared:" in done.stderr
    assert texts(me) == {"shared": "mine", "changed": "old", "deleted": "old"}


def test_when_everything_dies_at_once_only_what_was_seen_is_undone(me):
    late = "; read word; echo run > late; echo done; exec sleep 100"
    for name in ("shared", "changed"):
        me.write(name, "old\n")
    script = "echo run | tee shared changed" + late
    wrapper, _ = me.start(*CODING, *SNAPSHOT, "--", "sh", "-c", script, stdin=subprocess.PIPE)
    wait_until_seen_alive(me)
    os.kill(standby_of(wrapper.pid), signal.SIGKILL)
    time.sleep(0.02)
    print(file=wrapper.stdin, flush=True)
    assert wrapper.stdout.readline() == "done\n"
    wrapper.kill()
    wrapper.wait()
    (me.workspace / "shared").write_text("mine\n")
    doubted = {one["path"] for one in me.ctl_json("diff", "job")["changes"] if one["uncertain"]}
    assert doubted == {"shared", "late"}
    assert me.ctl("undo", "job").returncode == 1
    assert texts(me) == {"shared": "mine", "changed": "old", "late": "run"}
    succeeded(me.ctl("undo", "job", "late", "--force"))
    assert texts(me) == {"shared": "mine", "changed": "old"}


def kill_with_nobody_to_record(me, wrapper):
    for pid in (standby := standby_of(wrapper.pid), wrapper.pid):
        os.kill(pid, signal.SIGSTOP)
    try:
        succeeded(me.ctl("kill", "job"))
    finally:
        os.kill(standby, signal.SIGKILL)


def test_a_file_made_before_the_end_is_recorded_is_not_the_runs(me):
    kill_with_nobody_to_record(me, start(me)[0])
    for name in ("added", "new"):
        (me.workspace / name).write_text("mine\n")
    done = me.ctl("undo", "job", "--json")
    assert [one["path"] for one in json.loads(done.stdout)["refused"]] == ["added"]
    succeeded(me.ctl("undo", "job", "--force"))
    assert texts(me) == {"shared": "old", "changed": "old", "deleted": "old", "new": "mine"}


@pytest.mark.parametrize("command", ["git status", "git rm -q --cached changed"])
def test_only_staging_before_the_end_is_recorded_counts_as_using_the_repository(me, needs, command):
    needs("git")
    me.shell("git init -q; git config user.name A; git config user.email a@example.com")
    me.shell("git commit -q --allow-empty -m first")
    wrapper, _ = start(me, script="git add .; git commit -qm run; echo up; exec sleep 100")
    kill_with_nobody_to_record(me, wrapper)
    index = (me.workspace / ".git/index").stat()
    me.shell(f"touch -d yesterday shared; {command}")
    assert (me.workspace / ".git/index").stat().st_ctime_ns > index.st_ctime_ns
    is_staged = command != "git status"
    assert me.ctl("undo", "job").returncode == is_staged
    assert me.shell("git log --format=%s").split() == ["run"] * is_staged + ["first"]


def test_git_settings_that_are_merged_after_a_kill_count_as_the_runs(me, needs):
    needs("git")
    me.shell("git init -q")
    script = "git config branch.main.merge refs/heads/main; echo up; exec sleep 100"
    config = (me.workspace / ".git/config").read_text()
    wrapper, _ = start(me, script=script)
    wrapper.send_signal(signal.SIGSTOP)
    succeeded(me.ctl("kill", "job"))
    assert (me.workspace / ".git/config").read_text() != config
    succeeded(me.ctl("undo", "job"))
    assert (me.workspace / ".git/config").read_text() == config


def test_a_live_run_has_a_diff_but_no_undo_and_another_writer_blocks_an_undo(me):
    start(me)
    assert me.ctl_json("diff", "job")["live"] and "-old\n+run\n" in succeeded(me.ctl("diff", "job"))
    assert "is live" in refusal(me.ctl("undo", "job", "--force"))
    succeeded(me.ctl("kill", "job"))
    me.start_sleeper()
    _, writer = me.start_sleeper(*CODING)
    assert writer["id"] in refusal(me.ctl("undo", "job")) and texts(me)["changed"] == "run"
    succeeded(me.ctl("kill", writer["id"]))
    succeeded(me.ctl("undo", "job"))
    assert set(texts(me).values()) == {"old"}


def test_one_snapshot_covers_restarts_and_sub_agents(me):
    me.write("file", "old\n")
    script = """
        echo "attempt $AGENT_RUN_ATTEMPT" >> file; test "$AGENT_RUN_ATTEMPT" = 2
        agent-run --grant workspace_rw,subprocess -- touch by-child
    """
    succeeded(
        me.run_shell(script, *SNAPSHOT, "--grant", "delegate", "--restart", "on-crash", "--backoff", "0")
    )
    (child,) = [run for run in me.ps("-a") if run["parent"]]
    assert f"agent-ctl diff {child['parent']}" in refusal(me.ctl("diff", child["id"]))
    assert texts(me) == {"file": "old\nattempt 1\nattempt 2", "by-child": ""}
    succeeded(me.ctl("undo", "job"))
    assert texts(me) == {"file": "old"}


def test_what_a_person_does_before_a_resume_is_kept(me, needs):
    needs("git")
    me.shell("git init -q; git config user.name A; git config user.email a@example.com")
    for name in ("twice", "shared", "theirs"):
        me.write(name, "old\n")
    script = "echo run | tee -a twice shared; test -e first && exit; touch first .envrc"
    script += "; git add .; git commit -qm run"
    run = me.detach(*CODING, *SNAPSHOT, "--", "sh", "-c", script)
    succeeded(me.ctl("wait", run))
    me.shell("echo mine | tee shared theirs; git commit -qam mine")
    repository = contents(me.workspace / ".git")
    succeeded(me.ctl("resume", run))
    succeeded(me.ctl("wait", run))
    made = {"first": "", ".envrc": ""}
    assert texts(me) == {"twice": "old\nrun\nrun", "shared": "mine\nrun", "theirs": "mine", **made}
    for _ in range(2):
        done = me.ctl("undo", run)
        assert done.returncode == 0 and "shared" in done.stderr
        assert texts(me) == {"twice": "old", "shared": "mine", "theirs": "mine"}
    assert contents(me.workspace / ".git") == repository


def test_a_resume_past_the_limit_says_so(me):
    auto = me.write(me.outside / "auto.toml", 'snapshot = "auto"')
    job = (*CODING, "--snapshot-max", "100K", "--", "sh", "-c", "head -c 200000 /dev/urandom > big")
    succeeded(me.run("--snapshot", "--name", "strict", *job))
    assert "To resume, move" in refusal(me.ctl("resume", "strict"))
    (me.workspace / "big").unlink()
    succeeded(me.run("--profile", auto, "--name", "job", *job))
    succeeded(me.ctl("resume", "job"))
    succeeded(me.ctl("wait", "job"))
    assert "left out, since its snapshot was past the limit" in me.ctl("diff", "job").stderr


def test_the_end_of_a_large_tree_is_recorded_in_the_background(me):
    me.shell("mkdir many; cd many; seq 5100 | xargs touch; echo old | tee ../shared ../changed")
    succeeded(me.run_shell("echo run | tee shared changed", *SNAPSHOT))
    (me.workspace / "shared").write_text("mine\n")
    assert me.ctl("undo", "job").returncode == 1
    assert texts(me) == {"shared": "mine", "changed": "old"}


# The launcher, with a snapshot that goes on until it is not wanted.
ENDLESS_SNAPSHOT = """
import signal, time
from agent_run._cli.run.main import main
from agent_run._state.snapshots.snapshots import Snapshots

def take(*arguments, is_unwanted, real=Snapshots.take):
    print("taking", flush=True)
    deadline = time.monotonic() + 30
    while not is_unwanted() and time.monotonic() < deadline:
        time.sleep(0.01)
    print("unwanted:", is_unwanted(), flush=True)
    return real(*arguments, is_unwanted=is_unwanted)

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it as ignored
Snapshots.take = take
main()
"""


@pytest.mark.parametrize("how", ["kill", "off", "SIGINT", "SIGINT --detach", "SIGKILL --detach"])
def test_a_stop_cuts_the_first_snapshot_short(me, how):
    stop, *detach = how.split()
    wrapper = me.spawn("python", "-c", ENDLESS_SNAPSHOT, *CODING, *SNAPSHOT, *detach, "--", "touch", "ran")
    assert wrapper.stdout.readline() == "taking\n"
    if stop.startswith("SIG"):
        wrapper.send_signal(signal.Signals[stop])
    else:
        succeeded(me.ctl("off") if stop == "off" else me.ctl("kill", "job"))
    assert wrapper.stdout.read() == "unwanted: True\n"
    assert wrapper.wait() == {"SIGINT": 130, "SIGKILL": -9}.get(stop, 123) and texts(me) == {}
    if stop == "kill":
        assert "before its command started" in refusal(me.ctl("diff", "job"))


def test_a_dropped_snapshot_is_said_to_be_that(me):
    for name in ("job", "newer"):
        me.write("file", name)
        succeeded(me.run_shell("rm file", "--snapshot", "--name", name))
    me.check("""
        from agent_run._state.store import Store
        Store().snapshots.trim(list, cap=1)
    """)
    assert "was dropped" in refusal(me.ctl("undo", "job"))
    succeeded(me.ctl("undo", "newer"))
    assert texts(me) == {"file": "newer"}
