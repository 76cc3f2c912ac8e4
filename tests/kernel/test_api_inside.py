"""The Python API in a program that is itself inside a run."""

import os
import signal

import pytest

from support.account import CODING, SECRET, caller_source, processes_with, succeeded, wait_until
from support.servers import Web

DELEGATE = (*CODING, "--grant", "delegate")
both_backends = pytest.mark.parametrize("isolation", ["namespaces", "landlock"])


def start_inside(account, code, *options, env=None, **more):
    program = account.write("program.py", caller_source(code))
    words = ("agent-run", *options, "--env", "MARKER", "--", "python", "-Werror", program)
    return account.spawn(*words, env={"MARKER": account.marker, **(env or {})}, **more)


def check_inside(account, code, *options, **more):
    """The program's own assertions are the test."""
    wrapper = start_inside(account, code, *options, **more)
    stdout, stderr = wrapper.communicate(timeout=100)
    assert wrapper.returncode == 0 and "Traceback" not in stderr and "Warning" not in stderr, stderr
    return stdout


EVERY_CALL = """
    with agent_run.Sandbox(profile="coding") as box:
        assert box.cwd == os.getcwd()
        box.write_file(odd := "deep/\\udcff", big := os.urandom(3 << 20))
        assert box.read_file(odd) == Path(odd).read_bytes() == big
        pytest.raises(FileNotFoundError, box.read_file, "missing")
        line = ["sh", "-c", "cat; echo $A >&2; pwd; exit 3"]
        done = box.exec(line, input="in ", env={"A": "b"}, cwd="deep")
        assert (done.exit_code, done.stdout, done.stderr) == (3, f"in {box.cwd}/deep\\n".encode(), b"b\\n")
        assert box.exec(["missing"]).exit_code == 127
        assert box.exec(["sleep", "60"], timeout=0.1).code == "timeout"

        # What is left running can go on printing, more than a pipe holds.
        later = "until [ -e go ]; do sleep 0.02; done; head -c 300000 /dev/zero && touch printed"
        box.exec(["sh", "-c", f"({later}) &"])
        box.write_file("go", "")
        until(lambda: os.path.exists("printed"))

        for tty in (False, True):
            echo = box.start(["cat"], tty=tty)
            echo.write("typed\\n")
            echo.close_input()
            assert b"typed" in echo.wait(60).stdout
        (sleeper := box.start(["sleep", "60"])).kill()
        assert sleeper.wait().outcome == "user-killed"
        parent = box.start(["sh", "-c", "setsid sleep 60 & echo $!"])
        is_running = ["sh", "-c", f"grep -q sleep /proc/{int(parent.wait().stdout)}/cmdline"]
        until(lambda: box.exec(is_running).exit_code == 0)
        parent.kill()
        assert box.exec(is_running).exit_code != 0

        box.check()
        box.report(turns=1, tokens=5)
        for is_repeat in (False, True):
            with box.effect("send", key="once") as effect:
                assert effect.already_done == is_repeat
    for call in (box.check, lambda: box.exec(["true"]), lambda: box.report(turns=1)):
        pytest.raises(agent_run.SandboxClosed, call).match("exited")
    parent.kill()

    async def main():
        async with agent_run.AsyncSandbox(grants=["subprocess"]) as box:
            results = await asyncio.gather(*(box.exec(["echo", str(n)]) for n in range(20)))
            assert [int(result.stdout) for result in results] == list(range(20))
            is_up = asyncio.Event()
            line = ["sh", "-c", "echo $$ > $TMPDIR/pid; echo up; exec sleep 60"]
            task = asyncio.create_task(box.exec(line, on_output=lambda _: is_up.set()))
            await is_up.wait()
            is_alive = ["sh", "-c", "kill -0 $(cat $TMPDIR/pid)"]
            assert (await box.exec(is_alive)).exit_code == 0
            task.cancel()
            await asyncio.wait([task])
            assert (await box.exec(is_alive)).exit_code == 1
            await box.stop(reason="enough")
            with pytest.raises(agent_run.SandboxClosed, match="user-killed: enough"):
                await box.check()

    asyncio.run(main())
    assert agent_run.run(["cat"], input="once").stdout == b"once"
    (run := agent_run.start(["sleep", "60"])).kill(reason="no more")
    assert (run.wait().outcome, run.wait().reason) == ("user-killed", "no more")
"""


