"""Sandbox.start. Each snippet runs as the account, against the installed wheel."""

import textwrap

import pytest

from support.background import PRELUDE, REPL, TERMINAL


@pytest.fixture(params=["namespaces", "landlock"])
def isolation(request):
    return request.param


@pytest.fixture
def account(request, isolation):
    """Where the tests run as root, one backend gets a cgroup, and the other an ordinary user with none."""
    return request.getfixturevalue("me" if isolation == "namespaces" else "user")


@pytest.fixture
def check(account, isolation):
    """Runs a snippet in which `sandbox()` opens one with this backend."""
    return lambda code: account.check(f"ISOLATION = {isolation!r}\n{PRELUDE}\n{textwrap.dedent(code)}")


def test_a_dev_server_serves_other_commands_until_it_is_killed(check, account):
    account.write("index.html", "hello")
    check("""
        with sandbox() as box:
            log, spared = Log(), box.start(["sh", "-c", f"exec {SLEEPER}-spared"])
            script = f"setsid {SLEEPER} & python -um http.server 8000 --bind 127.0.0.1"
            server = box.start(["sh", "-c", script], on_output=log)
            log.wait_for(b"Serving HTTP")
            fetch = ["curl", "-s", "http://127.0.0.1:8000/"]
            assert box.exec(fetch).stdout == b"hello"
            log.wait_for(b'"GET / HTTP/1.1" 200')
            assert {chunk.stream for chunk in log if b"GET" in chunk} == {"stderr"}
            with pytest.raises(TimeoutError, match="still running"):
                server.wait("10ms")
            until(lambda: alive() and alive(MARKER + "-spared"))
            server.kill()
            assert not alive() and alive(MARKER + "-spared") and box.exec(fetch).exit_code == 7
            done = server.wait(0)
            assert (done.outcome, done.code, done.exit_code) == ("user-killed", "killed", 137)
            assert b"Serving HTTP" in done.stdout and b"GET" in done.stderr
            server.kill()
        assert not alive(MARKER + "-spared") and spared.wait().code == "closed"
    """)
    ended = account.events("--type", "exec-ended")
    assert [event["code"] for event in ended] == ["exit", "killed", "exit", "closed"]


def test_kill_reaches_what_a_command_that_has_ended_left_running(check):
    check("""
        def daemon(box, line, then="", **more):
            return box.start(["sh", "-c", f"trap '' HUP; setsid {line} & {then}"], **more)

        with sandbox() as box:
            (earlier := box.start(["true"])).wait()
            daemon(box, f"{SLEEPER}-spared").wait()
            box.exec(["sh", "-c", f"{SLEEPER}-spared &"])
            until(lambda: alive(MARKER + "-spared") == 2)
            earlier.kill()
            for tty in (False, True):
                assert (server := daemon(box, SLEEPER, tty=tty)).wait().outcome == "exited"
                until(alive)
                if tty:
                    box.pause()
                server.kill()
                assert not alive() and server.wait().outcome == "exited"
            box.unpause()

            # on_output is so slow that the command has ended by itself.
            def once_ended(pid):
                until(lambda: alive() and box.exec(["sh", "-c", f"kill -0 {int(pid)}"]).exit_code)
                raise ZeroDivisionError
            pytest.raises(ZeroDivisionError, daemon(box, SLEEPER, "echo $$", on_output=once_ended).wait)
            assert not alive() and alive(MARKER + "-spared") == 2
        server.kill()
    """)


def test_a_repl_in_a_terminal(check):
    check(f"OPTIONS = dict(grants=[])\n{REPL}")


@pytest.mark.parametrize("isolation", ["namespaces"])
def test_a_repl_where_no_process_of_ours_stays_behind(check, account):
    if account.run("--pids", "20", "true").returncode == 125:
        pytest.skip("this account cannot limit pids here")
    check(f"OPTIONS = dict(pids=20)\n{REPL}")


def test_the_terminal_is_a_real_one(check):
    check(TERMINAL)


def test_a_shell_has_job_control_and_nohup_works(check):
    check("""
        with sandbox() as box:
            shell = box.start(["bash", "--norc"], tty=True, on_output=(log := Log()), env={"PS1": "ready>"})
            shell.write(f"{SLEEPER}\\n")
            until(alive)
            shell.write("\\x1a")
            log.wait_for(b"Stopped")
            shell.write("kill -9 %1; echo to-$((6 * 7)) >/dev/stderr; exec false\\n")
            assert shell.wait().exit_code == 1 and b"to-42" in shell.wait().stdout
            until(lambda: not alive())

            script = f"trap '' HUP; trap exit INT; {SLEEPER} & echo up; wait"
            parent = box.start(["sh", "-c", script], tty=True, on_output=(log := Log()))
            log.wait_for(b"up")
            until(alive)
            parent.write("\\x03")
            parent.wait()
            assert box.exec(["sleep", "0.1"]).exit_code == 0 and alive()
    """)


