"""Files that earlier releases wrote still open whole, and still mean what they did."""

import contextlib
import json
import shutil

import pytest

from compatibility.stored import NKEY_FILE, SAMPLES, Scene, ask, cut_to, furnish, releases_with
from support.account import ENDINGS, refusal, succeeded, wait_until
from support.fleet import NATS_SERVER, Broker
from support.servers import Web

KEY = "dummy-second-key"


def each_release(scene):
    return pytest.mark.parametrize("release", releases_with(scene))


@pytest.fixture
def upstream(serve):
    return serve(Web)


@pytest.fixture
def lay(me, release, upstream):
    def lay(name):
        scene = Scene(me, release, name, upstream.port)
        for token in scene.path.glob("*.token"):
            shutil.copy(token, me.workspace)
        return scene

    return lay


@pytest.fixture
def with_cgroup(me):
    if not json.loads(succeeded(me.run("--dry-run", "--json", "true")))["cgroup"]:
        pytest.skip("this account can have no cgroup")


def notes(account):
    path = account.workspace / "notes"
    return path.read_text().split() if path.exists() else []


def resume(account, name, **options):
    """How it then ends."""
    assert succeeded(account.ctl("resume", name, **options)).strip() == account.show(name)["id"]
    return account.ctl("wait", name).returncode


def last_said(account, name):
    lines = succeeded(account.ctl("logs", name)).splitlines()
    return json.loads([line for line in lines if not line.startswith("agent-run:")][-1])


@pytest.mark.parametrize(
    ("release", "name"),
    [(path.parts[-3], path.parts[-2]) for path in sorted(SAMPLES.glob("*/*/reported.jsonl"))],
)
def test_every_report_holds_all_that_the_release_itself_gave(me, lay, name):
    reported = lay(name).reported()
    assert reported
    for words, status, answer in reported:
        assert cut_to(list(ask(me, words)), [status, answer]) == [status, answer], words


@each_release("runs")
def test_an_old_history_can_be_searched_added_to_and_tidied(me, lay):
    lay("runs")
    stored = me.events()
    assert [(run["name"], run["outcome"], run["attempt"], run["exit_status"]) for run in me.ps("-a")] == [
        ("exited", "exited", 1, 0),
        ("crashed", "crashed", 2, 3),
        ("timed-out", "limit-exceeded", 1, 124),
        ("stopped", "user-killed", 1, 123),
        ("switched", "toggle-killed", 1, 123),
    ]
    assert me.types("--run", "crashed", "--type", "crashed") == ["crashed", "crashed"]
    assert me.ctl("wait", "crashed").returncode == 3
    assert succeeded(me.ctl("logs", "exited")) == "out\nerr\n"
    assert me.ctl_json("effects", "exited") == []

    assert me.run("--name=new", "python", "-S", "agent.py", "tripping").returncode == 0
    assert [effect["state"] for effect in me.ctl_json("effects", "new")] == ["failed", "failed"]
    assert me.ctl_json("gc")["damaged_history"] is None
    events = me.events()
    assert events[: len(stored)] == stored and events[len(stored)]["seq"] == stored[-1]["seq"] + 1


def test_a_run_from_before_policies_were_stored_is_refused_in_one_line(me):
    Scene(me, "5e31026", "runs")
    assert me.show("switched")["id"] in refusal(me.ctl("resume", "switched"))
    assert me.ps() == []


@each_release("ledger")
def test_on_resume_releases_the_claim_and_goes_on_from_the_checkpoint(me, lay):
    lay("ledger")
    run = me.show("halted")["id"]
    assert "bad prompt shipped" in refusal(me.ctl("resume", run), 123)
    assert me.ctl_json("on", "--agent=worker", "--resume")["resumed"] == [run]
    assert me.ctl("wait", run).returncode == 0
    assert last_said(me, run) == [{"step": 2, "text": "naïve"}, True, {"account": 42}, "unknown"]
    assert succeeded(me.ctl("logs", run)).startswith("up\n")
    expected = {"attempt": 2, "agent": "worker", "spent": {"turns": 1, "tokens": 812}}
    assert cut_to(me.show(run), expected) == expected
    wait_until(lambda: not me.ctl_json("status")["outbox_owed"] and not me.ps())
    assert notes(me) == ["unlocked", "reported"]


@each_release("ledger")
def test_a_resumed_run_has_its_variables_its_secret_and_no_more_than_its_grants(me, lay, upstream):
    lay("ledger")
    refused = refusal(me.ctl("resume", "keyed"))
    assert all(name in refused for name in ("PASSED", "SET", "EXAMPLE_API_KEY"))
    values = {"PASSED": "second", "SET": "third", "UNNAMED": "fourth", "EXAMPLE_API_KEY": KEY}
    assert resume(me, "keyed", env=values) == 0
    seen = last_said(me, "keyed")
    assert KEY not in seen.pop("key")
    assert not seen.pop("private.txt")
    assert seen == {
        "reply": "hello",
        "PASSED": "second",
        "SET": "third",
        "UNNAMED": None,
        "granted.txt": "granted",
        "other.txt": None,
        "can_write": False,
    }
    assert [(path, headers["X-Key"]) for path, headers, _ in upstream.seen] == [("/v1/ping", KEY)]
    assert [event["code"] for event in me.events("--run=keyed", "--type=on-stop")] == ["ok", "ok"]


