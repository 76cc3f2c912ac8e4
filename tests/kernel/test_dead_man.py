"""Under landlock, a run ends when its supervisor and its init are killed together."""

import os
import signal
from pathlib import Path

import pytest

from support.account import CODING, processes_with, succeeded, wait_until
from support.hostile import is_writing, start_stubborn

LANDLOCK = ("--isolation", "landlock")
# Each of these leaves the command's group in its own way, and then waits for 100 seconds at most.
GROUPS = """
import os, time
def child(action):
    reader, writer = os.pipe()
    if not (pid := os.fork()):
        action()
        os.close(writer)
        time.sleep(100)
        os._exit(0)
    os.close(writer)
    os.read(reader, 1)
    return pid
def lose_the_leader():
    os.setsid()
    if os.fork():
        os._exit(0)
os.waitpid(child(lose_the_leader), 0)
leader = child(os.setpgrp)
child(lambda: os.setpgid(0, leader))
child(lambda: os.setpgid(0, os.getsid(0)))
os.setpgid(moved := child(int), moved)
for _ in range(100):  # init lets go of these, and must keep the others
    os.waitpid(child(lambda: os.setsid() or os._exit(0)), 0)
print("up", flush=True)
time.sleep(100)
"""


@pytest.fixture(params=["99", "2"], ids=["native", "abi2"])
def host(account, request):
    account.environment["OLDER_LANDLOCK_ABI"] = request.param
    return account


def kill_both(wrapper):
    """With the standby, which would end the run too."""
    wrapper.send_signal(signal.SIGSTOP)
    for child in map(int, Path(f"/proc/{wrapper.pid}/task/{wrapper.pid}/children").read_text().split()):
        os.kill(child, signal.SIGSTOP)
        os.kill(child, signal.SIGKILL)
    wrapper.kill()


def test_a_stubborn_run_ends_with_them(host):
    wrapper, run = start_stubborn(host, *LANDLOCK)
    kill_both(wrapper)
    wait_until(lambda: not processes_with(host.marker), 20)
    assert not is_writing(host)
    assert host.show(run["id"])["outcome"] == "lost"


def test_no_process_group_is_missed_and_no_other_run_is_hit(host):
    _, neighbour = host.start_sleeper(*LANDLOCK)
    spared = set(processes_with(host.marker))
    wrapper, _ = host.start(*LANDLOCK, *CODING, "--", "python", "-c", GROUPS, host.marker)
    assert len(set(processes_with(host.marker)) - spared) >= 6
    kill_both(wrapper)
    wait_until(lambda: set(processes_with(host.marker)) <= spared, 20)
    assert host.show(neighbour["id"])["state"] == "running"


def test_groups_that_come_and_go_do_not_use_up_inits_descriptors(me):
    me.prefix = ["prlimit", "--nofile=256"]
    code = """
        import subprocess
        for _ in range(300):
            subprocess.run("true", start_new_session=True, check=True)
    """
    succeeded(me.run_python(code, *LANDLOCK, *CODING))


def test_a_process_that_is_changing_its_group_just_then_is_not_missed(me):
    """The groups are signalled one by one, and these hop between the first and the last."""
    code = """
import os, time
def start(action):
    if not (pid := os.fork()):
        action()
        os._exit(0)
    return pid
def hop():
    os.nice(19)
    end = time.monotonic() + 10
    try:
        while time.monotonic() < end:
            os.setpgid(0, groups[0]), os.setpgid(0, groups[-1])
    except OSError:
        time.sleep(30)
groups = [start(lambda: time.sleep(30)) for _ in range(60)]
for group in groups:
    os.setpgid(group, 0)
for _ in range(20):
    start(hop)
time.sleep(0.3)
print("up", flush=True)
time.sleep(30)
"""
    wrapper, _ = me.start(*LANDLOCK, *CODING, "--", "python", "-Sc", code, me.marker)
    kill_both(wrapper)
    wait_until(lambda: not processes_with(me.marker), 20)


def test_groups_that_stay_leave_init_the_descriptors_that_it_needs(me):
    me.prefix = ["prlimit", "--nofile=256"]
    code = """
        import os, subprocess
        def start():
            return subprocess.Popen(["sleep", "60"], start_new_session=True)
        staying = [start() for _ in range(70)]
        for _ in range(100):
            subprocess.run("true", start_new_session=True, check=True)
        try:
            while len(staying) < 128:
                staying.append(start())
        except PermissionError:
            os.chmod(".", 0o700)
        for process in staying:
            process.kill(), process.wait()
        start()
    """
    succeeded(me.run_python(code, *LANDLOCK, *CODING))
