"""The guest socket: stopping between actions, and limits that need no person."""

import json

import pytest

from support.account import succeeded, wait_until
from support.agents import agent


def test_the_flag_comes_first_and_is_enough(account, backend):
    code = """
        signal.signal(signal.SIGTERM, lambda *_: say("signal"))
        say(guest.should_stop())
        until(guest.should_stop)
        guest.checkpoint({"saved": True})
        try:
            with guest.effect("late"):
                say("began")
        except guest.StopRequested:
            say("refused")
    """
    wrapper, run = account.start(*backend, *agent(code))
    succeeded(account.ctl("pause", "--all"))
    succeeded(account.ctl("stop", "--all", "--grace", "60"))
    assert (wrapper.stdout.read(), wrapper.wait(60)) == ("refused\n", 123)
    assert account.ctl_json("effects", run["id"]) == []


def test_no_signal_comes_during_an_effect_and_the_kill_is_unconditional(me):
    code = """
        signal.signal(signal.SIGTERM, lambda *_: say("signal"))
        with guest.effect("slow"):
            say("up")
            until(guest.should_stop)
            time.sleep(2.4)
            say("ending")
        time.sleep(0.1)
        time.sleep(60)
    """
    wrapper, _ = me.start(*agent(code))
    succeeded(me.ctl("stop", "--all", "--grace", "4"))
    assert wrapper.stdout.read().split() == ["ending", "signal"]
    wrapper, run = me.start(*agent("with guest.effect('stuck'): say('up'); time.sleep(60)"))
    succeeded(me.ctl("stop", "--all", "--grace", "0.3"))
    assert (me.show(run["id"])["exit_code"], me.ctl_json("effects", run["id"])[0]["state"]) == (
        137,
        "unknown",
    )
    assert "is unknown" in wrapper.stderr.read()


def test_outside_a_run_it_does_no_harm(me):
    code = """
        guest.checkpoint(1); guest.heartbeat(); guest.report(turns=1)
        guest.claim("c", release=["false"]); guest.defer("d", command=["touch", "sent"])
        with guest.effect("e", tier=3) as effect:
            say(guest.should_stop(), guest.last_checkpoint(), effect.already_done)
    """
    assert succeeded(me.call("python", *agent(code)[2:])) == "False None False\n"
    assert not me.state.exists() and not (me.workspace / "sent").exists()


def test_a_shell_script_can_use_the_socket(me, needs):
    needs("socat")
    script = """
        ask() { echo "$1" | socat -t 60 - "UNIX-CONNECT:$AGENT_RUN_SOCKET"; }
        ask '{"op": "checkpoint", "state": [1]}'; ask '{"op": "last_checkpoint"}'; ask '{"op": "should_stop"}'
    """
    answers = map(json.loads, succeeded(me.run_shell(script)).splitlines())
    assert list(answers) == [{"ok": True}, {"ok": True, "state": [1]}, {"ok": True, "stop": False}]


def test_a_flood_or_garbage_harms_neither_the_supervisor_nor_a_stop(me):
    code = r"""
        import json, random, socket, threading
        def connect():
            connection = socket.socket(socket.AF_UNIX)
            connection.connect(os.environ["AGENT_RUN_SOCKET"])
            return connection
        def ask(line):
            with connect() as connection:
                try:
                    connection.sendall(line + b"\n")
                except OSError:
                    pass
                return json.loads(connection.makefile("rb").readline())
        noise = random.Random(1).randbytes(500).replace(b"\n", b"")
        deep = b'{"op":"checkpoint","state":' + b"[" * 100_000 + b"]" * 100_000 + b"}"
        odd = [b'{"op":"report","turns":-1}', b'{"op":"result","effect":"x"}']
        odd.append(b'{"op":"claim","name":"\\ud800","release":["x"]}')
        for line in (noise, b"[]", b'{"op":"nothing"}', deep, b"x" * (3 << 20), *odd):
            assert ask(line)["ok"] is False, line
        def flood(line):
            connection, deadline = connect(), time.monotonic() + 40
            threading.Thread(target=connection.makefile("rb").read, daemon=True).start()
            while time.monotonic() < deadline:
                connection.sendall(line * 100)
        for line in (b'{"op":"checkpoint","state":1}\n', b'{"op":"heartbeat"}\n', b"?\n"):
            threading.Thread(target=flood, args=[line], daemon=True).start()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        idle = [connect() for _ in range(400)]
        say("up")
        time.sleep(40)
        say("outlasted")
    """
    wrapper, run = me.start("--grace", "0.5", *agent(code))
    wrapper.terminate()  # this stop is the supervisor's own to carry out
    assert (wrapper.wait(60), wrapper.stdout.read()) == (143, "")
    assert me.show(run["id"])["exit_code"] == 137


