import collections
import contextlib
import json
import os
import signal
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.account import ENDINGS, processes_with, refusal, succeeded, wait_until
from support.hostile import is_writing, start_stubborn

CRASH_AND_WAIT = ("--restart", "on-crash", "--backoff", "100", "false")


def test_off_blocks_launches_until_on(account):
    assert "covers the account" in succeeded(account.ctl("off", "--reason", "bad prompt shipped"))
    for detach in ((), ("--detach",)):
        line = refusal(account.run(*detach, "--grant", "workspace_rw", "touch", "ran"), 123)
        assert "bad prompt shipped" in line and "agent-ctl on" in line
    assert os.listdir(account.workspace) == []
    (flip,) = account.ctl_json("status")["switches"]
    assert (flip["state"], flip["scope"], flip["reason"]) == ("off", "global", "bad prompt shipped")
    for command in ("off", "on", "on"):
        succeeded(account.ctl(command))
    succeeded(account.run("true"))
    assert [event["state"] for event in account.events("--type", "sandbox-toggled")] == ["off", "on"]
    assert account.types().count("launch-refused") == 2


def test_a_kill_carries_its_flip_and_follows_it_in_the_log(account):
    account.start_sleeper()
    succeeded(account.ctl("off"))
    flip, killed = account.events("--type", "sandbox-toggled", "--type", "toggle-killed")
    assert (flip["type"], flip["run"], flip["toggle_id"]) == ("sandbox-toggled", None, killed["toggle_id"])


def test_scopes_are_independent(account):
    acme, other = (account.detach("--tenant", tenant, "sleep", "100") for tenant in ("acme", "other"))
    assert account.ctl_json("off", "--tenant", "acme")["stopped"] == [acme]
    succeeded(account.ctl("off", "--agent", "echo"))
    succeeded(account.ctl("off", "--drain"))
    assert "agent-ctl on --tenant acme" in succeeded(account.ctl("on"))
    assert [run["id"] for run in account.ps()] == [other]
    refusal(account.run("--tenant", "acme", "true"), 123)
    refusal(account.run("/bin/echo"), 123)
    succeeded(account.run("--tenant", "other", "true"))
    succeeded(account.ctl("on", "--tenant", "acme"))
    succeeded(account.run("--tenant", "acme", "true"))


def test_drain_lets_runs_finish_but_not_restart_and_never_weakens_off(account):
    script = "echo up; read line; exit $line"
    good, _ = account.start("sh", "-c", script, stdin=-1)
    bad, run = account.start("--restart", "on-crash", "sh", "-c", script, stdin=-1)
    succeeded(account.ctl("off", "--drain"))
    refusal(account.run("true"), 123)
    good.communicate("0\n")
    bad.communicate("1\n")
    assert (good.returncode, bad.returncode) == (0, 123)
    assert account.types("--run", run["id"]) == ["launched", "crashed", "parked", "ended"]
    succeeded(account.ctl("off"))
    assert account.ctl_json("off", "--drain")["state"] == account.ctl_json("status")["state"] == "off"


@pytest.mark.parametrize("drain", [(), ("--drain",)])
@pytest.mark.parametrize("wedged", [False, True])
def test_runs_in_backoff_are_parked(account, drain, wedged):
    run = account.detach(*CRASH_AND_WAIT)
    wait_until(lambda: account.show(run)["state"] == "backoff")
    supervisor = account.show(run)["supervisor_pid"]
    os.kill(supervisor, signal.SIGSTOP if wedged else signal.SIGCONT)
    succeeded(account.ctl("off", *drain))
    succeeded(account.ctl("on"))
    if wedged:
        os.kill(supervisor, signal.SIGCONT)
    assert account.types("--run", run) == ["launched", "crashed", "restart-scheduled", "parked", "ended"]
    assert account.show(run)["outcome"] == "toggle-killed"


