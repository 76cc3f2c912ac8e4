"""An ordinary user gets a cgroup from systemd, wherever the launch comes from. For the guest only."""

import contextlib
import os
import shlex
import signal
import subprocess
from pathlib import Path

import pytest

from support.account import processes_with, refusal, succeeded, wait_until
from support.hostile import is_writing, start_stubborn

HOST = os.environ.get("AGENT_RUN_TEST_HOST")
pytestmark = pytest.mark.skipif(not HOST, reason="needs the guest")

ROOT = Path("/sys/fs/cgroup")
MANAGER = ROOT / "user.slice/user-1000.slice/user@1000.service"
LIMITS = ("--memory=64M", "--pids=20", "--cpus=0.5")
SLEEPER = ("--", "sh", "-c", "echo up; exec sleep 100")
LINGER = "/var/lib/systemd/linger/tester"


def sudo(*command, **options):
    subprocess.run(["sudo", *command], check=True, text=True, stdout=subprocess.DEVNULL, **options)


def unit(account, *options):
    """A prefix that runs a command in a unit of its own."""
    if "--user" in options:
        start = ["env", "XDG_RUNTIME_DIR=/run/user/1000", "systemd-run"]
    else:
        start = ["sudo", "systemd-run", "--uid=tester"]
    variables = [f"--setenv={name}={value}" for name, value in account.environment.items()]
    waiting = [] if "--scope" in options else ["--pipe", "--collect", "--same-dir"]
    return [*start, "--quiet", f"--unit={account.marker}", *variables, *waiting, *options]


def agent_run(account, *arguments):
    return [str(account.venv / "bin/agent-run"), *arguments]


def start_in(account, options, *arguments):
    wrapper = account.spawn(*unit(account, *options), *agent_run(account, *arguments, *SLEEPER))
    assert wrapper.stdout.readline(), wrapper.stderr.read()
    (run,) = account.ps()
    return wrapper, run


def read(directory, *names):
    return [Path(directory, name).read_text().strip() for name in names]


def cgroup_of(pid):
    return ROOT / Path(f"/proc/{pid}/cgroup").read_text().rpartition("0::/")[2].strip()


def assert_limited(run):
    work = Path(run["cgroup"], "work")
    held = read(work, "memory.max", "memory.swap.max", "pids.max", "cpu.max")
    assert held == [str(64 << 20), "0", "20", "50000 100000"] and read(work, "main/cgroup.procs") != [""]


def assert_in_a_scope_without_its_supervisor(run):
    scope = Path(run["cgroup"]).parent
    assert scope.name.startswith("agent-run-spawner-") and scope.is_relative_to(MANAGER)
    assert not cgroup_of(run["supervisor_pid"]).is_relative_to(scope)


def wait_until_no_scope_is_left():
    listing = ["systemctl", "--user", "list-units", "--all", "--no-legend", "agent-run-*"]
    wait_until(lambda: not list(MANAGER.glob("*/agent-run-*")) and not subprocess.check_output(listing))


def kill(account):
    succeeded(account.ctl("kill", "--all"))
    wait_until_no_scope_is_left()


@contextlib.contextmanager
def without_lingering():
    """Logind is not told, so the manager lives on."""
    sudo("rm", LINGER)
    try:
        yield
    finally:
        sudo("touch", LINGER)


