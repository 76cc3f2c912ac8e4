"""Root's switch over every account. Each test has a machine of its own."""

import json
import os
import signal
from pathlib import Path

import pytest

from support.account import processes_with, refusal, succeeded, wait_until

ALL = "--all-accounts"


def agents_of(account):
    """By their pids outside the private machine."""
    return [
        pid for pid in processes_with(account.marker) if b"agent-run" not in command_line(pid).split(b"\0")
    ]


def command_line(pid):
    return Path(f"/proc/{pid}/cmdline").read_bytes()


def test_every_accounts_runs_are_listed_killed_and_blocked(private_machine, backend):
    root, one, other = private_machine.root, private_machine.account(54321), private_machine.account(54322)
    accounts = (root, one, other)
    wrappers = [account.start_sleeper(*backend, "--restart", "on-crash") for account in accounts]
    listed = root.ps(ALL)
    assert [run["account"] for run in listed] == ["root", "uid 54321", "uid 54322"]
    assert root.ctl_json("status", ALL)["live_runs"] == 3 and "uid 54321" in succeeded(root.ctl("ps", ALL))
    assert "only root" in refusal(one.ctl("off", ALL)) and all(map(agents_of, accounts))
    root.prefix = ["sh", "-c", 'umask 077; exec "$@"', "sh"]
    report = root.ctl_json("off", ALL, "--reason", "incident")
    assert not any(map(agents_of, accounts)) and sorted(report["stopped"]) == sorted(
        run["id"] for run in listed
    )
    assert [wrapper.wait() for wrapper in wrappers] == [123] * 3
    for account in accounts:
        assert account.ps("-a")[0]["outcome"] == "toggle-killed"
        assert account.events("--type", "sandbox-toggled")[0]["origin"] == "machine"
    assert "sudo agent-ctl on --all-accounts" in succeeded(one.ctl("on", "--fleet"))
    assert "only root" in refusal(one.ctl("on", ALL)) and one.ctl_json("status")["state"] == "off"
    assert "incident" in refusal(one.run("true", env={"AGENT_RUN_HOME": str(one.home / "fresh")}), 123)
    succeeded(other.ctl("off"))
    succeeded(root.ctl("on", ALL))
    assert "the machine's switch is on" in succeeded(root.ctl("status", ALL))
    assert [account.run("true").returncode for account in accounts] == [0, 0, 123]
    assert [event["state"] for event in one.events("--type", "sandbox-toggled")] == ["off", "on"]


@pytest.mark.thorough
def test_scopes_drains_and_resuming_work_as_usual(private_machine):
    root, user = private_machine.root, private_machine.account(54321)
    runs = {tenant: user.detach("--tenant", tenant, "sleep", "100") for tenant in "abc"}
    assert root.ctl_json("off", ALL, "--tenant", "a")["stopped"] == [runs["a"]]
    lock = "import fcntl, time; fcntl.lockf(file := open('/var/lib/agent-run/switch'), fcntl.LOCK_SH)"
    lock += "; print(flush=True); time.sleep(99)"
    user.spawn("python", "-c", lock).stdout.readline()
    assert root.ctl_json("off", ALL, "--tenant", "b", "--drain")["stopped"] == []
    assert [user.run("--tenant", tenant, "true").returncode for tenant in "abc"] == [123, 123, 0]
    assert user.ctl("on", "--tenant", "a", "--resume").returncode == 1 and len(user.ps()) == 2
    succeeded(root.ctl("on", ALL, "--tenant", "a"))
    succeeded(user.ctl("off", "--tenant", "c"))
    assert user.ctl_json("on", "--tenant", "a", "--resume")["resumed"] == [runs["a"]]


@pytest.mark.thorough
def test_an_account_cannot_run_a_follow_up_despite_it(private_machine):
    root, user = private_machine.root, private_machine.account(54321)
    code = "from agent_run import guest\nwith guest.effect('e', compensate=['touch', 'undone']): pass"
    succeeded(user.run_python(code, "--name", "job", "--grant", "workspace_rw"))
    succeeded(root.ctl("off", ALL))
    assert (
        user.ctl("compensate", "job", "--while-off").returncode != 0
        and not (user.workspace / "undone").exists()
    )
    succeeded(root.ctl("on", ALL))
    succeeded(user.ctl("compensate", "job", "--retry"))
    assert (user.workspace / "undone").exists()


