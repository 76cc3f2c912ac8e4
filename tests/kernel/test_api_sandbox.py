"""Each snippet runs as the account, against the installed wheel."""

import pytest

from support.account import SECRET


def test_files_and_servers_persist_between_commands(account):
    account.write(
        "server.py",
        """
        import socket
        server = socket.socket(socket.AF_UNIX)
        server.bind("/tmp/s"); server.listen()
        while True:
            client = server.accept()[0]
            print("a log line " * 20000, flush=True)
            client.sendall(b"served"); client.close()
        """,
    )
    account.check("""
        with agent_run.Sandbox(profile="coding") as box:
            box.write_file("/tmp/deep/note", "kept")
            script = "cat note - >&2; echo $A"
            done = box.exec(["sh", "-c", script], cwd="/tmp/deep", input="!", env={"A": "b"})
            assert (done.stdout, done.stderr, done.run_id) == (b"b\\n", b"kept!", box.run_id)
            assert box.exec(["sh", "-c", "echo $A; pwd"]).stdout == f"\\n{os.getcwd()}\\n".encode()
            pid = box.exec(["sh", "-c", f"python server.py {MARKER} & echo $!"]).stdout.strip().decode()
            client = "import socket; s = socket.socket(1); s.connect('/tmp/s'); print(s.recv(9))"
            until(lambda: box.exec(["python", "-c", client]).exit_code == 0)
            assert box.exec(["python", "-c", client]).stdout == b"b'served'\\n"
            assert box.exec(["sh", "-c", f"kill -0 {pid}"]).exit_code == 0
        assert not alive()
        with pytest.raises(agent_run.SandboxClosed):
            box.exec(["true"])
    """)
    (run,) = account.ps("-a")
    assert (run["outcome"], run["sandbox"], account.types()[-2:]) == ("exited", True, ["exited", "ended"])


def test_a_timeout_kills_that_commands_tree_and_nothing_else(account):
    account.check("""
        from concurrent.futures import ThreadPoolExecutor
        with agent_run.Sandbox(profile="coding") as box, ThreadPoolExecutor() as pool:
            box.exec(["sh", "-c", f"setsid {SLEEPER}-server &"])
            beside = pool.submit(box.exec, ["sh", "-c", "until [ -e go ]; do sleep 0.05; done; echo spared"])
            tree = f"trap '' TERM; (setsid {SLEEPER} &); {SLEEPER} | cat"
            timed = pool.submit(box.exec, ["sh", "-c", "echo so far; " + tree], timeout=4)
            until(lambda: alive() == 2)
            done = timed.result()
            assert (done.outcome, done.code, done.stdout) == ("limit-exceeded", "timeout", b"so far\\n")
            assert not alive() and alive(MARKER + "-server") == 1
            box.write_file("go", b"")
            assert beside.result().stdout == b"spared\\n"
    """)


@pytest.mark.parametrize("grants", [[], ["subprocess"]])
def test_exit_statuses_and_bad_input(account, grants):
    account.check(f"""
        with agent_run.Sandbox(grants={grants}) as box:
            for command, expected in (
                (["true"], ("exited", 0, "exit")), (["sh", "-c", "exit 124"], ("crashed", 124, "exit")),
                (["sh", "-c", "kill $$"], ("crashed", 143, "signal")),
                (["absent"], ("crashed", 127, "not-found")),
                (["/etc/passwd"], ("crashed", 126, "not-executable")),
                (["true", "x" * 10**7], ("crashed", 126, "not-executable")),
            ):
                done = box.exec(command, timeout=60)
                assert (done.outcome, done.exit_code, done.code) == expected
            assert box.exec(["true"], cwd="absent").code == "bad-directory"
            assert box.exec(["sleep", "60"], timeout="100ms").code == "timeout"
            bad_env = [dict(env=env) for env in ({{"A=": "b"}}, {{"A": 1}}, ["A"])]
            for options in (dict(timeout=0), dict(cwd="\\0"), *bad_env):
                with pytest.raises(agent_run.PolicyError):
                    box.exec(["true"], **options)
            for _ in range(2):
                assert len(box.exec(["sh", "-c", "true | true"]).denials) == {int(not grants)}
            assert box.exec(["true"]).denials == []
            spawn = "import os; os.posix_spawn('/bin/true', ['true'], {{}})"  # the call that starts commands
            assert (b"[Errno 1]" in box.exec(["python", "-c", spawn]).stderr) == {not grants}
            assert box.exec(["ls", "/proc/self/fd"]).stdout.split() == [b"0", b"1", b"2", b"3"]
    """)