@both_backends
def test_every_call_works_as_it_does_outside(account, isolation):
    check_inside(account, EVERY_CALL, *DELEGATE, "--isolation", isolation)
    *inner, outer = sorted(account.ps("-a"), key=lambda run: run["parent"] is None)
    assert [(run["parent"], run["isolation"]) for run in inner] == [(outer["id"], isolation)] * 4
    assert sorted(run["agent"] for run in inner) == ["cat", "coding", "sandbox", "sleep"]


def test_the_same_source_runs_outside(me):
    me.check(EVERY_CALL)


CANCELS = """
    async def main():
        async with agent_run.AsyncSandbox(grants=["subprocess"]) as box:
            for _ in range(40):  # the next command only sometimes overtakes a kill that is under way
                said = asyncio.Queue()
                line = ["sh", "-c", "echo $$; exec sleep 60"]
                task = asyncio.create_task(box.exec(line, on_output=said.put_nowait))
                is_alive = ["sh", "-c", f"kill -0 {int(await said.get())}"]
                assert (await box.exec(is_alive)).exit_code == 0
                task.cancel()
                await asyncio.wait([task])
                assert (await box.exec(is_alive)).exit_code == 1
    asyncio.run(main())
"""


@pytest.mark.thorough
@both_backends
def test_a_cancelled_command_is_gone_when_its_task_ends(account, isolation):
    check_inside(account, CANCELS, *DELEGATE, "--isolation", isolation)
    account.check(CANCELS)


@both_backends
def test_commands_get_what_was_asked_for_and_nothing_of_the_program(me, isolation, serve):
    port = serve(Web).port
    me.write("sub/file")
    me.write("beside", SECRET)
    code = f"""
        def works(box, *line):
            return box.exec(line).exit_code == 0

        def python(box, code):
            return works(box, sys.executable, "-c", code)

        connect = "import socket; socket.create_connection(('127.0.0.1', {port}), 5)"
        Path(private := os.environ["TMPDIR"], "note").write_text("")
        os.environ["TZ"] = "Asia/Tokyo"
        os.chdir("sub")
        asked = ["workspace_rw", "network:localhost:{port}", "secret:OPENAI_API_KEY", "read:../beside"]
        with agent_run.Sandbox() as bare, agent_run.Sandbox(grants=asked, env=["PLAIN"]) as wide:
            for box, may in (bare, False), (wide, True):
                assert works(box, "touch", "new") == python(box, connect) == may
                assert works(box, "printenv", "PLAIN") == works(box, "printenv", "OPENAI_API_KEY") == may
                assert works(box, "cat", "../beside") == may
                assert box.exec(["printenv", "TZ"]).stdout == b"Asia/Tokyo\\n"
                assert not works(box, "cat", f"{{private}}/note") and not works(box, "ls", "{me.state}")
                assert b"may not start a sub-agent" in box.exec(["agent-run", "true"]).stderr
            stand_in = wide.exec(["printenv", "OPENAI_API_KEY"]).stdout.decode().strip()
            assert stand_in not in (os.environ["OPENAI_API_KEY"], "{SECRET}")
            # Under namespaces, the same path leads to the sandbox's own supervisor.
            as_the_program = {{"AGENT_RUN_SOCKET": os.environ["AGENT_RUN_SOCKET"]}}
            assert bare.exec(["agent-run", "true"], env=as_the_program).exit_code != 0
            assert "{me.state}" not in repr(wide._opened.where)
        pytest.raises(OSError, os.listdir, "{me.state}")
    """
    options = ("--grant", f"network:localhost:{port},secret:OPENAI_API_KEY", "--env", "PLAIN=1")
    check_inside(me, code, *DELEGATE, *options, "--isolation", isolation, env={"OPENAI_API_KEY": SECRET})


def test_what_cannot_be_honoured_is_refused_with_the_fix(me):
    code = """
        pytest.raises(agent_run.PolicyError, agent_run.Sandbox).match("Add: --grant delegate")
    """
    check_inside(me, code, *CODING)
    me.write("hook.toml", 'on_stop = "touch ran"')
    code = """
        for options, fix in [
            (dict(grants=["network"]), "start the parent with: --grant network"),
            (dict(workspace="/tmp"), "Use a directory in the parent's workspace"),
            (dict(isolation="landlock"), "start that run with: --isolation landlock"),
            (dict(tenant="other"), "start that run with: --tenant other"),
            (dict(snapshot=True), "start that run with: --snapshot"),
            (dict(allow_irreversible=True), "Add the names to that run's profile"),
            (dict(profile="hook.toml"), "cannot have on_stop"),
            (dict(publish=8000), "cannot have publish"),
        ]:
            pytest.raises(agent_run.PolicyError, agent_run.Sandbox, **options).match(fix)
        pytest.raises(agent_run.PolicyError, agent_run.start, ["true"], detach=True).match("Only a Sandbox")
        pytest.raises(agent_run.Error, agent_run.switch.off).match("cannot reach the master switch")
        with agent_run.Sandbox(isolation="namespaces", tenant="acme", detach=False, restart="no") as box:
            pytest.raises(agent_run.PolicyError, box.snapshot).match("--snapshot")
    """
    check_inside(me, code, *DELEGATE, "--tenant", "acme", "--isolation", "namespaces")
    assert not (me.workspace / "ran").exists()


