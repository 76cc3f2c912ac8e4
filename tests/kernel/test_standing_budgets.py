"""agent-ctl budget: limits that span launches."""

import contextlib
import json
import os
import signal
import subprocess

import pytest

from support.account import CODING, SECRET, refusal, succeeded, wait_until
from support.servers import Models

ACME = ("--tenant", "acme")
PRELUDE = """
import json, os, signal, sys, time, urllib.error, urllib.request
from agent_run import guest
def call(path="/chat/completions", **body):
    url, key = os.environ["OPENAI_BASE_URL"] + path, os.environ["OPENAI_API_KEY"]
    headers = {"Authorization": f"Bearer {key}"}
    body = json.dumps({"model": "small", **body}).encode()
    try:
        return urllib.request.urlopen(urllib.request.Request(url, body, headers)).status
    except urllib.error.HTTPError as error:
        return error.status
"""
STUBBORN = PRELUDE + "signal.signal(signal.SIGTERM, signal.SIG_IGN)\n"
IN_A_LONG_CALL = f"""{PRELUDE}
print("up", flush=True)
call(stream=True, messages=[dict(content="word " * 2000)])
time.sleep(60)
"""
KEY = ("--grant", "secret:OPENAI_API_KEY")
A_CALL = 42  # tokens


@pytest.fixture
def models(me, serve):
    server = serve(Models)
    me.environment |= {"OPENAI_API_KEY": SECRET, "OPENAI_BASE_URL": f"http://127.0.0.1:{server.port}/v1"}
    return server


def put(account, *arguments):
    succeeded(account.ctl("budget", "set", *arguments))


def spent(account):
    return {(one["scope"], one["key"]): one["spent"] for one in account.ctl_json("budget", "ls")}


def test_it_spans_launches_ends_idle_runs_and_refuses_launches_in_its_scope_only(account, backend):
    idle, _ = account.start_sleeper(*ACME, *backend)
    other, _ = account.start_sleeper("--tenant", "other")
    put(account, *ACME, "usd=1/1d")
    reports = PRELUDE + "guest.report(usd=0.6)"
    succeeded(account.run_python(reports, *ACME, *backend))
    done = account.run_python(reports, *ACME, *backend)
    assert done.returncode == idle.wait(60) == 124 and other.poll() is None
    assert "usd=1/1d for tenant acme is spent: $1.20 in the last 1d. This run has used $0.60." in done.stderr
    assert [event["code"] for event in account.events("--type", "limit-exceeded")] == ["budget"] * 2

    for how in ((), ("--detach",)):
        assert "budget set --tenant acme usd=N/1d" in refusal(account.run(*ACME, *how, "true"), 124)
    assert account.events("--type", "launch-refused")[-1]["code"] == "budget"
    assert "tenant acme is spent" in succeeded(account.ctl("status"))
    (listed,) = account.ctl_json("status")["budgets"]
    assert (listed["state"], listed["spent"]) == ("spent", 1.2) and listed["frees_at"]

    put(account, *ACME, "usd=2/24h")
    assert spent(account) == {("tenant:acme", "usd"): 1.2}
    succeeded(account.run(*ACME, "true"))


def test_whoever_spends_it_exactly_may_finish_and_a_limit_of_zero_ends_all(me):
    put(me, "turns=2/1h")
    idle, _ = me.start_sleeper()
    succeeded(me.run_python(PRELUDE + "guest.report(turns=2)"))
    assert idle.wait(60) == 124
    put(me, "turns=3/1h")
    idle, _ = me.start_sleeper()
    put(me, "usd=0/1h")
    assert idle.wait(60) == 124


def test_launches_are_allowed_again_when_the_window_frees(me):
    put(me, "turns=1/3s")
    assert me.run_python(PRELUDE + "guest.report(turns=2)").returncode == 124
    wait_until(lambda: me.ctl_json("budget", "ls")[0]["state"] == "open")
    succeeded(me.run("true"))


