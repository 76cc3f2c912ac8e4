"""The ledger, and coming back: resume, approvals, claims, the outbox, counter-actions and queues."""

import json
import signal

import pytest

from support.account import CODING, SECRET, processes_with, refusal, succeeded, wait_until
from support.agents import agent

NOTE = "def note(word): return ['sh', '-c', f'echo {word} >>notes']\n"


def notes(account):
    path = account.workspace / "notes"
    return path.read_text().split() if path.exists() else []


def states(account, run):
    return [(effect["name"], effect["state"]) for effect in account.ctl_json("effects", run)]


def with_notes(code):
    *words, source = agent(code)
    return (*CODING, *words, NOTE + source)


def test_a_resumed_run_keeps_its_id_and_budget_and_never_repeats_in_silence(account):
    code = """
        say(guest.last_checkpoint(), os.environ["KEY"], os.environ["AGENT_RUN_ATTEMPT"])
        guest.report(turns=1)
        with guest.effect("first", key="a") as effect:
            say(effect.already_done, effect.result)
            effect.result = 7
        guest.checkpoint("half")
        try:
            with guest.effect("second", key="b") as effect:
                say(effect.already_done)
                effect.already_done or os._exit(1)
        except guest.UnknownEffect:
            sys.exit("unknown")
    """
    assert (
        account.run("--name", "job", f"--env=KEY={SECRET}", "--budget", "turns=3", *agent(code)).returncode
        == 1
    )
    run = account.show("job")["id"]
    assert states(account, run) == [("first", "done"), ("second", "unknown")]
    assert not any(
        SECRET.encode() in path.read_bytes() for path in account.state.rglob("*") if path.is_file()
    )
    assert "KEY" in refusal(account.ctl("resume", "job"))

    def resume():
        assert succeeded(account.ctl("resume", "job", env={"KEY": "new"})) == f"{run}\n"
        return account.ctl("wait", run).returncode

    assert resume() == 1
    succeeded(account.ctl("resolve", account.ctl_json("effects", run)[1]["id"], "done"))
    assert resume() == 0
    log = [line for line in succeeded(account.ctl("logs", run)).splitlines() if "agent-run:" not in line]
    assert log == ["half new 2", "True 7", "unknown", "half new 3", "True 7", "True"]
    assert resume() == 124 and account.types("--run", run).count("ended") == 4
    assert "has spent its budget" in refusal(account.ctl("resume", "job", env={"KEY": "new"}))


def test_resume_is_subject_to_the_switch_and_the_token(me):
    token = me.write(me.outside / "t", succeeded(me.ctl("token", "mint")))
    run = me.detach("--token", token, "sleep", "100")
    assert "has not ended" in refusal(me.ctl("resume", run))
    succeeded(me.ctl("off"))
    assert "switch is off" in refusal(me.ctl("resume", run), 123)
    succeeded(me.ctl("token", "revoke", token))
    done = me.ctl("on", "--resume")
    assert done.returncode == 1 and "was revoked" in done.stderr and me.ps() == []


def test_on_resume_brings_back_only_what_the_switch_killed(me):
    def sleeper(name):
        return me.detach("--name", name, "sleep", "100")

    sleeper("earlier")
    succeeded(me.ctl("off"))
    succeeded(me.ctl("on"))
    wanted, _, _ = map(sleeper, ("wanted", "stopped", "dismissed"))
    me.start_sleeper("--name", "foreground")
    succeeded(me.ctl("kill", "stopped"))
    succeeded(me.ctl("off"))
    succeeded(me.ctl("stop", "dismissed"))
    assert me.ctl_json("on", "--resume")["resumed"] == [wanted]
    assert [(run["name"], run["attempt"]) for run in me.ps()] == [("wanted", 2)]
    assert me.ctl_json("on", "--resume")["resumed"] == []


def test_tier_3_waits_for_a_person_unless_the_profile_allows_it(me):
    code = """
        for name in ("allowed", "approved", "denied", "parked"):
            try:
                with guest.effect(name, tier=3, detail="to \\x1b[2J all"):
                    say(name)
            except guest.Refused as refusal:
                say(refusal)
    """
    profile = me.write(me.outside / "p.toml", 'allow_irreversible = ["allowed"]')
    wrapper, run = me.start("--profile", profile, *agent(code))

    def waiting(name):
        return wait_until(lambda: [e["id"] for e in me.ctl_json("effects") if e["name"] == name])[0]

    first = waiting("approved")
    assert "\x1b" not in me.ctl("effects").stdout and me.ctl_json("status")["awaiting_approval"] == [first]
    succeeded(me.ctl("approve", first[:8]))
    succeeded(me.ctl("deny", waiting("denied"), "--reason", "not today"))
    last = waiting("parked")
    succeeded(me.ctl("off"))
    assert wrapper.stdout.readline() == "approved\n" and "not today" in wrapper.stdout.read()
    assert [state for _, state in states(me, run["id"])] == ["done", "done", "failed", "parked"]
    assert [event["effect"] for event in me.events("--type", "parked")] == [last]
    assert "not awaiting" in refusal(me.ctl("approve", last))


