"""What one machine's agent-ctl can do, from another."""

import json

import pytest

from support.account import refusal, succeeded, wait_until
from support.agents import agent

pytestmark = pytest.mark.thorough
BOTH = {"a": "confirmed", "b": "confirmed"}


@pytest.fixture
def pair(broker, machine):
    return [machine(name).join(broker.url) for name in "ab"]


def test_a_run_is_seen_paused_killed_and_resumed_from_elsewhere(pair):
    a, b = pair
    talk = "print('x' * 3_000_000, 'done', flush=True); import time; time.sleep(100)"
    run = b.detach("--name", "job", "python", "-c", talk)
    wait_until(lambda: b.ctl("logs", run).stdout.endswith("done\n"))
    assert succeeded(a.ctl("fleet", "logs", "job")) == succeeded(b.ctl("logs", run))
    assert a.ctl_json("fleet", "show", run) == {"host": "b", **b.show(run)}
    assert talk.split()[0] in succeeded(a.ctl("fleet", "show", "job")).replace("'\"'\"'", "'")
    for verb, state in (("pause", "paused"), ("unpause", "running"), ("kill", "ended")):
        assert run in succeeded(a.ctl("fleet", verb, "job")) and b.show(run)["state"] == state
    assert (
        b.show(run)["outcome"] == "user-killed" and " on a" in b.events("--type", "user-killed")[0]["actor"]
    )
    assert a.fleet("resume", "job") == (0, {"b": "confirmed"}) and b.show(run)["attempt"] == 2
    follower = a.spawn("agent-ctl", "fleet", "logs", "-f", run)
    assert a.fleet("off") == (0, BOTH) and follower.communicate()[0] == succeeded(b.ctl("logs", run))
    assert a.fleet("resume", "job") == (1, {"b": "failed"})
    assert f"resumed {run}" in succeeded(a.ctl("fleet", "on", "--resume")) and b.show(run)["attempt"] == 3


def test_a_name_is_not_guessed_at(pair):
    a, b = pair
    ids = [one.detach("--name", "twin", "true") for one in pair]
    assert "on a, b" in refusal(a.ctl("fleet", "show", "twin"))
    assert a.ctl_json("fleet", "show", "twin", "--host", "b")["id"] == ids[1]
    assert "no machine has" in refusal(a.ctl("fleet", "logs", ids[1][:6]))
    assert a.fleet("pause", "nobody") == (1, BOTH)
    b.kill_relay()
    assert "did not answer" in refusal(a.ctl("fleet", "resume", "twin"), 1)
    assert a.ctl_json("fleet", "show", ids[0])["host"] == "a"


def test_effects_are_approved_and_denied_from_elsewhere(pair):
    a, b = pair
    code = """
        for name in ("first", "second"):
            try:
                with guest.effect(name, tier=3): say(name, "sent")
            except Exception: say(name, "denied")
    """
    run = b.detach(*agent(code))
    for verb in ("approve", "deny"):
        (waiting,) = wait_until(lambda: b.ctl_json("effects"))
        assert waiting["id"] in succeeded(a.ctl("fleet", "effects"))
        assert a.fleet(verb, waiting["id"][:8]) == (0, {"b": "confirmed"})
        assert "no machine has" in refusal(a.ctl("fleet", verb, waiting["id"]))
    succeeded(b.ctl("wait", run))
    assert [line for line in b.ctl("logs", run).stdout.splitlines() if ":" not in line] == [
        "first sent",
        "second denied",
    ]


def test_a_token_is_found_and_revoked_from_elsewhere(pair):
    a, b = pair
    token = {"AGENT_RUN_TOKEN": succeeded(b.ctl("token", "mint"))}
    wrapper, run = b.start_sleeper(env=token)
    listed = json.loads(succeeded(a.ctl("fleet", "token", "list", "--json")))["machines"]
    assert [[one["id"] for one in found["tokens"]] for found in listed] == [[], [run["token"]]]
    assert "no machine knows" in refusal(a.ctl("fleet", "token", "revoke", "0" * 24), 1)
    assert a.fleet("token", "revoke", run["token"]) == (0, BOTH) and wrapper.wait() == 123
    assert "revoked" in refusal(b.run("true", env=token), 123)