def test_a_crash_loop_and_a_resume_cannot_start_afresh(me, models):
    put(me, "--agent", "looper", "requests=2/1h")
    options = (*KEY, "--agent", "looper", "--name", "loop", "--restart=on-crash", "--backoff=0")
    done = me.run_python(PRELUDE + "print(call()); sys.exit(1)", *options)
    assert (done.returncode, done.stdout.split(), len(models.seen)) == (124, ["200"] * 2, 2)
    assert "agent looper is spent" in refusal(me.ctl("resume", "loop"), 124)
    put(me, "--agent", "looper", "requests=3/1h")
    succeeded(me.ctl("resume", "loop"))
    assert me.ctl("wait", "loop").returncode == 124
    assert len(models.seen) == spent(me)["agent:looper", "requests"] == 3


def test_a_live_run_counts_from_when_it_is_set_whatever_it_reported_before(me, backend, models):
    code = """
call(), guest.report(tokens=10**9), print("up", flush=True)
while not os.path.exists("go"):
    time.sleep(0.02)
print(*(call() for _ in range(4)))
"""
    wrapper, _ = me.start(*KEY, *backend, "--grace=60s", "python", "-c", STUBBORN + code)
    put(me, f"tokens={2 * A_CALL}/1h")
    me.write("go")
    assert wrapper.stdout.read().split() == ["200", "200", "403", "403"] and wrapper.wait(60) == 124
    assert spent(me) == {("global", "tokens"): 2 * A_CALL}


def test_a_budget_in_usd_prices_the_calls_of_a_run_that_was_launched_without_one(me, models):
    code = """
print("up", flush=True)
while not os.path.exists("go"):
    time.sleep(0.02)
print(call(model="gpt-4o"), call(model="gpt-4o"))
"""
    wrapper, _ = me.start(*KEY, "--grace=60s", "python", "-c", STUBBORN + code)
    put(me, "usd=0.000001/1h")
    me.write("go")
    assert wrapper.stdout.read().split() == ["200", "403"] and wrapper.wait(60) == 124


def test_a_call_counts_once_in_each_scope_though_a_sub_agent_makes_it_and_its_parent_reports_it(me, models):
    put(me, *ACME, "tokens=1k/1h", "tool:mail=5/1h")
    put(me, "--agent", "child", "tokens=1k/1h")
    me.write("child.py", PRELUDE + "call()\nwith guest.effect('mail'): pass")
    me.write("parent.py", PRELUDE + f"guest.report(tokens={A_CALL + 8})")
    script = "agent-run --agent child --grant secret:OPENAI_API_KEY python child.py; python parent.py"
    succeeded(me.run_shell(script, *ACME, *KEY, "--grant", "delegate"))
    assert spent(me) == {
        ("tenant:acme", "tokens"): A_CALL + 8,
        ("tenant:acme", "tool:mail"): 1,
        ("agent:child", "tokens"): A_CALL,
    }


def test_a_sub_agent_cannot_end_the_runs_of_a_type_by_taking_its_name(me, models):
    put(me, "--agent", "victim", "usd=5/1h", "tokens=1k/1h")
    victim, _ = me.start_sleeper("--agent", "victim")
    me.write("child.py", PRELUDE + "call(); guest.report(usd=9)")
    child = "agent-run --agent victim --grant secret:OPENAI_API_KEY python child.py || echo ended"
    done = me.run_shell(f"{child}; {child}", *KEY, "--grant", "delegate")
    assert (done.stdout.split(), len(models.seen)) == (["ended"] * 2, 1)
    assert "only sub-agents" in succeeded(me.ctl("budget", "ls"))

    # What the provider billed the sub-agent holds back every run of the type.
    put(me, "--agent", "victim", f"tokens={A_CALL + 1}/1h")
    succeeded(me.run("--agent", "victim", "true"))
    assert victim.poll() is None
    assert me.run_python(PRELUDE + "guest.report(tokens=2)", "--agent", "victim").returncode == 124
    assert victim.wait(60) == 124