@pytest.mark.parametrize(
    ("budget", "turn", "turns"),
    [
        ("turns=3", "guest.report(turns=1)", 3),
        ("tokens=1k", "guest.report(tokens=400)", 2),
        ("errors=2/1m", "guest.report(errors=1)", 2),
        ("tool:search=2", "with guest.effect('search'), guest.effect('other'): pass", 2),
    ],
)
def test_budgets_count_across_restarts(me, budget, turn, turns):
    code = f"{turn}\nguest.should_stop() or say('turn')\nsys.exit(1)"
    done = me.run("--budget", budget, "--restart=on-crash", "--backoff=0", *agent(code))
    assert (done.returncode, done.stdout.count("turn")) == (124, turns) and "budget" in done.stderr


def test_a_lease_needs_heartbeats(me):
    code = "for _ in range(25): guest.heartbeat(); time.sleep(0.1)\nsay('kept')\ntime.sleep(60)"
    done = me.run("--lease", "2s", "--grace", "0", *agent(code))
    assert (done.returncode, done.stdout) == (124, "kept\n")
    assert me.events("--type", "limit-exceeded")[0]["code"] == "lease"


def test_a_health_check_runs_inside_and_ends_a_sick_run(account, backend):
    check = 'echo >>checks; test ! -e "$TMPDIR/sick" && kill -0 "$(cat pid)"'
    script = 'echo $$ >pid; until [ "$(wc -l <checks)" -gt 5 ]; do sleep 0.05; done; '
    script += 'echo well; touch "$TMPDIR/sick"; sleep 60'
    account.write("checks")
    done = account.run_shell(script, *backend, "--health-cmd", check, "--health-interval", "0.1")
    assert (done.returncode, done.stdout) == (124, "well\n") and "health check failed" in done.stderr


def test_a_sandbox_has_health_checks_too(me):
    me.check("""
        with agent_run.Sandbox(profile="coding", health_cmd="test ! -e sick", health_interval=0.05) as box:
            assert box.exec(["sleep", "0.6"]).exit_code == 0
            assert box.exec(["sh", "-c", "touch sick; sleep 60"]).code == "health"
    """)


@pytest.mark.thorough
def test_a_breaker_counts_across_runs_and_tries_again(me):
    profile = me.write(me.outside / "p.toml", 'breaker_failures = 2\nbreaker_cooldown = "3s"')
    code = """
        try:
            with guest.effect("search"):
                assert sys.argv[1] == "works"
            say("done")
        except (AssertionError, guest.Refused) as error:
            say(getattr(error, "code", "failed"))
    """

    def call(how, *options):
        return succeeded(me.run("--profile", profile, *options, *agent(code), how)).strip()

    assert [call(how) for how in ("fails", "works", "fails", "fails")] == [
        "failed",
        "done",
        "failed",
        "failed",
    ]
    (breaker,) = me.ctl_json("status")["breakers"]
    assert (breaker["tool"], breaker["state"], call("works")) == ("search", "open", "breaker-open")
    assert call("works", "--tenant", "other") == "done"
    wait_until(lambda: "half-open" in me.ctl("status").stdout)
    assert call("works") == "done" and me.ctl_json("status")["breakers"] == []