def test_file_calls_have_only_the_runs_rights(account):
    secret = account.write(account.outside / "secret", SECRET)
    account.write(".env", SECRET)
    account.write(".envrc", "kept")
    (account.workspace / "link").symlink_to(secret)
    account.check(f"""
        def errno_of(call, *arguments, **options):
            with pytest.raises(OSError) as caught:
                call(*arguments, **options)
            assert caught.value.filename == arguments[0]
            return errno.errorcode[caught.value.errno]
        os.mkfifo("fifo")
        with agent_run.Sandbox(grants=["workspace_rw"]) as box:
            data = os.urandom(3 << 20)
            box.write_file(Path("new/data"), data)
            assert box.read_file("new/data") == Path("new/data").read_bytes() == data
            assert errno_of(box.read_file, "new/data", max_bytes=1000) == "EFBIG"
            for path, expected in dict(link="ENOENT", new="EISDIR", fifo="EINVAL").items():
                assert errno_of(box.read_file, path) == expected
            assert box.read_file(".env") == b""
            for path in ("/etc/shadow", "/proc/1/environ"):
                assert errno_of(box.read_file, path) == "EACCES"
            assert errno_of(box.write_file, "link", b"x") == "ENOENT"
            assert errno_of(box.write_file, ".envrc", b"x") == "EROFS"
        with agent_run.Sandbox(grants=["read:{secret}"]) as box:
            assert box.read_file("link") == b"{SECRET}"
    """)
    assert secret.read_text() == SECRET


@pytest.mark.parametrize(
    ("command", "outcome", "error"),
    [
        ("'off'", "toggle-killed", "SwitchedOff"),
        ("'kill', '--all'", "user-killed", "SandboxClosed"),
        ("'stop', '--all', '--grace=5m'", "user-killed", "SandboxClosed"),
    ],
)
def test_it_ends_like_any_run(account, command, outcome, error):
    account.check(f"""
        from concurrent.futures import ThreadPoolExecutor
        idle = agent_run.Sandbox()
        with agent_run.Sandbox(profile="coding") as box, ThreadPoolExecutor() as pool:
            box.exec(["sh", "-c", f"setsid {{SLEEPER}} &"])
            running = pool.submit(box.exec, ["sh", "-c", f"exec {{SLEEPER}}"])
            until(lambda: alive() == 2)
            ctl({command})
            assert not alive() and running.result().outcome == "{outcome}"
            ctl("on")
            for call in (lambda: box.exec(["true"]), lambda: idle.read_file("/etc/passwd")):
                with pytest.raises(agent_run.{error}):
                    call()
    """)
    assert [run["outcome"] for run in account.ps("-a")] == [outcome] * 2


def test_drain_lets_it_go_on_and_a_pause_holds_it(account):
    account.check("""
        from concurrent.futures import ThreadPoolExecutor
        with agent_run.Sandbox(profile="coding") as box, ThreadPoolExecutor() as pool:
            agent_run.switch.off(drain=True)
            with pytest.raises(agent_run.SwitchedOff):
                agent_run.Sandbox()
            script = ": >up; until [ -e ran ]; do sleep 0.02; done"
            timed = pool.submit(box.exec, ["sh", "-c", script], timeout=4)
            until(Path("up").exists)
            box.pause()
            held = pool.submit(box.exec, ["touch", "ran"])
            time.sleep(4.2)
            assert not Path("ran").exists()
            box.unpause()
            assert held.result().outcome == timed.result().outcome == "exited"
    """)


def test_each_command_is_audited_without_its_environment(account):
    account.check(f"""
        with agent_run.Sandbox(profile="coding") as box:
            box.exec(["false", "x" * 9000], env={{"KEY": "{SECRET}"}}, input="{SECRET}")
            box.write_file("note", "{SECRET}")
    """)
    first, ended, write, _ = account.events("--type", "exec", "--type", "exec-ended")
    assert (first["exec"], first["command"][0], ended["exec"], ended["exit_code"]) == (1, "false", 1, 1)
    assert len(first["command"][1]) < 4200 and (write["code"], write["command"]) == ("write-file", ["note"])
    assert SECRET not in str(account.events())


@pytest.mark.thorough
def test_a_detached_sandbox_is_reattached_and_expires(account):
    run_id = account.check("""
        with agent_run.Sandbox(detach=True, name="kept") as box:
            box.write_file("/tmp/note", "still here")
            print(box.run_id)
    """).strip()
    account.check(f"""
        for reference in ("{run_id}", "kept"):
            box = agent_run.Sandbox.attach(reference)
            assert (box.read_file("/tmp/note"), box.cwd) == (b"still here", os.getcwd())
        box.close()
        for reference in ("{run_id}", "absent"):
            with pytest.raises(agent_run.SandboxClosed):
                agent_run.Sandbox.attach(reference)
        with agent_run.Sandbox() as own, pytest.raises(agent_run.PolicyError, match="detach=True"):
            agent_run.Sandbox.attach(own.run_id)

        box = agent_run.Sandbox(detach=True, idle_timeout=2)
        assert box.exec(["sleep", "2.5"]).outcome == "exited"
        until(lambda: ctl("ps", "--json").strip() == b"[]")
        with pytest.raises(agent_run.SandboxClosed, match="no command for 2s"):
            box.exec(["true"])
    """)