HOLDS = """
    guest.claim("lock", release=note("released"))
    guest.claim("given-back", release=note("wrong"))
    guest.unclaim("given-back")
    guest.defer("mail", command=note("sent"), key="mail")
    say("up")
    if guest.last_checkpoint() is None:
        guest.checkpoint(1)
        exec(sys.argv[1])
"""


@pytest.mark.parametrize(("how", "expected"), [("pass", ["sent", "released"]), ("sys.exit(1)", ["released"])])
def test_a_claim_is_released_after_any_ending_and_the_outbox_fires_after_a_good_one(
    account, backend, how, expected
):
    account.run(*backend, *with_notes(HOLDS), how)
    assert notes(account) == expected


@pytest.mark.parametrize("how", ["kill", "lost"])
def test_a_claim_is_released_without_its_supervisor(me, how):
    wrapper, run = me.start(*with_notes(HOLDS), "time.sleep(60)")
    wrapper.send_signal(signal.SIGSTOP if how == "kill" else signal.SIGKILL)
    if how == "kill":
        succeeded(me.ctl("kill", "--all"))
    assert wait_until(lambda: notes(me)) == ["released"]
    wait_until(
        lambda: states(me, run["id"]) == [("lock", "done"), ("given-back", "dropped"), ("mail", "withheld")]
    )


def test_off_parks_them_and_on_resume_carries_on(me):
    run = me.detach(*with_notes(HOLDS), "say('held'); time.sleep(60)")
    wait_until(lambda: "held" in me.ctl("logs", run).stdout)
    succeeded(me.ctl("off"))
    assert [(e["kind"], e["run"]) for e in me.events("--type", "parked")] == [
        ("claim", run),
        ("deferred", run),
    ]
    assert [state for _, state in states(me, run)] == ["parked", "dropped", "parked"] and notes(me) == []
    succeeded(me.ctl("on", "--resume"))
    wait_until(lambda: notes(me) == ["released", "sent", "released"])


def test_counter_actions_run_newest_first_once_each_with_the_runs_grants(account):
    outside = account.write(account.outside / "tool", f"#!/bin/sh\necho {SECRET}", 0o755)
    code = f"""
        guest.claim("lock", release=note("released"))
        slow = ["sh", "-c", "echo d >>notes; sleep 100"]
        actions = dict(a=note("a"), b=None, c=["{outside}"], d=slow, e=note("e"))
        for name, action in actions.items():
            with guest.effect(name, compensate=action, residue="a trace" if name == "a" else None):
                pass
        try:
            with guest.effect("failed", compensate=note("wrong")):
                raise ValueError
        except ValueError:
            say("up")
        time.sleep(60)
    """
    _, run = account.start(*with_notes(code))
    succeeded(account.ctl("off"))
    assert "--while-off" in refusal(account.ctl("compensate", run["id"]), 123) and notes(account) == []
    interrupted = account.spawn("agent-ctl", "compensate", run["id"], "--while-off")
    wait_until(lambda: notes(account) == ["e", "d"])
    interrupted.kill()
    done = account.ctl("compensate", run["id"], "--while-off", "--json")
    receipts = json.loads(done.stdout)
    assert (
        done.returncode == 1 and notes(account) == ["e", "d", "a", "released"] and SECRET not in done.stdout
    )
    assert [receipt["result"] for receipt in receipts] == [
        "done",
        "unknown",
        "failed",
        "none",
        "done",
        "done",
    ]
    assert [bool(receipt["residue"]) for receipt in receipts] == [False, True, True, True, True, False]
    assert all(receipt["authorised_by"] for receipt in receipts)
    succeeded(account.ctl("on"))
    assert "was compensated" in refusal(account.ctl("resume", run["id"])) and len(notes(account)) == 4


def test_a_release_cannot_leave_another(me):
    again = (
        "from agent_run import guest; open('notes', 'a').write('once '); guest.claim('x', release=['true'])"
    )
    done = me.run(*with_notes(f"guest.claim('x', release=['python', '-c', {again!r}])"))
    assert notes(me) == ["once"] and "FAILED" in done.stderr and len(me.ps("-a")) == 2