@pytest.mark.parametrize("trouble", ["deleted", "stopped", "no backup"])
@pytest.mark.thorough
def test_a_run_is_reached_whatever_became_of_its_files_or_its_supervisor(private_machine, trouble):
    root, user = private_machine.root, private_machine.account(54321)
    user.prefix = ["prlimit", "--nofile=200"] * (trouble == "no backup")
    wrapper = user.start_sleeper()
    supervisor = user.ps()[0]["supervisor_pid"]
    user.shell(f"rm -r {user.state}" if trouble == "deleted" else f"kill -STOP {supervisor}")
    assert len(root.ctl_json("off", ALL)["stopped"]) == 1 and not agents_of(user)
    user.call("sh", "-c", f"kill -CONT {supervisor}")
    wrapper.send_signal(signal.SIGCONT)  # nsenter stops when its child does
    assert wrapper.wait(60) == 123


FORGER = """
import fcntl, os, sys, time
live, named = sys.argv[1], '"supervisor":{{"pid":{},'
content = sys.stdin.read().replace(named.format(sys.argv[4]), named.format(os.getpid())).encode()
os.makedirs(live)
open(path := f"{live}/{sys.argv[2]}.run", "wb").write(content)
held = os.open(sys.argv[3], os.O_PATH) if sys.argv[3] else os.open(path, os.O_RDWR)
fcntl.flock(backup := os.memfd_create(f"agent-run 1 00000000 {sys.argv[2]} {held} {held}"), fcntl.LOCK_EX)
os.write(backup, content)
os.dup2(backup, 211)
print(flush=True)
time.sleep(100)
"""


@pytest.mark.thorough
def test_a_forged_record_reaches_nothing_that_its_account_could_not(private_machine):
    root, forger = private_machine.root, private_machine.account(54321)
    root.start_sleeper("--tenant", "spared")
    (victim,) = root.ps()
    secret = root.write(root.outside / "secret", "dummy secret\n" * 4000, mode=0o600)
    forged = forger.write(
        "forged", root.state_file("live/*.run").read_bytes().replace(b'"spared"', b'"aimed"')
    )
    for index, held in enumerate(("", secret)):
        with open(forged) as content:
            words = (f"{forger.home}/{index}/v1/m/live", victim["id"], held, str(victim["supervisor_pid"]))
            assert forger.spawn("python", "-c", FORGER, *words, stdin=content).stdout.readline()
    done = root.ctl("off", ALL, "--tenant", "aimed")
    assert done.returncode == 1 and victim["id"] in done.stderr and "dummy" not in done.stdout + done.stderr
    assert agents_of(root) and root.show(victim["id"])["state"] == "running"
    assert secret.read_text() == "dummy secret\n" * 4000


@pytest.mark.thorough
def test_a_hung_home_holds_up_nobody_and_its_run_is_killed_too(private_machine):
    root, stuck, other = private_machine.root, private_machine.account(54321), private_machine.account(54322)
    (backing := stuck.directory / "backing").mkdir()
    stuck.state.mkdir()
    stuck.own()
    server = root.spawn(
        "sh",
        "-c",
        f"echo $$; exec bindfs -f -o attr_timeout=0,entry_timeout=0 {backing} {stuck.state}",
    )
    pid = server.stdout.readline().strip()
    wait_until(lambda: os.path.ismount(private_machine.path(stuck.state)) or server.poll() is not None)
    wrappers = [account.start_sleeper("--restart", "on-crash") for account in (stuck, other)]
    root.shell(f"kill -STOP {pid}")
    try:
        assert len(json.loads(root.ctl("ps", ALL, "--json").stdout)) == 2
        report = root.ctl_json("off", ALL)
        assert len(report["stopped"]) == 2 and not agents_of(stuck) and not agents_of(other)
        assert "does not answer" in report["problems"][0] and wrappers[1].wait() == 123
        succeeded(root.ctl("on", ALL))
    finally:
        root.shell(f"kill -CONT {pid}")
    assert wrappers[0].wait(60) == 123 and stuck.ps("-a")[0]["outcome"] == "toggle-killed"


