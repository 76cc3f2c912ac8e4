"""The spare init that a worker makes for a caller who repeats a launch."""

import textwrap

import pytest

from support.account import SECRET

HELPERS = '''
signal.alarm(100)  # a call that hangs fails the test
WHICH = ["sh", "-c", "readlink /proc/self/ns/pid; ls /tmp/left; touch /tmp/left; cat .env"]

def run(command=WHICH, **options):
    return agent_run.run(command, **{"grants": ["subprocess"], "isolation": "namespaces"} | options)

def children(pid):
    return [*map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())]

def is_gone(pid):
    try:
        return ") Z " in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return True

WORKER = json.loads(ctl("show", run().run_id, "--json"))["supervisor_pid"]
assert len(children(WORKER)) == 1  # the spawner: one launch earns no spare

def new_spare(**options):
    """Its pid, its keeper's, and its PID namespace."""
    for _ in range(2):
        run(**options)
    until(lambda: len(children(WORKER)) == 3)
    init, keeper = children(WORKER)[1:]
    return init, keeper, os.readlink(f"/proc/{init}/ns/pid").encode()
'''


def check(account, code):
    account.check(HELPERS + textwrap.dedent(code))


def test_it_holds_nothing_of_a_workspace_and_is_used_once(account):
    check(
        account,
        """
        init, keeper, namespace = new_spare()
        for pid in (init, keeper):
            assert os.readlink(f"/proc/{pid}/ns/mnt") == os.readlink("/proc/self/ns/mnt")
            assert os.readlink(f"/proc/{pid}/cwd") == "/"
            until(lambda: all(
                not target.startswith("/") or target == "/dev/null"
                for target in map(os.path.realpath, Path(f"/proc/{pid}/fd").iterdir())
                if os.path.exists(target)
            ))
        assert run().stdout.split() == [namespace] and is_gone(init) and is_gone(keeper)
        assert len(run().stdout.split()) == 1  # so /tmp/left was not there
        """,
    )


def test_it_serves_only_the_plan_of_the_moment(account):
    check(
        account,
        f"""
        network = ["sh", "-c", "readlink /proc/self/ns/net"]
        hosts = os.readlink("/proc/self/ns/net").encode()
        init, _, _ = new_spare()
        assert run(network, grants=["subprocess", "network"]).stdout.strip() == hosts and is_gone(init)
        new_spare(grants=["subprocess", "network"])
        assert run(network).stdout.strip() not in (hosts, b"")
        init, _, _ = new_spare()
        Path(".env").write_text("{SECRET}")
        assert len(run().stdout.split()) == 1 and is_gone(init)
        """,
    )


def test_its_run_is_stopped_and_counted_like_any(account):
    check(
        account,
        """
        stubborn = ["sh", "-c", f"trap '' TERM; setsid {SLEEPER} & wait"]
        for stop in (agent_run.Run.kill, lambda _: agent_run.switch.off()):
            init, _, _ = new_spare()
            started = agent_run.start(stubborn, grants=["subprocess"], isolation="namespaces")
            until(alive)
            if cgroup := json.loads(ctl("show", started.run_id, "--json"))["cgroup"]:
                assert len(Path(cgroup, "work/main/cgroup.procs").read_text().split()) == 2
            assert not is_gone(init)
            stop(started)
            assert is_gone(init) and not alive() and started.wait().outcome.endswith("-killed")
            assert not (cgroup and os.path.exists(cgroup))
        """,
    )


@pytest.mark.thorough
def test_one_that_is_stopped_or_dead_holds_up_nothing(account):
    check(
        account,
        """
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for which in (0, 1):
                os.kill(pid := new_spare()[which], number)
                until(lambda: number == signal.SIGSTOP or is_gone(pid))
                assert run().stdout.startswith(b"pid:")
        """,
    )


@pytest.mark.thorough
def test_it_goes_when_idle_even_between_attempts(account):
    check(
        account,
        """
        new_spare()
        until(lambda: len(children(WORKER)) == 1)
        new_spare()
        options = {"grants": ["subprocess"], "isolation": "namespaces", "restart": "on-crash", "backoff": 60}
        started = agent_run.start(["sh", "-c", "false"], **options)
        until(lambda: json.loads(ctl("show", started.run_id, "--json"))["state"] == "backoff")
        until(lambda: all(map(is_gone, children(WORKER)[1:])))
        with pytest.raises(TimeoutError):
            started.wait(0)
        """,
    )


@pytest.mark.thorough
def test_none_is_kept_by_a_run_whose_work_can_go_on_after_its_end(account):
    check(
        account,
        """
        new_spare(grants=["workspace_rw", "subprocess"])
        for _ in range(3):
            run(grants=["workspace_rw", "subprocess"], snapshot=True)
        assert all(map(is_gone, children(WORKER)[1:]))
        """,
    )


def test_it_dies_with_its_worker_even_while_stopped(account):
    check(
        account,
        """
        init, keeper, _ = new_spare()
        until(lambda: Path(f"/proc/{init}/comm").read_text() == "agent-run\\n")
        until(lambda: ") S " in Path(f"/proc/{init}/stat").read_text())  # it waits for a launch
        os.kill(init, signal.SIGSTOP)
        os.kill(WORKER, signal.SIGKILL)
        until(lambda: is_gone(init) and is_gone(keeper))
        """,
    )


@pytest.mark.thorough
def test_a_worker_gathers_no_descriptors_or_children(me):
    check(
        me,
        """
        def held():
            run(isolation="landlock")  # which leaves no spare
            return len(os.listdir(f"/proc/{WORKER}/fd")), len(children(WORKER))
        __import__("logging").disable()
        before = held()
        for index in range(30):
            run(grants=["subprocess", *["network"] * (index % 7 == 0)])
        assert held() == before
        """,
    )