def test_a_launch_pays_for_the_calls_of_a_run_that_was_killed_with_all_its_helpers(me, models):
    put(me, "tokens=1k/1h")
    wrapper, _ = me.start(*KEY, "python", "-c", IN_A_LONG_CALL)
    wait_until(lambda: models.seen)
    wrapper.send_signal(signal.SIGSTOP)
    for pid in subprocess.check_output(["pgrep", "-P", str(wrapper.pid)]).split():
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)
    wrapper.kill()
    wrapper.wait(60)
    assert "tokens=1000/1h for all runs is spent" in refusal(me.run("true"), 124)
    assert spent(me)["global", "tokens"] == me.ps("-a")[0]["spent"]["tokens"]


def test_a_call_is_charged_even_if_its_supervisor_is_killed(me, models):
    put(me, "tokens=1m/1h")
    wrapper, _ = me.start(*KEY, "python", "-c", IN_A_LONG_CALL)
    wait_until(lambda: models.seen)
    wrapper.kill()
    wait_until(lambda: not me.ps())
    assert spent(me)["global", "tokens"] == me.ps("-a")[0]["spent"]["tokens"] > 1000


@pytest.mark.parametrize("count", [4, pytest.param(50, marks=pytest.mark.thorough)])
def test_runs_that_spend_at_once_overshoot_by_no_more_than_their_calls_under_way(me, models, count):
    allowed = 5 * count
    put(me, *ACME, f"tokens={allowed * A_CALL}/1h")
    code = """
print("up", flush=True)
while not os.path.exists("go"):
    time.sleep(0.1)
all(call() == 200 for _ in range(1000))
"""
    command = ("agent-run", *ACME, *KEY, "--grace=60s", "python", "-c", STUBBORN + code)
    wrappers = [me.spawn(*command) for _ in range(count)]
    assert all(wrapper.stdout.readline() for wrapper in wrappers)
    me.write("go")
    assert {wrapper.wait(120) for wrapper in wrappers} == {124}
    assert allowed <= len(models.seen) < allowed + count
    assert spent(me) == {("tenant:acme", "tokens"): len(models.seen) * A_CALL}


def test_a_claim_is_released_though_the_budget_is_spent(me):
    put(me, "turns=1/1h")
    code = PRELUDE + "guest.claim('lock', release=['touch', 'released']); guest.report(turns=2)"
    assert me.run_python(code, *CODING).returncode == 124
    wait_until((me.workspace / "released").exists)


def test_a_damaged_file_fails_closed_names_the_fix_and_does_not_hinder_off(me, models):
    put(me, *ACME, "tokens=1m/1h")
    code = "print(call(), flush=True)\nwhile not os.path.exists('go'): time.sleep(0.02)\nprint(call())"
    wrapper, _ = me.start(*ACME, *KEY, "--grace=60s", "python", "-c", STUBBORN + code)
    me.state_file("budgets/tenant-*").write_text("rubbish")
    me.write("go")
    fix = "agent-ctl budget rm --tenant acme"
    assert wrapper.stdout.read() == "403\n" and wrapper.wait(60) == 124 and fix in wrapper.stderr.read()
    assert fix in refusal(me.run(*ACME, "true"), 124) and fix in succeeded(me.ctl("status"))
    assert fix in refusal(me.ctl("budget", "set", *ACME, "usd=1/1d"))

    other, _ = me.start_sleeper("--tenant", "other")
    succeeded(me.ctl("off"))
    assert other.wait(60) == 123
    succeeded(me.ctl("on"))
    succeeded(me.ctl(*fix.split()[1:]))
    succeeded(me.run(*ACME, "true"))


def test_set_ls_and_rm(me):
    label = "é/" * 60
    assert me.ctl_json("budget", "ls") == []
    put(me, "--tenant", label, "usd=$50/day", "usd=500/30d", "Tokens = 2m / 1h")
    assert [one["budget"] for one in me.ctl_json("budget", "ls", "--tenant", label)] == [
        "usd=50/1d",
        "usd=500/30d",
        "tokens=2000000/1h",
    ]
    assert me.ctl_json("budget", "rm", "--tenant", label, "usd/24h")["removed"] == ["usd=50/1d"]
    assert "Choose from: usd=500/30d" in refusal(me.ctl("budget", "rm", "--tenant", label, "turns"))
    assert "for all runs" in refusal(me.ctl("budget", "rm"))
    assert "one scope" in refusal(me.ctl("budget", "set", *ACME, "--agent", "a", "usd=1/1d"))
    assert len(me.ctl_json("budget", "rm", "--tenant", label)["removed"]) == 2
    assert not any(me.state_file("budgets").iterdir())
    assert [event["code"] for event in me.events("--type", "budget-changed")] == ["set", "removed", "removed"]