def test_a_terminal_gives_no_further_power(check):
    check("""
        fork = "import os; os.fork() and os.wait()"
        typing = "import fcntl, termios; fcntl.ioctl(0, termios.TIOCSTI, b'x')"
        for grants, forks in (([], False), (["subprocess"], True)):
            with sandbox(grants=grants) as box:
                done = box.start(["python", "-c", fork], tty=True).wait()
                assert forks == (done.exit_code == 0) == (not done.denials) != (b"[Errno 1]" in done.stdout)
                assert b"[Errno 1]" in box.start(["python", "-c", typing], tty=True).wait().stdout
                listing = "import os; print([n for n in range(99) if os.path.exists(f'/dev/fd/{n}')])"
                assert box.start(["python", "-c", listing], tty=True).wait().stdout == b"[0, 1, 2]\\r\\n"
                master, other = os.openpty()
                peek = f"import os; assert os.stat({os.ttyname(other)!r}).st_dev == {os.fstat(other).st_dev}"
                peek += f"; open({os.ttyname(other)!r})"
                assert box.start(["python", "-c", peek], tty=True).wait().exit_code == 1
                subprocess.run(["python", "-c", peek], check=True, capture_output=True)
    """)


def test_input(check):
    check("""
        from concurrent.futures import ThreadPoolExecutor
        with sandbox() as box, ThreadPoolExecutor() as pool:
            data, cat = os.urandom(3 << 20), box.start(["cat"])
            cat.write(data)
            cat.write("é")
            cat.close_input()
            cat.close_input()
            with pytest.raises(BrokenPipeError, match="was closed"):
                cat.write("late")
            assert (cat.wait().outcome, cat.wait().stdout) == ("exited", data + "é".encode())

            closer = box.start(["sh", "-c", "exec <&-; sleep 60"])
            with pytest.raises(BrokenPipeError):
                closer.write(data)

            # What it leaves behind holds its input open, and does not read it.
            leaver = box.start(["sh", "-c", "exec 3<&0; sleep 60 <&3 & head -c1"])
            with pytest.raises(BrokenPipeError, match="has ended"):
                leaver.write(data)

            for tty in (False, True):
                deaf = box.start(["sh", "-c", "head -c1 >/dev/null; : >$0; sleep 60", str(tty)], tty=tty)
                writing = pool.submit(deaf.write, b"line\\n" * 10**6)
                until(Path(str(tty)).exists)
                deaf.kill()
                assert isinstance(writing.exception(), BrokenPipeError)

            twice = box.start(["sh", "-c", "cat >first; cat"], tty=True)
            twice.write("no newline")
            twice.close_input()
            assert twice.wait().exit_code == 0 and Path("first").read_text() == "no newline"
    """)


def test_a_write_need_not_wait_for_ever(me):
    me.check("""
        from agent_run._api import background
        background._PATIENCE_IN_ON_OUTPUT = 0.05
        with agent_run.Sandbox(profile="coding") as box:
            deaf = box.start(["sleep", "60"])
            deaf.write("this fits", timeout=0)
            pytest.raises(TimeoutError, deaf.write, bytes(3 << 20), timeout="20ms").match("not reading")
            deaf.close_input()

            # cat waits for on_output, which waits for cat.
            cat = box.start(["cat"], on_output=lambda _: cat.write(bytes(3 << 20)))
            cat.write("go")
            pytest.raises(TimeoutError, cat.wait).match("not reading")
    """)


@pytest.mark.parametrize(
    ("verb", "outcome"), [("'off'", "toggle-killed"), ("'stop', '--all'", "user-killed")]
)
def test_it_ends_with_the_switch_or_a_stop(check, verb, outcome):
    check(f"""
        with sandbox() as box:
            started = [box.start(["sh", "-c", f"exec {{SLEEPER}}"], tty=tty) for tty in (False, True)]
            until(lambda: alive() == 2)
            ctl({verb})
            assert not alive() and [one.wait().outcome for one in started] == [{outcome!r}] * 2
            with pytest.raises(BrokenPipeError):
                started[0].write("x")
            with pytest.raises((agent_run.SwitchedOff, agent_run.SandboxClosed), match={outcome!r}):
                box.start(["touch", "ran"])
        assert not Path("ran").exists()
    """)


def test_it_can_be_killed_while_paused_and_survives_a_pause(check):
    check("""
        with sandbox() as box:
            doomed, cat = box.start(["sh", "-c", SLEEPER]), box.start(["cat"], tty=True)
            until(alive)
            box.pause()
            doomed.kill()
            assert not alive()
            cat.write("typed\\n")
            box.unpause()
            cat.close_input()
            assert cat.wait().stdout == b"typed\\r\\n" * 2
    """)