@each_release("ledger")
def test_a_resumed_run_has_only_what_is_left_of_its_budget(me, lay):
    lay("ledger")
    assert resume(me, "spending") == 124
    assert me.show("spending")["spent"] == {"turns": 4}
    assert me.events("--run=spending", "--type=limit-exceeded")[0]["code"] == "budget"


@each_release("ledger")
def test_a_resumed_run_has_its_limits(me, lay, with_cgroup):
    lay("ledger")
    assert resume(me, "threads") == 0
    assert 1 < last_said(me, "threads") <= 8


@each_release("ledger")
def test_compensate_runs_each_stored_counter_action_once(me, lay):
    lay("ledger")
    assert me.ctl("compensate", "halted").returncode == 123 and notes(me) == []
    receipts = me.ctl_json("compensate", "halted", "--while-off")
    assert notes(me) == ["refunded", "uncreated", "unlocked"]
    assert [one["result"] for one in receipts] == ["done"] * 3
    assert [one["residue"] for one in receipts if one["residue"]] == ["a log line"]
    succeeded(me.ctl("compensate", "halted", "--while-off"))
    succeeded(me.ctl("compensate", "finished"))
    assert notes(me) == ["refunded", "uncreated", "unlocked"]
    assert "compensated" in refusal(me.ctl("resume", "finished"))


@each_release("ledger")
def test_a_stored_breaker_stays_open_for_its_tenant_alone(me, lay):
    lay("ledger")
    assert succeeded(me.run("--tenant=acme", "python", "-S", "agent.py", "tripping")) == "breaker-open\n"
    assert succeeded(me.run("--tenant=other", "python", "-S", "agent.py", "tripping")) == ""


@each_release("live")
def test_records_from_another_boot_end_as_their_slots_say(me, lay):
    scene = lay("live")
    assert me.ps() == []
    runs = {run["name"]: run for run in me.ps("-a")}
    assert {name: (run["outcome"], run["exit_status"]) for name, run in runs.items()} == {
        "paused": ("lost", 125),
        "stopping": ("user-killed", 123),
        "killed": ("user-killed", 123),
        "switched": ("toggle-killed", 123),
        "drained": ("toggle-killed", 123),
    }
    assert me.types("--run", runs.pop("drained")["id"])[-2:] == ["parked", "ended"]
    endings = {
        "paused": {"code": "supervisor-died"},
        "stopping": {"code": "stop", "mode": "clean", "reason": "done for today"},
        "killed": {"code": "kill", "mode": "emergency", "reason": "runaway"},
        "switched": {"code": "switch", "reason": "runaway"},
    }
    for name, run in runs.items():
        # Only a record that was read whole gives these: the history has neither.
        assert run["spent"] == {"turns": 3, "tokens": 500}
        events = me.events("--run", run["id"])
        assert [event["output"].strip() for event in events if event["type"] == "on-stop"] == ["stopped"]

        assert (run["workspace"], run["command"][-1]) == (str(me.workspace), "stubborn")
        (ending,) = [event for event in events if event["type"] in ENDINGS]
        assert cut_to(ending, endings[name]) == endings[name]
        assert [event["type"] for event in events].count("effect-unknown") == 1
        assert events[-1]["type"] == "ended"
    assert list((scene.state / "live").iterdir()) == []
    assert len(me.ctl_json("status")["claims_owed"]) == 4 and notes(me) == []
    succeeded(me.ctl("on"))
    assert sorted(notes(me)) == sorted(run["id"] for run in runs.values())


@each_release("spool")
def test_spooled_events_are_moved_in_with_their_policy(me, lay):
    scene = lay("spool")
    assert me.types() == ["launched", "crashed", "ended"]
    assert list((scene.state / "spool").iterdir()) == []
    assert resume(me, "spooled") == 3
    assert succeeded(me.ctl("logs", "spooled")).startswith("again\n")


@each_release("switch")
def test_each_stored_flip_blocks_until_its_own_scope_is_cleared(me, lay):
    lay("switch")
    assert "has not reached its broker" in refusal(me.run("true"), 123)
    succeeded(me.ctl("on", "--fleet"))
    assert "maintenance" in refusal(me.run("true"), 123)
    succeeded(me.ctl("on"))
    succeeded(me.run("true"))
    succeeded(me.ctl("on", "--tenant=globex"))  # not the fleet's
    for scope, reason, flags in (
        ("--agent=worker", "naïve prompt", ()),
        ("--tenant=acme", "no reason given", ()),
        ("--tenant=globex", "unpaid", ("--fleet",)),
    ):
        assert reason in refusal(me.run(scope, "true"), 123)
        succeeded(me.ctl("on", scope, *flags))
        succeeded(me.run(scope, "true"))
    assert me.ctl_json("status")["switches"] == []