@pytest.mark.thorough
@pytest.mark.alone
def test_200_launches_racing_off(account):
    def launch(number):
        time.sleep(0 if number < 100 else number / 100)
        script = f"echo >>started; exec python -IS -c 'import time; time.sleep(100)' {account.marker}"
        return account.run(
            "--grant=workspace_rw", "--restart=on-crash", f"--name=r{number}", "sh", "-c", script
        )

    started = account.write("started")
    with ThreadPoolExecutor(200) as pool:
        launches = pool.map(launch, range(200))
        wait_until(lambda: started.stat().st_size >= 5, 120)
        succeeded(account.ctl("off"))
        count = started.stat().st_size
        assert processes_with(account.marker) == []
        assert [done.stderr for done in launches if done.returncode != 123] == []
    assert started.stat().st_size == count and account.ps() == []
    names = {run["id"]: run["name"] for run in account.ps("-a")}
    endings = [event for event in account.events() if event["type"] in {*ENDINGS, "launch-refused"}]
    per_launch = collections.Counter(event.get("name") or names[event["run"]] for event in endings)
    assert per_launch == {f"r{number}": 1 for number in range(200)}
    assert {event["type"] for event in endings} == {"toggle-killed", "launch-refused"}


def test_off_with_every_supervisor_stopped_outlasts_on(account):
    wrappers = [start_stubborn(account, "--restart", "on-crash", "--backoff", "0")[0] for _ in range(2)]
    for wrapper in wrappers:
        wrapper.send_signal(signal.SIGSTOP)
    succeeded(account.ctl("off"))
    assert processes_with(account.marker) == []
    succeeded(account.ctl("on"))
    for wrapper in wrappers:
        wrapper.send_signal(signal.SIGCONT)
        assert wrapper.wait(30) == 123
    assert not is_writing(account)
    assert [kind for kind in account.types() if kind in ENDINGS] == ["toggle-killed"] * 2


def test_off_with_the_database_locked_logs_later(account):
    wrapper, run = start_stubborn(account)
    with contextlib.closing(sqlite3.connect(account.state_file("history.db"))) as holder:
        holder.execute("BEGIN IMMEDIATE")
        done = account.ctl("off")
        assert done.returncode == 0 and "locked" in done.stderr
        assert processes_with(account.marker) == [] and wrapper.wait(30) == 123
    assert account.types() == ["launched", "sandbox-toggled", "toggle-killed", "ended"]
    assert account.show(run["id"])["outcome"] == "toggle-killed"