# Defined rather than skipped, so that --no-skips passes on every host.
if HOST in ("v2", "old-kernel", "no-userns", "arm64", "musl"):

    def test_a_login_gets_a_scope_that_another_login_can_freeze_and_kill(me):
        wrapper, run = start_stubborn(me)
        assert_in_a_scope_without_its_supervisor(run)
        assert cgroup_of(wrapper.pid) == cgroup_of("self")
        variables = [f"{name}={value}" for name, value in me.environment.items()]
        elsewhere = shlex.join(["env", *variables, "agent-ctl"])
        log_in = ["sudo", "systemd-run", "--quiet", "--pipe", "runuser", "-l", "tester", "-c"]
        shown = succeeded(me.call(*log_in, f"cat /proc/self/cgroup; {elsewhere} pause --all"))
        assert "/session-" in shown and cgroup_of("self").name not in shown
        assert "frozen 1" in read(run["cgroup"], "work/cgroup.events")[0] and not is_writing(me)
        succeeded(me.call(*log_in, f"{elsewhere} off"))
        assert processes_with(me.marker) == [] and wrapper.wait(60) == 123
        wait_until_no_scope_is_left()

    def test_a_paused_run_and_its_scope_die_with_the_supervisor(me):
        wrapper, _ = start_stubborn(me)
        succeeded(me.ctl("pause", "--all"))
        wrapper.kill()
        wait_until(lambda: not processes_with(me.marker), 20)
        wait_until_no_scope_is_left()
        assert me.ps("-a")[0]["outcome"] == "lost"

    def test_a_python_caller_stays_put_and_its_launches_share_a_scope(me):
        me.check("""
            before, cgroups = Path("/proc/self/cgroup").read_text(), []
            for limits, expected in [({"pids": 7}, "7"), ({}, "max")]:
                run = agent_run.start(["sleep", "100"], **limits)
                cgroups.append(Path(json.loads(ctl("ps", "--json"))[0]["cgroup"]))
                assert (cgroups[-1] / "work/pids.max").read_text().strip() == expected
                run.kill()
                run.wait()
            assert cgroups[0].parent == cgroups[1].parent and cgroups[0].parent.suffix == ".scope"
            assert Path("/proc/self/cgroup").read_text() == before
        """)
        wait_until_no_scope_is_left()


if HOST == "v2":

    @pytest.mark.parametrize(
        "options",
        [("--user", "--scope"), ("--user",), ()],
        ids=["terminal", "user-service", "system-service"],
    )
    def test_a_unit_that_is_not_delegated_is_left_alone_and_its_limits_carry_over(me, options):
        ceilings = ("-pMemoryMax=400M", "-pTasksMax=77", "-pCPUQuota=150%")
        wrapper, run = start_in(me, (*options, *ceilings), *LIMITS)
        assert_limited(run)
        assert_in_a_scope_without_its_supervisor(run)
        held = read(Path(run["cgroup"]).parent, "memory.max", "pids.max", "cpu.max")
        assert held == [str(400 << 20), "77", "150000 100000"]
        own = cgroup_of(run["supervisor_pid"])
        assert own.stem == me.marker and read(own, "cgroup.subtree_control") == [""]
        os.kill(run["supervisor_pid"], signal.SIGTERM)  # as `systemctl stop` would
        wrapper.wait(60)
        wait_until_no_scope_is_left()

    def test_cron_with_detach(me):
        variables = [f"{name}={value}" for name, value in me.environment.items()]
        job = shlex.join(
            ["env", "-C", str(me.workspace), *variables, "agent-run", "--detach", *LIMITS, *SLEEPER]
        )
        said = me.outside / "said"
        sudo("tee", "/etc/cron.d/agent-run", input=f"@reboot tester {job} >{said} 2>&1\n")
        try:
            # Cron takes a missing file for a reboot, which saves waiting for the next minute.
            sudo("sh", "-c", "rm /run/crond.reboot; systemctl restart cron")
            wait_until(lambda: said.exists() and said.read_text())
        finally:
            sudo("rm", "/etc/cron.d/agent-run")
        (run,) = me.ps()
        assert (
            said.read_text() == f"{run['id']}\n" and cgroup_of(run["supervisor_pid"]).name == "cron.service"
        )
        assert_limited(run)
        assert_in_a_scope_without_its_supervisor(run)
        kill(me)

    def test_a_wedged_manager_costs_the_cgroup_and_not_the_run(me):
        manager = int(read(MANAGER, "init.scope/cgroup.procs")[0].split()[0])
        os.kill(manager, signal.SIGSTOP)
        try:
            done = me.run("echo", "ran")
        finally:
            os.kill(manager, signal.SIGCONT)
        assert succeeded(done) == "ran\n" and "has no cgroup" in done.stderr and "no answer" in done.stderr
        wait_until_no_scope_is_left()


