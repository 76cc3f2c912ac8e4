"""A worker, or one of its helpers, that someone has stopped holds up no call."""

import textwrap

import pytest

HELPERS = '''
signal.alarm(40)  # a call that hangs fails the test

def worker_of(run):
    return json.loads(ctl("show", run.run_id, "--json"))["supervisor_pid"]

def children(pid):
    return [*map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())]

def stop(pid):
    os.kill(pid, signal.SIGSTOP)

def hold(pid):
    """As a debugger does. SIGCONT does not end that."""
    code = (
        f"import ctypes; trace = ctypes.CDLL(None).ptrace; seize, interrupt = 0x4206, 0x4207;"
        f"print(trace(seize, {pid}, 0, 0) or trace(interrupt, {pid}, 0, 0), flush=True); input()"
    )
    debugger = subprocess.Popen([sys.executable, "-c", code], stdin=-1, stdout=-1, stderr=subprocess.DEVNULL)
    assert debugger.stdout.readline() == b"0\\n"
    until(lambda: ") t " in Path(f"/proc/{pid}/stat").read_text())
    return debugger
'''


def check(account, code):
    account.check(HELPERS + textwrap.dedent(code))


def test_an_idle_worker_and_its_spawner(me):
    check(
        me,
        """
        worker = worker_of(agent_run.run(["true"]))
        for pid in (worker, children(worker)[0]):
            stop(pid)
            assert agent_run.run(["true"], timeout=20).outcome == "exited"
            stop(pid)
            assert asyncio.run(agent_run.arun(["true"], timeout=20)).outcome == "exited"
        """,
    )


@pytest.mark.thorough
def test_in_the_middle_of_a_run(me):
    check(
        me,
        """
        worker = worker_of(agent_run.run(["true"]))
        talker = ["sh", "-c", "while echo; do :; done"]  # so that the caller's wait is never idle
        once = __import__("functools").cache(stop)
        done = agent_run.run(talker, timeout=0.2, on_output=lambda _: once(worker), max_output=0)
        assert done.code == "timeout" and once.cache_info().misses
        once.cache_clear()
        quiet = ["sh", "-c", "echo; exec sleep 60"]
        done = asyncio.run(agent_run.arun(quiet, timeout=0.2, on_output=lambda _: once(worker)))
        assert done.code == "timeout" and once.cache_info().misses
        """,
    )


def test_init_in_the_middle_of_a_run(me):
    check(
        me,
        """
        run = agent_run.start(["sh", "-c", "until [ -e go ]; do sleep 0.02; done"], profile="readonly")
        stop(children(worker_of(run))[1])
        Path("go").touch()
        assert run.wait().outcome == "exited"
        """,
    )


@pytest.mark.thorough
def test_a_sandbox(me):
    check(
        me,
        """
        async def main():
            async with agent_run.AsyncSandbox() as box:
                stop(worker := worker_of(box))
                assert (await box.exec(["sleep", "60"], timeout=0.1)).code == "timeout"
                stop(worker)
                async with box.effect("act"):
                    stop(worker)
                stop(worker)
        asyncio.run(main())
        with agent_run.Sandbox() as box:
            worker = worker_of(box)
            stop(children(worker)[-1])  # the keeper
            for call in (lambda: box.exec(["true"]), lambda: box.start(["true"]).wait(), box.report):
                stop(worker)
                call()
            stop(worker)
        """,
    )


@pytest.mark.thorough
def test_a_worker_that_cannot_be_continued_is_killed(me):
    if me.uid:
        pytest.skip("Yama may keep an ordinary account from attaching")
    check(
        me,
        """
        with hold(held := worker_of(agent_run.run(["true"]))):
            run = agent_run.start(["sh", "-c", f"exec {SLEEPER}"])
        assert worker_of(run) != held
        with hold(worker_of(run)):
            assert run.wait().outcome == "lost" and not alive()
        """,
    )