def test_a_profile_file_is_read_with_the_programs_rights_and_protected(me):
    me.write("sub/tools.toml", 'extends = "coding"\ngrants = ["read:../data"]\nhide = ["*.pem"]\nenv = ["A"]')
    me.write("sub/key.pem", SECRET)
    me.write("data", "data")
    outside = me.write(me.outside / "profile.toml")
    code = f"""
        os.environ["A"] = "set here"
        with agent_run.Sandbox(profile="sub/tools.toml", workspace="sub") as box:
            assert box.read_file("../data") == b"data"
            assert box.exec(["printenv", "A"]).stdout == b"set here\\n"
            box.write_file("other.toml", "")
            pytest.raises(OSError, box.write_file, "tools.toml", "")
            pytest.raises(PermissionError, box.read_file, "key.pem")
        pytest.raises(agent_run.PolicyError, agent_run.Sandbox, profile="{outside}").match("cannot be read")
    """
    check_inside(me, code, *DELEGATE, "--isolation", "namespaces")
    assert "tools" in [run["agent"] for run in me.ps("-a")]


def test_a_key_keeps_its_upstream_its_rules_and_the_outer_budget(me, serve):
    server = serve(Web)
    route = f'[secrets.MY_KEY]\nupstream = "http://127.0.0.1:{server.port}"\n'
    rules = 'rules = [{{ path = "/{}", action = "deny" }}, {{ action = "allow" }}]'
    outer = me.write(me.outside / "outer.toml", route + rules.format("outer"))
    me.write("inner.toml", route + rules.format("inner"))
    code = """
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        elsewhere = {"MY_KEY": {"upstream": "http://127.0.0.1:1"}}
        pytest.raises(agent_run.PolicyError, agent_run.Sandbox, secrets=elsewhere).match("the outer run's")
        call = "import os, sys, urllib.request as r"
        call += "; r.urlopen(r.Request(os.environ['MY_BASE_URL'] + sys.argv[1]"
        call += ", headers={'Authorization': 'Bearer ' + os.environ['MY_KEY']}))"
        with agent_run.Sandbox(profile="inner.toml", grants=["secret:MY_KEY"]) as box:
            for path in ("/outer", "/inner"):
                assert b"403" in box.exec([sys.executable, "-c", call, path]).stderr
            for path in ("/first", "/second"):
                print(box.exec([sys.executable, "-c", call, path]).exit_code == 0)
    """
    options = ("--profile", outer, "--grant", "secret:MY_KEY", "--budget", "requests=1", "--grace", "60")
    wrapper = start_inside(me, code, *DELEGATE, *options, env={"MY_KEY": SECRET})
    stdout, stderr = wrapper.communicate(timeout=100)
    assert (wrapper.returncode, stdout.split(), len(server.seen)) == (124, ["True", "False"], 1), stderr


HOLDS_A_SANDBOX = """
    box = agent_run.Sandbox(grants=["subprocess"], agent="tools", detach=True)
    box.exec(["sh", "-c", f"{SLEEPER} &"])
    print(box.run_id, flush=True)
    sys.stdin.readline()
"""


@pytest.mark.parametrize("how", ["exit", "off", "supervisor"])
def test_even_a_detached_sandbox_dies_with_the_outer_run(me, backend, how):
    wrapper = start_inside(me, HOLDS_A_SANDBOX, *DELEGATE, *backend, stdin=-1)
    inner = wrapper.stdout.readline().strip()
    assert inner, wrapper.stderr.read()
    wait_until(lambda: processes_with(me.marker))
    if how == "exit":
        wrapper.communicate("\n", timeout=60)
    elif how == "off":
        succeeded(me.ctl("off", "--agent", "python"))
    else:
        wrapper.send_signal(signal.SIGKILL)
        wait_until(lambda: me.show(inner)["outcome"])
    assert processes_with(me.marker) == []
    assert me.show(inner)["outcome"] == {"exit": "user-killed", "off": "toggle-killed"}.get(how, "lost")