def test_output_that_nobody_reads_neither_blocks_nor_piles_up(me):
    me.check("""
        import tracemalloc
        with agent_run.Sandbox(profile="coding") as box:
            tracemalloc.start()
            for tty, count in ((False, 100_000_000), (True, 5_000_000)):
                script = f"echo first; head -c {count} /dev/zero; echo last; : >{tty}"
                flood = box.start(["sh", "-c", script], tty=tty, max_output=1000)
                until(Path(str(tty)).exists)
                done = flood.wait()
                assert done.truncated and len(done.stdout) == 1000
                assert done.stdout.startswith(b"first") and done.stdout.rstrip().endswith(b"last")
            assert tracemalloc.get_traced_memory()[1] < 3 << 20
    """)


def test_bad_input_and_failures(me):
    me.check("""
        with agent_run.Sandbox(profile="coding") as box:
            for tty in (False, True):
                absent = box.start(["absent"], tty=tty)
                assert (absent.wait().exit_code, absent.wait().code) == (127, "not-found")
                assert b"was not found" in absent.wait().stderr
                with pytest.raises(BrokenPipeError):
                    absent.write("x")
            assert box.start(["sleep", "60"], timeout="50ms").wait().code == "timeout"
            done = box.start(["sh", "-c", "echo $A; pwd"], env={"A": "b"}, cwd="/usr").wait()
            assert done.stdout == b"b\\n/usr\\n"

            cat, terminal = box.start(["cat"]), box.start(["cat"], tty=True)
            for call in (
                lambda: box.start("cat"), lambda: box.start(["cat"], tty="yes"), lambda: cat.write(None),
                lambda: cat.wait(-1), lambda: cat.resize(10, 10), lambda: terminal.resize(0, 80),
            ):
                with pytest.raises(agent_run.PolicyError):
                    call()

            def with_callback(on_output):
                global own
                own = box.start(["sh", "-c", f"read go; {SLEEPER} & echo up; wait"], on_output=on_output)
                own.write("\\n")
                return own
            assert with_callback(lambda _: own.kill()).wait().code == "killed"
            with pytest.raises(ZeroDivisionError):
                with_callback(lambda _: 1 / 0).wait()
            with pytest.raises(agent_run.Error, match="cannot wait for its own"):
                with_callback(lambda _: own.wait()).wait()
            until(lambda: not alive())
    """)


def test_async(me):
    me.check("""
        async def main():
            async with agent_run.AsyncSandbox(profile="coding") as box:
                chunks, data = asyncio.Queue(), os.urandom(1 << 20)
                cat = await box.start(["cat"], on_output=chunks.put_nowait)
                await cat.write("first")
                assert await chunks.get() == b"first"
                for waiting in (cat.wait(0.01), asyncio.wait_for(cat.wait(), 0.01)):
                    with pytest.raises(TimeoutError):
                        await waiting
                await asyncio.gather(cat.write(data), cat.write(data[::-1]), cat.close_input())
                assert (await cat.wait()).stdout == b"first" + data + data[::-1]

                script = f"read go; stty size; {SLEEPER}"
                deaf = await box.start(["sh", "-c", script], tty=True)
                await deaf.resize(30, 100)
                await deaf.write("\\n")
                await asyncio.to_thread(until, alive)
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(deaf.write(b"line\\n" * 10**6), 0.05)
                with pytest.raises(TimeoutError, match="not reading"):
                    await deaf.write(b"line\\n" * 10**6, timeout=0.01)
                await deaf.kill()
                assert not alive() and b"30 100" in (await deaf.wait(0)).stdout
                left = await box.start(["sleep", "60"])
            assert (await left.wait()).code == "closed"
        asyncio.run(main())
    """)


@pytest.mark.thorough
def test_in_a_detached_sandbox_it_outlives_its_caller_but_keeps_nothing_open(me):
    me.write(
        "serve.sh", "until [ -e go ]; do sleep 0.05; done; head -c 1000000 /dev/zero; : >$1; cat; : >eof"
    )
    me.check("""
        box = agent_run.Sandbox(profile="coding", detach=True, name="kept", idle_timeout=3)
        box.start(["sh", "serve.sh", "terminal"], tty=True)
        async def main():
            await (await agent_run.AsyncSandbox.attach("kept")).start(["sh", "serve.sh", "pipes"])
        asyncio.run(main())
        time.sleep(3.2)
        assert box.exec(["true"]).exit_code == 0
    """)
    me.write("go")
    me.check("until(lambda: ctl('ps', '--json').strip() == b'[]')")
    assert {path.name for path in me.workspace.iterdir()} >= {"terminal", "pipes"}
    ended = [event["code"] for event in me.events("--type", "exec-ended")]
    assert ended == ["exit", "idle", "idle"]


@pytest.mark.thorough
def test_many_leak_nothing(check):
    check("""
        with sandbox() as box:
            run = json.loads(ctl("show", box.run_id, "--json"))
            def holdings():
                return sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in ("self", run["supervisor_pid"]))
            before = holdings()
            for tty in [False, True] * 8:
                box.start(["cat"], tty=tty).kill()
                box.start(["true"], tty=tty).wait()
                box.start(["absent"], tty=tty).wait()
            until(lambda: box.exec(["true"]) and holdings() <= before + 6 and threading.active_count() == 1)
    """)