if HOST == "old-kernel":  # on another host only to share out the time

    @pytest.mark.parametrize("options", [("--user",), ()], ids=["user-service", "system-service"])
    def test_a_delegated_service_gets_its_limits(me, options):
        wrapper, run = start_in(me, (*options, "-pDelegate=yes"), *LIMITS)
        assert_limited(run)
        if options:  # this systemd's user manager does not mark what it delegates
            assert_in_a_scope_without_its_supervisor(run)
        else:
            assert Path(run["cgroup"]).parent.name == f"{me.marker}.service"
        kill(me)
        assert wrapper.wait(60) == 123

    def test_a_python_caller_in_a_delegated_service_is_not_moved_to_a_leaf(me):
        code = (
            "import agent_run; agent_run.run(['true'], memory='64M'); print(open('/proc/self/cgroup').read())"
        )
        shown = succeeded(me.call(*unit(me, "-pDelegate=yes"), me.python, "-c", code))
        assert shown.strip() == f"0::/system.slice/{me.marker}.service"
        assert Path(me.events("--type", "launched")[0]["cgroup"]).is_relative_to(MANAGER)

    @pytest.mark.parametrize(
        ("setting", "cause"),
        [
            ("IPAddressDeny=any", "IPAddressDeny="),
            ("PrivateDevices=yes", "DevicePolicy="),
            ("AllowedCPUs=0", "cpuset.cpus"),
            ("ProtectHome=yes", "is closed to this process"),
        ],
    )
    def test_a_run_does_not_leave_a_unit_whose_restrictions_no_scope_can_take(me, setting, cause):
        line = refusal(me.call(*unit(me, f"-p{setting}"), *agent_run(me, "--pids=9", "true")))
        assert cause in line and f"Set Delegate=yes in {me.marker}.service" in line


if HOST == "no-userns":

    def test_detach_says_when_a_logout_can_end_the_run(me):
        with without_lingering():
            done = me.run("--detach", *LIMITS, *SLEEPER)
        assert (
            succeeded(done) and "logs out. To keep it, run: sudo loginctl enable-linger tester" in done.stderr
        )
        (run,) = me.ps()
        sudo("systemctl", "daemon-reload")
        subprocess.run(["systemctl", "--user", "daemon-reload"], check=True)
        assert_limited(run)
        kill(me)
        assert "logs out" not in me.run("--detach", "true").stderr

    def test_an_account_with_no_manager_is_told_to_linger(me):
        as_nobody = ["sudo", "setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"]
        variables = [f"HOME={me.home}", f"AGENT_RUN_HOME=/tmp/{me.marker}"]
        me.directory.chmod(0o755)
        try:
            done = me.call(*as_nobody, "env", *variables, *agent_run(me, "--pids=9", "true"))
        finally:
            sudo("rm", "-rf", f"/tmp/{me.marker}")
        assert refusal(done).endswith("no systemd manager running. Run: sudo loginctl enable-linger nobody")

    def test_root_gets_limits_from_the_system_manager(me):
        variables = [f"HOME={me.home}", f"AGENT_RUN_HOME=/tmp/{me.marker}"]
        me.directory.chmod(0o755)
        try:
            done = me.call("sudo", "env", *variables, *agent_run(me, *LIMITS, "cat", "/proc/self/cgroup"))
        finally:
            sudo("rm", "-rf", f"/tmp/{me.marker}")
        assert succeeded(done).startswith("0::/user.slice/user-1000.slice/agent-run-spawner-")
        wait_until(lambda: not list(MANAGER.parent.glob("agent-run-*")))
