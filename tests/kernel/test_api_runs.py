"""run, start and switch. Each snippet runs as the account, against the installed wheel."""

import re
import signal

import pytest

from support.account import SECRET, processes_with, wait_until
from support.installation import CHECKOUT


def test_results(account):
    account.check("""
        script = "cat; echo $A >&2; umask >&2; exit 3"
        os.umask(0o027)
        done = agent_run.run(["sh", "-c", script], profile="readonly", input=b"\\xff", env={"A": "b"})
        assert (done.outcome, done.exit_code) == ("crashed", 3)
        assert (done.stdout, done.stderr) == (b"\\xff", b"b\\n0027\\n")
        assert (done.truncated, done.denials) == (False, [])
        assert json.loads(ctl("show", done.run_id, "--json"))["exit_code"] == 3
        done = agent_run.run(["sleep", "60"], timeout=0.2)
        assert (done.outcome, done.code) == ("limit-exceeded", "timeout")
        done = agent_run.run([Path("absent")])
        assert (done.exit_code, done.code) == (127, "not-found") and b"absent" in done.stderr
        crash = ["sh", "-c", "echo $AGENT_RUN_ATTEMPT; false"]
        done = agent_run.run(crash, restart="on-crash", backoff=0, max_restarts=1)
        assert done.stdout == b"1\\n2\\n"
    """)


def test_a_launch_that_does_not_happen_raises(account):
    account.check("""
        for command, options, text in (
            ("ls -l", {}, "list of words"), ([], {}, "no command"), (["a\\0"], {}, "NUL"), ([1], {}, "text"),
            (["true"], {"grants": ["netwrok"]}, "network"), (["true"], {"timout": 1}, "timeout"),
            (["true"], {"workspace": "absent"}, "not a directory"), (["true"], {"input": 5}, "bytes or text"),
            (["true"], {"max_output": -1}, "max_output"), (["true"], {"name": object()}, "option"),
            (["true"], {"workspace": Path.home(), "grants": ["workspace_rw"]}, "home directory"),
        ):
            with pytest.raises(agent_run.PolicyError, match=text):
                agent_run.run(command, **options)
        with pytest.raises(agent_run.Unenforceable):
            agent_run.run(["true"], isolation="seatbelt")
        agent_run.switch.off(reason="bad prompt", tenant="acme")
        assert (agent_run.switch.state(), agent_run.switch.state(tenant="acme")) == ("on", "off")
        with pytest.raises(agent_run.SwitchedOff, match="bad prompt"):
            agent_run.run(["true"], tenant="acme")
        agent_run.switch.on(tenant="acme")
        assert agent_run.run(["true"], tenant="acme").outcome == "exited"
    """)


def test_output_streams_and_keeps_its_head_and_tail(account):
    account.check("""
        whole = "".join(f"{n}\\n" for n in range(1, 200001)).encode()
        chunks = []
        done = agent_run.run(["seq", "200000"], max_output=100, on_output=chunks.append)
        assert done.truncated and done.stdout == whole[:50] + whole[-50:] and b"".join(chunks) == whole
        assert not agent_run.run(["seq", "200000"], max_output=len(whole)).truncated

        def answer(chunk):
            assert (chunk, chunk.stream) == (b"waiting\\n", "stderr")
            Path("go").touch()
        script = "echo waiting >&2; until [ -e go ]; do sleep 0.02; done"
        done = agent_run.run(["sh", "-c", script], profile="readonly", on_output=answer, timeout=60)
        assert done.exit_code == 0

        with pytest.raises(ZeroDivisionError):
            agent_run.run(["sh", "-c", f"echo; exec {SLEEPER}"], on_output=lambda _: 1 / 0)
        until(lambda: not alive())
    """)


def test_denials_tell_a_model_what_to_do(account):
    account.check("""
        (denial,) = agent_run.run(["sh", "-c", "true | true"]).denials
        assert "sh tried to start a process" in denial and "`subprocess`" in denial
        (denial,) = agent_run.run(["touch", "file"]).denials
        assert "`workspace_rw`" in denial
        unreachable = ["python", "-c", "import os; raise OSError(101, os.strerror(101))"]
        assert "`network`" in agent_run.run(unreachable).denials[0]
        assert agent_run.run(unreachable, grants=["network"]).denials == []
        assert agent_run.run(["echo", "Read-only file system"]).denials == []
    """)


def test_a_warm_worker_sees_what_has_changed(account):
    account.check(f"""
        read = ["sh", "-c", "echo $LATE; read x <.env; echo $x"]
        assert agent_run.run(read, env=["LATE"]).stdout == b"\\n\\n"
        Path(".env").write_text("{SECRET}\\n")
        os.environ["LATE"] = "set"
        assert agent_run.run(read, env=["LATE"]).stdout == b"set\\n\\n"
        assert agent_run.run(read, grants=["read:.env"]).stdout == b"\\n{SECRET}\\n"
    """)
    runs = account.ps("-a")
    assert len({run["supervisor_pid"] for run in runs}) == 1 and [run["attempt"] for run in runs] == [1] * 3
    assert account.types() == ["launched", "exited", "ended"] * 3