def test_launches_queue_in_order_and_off_parks_them(account):
    profile = account.write(account.outside / "worker.toml", "max_concurrent = 1")
    runs = [account.detach("--profile", profile, "sleep", "100") for _ in range(4)]
    assert [run["state"] for run in account.ps()] == ["running", "queued", "queued", "queued"]
    succeeded(account.ctl("stop", runs[1]))
    succeeded(account.ctl("kill", runs[0]))
    wait_until(
        lambda: (
            [(run["id"], run["state"]) for run in account.ps()] == [(runs[2], "running"), (runs[3], "queued")]
        )
    )
    wait_until(lambda: "launched" in account.types("--run", runs[2]))
    succeeded(account.ctl("off"))
    assert account.types("--run", runs[3]) == ["queued", "parked", "ended"]
    assert account.ctl_json("on", "--resume")["resumed"] == runs[2:]
    assert [run["state"] for run in account.ps()] == ["running", "queued"]


def test_racing_launches_never_exceed_the_limit(me):
    me.check("""
        async def main():
            script = "mkdir busy && sleep 0.05 && rmdir busy"
            options = {"profile": "coding", "max_concurrent": 1}
            runs = (agent_run.arun(["sh", "-c", script], **options) for _ in range(8))
            assert [result.exit_code for result in await asyncio.gather(*runs)] == [0] * 8
        asyncio.run(main())
    """)


def test_the_drill_passes_and_touches_no_real_run(account):
    _, real = account.start_sleeper()
    report = account.ctl_json("drill")
    assert report["passed"] and len(report["checks"]) == 8
    assert [run["id"] for run in account.ps()] == [real["id"]] and account.ctl_json("status")[
        "switches"
    ] == []


@pytest.mark.thorough
def test_the_drill_fails_where_the_switch_kills_nothing(me):
    sabotage = """
from agent_run._control import switching
switching.kill_runs = lambda *_: None
from agent_run._cli.ctl.main import main
main()
"""
    done = me.call("python", "-c", sabotage, "drill", "--json")
    failed = {check["name"] for check in json.loads(done.stdout)["checks"] if not check["passed"]}
    assert done.returncode == 1 and {"stopped", "quiet", "credential"} <= failed and me.ps() == []


OUTBOX = """
    guest.claim("lock", release=note("released"))
    guest.defer("slow", command=["sh", "-c", "echo slow >>notes; sleep 100"])
    guest.defer("mail", command=note("sent"))
"""


@pytest.mark.parametrize("how", ["job", "--all", "SIGTERM", "SIGHUP", "SIGQUIT"])
@pytest.mark.thorough
def test_a_stopped_outbox_never_goes_on(me, how):
    wrapper = me.spawn("agent-run", "--name", "job", *with_notes(OUTBOX))
    wait_until(lambda: notes(me) == ["slow"])
    number = getattr(signal, how, 0)
    wrapper.send_signal(number) if number else succeeded(me.ctl("kill", how))
    assert wrapper.wait() == -number
    succeeded(me.ctl("on"))
    assert notes(me) == ["slow", "released"] and me.ps() == []


@pytest.mark.parametrize(("then", "expected"), [("on", ["sent", "released"]), ("compensate", ["released"])])
@pytest.mark.thorough
def test_a_parked_outbox_waits_for_its_own_scope_and_is_withdrawn_by_compensation(me, then, expected):
    wrapper = me.spawn("agent-run", "--name", "job", "--tenant", "a", *with_notes(OUTBOX))
    wait_until(lambda: notes(me) == ["slow"])
    succeeded(me.ctl("off", "--tenant", "a"))
    wrapper.wait()
    me.check("""
        from agent_run._state import store, switch
        store.Store().switch.set(switch.new_flip(switch.Scope("tenant", "a"), "on", "test", None))
    """)  # as after a reboot
    succeeded(me.ctl("on", "--tenant", "other"))
    assert notes(me) == ["slow"] and len(me.ctl_json("status")["outbox_owed"]) == 1
    if then == "compensate":
        me.ctl("compensate", "job")
    succeeded(me.ctl("on"))
    assert notes(me)[1:] == expected


def delegating(child, **options):
    words = list(with_notes(child)[len(CODING) :])
    code = f"guest.delegate({words!r}, profile='coding', **{options!r}).wait()"
    return (*CODING, "--grant", "delegate", *agent(code))


def test_a_sub_agents_release_obeys_its_parents_switch_and_gets_no_operators_variable(me):
    child = """
        guest.claim("lock", release=["sh", "-c", "echo released $KEY >>notes"])
        say("up")
        time.sleep(60)
    """
    me.start("--agent", "crawler", *delegating(child, agent="helper", env={"KEY": "x"}))
    succeeded(me.ctl("off", "--agent", "crawler"))
    wait_until(lambda: not processes_with(str(me.state)))
    succeeded(me.ctl("on"))
    assert notes(me) == [] and [event["kind"] for event in me.events("--type", "parked")] == ["claim"]
    succeeded(me.ctl("on", "--agent", "crawler", env={"KEY": SECRET}))
    assert notes(me) == ["released"]