@each_release("tokens")
def test_a_stored_token_launches_and_caps(me, lay):
    lay("tokens")
    for token, grants in {
        "valid.token": ["subprocess", "delegate"],
        "narrowed.token": ["subprocess"],
    }.items():
        assert succeeded(me.run("--token", token, "--name", token, "pwd")) == "/usr/share\n"
        run, token_id = me.show(token), me.ctl_json("token", "inspect", token)["id"]
        assert (set(run["grants"]), run["tenant"], run["token"]) == (set(grants), "acme", token_id)
    assert "delegate" in refusal(me.run("--token=narrowed.token", "--grant=delegate", "true"))


@each_release("tokens")
def test_a_stored_revocation_holds_and_a_stored_token_can_be_revoked(me, lay):
    lay("tokens")
    for token in ("revoked.token", "child-of-revoked.token"):
        assert "revoked" in refusal(me.run("--token", token, "true"), 123)
    assert "revoked" in refusal(me.ctl("resume", "holder"), 123)
    me.write("new.token", succeeded(me.ctl("token", "attenuate", "valid.token", "--no-grants")))
    succeeded(me.run("--token=new.token", "true"))
    succeeded(me.ctl("token", "revoke", "valid.token"))
    for token in ("narrowed.token", "new.token"):
        assert "revoked" in refusal(me.run("--token", token, "true"), 123)


@each_release("profile")
def test_a_profile_with_every_key_means_the_same(me, release, with_cgroup):
    furnish(me)
    profile = SAMPLES / release / "profile/every-key.toml"
    done = me.run(
        "--profile", profile, "--dry-run", "--json", "true", env={"EXAMPLE_API_KEY": KEY, "PASSED": "1"}
    )
    plan = json.loads(succeeded(done))
    expected = {
        "workspace": str(me.workspace),
        "name": "nightly",
        "agent": "refactorer",
        "tenant": "acme",
        "timeout": 1800,
        "limits": {"memory": 512 << 20, "pids": 64, "cpus": 1.5},
        "grace": 7,
        "restart": "on-crash",
        "max_restarts": 3,
        "backoff": 2,
        "isolation": "namespaces",
        "published": [8000],
        "budgets": ["usd=5", "tokens=500000", "errors=5/1m", "tool:mail=2"],
        "on_stop": ["/bin/echo", "stopped"],
        "lease": 45,
        "health_cmd": "true",
        "max_concurrent": 4,
        "secrets": [
            {
                "name": "EXAMPLE_API_KEY",
                "upstream": "https://api.example.com/v1",
                "header": "X-Key: {}",
                "base_url_env": "EXAMPLE_URL",
            }
        ],
    }
    assert cut_to(plan, expected) == expected
    own = {"network:example.com", "secret:EXAMPLE_API_KEY", f"read:{me.outside}/data"}
    assert set(plan["grants"]) == {"workspace_rw", "subprocess", *own}
    assert {"PASSED", "SET", "EXAMPLE_URL"} <= set(plan["environment"])
    assert str(me.workspace / "private.txt") in [mount["path"] for mount in plan["mounts"]]


@each_release("fleet")
def test_a_relay_rejoins_as_it_was_and_puts_its_orders_back(me, release, tmp_path):
    if not NATS_SERVER:  # Debian has it in /usr/sbin, where `needs` does not look
        pytest.skip("nats-server is not installed")
    with contextlib.ExitStack() as cleanup:
        cleanup.callback((broker := Broker(tmp_path)).stop)
        Scene(me, release, "fleet", broker.port)
        assert me.ctl_json("status")["switches"] == []
        relay = me.spawn("agent-ctl", "fleet", "join")
        cleanup.callback(relay.kill)
        wait_until(lambda: relay.poll() is not None or me.ctl_json("status")["switches"])
        expected = [{"scope": "tenant:globex", "origin": "fleet", "state": "off", "reason": "unpaid"}]
        assert cut_to(me.ctl_json("status")["switches"], expected) == expected
        expected = [{"host": "alpha", "status": "confirmed"}]
        assert cut_to(me.ctl_json("fleet", "on", "--tenant=globex")["machines"], expected) == expected
        assert me.ctl_json("status")["switches"] == []


@each_release("fleet")
def test_the_brokers_stored_credentials_stay_hidden(me, lay):
    furnish(me)
    with_other_state = me.run("cat", NKEY_FILE, env={"AGENT_RUN_HOME": str(me.directory / "other")})
    assert succeeded(with_other_state).startswith("SU")
    lay("fleet")
    done = me.run("cat", "private.txt", NKEY_FILE)
    assert done.stdout == "private"