def test_start_and_its_controls(account):
    account.check("""
        run = agent_run.start(["sh", "-c", f"head -c 1000000 /dev/zero; exec {SLEEPER}"], profile="readonly")
        until(alive)  # nobody waits, and still its output is taken
        with pytest.raises(TimeoutError):
            run.wait(0.05)
        run.pause()
        assert json.loads(ctl("show", run.run_id, "--json"))["state"] == "paused"
        run.unpause()
        run.stop(reason="enough")
        assert not alive()
        done = run.wait()
        assert (done.outcome, done.reason, len(done.stdout)) == ("user-killed", "enough", 10**6)
        run.kill()

        run = agent_run.start(["sh", "-c", f"exec {SLEEPER}"], restart="on-crash")
        assert agent_run.switch.off() == [run.run_id] and not alive()
        assert run.wait().outcome == "toggle-killed"
    """)


def test_a_dead_worker_gives_lost_and_is_replaced(account):
    account.check("""
        run = agent_run.start(["sh", "-c", f"exec {SLEEPER}"])
        os.kill(json.loads(ctl("show", run.run_id, "--json"))["supervisor_pid"], signal.SIGKILL)
        assert run.wait().outcome == "lost" and not alive()
        idle = json.loads(ctl("show", agent_run.run(["true"]).run_id, "--json"))["supervisor_pid"]
        pidfd = os.pidfd_open(idle)
        signal.pidfd_send_signal(pidfd, signal.SIGKILL)
        __import__("select").select([pidfd], [], [])
        assert agent_run.run(["true"]).outcome == "exited"
    """)


@pytest.mark.parametrize("detach", [False, True])
def test_runs_die_with_their_caller_unless_detached(account, detach):
    caller = account.start_caller(
        f"""
        agent_run.start(["sh", "-c", f"exec {{SLEEPER}}"], detach={detach})
        box = agent_run.Sandbox(profile="readonly", detach={detach})
        box.exec(["sh", "-c", f"{{SLEEPER}} &"])
        until(lambda: alive() == 2)
        __import__("warnings").simplefilter("ignore")
        if os.fork() == 0:  # holds a copy of every descriptor
            sys.stdin.read()
            os._exit(0)
        print("up", flush=True)
        time.sleep(60)
    """,
        stdin=-1,
    )
    assert caller.stdout.readline(), caller.stderr.read()
    caller.send_signal(signal.SIGKILL)
    caller.wait()
    if detach:
        assert [run["state"] for run in account.ps()] == ["running"] * 2
        assert len(processes_with(account.marker)) == 2
    else:
        wait_until(lambda: not processes_with(account.marker) and not account.ps(), 20)
        assert [event["code"] for event in account.events("--type", "user-killed")] == ["caller-gone"] * 2


def test_a_detached_run_is_logged(account):
    account.check("""
        done = agent_run.start(["echo", "hello"], detach=True).wait()
        assert done.stdout == ctl("logs", done.run_id) == b"hello\\n"
    """)


def test_threads_share_it_and_the_caller_is_left_as_it_was(account):
    account.check("""
        from concurrent.futures import ThreadPoolExecutor
        __import__("socket").setdefaulttimeout(0.0001)
        def state():
            lines = Path("/proc/self/status").read_text().splitlines()
            kept = [line for line in lines if line.startswith(("SigIgn", "SigBlk", "Umask", "Seccomp"))]
            handlers = [signal.getsignal(number) for number in signal.valid_signals()]
            return kept, handlers, Path("/proc/self/cgroup").read_text(), os.getcwd(), dict(os.environ)
        forks, before = [], state()
        os.register_at_fork(before=lambda: forks.append(1))
        with ThreadPoolExecutor(4) as pool:
            outputs = pool.map(lambda n: agent_run.run(["echo", str(n)]).stdout, range(24))
            assert list(map(int, outputs)) == list(range(24))
        assert state() == before and not forks
        with pytest.raises(ChildProcessError):
            os.wait()

        descriptors = os.listdir("/proc/self/fd")
        for _ in range(10):
            agent_run.run(["true"], input="x")
        assert len(os.listdir("/proc/self/fd")) == len(descriptors)
    """)


def test_asyncio_twins_and_cancellation(account):
    account.check("""
        async def main():
            results = await asyncio.gather(*(agent_run.arun(["echo", str(n)]) for n in range(3)))
            assert [int(result.stdout) for result in results] == [0, 1, 2]
            stubborn = ["sh", "-c", f"trap '' TERM; setsid {SLEEPER} & wait"]
            run = await agent_run.astart(stubborn, profile="readonly")
            calls = (agent_run.arun(stubborn, profile="readonly"), run.wait())
            tasks = list(map(asyncio.create_task, calls))
            await asyncio.to_thread(until, lambda: alive() == 2)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            await asyncio.to_thread(until, lambda: not alive())
            run = await agent_run.astart(["sleep", "60"])
            await run.pause(); await run.unpause()
            assert await agent_run.switch.aoff() == [run.run_id]
            assert (await run.wait()).outcome == "toggle-killed"
        asyncio.run(main())
    """)
    assert account.types().count("user-killed") == 2


def test_the_documented_examples(me):
    page = (CHECKOUT / "docs/python.md").read_text() + (CHECKOUT / "README.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", page, re.S)
    assert len(examples) >= 3
    me.write("test_it.py", "def test_it(): pass")
    me.write("agent.py", "import time; time.sleep(30)")
    for example in examples:
        me.check(example)