def test_off_with_the_database_corrupt(account):
    wrapper, _ = start_stubborn(account)
    for path in account.state.glob("v1/*/history.db*"):
        with open(path, "r+b") as file:
            file.write(b"garbage!" * (path.stat().st_size // 8))
    done = account.ctl("off")
    assert done.returncode == 0 and "damaged" in done.stderr
    assert processes_with(account.marker) == [] and wrapper.wait(30) == 123
    assert account.run("true").returncode == 123
    assert account.ps() == [] and "agent-ctl gc" in refusal(account.ctl("events"))
    assert os.path.exists(account.ctl_json("gc")["damaged_history"])
    assert account.types() == ["sandbox-toggled", "toggle-killed", "ended", "launch-refused"]


@pytest.fixture
def small_disk(me):
    """The state directory is a tmpfs, in a mount namespace that the account's commands join."""
    me.state.mkdir()
    users = [] if me.uid == 0 else ["--user", "--map-root-user"]
    mount = f"mount -t tmpfs -o size=2m none {me.state}; echo up; exec sleep 200"
    holder = me.spawn("unshare", "--mount", *users, "sh", "-ec", mount)
    assert holder.stdout.readline(), holder.stderr.read()
    joined = ["--user", "--preserve-credentials"] if users else []
    me.prefix = ["nsenter", f"--target={holder.pid}", "--mount", *joined, f"--wdns={me.workspace}"]
    return me


def fill(account):
    assert "No space" in account.call("sh", "-c", f"head -c 3000000 /dev/zero >{account.state}/filler").stderr


def test_off_with_the_disk_full_says_what_it_could_not_log(small_disk):
    wrapper, _ = start_stubborn(small_disk, "--restart", "on-crash", "--backoff", "0")
    # Or the run's end would free the blocks of its record, perhaps before `off` has tried to log.
    small_disk.shell(f"ln {small_disk.state}/v1/*/live/*.run {small_disk.state}/kept")
    fill(small_disk)
    done = small_disk.ctl("off", "--reason", "no room")
    assert done.returncode == 0 and processes_with(small_disk.marker) == []
    assert "not logged" in done.stderr and '"type":"sandbox-toggled"' in done.stderr
    assert wrapper.wait(30) == 123 and '"type":"toggle-killed"' in wrapper.stderr.read()
    small_disk.shell(f"rm {small_disk.state}/filler")
    assert "no room" in refusal(small_disk.run("true"), 123)


def test_the_first_ever_off_works_on_a_full_disk(small_disk):
    fill(small_disk)
    assert "counts as off" in small_disk.ctl("off").stderr
    small_disk.shell(f"rm {small_disk.state}/filler")
    refusal(small_disk.run("true"), 123)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "options",
    [
        ("--budget=turns=5", "--name=job"),
        ("--home=kept", "--log"),
        ("--grant=network:example.invalid", "--on-stop=/bin/true"),
        ("--grant=workspace_rw", "--isolation=landlock", "--snapshot"),
    ],
    ids=["budget", "home", "proxy", "snapshot"],
)
def test_a_launch_with_a_few_blocks_left_runs_or_says_why_not(small_disk, options):
    succeeded(small_disk.run(*options, "true"))
    statuses = set()
    for blocks in (*range(40), 512):  # the last is the whole disk
        fill(small_disk)
        small_disk.shell(f"truncate -s -{4096 * blocks} {small_disk.state}/filler")
        done = small_disk.run(*options, "true")
        assert "AGENT_RUN_DEBUG" not in done.stderr and "Traceback" not in done.stderr, blocks
        says_why = "No space" in done.stderr or "has no room for a snapshot" in done.stderr
        assert done.returncode == 0 or says_why, (blocks, done.stderr)
        assert small_disk.shell(f"ls {small_disk.state}/v1/*/live") == "", blocks
        statuses.add(done.returncode)
        small_disk.shell(f"rm {small_disk.state}/filler")
    assert statuses == {0, 125}


def test_if_no_intent_can_be_written_the_supervisor_is_killed_first(small_disk):
    wrapper, _ = start_stubborn(small_disk, "--restart", "on-crash", "--backoff", "0")
    state = small_disk.state
    read_only = f"mount --bind -o ro {state} {state}; exec agent-ctl off --json"
    done = small_disk.call("unshare", "--mount", "sh", "-ec", read_only)
    assert done.returncode == 1 and "NOT BLOCKED" in done.stderr and "supervisor was killed" in done.stderr
    assert json.loads(done.stdout)["left"] == []
    assert wrapper.wait(30) == -signal.SIGKILL and processes_with(small_disk.marker) == []


@pytest.mark.parametrize("damage", [b"", b"on\n", bytes(1 << 18)], ids=["empty", "text", "zeros"])
def test_a_switch_that_cannot_be_read_is_off(account, damage):
    succeeded(account.run("true"))
    account.state_file("switch").write_bytes(damage)
    assert "cannot be read" in refusal(account.run("true"), 123)
    assert account.ctl_json("status")["state"] == "off"
    succeeded(account.ctl("on"))
    succeeded(account.run("true"))


@pytest.mark.parametrize("command", [("off",), ("kill", "--all")])
def test_a_stop_reaches_a_run_whose_record_is_damaged(account, command):
    wrapper, _ = start_stubborn(account)
    account.state_file("live/*.run").write_bytes(b"garbage")
    succeeded(account.ctl(*command))
    assert processes_with(account.marker) == []
    assert wrapper.wait(30) == 123


def test_the_switch_is_found_whatever_the_environment_says(account):
    succeeded(account.ctl("off"))
    elsewhere = {"HOME": str(account.outside), "XDG_STATE_HOME": str(account.outside), "TMPDIR": "/var/tmp"}
    refusal(account.run("true", env=elsewhere), 123)


@pytest.mark.alone
def test_after_off_on_a_crowd_every_ending_can_be_read(me):
    launches = [me.spawn("agent-run", "--detach", "--name", f"r{n}", "sleep", "100") for n in range(20)]
    assert {launch.wait(120) for launch in launches} == {0}
    assert len(me.ctl_json("off")["stopped"]) == 20
    assert me.ps() == [] and me.types().count("toggle-killed") == 20