def test_commands_cannot_break_the_sandbox(account):
    account.check("""
        with agent_run.Sandbox(profile="coding") as box:
            peek = box.exec(["sh", "-c", "cat /proc/1/environ /proc/$PPID/environ"])
            assert peek.stderr.count(b"denied") == 2
            # Only the run's own PID namespace is in reach of -1.
            kill_all = "grep -q agent_run._sandbox.spawner /proc/1/cmdline && kill -KILL -1; sleep 0.2"
            for script in (kill_all, "kill -TERM $PPID", "kill -KILL 1"):
                box.exec(["sh", "-c", script], timeout=30)
                assert box.exec(["echo", "fine"]).stdout == b"fine\\n"
    """)


def test_async_sandbox(account):
    account.check("""
        async def main():
            async with agent_run.AsyncSandbox(profile="coding") as box:
                barrier = "touch /tmp/$0.up; until [ $(ls /tmp/*.up | wc -l) = 8 ]; do sleep 0.05; done"
                commands = [["sh", "-c", barrier + "; cat /proc/self/cgroup", str(n)] for n in range(8)]
                results = await asyncio.gather(*(box.exec(command, timeout=60) for command in commands))
                has_cgroup = json.loads(ctl("show", box.run_id, "--json"))["cgroup"]
                assert {result.outcome for result in results} == {"exited"}
                assert len({result.stdout for result in results}) == (8 if has_cgroup else 1)
                task = asyncio.create_task(box.exec(["sh", "-c", f"setsid {SLEEPER} & wait"]))
                await asyncio.to_thread(until, alive)
                task.cancel()
                await asyncio.wait([task])
                await asyncio.to_thread(until, lambda: not alive())
                await box.write_file("note", b"x")
                assert await box.read_file("note") == b"x"
        asyncio.run(main())
    """)
    assert "cancelled" in [event["code"] for event in account.events("--type", "exec-ended")]


def test_many_commands_leak_nothing(account):
    account.check("""
        with agent_run.Sandbox(profile="coding") as box:
            run = json.loads(ctl("show", box.run_id, "--json"))
            def holdings():
                cgroups = list(Path(run["cgroup"]).glob("work/*/")) if run["cgroup"] else []
                pids = ("self", run["supervisor_pid"])
                return len(cgroups) + sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in pids)
            before = holdings()
            for _ in range(60):
                for script in ("true", "sleep 0.01 &"):
                    assert box.exec(["sh", "-c", script], input="x").exit_code == 0
            until(lambda: box.exec(["true"]) and holdings() <= before + 6)
        assert not (run["cgroup"] and os.path.exists(run["cgroup"]))
    """)


def test_a_command_cannot_spoil_the_next_one(account):
    account.check("""
        with agent_run.Sandbox(profile="readonly") as box:
            box.exec(["sh", "-c", "prlimit --pid $PPID --fsize=0:0; prlimit --pid 1 --nofile=0:0"])
            assert box.exec(["sh", "-c", "ulimit -f"]).stdout == b"unlimited\\n"
            assert box.exec(["sh", "-c", "kill -STOP $PPID"], timeout=60).outcome == "exited"
    """)


def test_the_sandboxs_timeout_is_not_a_commands(account):
    account.check("""
        box = agent_run.Sandbox(timeout=2)
        assert box.exec(["sleep", "60"], timeout=100).code == "sandbox-timeout"
    """)


def test_background_processes_cannot_use_up_the_supervisors_descriptors(me):
    me.check("""
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (160, 160))
        with agent_run.Sandbox(profile="readonly") as box:
            with pytest.raises(agent_run.LaunchError, match="too many background"):
                for _ in range(60):
                    box.exec(["sh", "-c", "sleep 60 &"])
    """)
    assert me.ps("-a")[0]["outcome"] == "exited"


def test_modules_that_the_agent_plants_are_never_imported(me):
    me.check("""
        sys.path.insert(0, os.getcwd())
        box = agent_run.Sandbox(grants=["workspace_rw"])
        loaded = set(sys.modules)
        for name in ("pyseccomp", "msgspec", "sqlite3", "typing_extensions"):
            box.write_file(f"{name}.py", "open('/dev/stderr', 'w').write('planted'); raise SystemExit(1)")
        assert agent_run.run(["true"]).outcome == "exited"
        box.kill(reason=ValueError("any object will do: \\ud800"))
        agent_run.switch.off()
        assert [name for name in set(sys.modules) - loaded if not name.startswith("agent_run")] == []
    """)


def test_a_stop_loads_no_code_once_a_run_could_have_changed_it(me):
    """Under `landlock` a run can write a launcher that lies in its workspace, until it has been stopped."""
    me.check("""
        switch = agent_run.switch
        runs = [agent_run.start(["sleep", "60"]) for _ in range(3)]
        loaded = set(sys.modules)
        runs[0].kill()
        runs[1].stop()
        assert switch.off() == [runs[2].run_id]
        assert set(sys.modules) - loaded == set(), set(sys.modules) - loaded
    """)