def test_a_sandbox_ends_with_its_opener_unless_it_is_detached(me):
    code = """
        def opened(detach):
            code = f"import agent_run, os, time; box = agent_run.Sandbox(detach={detach})"
            code += "; print(box.run_id, flush=True); os.close(1)"
            code += "; os.fork() or time.sleep(60); os._exit(0)"  # its fork holds the connection
            return subprocess.check_output(["python", "-c", code], text=True).strip()

        kept, dropped = opened(True), opened(False)

        def has_ended(run_id):
            try:
                agent_run.Sandbox.attach(run_id)
            except agent_run.PolicyError:
                return False
            except agent_run.SandboxClosed as error:
                return "its caller" in str(error)

        until(lambda: has_ended(dropped))
        assert agent_run.Sandbox.attach(kept).exec(["echo", "still"]).stdout == b"still\\n"
    """
    check_inside(me, code, *DELEGATE)


def test_an_operator_can_stop_and_pause_the_sandbox_alone(me):
    code = """
        box = agent_run.Sandbox(agent="tools")
        for step in (box.pause, box.unpause, box.unpause):
            step()
            print(box.run_id, flush=True)
            sys.stdin.readline()
        for call in (box.check, lambda: box.exec(["true"]), lambda: agent_run.Sandbox(agent="tools")):
            pytest.raises(agent_run.SwitchedOff, call)
    """
    wrapper = start_inside(me, code, *DELEGATE, stdin=-1)

    def state_then(*words):
        state = me.show(inner := wrapper.stdout.readline().strip())["state"]
        for verb in words:
            succeeded(me.ctl(verb, *(["--agent", "tools"] if verb == "off" else [inner])))
        print(file=wrapper.stdin, flush=True)
        return state

    # The program can lift its own pause, but not the operator's.
    assert [state_then(), state_then("pause"), state_then("off")] == ["paused", "running", "paused"]
    assert wrapper.wait(60) == 0, wrapper.stderr.read()


def test_a_stop_with_a_long_grace_does_not_lift_an_operators_pause(me):
    code = """
        box = agent_run.Sandbox(grants=["subprocess", "workspace_rw"])
        line = "trap 'touch woken; exit' TERM; touch up; sleep 60 & wait"
        box.start(["sh", "-c", line])
        until(Path("up").exists)
        print(box.run_id, flush=True)
        if sys.stdin.readline().strip() == "itself":
            box.pause()
        box.stop(grace=60)
    """
    for pauser, wakes in ("operator", False), ("itself", True):
        wrapper = start_inside(me, code, *DELEGATE, stdin=-1)
        inner = wrapper.stdout.readline().strip()
        if pauser == "operator":
            succeeded(me.ctl("pause", inner))
        _, stderr = wrapper.communicate(pauser, timeout=100)
        assert wrapper.returncode == 0, stderr
        assert (me.workspace / "woken").exists() == wakes
        (me.workspace / "up").unlink()


def test_a_terminal_that_is_made_to_block_does_not_hold_up_the_supervisor(me):
    code = """
        import contextlib, threading
        up = threading.Event()
        with agent_run.Sandbox(grants=["subprocess"]) as box:
            deaf = box.start(["sh", "-c", "stty raw -echo; echo up; exec sleep 600"], tty=True,
                             on_output=lambda _: up.set())
            up.wait()
            for _ in range(3):  # until the terminal takes no more
                with contextlib.suppress(TimeoutError):
                    deaf.write(bytes(1 << 20), timeout=0.1)
            master = os.dup(deaf._connection._input)
            os.set_blocking(master, True)
            deaf.close_input()
            for _ in range(3):
                assert box.exec(["sleep", "0.1"]).exit_code == 0
                os.set_blocking(master, True)
            deaf.kill()
    """
    check_inside(me, code, *DELEGATE)


def test_the_programs_own_pause_outlasts_that_of_the_outer_run(me):
    code = """
        (box := agent_run.Sandbox()).pause()
        print(box.run_id, flush=True)
        sys.stdin.readline()
        box.unpause()
        assert box.exec(["true"]).exit_code == 0
    """
    wrapper = start_inside(me, code, *DELEGATE, "--name", "outer", stdin=-1)
    inner = wrapper.stdout.readline().strip()
    for verb in ("pause", "unpause"):
        succeeded(me.ctl(verb, "outer"))
    assert me.show(inner)["state"] == "paused"
    _, stderr = wrapper.communicate("\n", timeout=60)
    assert wrapper.returncode == 0, stderr