@pytest.mark.parametrize("how", ["cancelled", "interrupted", "died", "sub-agent"])
def test_an_outbox_ends_with_its_caller_and_the_claim_is_still_released(me, how):
    words = list(with_notes(OUTBOX)[len(CODING) :])
    is_sending = "lambda: os.path.exists('notes') and os.path.getsize('notes')"
    if how == "sub-agent":
        code = f"one = guest.delegate({words!r}, profile='coding'); until({is_sending}); one.kill()"
        caller = me.spawn("agent-run", *CODING, "--grant", "delegate", *agent(code))
    else:
        caller = me.start_caller(f"""
            async def cancel():
                task = asyncio.create_task(agent_run.arun({words!r}, profile="coding"))
                await asyncio.to_thread(until, {is_sending})
                task.cancel()
                await asyncio.gather(task, return_exceptions=True)
            asyncio.run(cancel()) if {how == "cancelled"} else agent_run.run({words!r}, profile="coding")
            time.sleep(60)
        """)
    wait_until(lambda: notes(me))
    if how in ("interrupted", "died"):
        caller.send_signal(signal.SIGINT if how == "interrupted" else signal.SIGKILL)
    wait_until(lambda: len(notes(me)) > 1 and me.ps() == [], 30)
    assert notes(me) == ["slow", "released"]


def test_a_sub_agents_outbox_stops_with_its_parent(me):
    me.spawn("agent-run", "--name", "parent", *delegating(OUTBOX))
    wait_until(lambda: notes(me) == ["slow"])
    assert len(me.ctl_json("kill", "parent")["stopped"]) == 2
    wait_until(lambda: notes(me) == ["slow", "released"])


@pytest.mark.parametrize("held_by", ["pause", "kill"])
@pytest.mark.thorough
def test_on_resume_passes_over_a_run_that_was_paused_or_selected_since(me, held_by):
    me.detach("--agent", "held", "sleep", "100")
    wanted = me.detach("sleep", "100")
    for step in ("pause", "off", "kill"):
        if step in ("off", held_by):
            succeeded(me.ctl(step, *(() if step == "off" else ("--agent", "held"))))
    assert me.ctl_json("on", "--resume")["resumed"] == [wanted]


def test_the_ledger_stays_true_when_a_block_goes_wrong(me):
    code = """
        import contextlib
        deep = []
        for _ in range(900):
            deep = [deep]
        for result in ("x" * 20_000, deep):
            with contextlib.suppress(guest.Refused), guest.effect("unkeepable") as effect:
                effect.result, effect.compensate = result, ["undo"]
        with contextlib.suppress(OSError), guest.effect("retried"):
            try:
                raise TimeoutError
            except OSError:
                raise ConnectionRefusedError
        if os.fork() == 0:
            with guest.effect("orphaned", key="k"):
                os._exit(0)
        os.wait()
        with guest.effect("orphaned", key="k", check=lambda: True) as effect:
            assert effect.already_done
    """
    succeeded(me.run("--name", "job", *CODING, *agent(code)))
    found = [(e["state"], e["command"], e["result"] is None) for e in me.ctl_json("effects", "job")]
    assert found == [("done", ["undo"], True)] * 2 + [("unknown", [], False), ("done", [], True)]


def test_a_lingering_socket_does_not_hold_up_the_supervisor(me):
    code = """
        import contextlib, socket, struct
        server = socket.create_server(("127.0.0.1", 0))
        lingering = socket.create_connection(server.getsockname())
        lingering.setblocking(False)
        with contextlib.suppress(BlockingIOError):
            for _ in range(1000):
                lingering.send(bytes(1 << 20))
        lingering.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 120))
        line = socket.socket(socket.AF_UNIX)
        line.connect(os.environ["AGENT_RUN_SOCKET"])
        socket.send_fds(line, [b" "], [lingering.fileno()])
        lingering.close()
        line.sendall(b'{"op": "heartbeat"}\\n')
        line.recv(100)
        line.settimeout(30)
        line.sendall(b'{"op": "heartbeat"}\\n')
        say(line.recv(100))
    """
    assert "ok" in succeeded(me.run("--grant", "network", *agent(code)))


def test_gc_keeps_what_on_resume_needs_until_the_switch_is_on(me):
    succeeded(me.ctl("on", "--resume"))  # on a state directory that was never used
    waiting, dismissed = (me.detach("--", "sleep", "60") for _ in range(2))
    succeeded(me.ctl("off"))
    succeeded(me.ctl("kill", dismissed))
    tidied = me.ctl_json("gc", "--older-than", "0")
    assert (tidied["kept"], tidied["forgotten"]) == ([waiting], 1)
    assert me.ctl_json("on", "--resume")["resumed"] == [waiting]
    succeeded(me.ctl("off"))
    succeeded(me.ctl("on"))
    assert me.ctl_json("gc", "--older-than", "0")["forgotten"] == 1
    assert me.events() == []