def test_set_says_what_will_not_go_as_meant(me):
    me.start_sleeper()
    assert not me.ctl("budget", "set", "usd=5/1d").stderr
    record, mark = me.state_file("live/*.run"), b',"obeys_standing_budgets":true'
    with open(record, "r+b") as file:  # as an older release writes it
        file.seek(record.read_bytes().index(mark))
        file.write(b" " * len(mark))
    assert "1 live run of an older agent-run" in me.ctl("budget", "set", "usd=6/1d").stderr
    assert "leave out the dollar sign" in me.ctl("budget", "set", *ACME, "usd=0/1d").stderr


def test_the_python_api_raises_for_a_check_and_for_a_launch(me):
    me.check("""
        with agent_run.Sandbox() as box:
            box.check()
            ctl("budget", "set", "usd=0/1d")
            with pytest.raises(agent_run.SandboxClosed, match="usd=0/1d"):
                box.check()
        for launch in (lambda: agent_run.run(["true"]), lambda: agent_run.Sandbox().__enter__()):
            with pytest.raises(agent_run.BudgetSpent, match="usd=0/1d for all runs is spent"):
                launch()
    """)


def test_a_run_is_warned_once_at_four_fifths_and_its_ending_gives_the_figures(me, models):
    put(me, "requests=6/1h")
    code = STUBBORN + "for _ in range(5): call(); guest.heartbeat()\ncall()"
    done = me.run_python(code, *KEY, "--grace=60s", "--budget", f"tokens={5 * A_CALL}")
    warnings = me.events("--type", "budget-warning")
    assert [(one["scope"], one["spent"]) for one in warnings] == [("run", 4 * A_CALL), ("global", 5)]
    assert done.returncode == 124 and done.stderr.count("nearly spent") == 2
    figures = "210 tokens (input 150, cached 0, output 60)"
    assert f"ended: the budget tokens=210 is spent: {figures}" in done.stderr
    assert f"tokens=210, used {figures}" in succeeded(me.ctl("show", warnings[0]["run"]))


def test_a_standing_budget_warns_a_run_with_no_secret_if_it_is_meant_for_that_run(me):
    put(me, "usd=9/1d")
    put(me, "--agent", "nightly", "usd=5/1d")

    def said(*options):
        return me.run("--grant", "network", *options, "true").stderr

    assert "budget" not in said()
    assert "nothing meters the budget usd=5/1d" in said("--agent", "nightly")
    assert "nothing meters the budget usd=9/1d" in said("--home", "kept")


def test_a_budget_that_nothing_can_meter_warns(me, backend):
    options = ("--grant", "network", "--env", "OPENAI_API_KEY=dummy", *backend)
    fix = "--grant secret:OPENAI_API_KEY"
    assert "budget" not in me.run(*options, "--budget", "turns=5", "true").stderr
    done = me.run(*options, "--budget", "tokens=1k", "true")
    assert done.returncode == 0 and fix in done.stderr
    assert fix in json.dumps(me.events("--type", "launched")[-1]["warnings"])
    me.start_sleeper(*options)
    assert "1 live run cannot be metered" in me.ctl("budget", "set", "usd=5/1d").stderr
    assert "the budget usd=5/1d cannot meter" in me.run(*options, "true").stderr


def test_a_refused_sub_agent_exits_124_with_the_reason_and_its_parent_goes_on(me):
    put(me, "--agent", "child", "turns=0/1h")
    done = me.run_shell("agent-run --agent child true || echo $?", "--grant", "delegate")
    assert succeeded(done) == "124\n" and "turns=0/1h for agent child is spent" in done.stderr