def test_calls_leave_nothing_open_in_the_outer_supervisor(me):
    code = """
        for count in (1, 20):
            with agent_run.Sandbox(grants=["subprocess"]) as box:
                for _ in range(count):
                    box.exec(["sh", "-c", "sleep 0.05 &"])
                    box.start(["true"]).wait()
                    box.report(turns=1)
                    box.check()
            pytest.raises(agent_run.SandboxClosed, box.exec, ["true"])
            print(flush=True)
            sys.stdin.readline()
    """
    wrapper = start_inside(me, code, *DELEGATE, stdin=-1)

    def count_open():
        return len(os.listdir(f"/proc/{wrapper.pid}/fd"))

    assert wrapper.stdout.readline(), wrapper.stderr.read()
    after_one = count_open()
    print(file=wrapper.stdin, flush=True)
    assert wrapper.stdout.readline(), wrapper.stderr.read()
    wait_until(lambda: count_open() <= after_one, 10)


def test_what_a_sandbox_spends_counts_against_the_outer_budgets(me):
    code = """
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        for number in (1, 2, 3):
            with agent_run.Sandbox(budget={"tokens": 1000}) as box:
                box.report(tokens=60)
                try:
                    box.check()
                except agent_run.SandboxClosed as error:
                    sys.exit(f"{number}: {error}")
    """
    wrapper = start_inside(me, code, *DELEGATE, "--budget", "tokens=100", "--grace", "60")
    _, stderr = wrapper.communicate(timeout=100)
    assert wrapper.returncode == 124 and "2: the sandbox" in stderr and "tokens=100" in stderr, stderr


def test_an_irreversible_effect_waits_unless_the_sandbox_itself_allows_it(me):
    profile = me.write(me.outside / "outer.toml", 'allow_irreversible = ["send"]')
    code = """
        for allowed in (["send"], None):
            with agent_run.Sandbox(allow_irreversible=allowed) as box, box.effect("send", tier=3):
                print("sent", flush=True)
    """
    wrapper = start_inside(me, code, *DELEGATE, "--profile", profile)
    assert wrapper.stdout.readline() == "sent\n", wrapper.stderr.read()
    (asked,) = wait_until(lambda: [event for event in me.events() if event["type"] == "approval-requested"])
    assert wrapper.poll() is None
    succeeded(me.ctl("approve", asked["effect"]))
    stdout, stderr = wrapper.communicate(timeout=60)
    assert stdout == "sent\n" and f"agent-ctl approve {asked['effect']}" in stderr


def test_bad_messages_are_refused_and_harm_neither_supervisor(me):
    host = me.start_caller("box = agent_run.Sandbox(detach=True); print(box.run_id)")
    stranger = host.communicate(timeout=60)[0].strip()
    code = f"""
        import contextlib, socket
        from agent_run._supervisor.client.inside import GuestChannel

        box, null = agent_run.Sandbox(), os.open("/dev/null", os.O_RDWR)
        good = dict(action="exec", words=["true"], env={{}}, cwd=None, timeout=None, limit=0, caller=1)

        def tried(message, streams=(null,) * 3, run=box.run_id):
            with contextlib.closing(GuestChannel(run)) as channel:
                channel.send_value(message, streams)
                return channel.receive_value()[0]["code"]

        assert tried(good) == "exit"
        assert tried(good, run="{stranger}") == tried(good, run="../x") == "closed"
        for change in (
            dict(action="hold"), dict(action="drain"), dict(words=[]), dict(words=["a\\0"]), dict(words=[1]),
            dict(words=["\\ud800"]), dict(env={{"A=": ""}}), dict(timeout=float("nan")), dict(limit=-1),
            dict(cwd=[]), dict(extra=1),
        ):
            assert tried(good | change) == "bad-request", change
        with socket.socket(socket.AF_UNIX) as other:
            for streams in ([], [null], [null, null, other.fileno()]):
                assert tried(good, streams) == "bad-request"
        assert tried(good, [os.open("program.py", os.O_PATH), null, null]) == "policy"
        for number in (0, -1, 1 << 70, "1"):
            assert tried(dict(action="sweep", process=number), []) == "bad-request"
        assert tried(None) == tried([good]) == "bad-request"
        assert tried(good | dict(words=["x" * (2 << 20)])) == "too-large"
        assert box.exec(["true"]).exit_code == 0
        box.close()
    """
    check_inside(me, code, *DELEGATE)
    assert me.show(stranger)["state"] == "running"