@pytest.mark.thorough
def test_a_damaged_switch_is_off_for_all_and_roots_agents_cannot_reach_it(private_machine, backend):
    root, user = private_machine.root, private_machine.account(54321)
    succeeded(root.ctl("off", ALL, "--tenant", "t"))
    policy = private_machine.write_policy("max_timeout = 100")
    attempts = "touch /var/lib/control/new; rm -f /var/lib/agent-run/switch || :"
    private_machine.path("/var/lib/control").mkdir()
    done = root.run_shell(attempts, *backend, "--grant", "write:/var/lib")
    assert "cannot hide it" in refusal(done) if "landlock" in backend else done.returncode == 0
    root.run_shell("echo >/etc/agent-run/policy.toml", *backend, "--grant", "write:/etc/agent-run")
    assert user.run("--tenant", "t", "true").returncode == 123 and policy.read_text() == "max_timeout = 100"
    with open(private_machine.path("/var/lib/agent-run/switch"), "r+") as switch:
        switch.write("damage")
    succeeded(user.ctl("on"))
    assert (
        "cannot be read" in refusal(user.run("true"), 123) and user.ctl("status", "--check").returncode == 1
    )
    succeeded(root.ctl("on", ALL))
    succeeded(user.run("true"))


@pytest.mark.thorough
def test_a_supervisor_that_its_account_cannot_inspect_is_not_passed_over(private_machine, backend):
    root, user = private_machine.root, private_machine.account(54321, capability="net_bind_service")
    wrapper = user.start_sleeper(*backend)
    assert len(root.ps(ALL)) == 1
    assert len(root.ctl_json("off", ALL)["stopped"]) == 1 and not agents_of(user) and wrapper.wait() == 123
    succeeded(root.ctl("on", ALL))
    user.start_sleeper(*backend)
    user.shell(f"rm -r {user.state}")
    done = root.ctl("off", ALL)
    assert "its record cannot be read" in done.stderr if done.returncode else not agents_of(user)


@pytest.mark.thorough
def test_roots_own_limits_and_variables_hold_nothing_up(private_machine):
    root, user = private_machine.root, private_machine.account(54321)
    wrappers = [user.start_sleeper() for _ in range(5)]
    passwd = private_machine.path("/etc/passwd")
    passwd.write_text(passwd.read_text().replace(":/root:", f":{root.home}:"))
    root.prefix = ["prlimit", "--nofile=20:", "--nproc=3:", "env", f"AGENT_RUN_HOME={user.state}"]
    assert len(root.ps(ALL)) == 5 and len(root.ctl_json("off", ALL)["stopped"]) == 5
    assert not agents_of(user) and [wrapper.wait() for wrapper in wrappers] == [123] * 5
    succeeded(root.ctl("on", ALL))
    assert all(path.lstat().st_uid == user.uid for path in user.state.rglob("*"))


@pytest.mark.thorough
def test_the_directory_counts_only_if_it_is_roots_and_on_mends_its_modes(private_machine):
    root, user = private_machine.root, private_machine.account(54321)
    (directory := private_machine.path("/var/lib/agent-run")).mkdir(0o700)
    secret = root.write(root.outside / "secret", "dummy secret", mode=0o600)
    (directory / "switch").symlink_to(secret)
    os.chown(directory, 54322, 54322)
    wrapper = user.start_sleeper()
    done = root.ctl("off", ALL)
    assert done.returncode == 1 and "must be root's" in done.stderr and "NOT BLOCKED" in done.stderr
    assert wrapper.wait() == 123 and "must be root's" in refusal(root.ctl("on", ALL))
    assert secret.read_text() == "dummy secret"
    (directory / "switch").unlink()
    (directory / "switch").touch(0o600)
    os.chown(directory, 0, 0)
    assert "sudo agent-ctl on --all-accounts" in refusal(user.run("true"), 123)
    succeeded(root.ctl("on", ALL))
    succeeded(user.run("true"))
