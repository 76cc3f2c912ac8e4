"""The log names who really acted, and has every refusal, with no secret in it."""

import contextlib
import json
import pwd

import pytest

from support.account import Account, succeeded
from support.agents import agent
from support.cases import extra
from support.ledger import detach, effect_in
from support.servers import Models

KEY = "dummy-key-0123456789"


def everything_stored(account):
    return b"".join(path.read_bytes() for path in account.state.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    "claimed",
    ["mallory", extra("mallory" * 1000), extra("mallory\n\x1b[2Jroot"), extra("mallory\udcff")],
    ids=["short", "long", "control", "not-utf-8"],
)
def test_sudo_user_never_takes_the_place_of_the_account(account, claimed):
    run = detach(account, "mark('up')\nwith guest.effect('x', tier=3): time.sleep(60)")
    effect = effect_in(account, run, "awaiting-approval")
    token = account.write(account.outside / "t.token", succeeded(account.ctl("token", "mint")))
    account.environment["SUDO_USER"] = claimed
    succeeded(account.ctl("approve", effect))
    effect_in(account, run, "started")
    for words in (("pause", run), ("kill", run), ("resolve", effect, "failed"), ("resume", run)):
        succeeded(account.ctl(*words))
    succeeded(account.ctl("token", "revoke", token))
    succeeded(account.call("python", "-c", "import agent_run; agent_run.switch.off()"))
    actors = {event["type"]: event["actor"] for event in account.events() if event.get("actor")}
    kinds = {
        "approval",
        "paused",
        "user-killed",
        "effect-resolved",
        "resumed",
        "token-revoked",
        "sandbox-toggled",
    }
    assert kinds <= set(actors)
    for actor in (*actors.values(), account.ctl_json("status")["switches"][0]["actor"]):
        assert actor.split()[0] == pwd.getpwuid(account.uid).pw_name and actor.isprintable()
        assert "SUDO_USER=mallory" in actor


def test_no_other_variable_changes_the_actor(account):
    succeeded(account.ctl("off", env=dict.fromkeys(("USER", "LOGNAME", "LNAME", "USERNAME"), "mallory")))
    assert [event["actor"] for event in account.events()] == [pwd.getpwuid(account.uid).pw_name]


def mint(account, *options):
    return succeeded(account.ctl("token", "mint", *options)).strip()


def foreign_token(account):
    with contextlib.closing(Account(account.uid, account.venv, account.directory / "other")) as other:
        return {"token": mint(other, "--workspace", account.workspace)}


def foreign_token_beside_our_own_key(account):
    mint(account)
    return foreign_token(account)


def altered_token(account):
    token = mint(account)
    return {"token": token[:-9] + "AB"[token[-9] == "A"] + token[-8:]}


def revoked_token(account):
    succeeded(account.ctl("token", "revoke", "-", input=(token := mint(account))))
    return {"token": token}


REFUSED = {
    "foreign token": foreign_token,
    "foreign token beside our own key": foreign_token_beside_our_own_key,
    "altered token": altered_token,
    "truncated token": lambda account: {"token": mint(account)[:-20]},
    "garbage token": lambda _: {"token": "dummy-garbage-that-is-no-token"},
    "empty token": lambda _: {"token": ""},
    "revoked token": revoked_token,
    "expired token": lambda account: {"token": mint(account, "--ttl=0.001s")},
    "token without the grant": lambda account: {"token": mint(account), "grants": ["subprocess"]},
    "token of another tenant": lambda account: {"token": mint(account, "--tenant=other")},
    "token for another workspace": lambda account: {
        "token": mint(account),
        "workspace": str(account.outside),
    },
    "missing secret": lambda _: {"grants": ["secret:ANTHROPIC_API_KEY"]},
    "secret with no upstream": lambda _: {"grants": ["secret:SHOP_API_KEY"]},
    "missing path": lambda account: {"grants": [f"read:{account.outside}/absent"]},
    "missing workspace": lambda account: {"workspace": f"{account.outside}/absent"},
    "missing --on-stop program": lambda _: {"on_stop": "no-such-program"},
}
USUAL = {
    ("foreign token", "flags"),
    ("altered token", "python"),
    ("missing secret", "python"),
    ("missing path", "flags"),
}
CALLS = """
import json, sys, agent_run
try:
    if sys.argv[1] == "sandbox":
        agent_run.Sandbox(**json.loads(sys.argv[2])).__enter__()
    else:
        agent_run.run(sys.argv[3:], **json.loads(sys.argv[2]))
except agent_run.LaunchError as error:
    print(error, file=sys.stderr)
    sys.exit(123 if isinstance(error, agent_run.Revoked) else 125)
"""


def launch(account, front, options, *command):
    options = {"name": "job", "tenant": "acme"} | options
    if front == "variable" and "token" in options:
        account.environment["AGENT_RUN_TOKEN"] = options.pop("token")
    elif "token" in options:
        options["token"] = str(account.write(account.outside / "t.token", options["token"]))
    elif "token_file" in options:
        options["token"] = options.pop("token_file")
    if front in ("python", "sandbox"):
        return account.call("python", "-c", CALLS, front, json.dumps(options), *command)
    flags = [f"--grant={grant}" for grant in options.pop("grants", ())]
    flags += [f"--env={entry}" for entry in options.pop("env", ())]
    flags += [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
    return account.run(*flags, *["--detach"] * (front == "variable"), *command)


@pytest.mark.parametrize(
    ("why", "front"),
    [
        (why, front) if (why, front) in USUAL else extra(why, front)
        for why in REFUSED
        for front in (
            "flags",
            "python",
            *["variable", "sandbox"] * (why in ("foreign token", "missing path")),
        )
    ],
)
def test_a_refused_launch_is_an_event(me, why, front):
    options = REFUSED[why](me)
    me.environment["SHOP_API_KEY"] = KEY
    done = launch(me, front, options, "echo", "hello")
    code = why.split()[0] if why in ("revoked token", "expired token") else "policy"
    assert done.returncode == (125 if code == "policy" else 123), done.stderr
    (event,) = me.events("--type", "launch-refused")
    assert (event["run"], event["code"], event["name"], event["tenant"]) == (None, code, "job", "acme")
    assert event["reason"] in done.stderr and (front == "sandbox" or event["command"] == ["echo", "hello"])
    stored = everything_stored(me)
    assert me.ps("-a") == [] and not any(
        text.encode() in stored for text in (KEY, options.get("token") or KEY)
    )


@pytest.mark.parametrize(
    "how",
    ["in the command", *map(extra, ["and a bad path", "and a bad token", "only in --env", "and the switch"])],
)
@pytest.mark.parametrize("front", ["flags", extra("python")])
def test_a_refusal_keeps_a_secrets_value_out_of_the_log(me, how, front):
    options = {"grants": ["secret:OPENAI_API_KEY", *[f"read:/absent/{KEY}"] * (how == "and a bad path")]}
    me.environment |= {"OPENAI_API_KEY": KEY, "OPENAI_BASE_URL": "http://127.0.0.1:1"}
    if how == "and a bad token":
        options["token"] = "garbage"
    elif how == "and the switch":
        succeeded(me.ctl("off"))
    elif how == "only in --env":
        del me.environment["OPENAI_API_KEY"]
        options["env"] = [f"OPENAI_API_KEY={KEY}"]
    assert launch(me, front, options, "echo", f"Bearer {KEY}").returncode in (123, 125)
    assert len(me.events("--type", "launch-refused")) == 1 and KEY.encode() not in everything_stored(me)


@pytest.mark.thorough
def test_a_dry_run_logs_no_refusal(me):
    assert me.run("--dry-run", "--grant=read:/absent", "true").returncode == 125 and me.events() == []


def denials(account):
    return account.events("--type", "denied")


CALLS_A_MODEL = """
    import urllib.error, urllib.request as u
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    for key in sys.argv[1:]:
        headers = {"Authorization": "Bearer " + os.environ.get(key, key)}
        try:
            u.urlopen(u.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", b"{}", headers)).read()
        except urllib.error.HTTPError as error:
            say(error.status)
"""


@pytest.fixture
def models(me, serve):
    server = serve(Models)
    me.environment |= {"OPENAI_API_KEY": KEY, "OPENAI_BASE_URL": f"http://127.0.0.1:{server.port}/v1"}
    prices = me.write(me.outside / "p.toml", "prices.small = {input = 1000, output = 2000}")
    server.options = ("--grant=secret:OPENAI_API_KEY", "--profile", prices)
    return server


@pytest.mark.parametrize(
    ("budget", "grace"),
    [
        ("requests=1", 0),
        extra("requests=1", 5),
        extra("tokens=42", 0),
        extra("tokens=42", 5),
        extra("usd=0.054", 5),
    ],
)
def test_a_call_that_a_budget_refuses_is_logged(me, models, budget, grace):
    options = (*models.options, f"--budget={budget}", f"--grace={grace}")
    done = me.run(*options, *agent(CALLS_A_MODEL), *["OPENAI_API_KEY"] * 4)
    assert done.returncode == 124 and len(models.seen) == 1
    found = denials(me)
    assert {(event["code"], event["port"]) for event in found} == {("budget", models.port)}
    assert budget in found[0]["reason"] and me.types()[-1] == "ended"
    assert grace == 0 or sum(event["count"] for event in found) == 3 == len(done.stdout.split())


def test_a_call_without_the_placeholder_is_logged_without_what_it_sent(me, models):
    assert succeeded(me.run(*models.options, *agent(CALLS_A_MODEL), "guess")) == "401\n"
    (event,) = denials(me)
    assert event["code"] == "secret" and "OPENAI_API_KEY" in event["reason"] and "guess" not in str(event)
    assert models.seen == [] and KEY.encode() not in everything_stored(me)


@pytest.mark.parametrize("grace", [0, extra(5)])
@pytest.mark.parametrize("tier", [2, extra(3)])
def test_an_effect_that_a_budget_refuses_is_logged(me, grace, tier):
    code = f"""
        for name in ("other", "mail", "mail"):
            with guest.effect(name, tier={tier}):
                say(name)
    """
    profile = me.write(me.outside / "p.toml", "allow_irreversible = true")
    done = me.run("--profile", profile, "--budget=tool:mail=1", f"--grace={grace}", *agent(code))
    assert (done.returncode, done.stdout.split()) == (124, ["other", "mail"])
    assert [(event["code"], event["name"]) for event in denials(me)] == [("budget", "mail")]
    assert me.types()[-1] == "ended"


@pytest.mark.thorough
def test_an_approved_effect_that_a_budget_refuses_is_logged(me):
    code = """
        with guest.effect("mail"):
            mark("up")
        with guest.effect("mail", tier=3):
            pass
    """
    run = detach(me, code, "--budget=tool:mail=1")
    succeeded(me.ctl("approve", effect_in(me, run, "awaiting-approval")))
    assert me.ctl("wait", run).returncode == 124
    assert [(event["code"], event["name"]) for event in denials(me)] == [("budget", "mail")]


def test_an_effect_that_a_breaker_refuses_is_logged_once(me):
    code = """
        for _ in range(50):
            try:
                with guest.effect("flaky"):
                    raise ValueError
            except (ValueError, guest.Refused):
                pass
    """
    succeeded(me.run(*agent(code)))
    assert [(event["code"], event["name"]) for event in denials(me)] == [("breaker-open", "flaky")]


@pytest.mark.parametrize("option", ["--name", extra("--agent"), extra("--tenant")])
def test_a_secrets_value_is_no_label(me, option):
    me.environment["OPENAI_API_KEY"] = KEY
    assert me.run("--grant=secret:OPENAI_API_KEY", option, KEY, "true").returncode == 125
    assert me.types() == ["launch-refused"] and KEY.encode() not in everything_stored(me)


def test_a_refused_resume_and_a_cancelled_one_are_events(me):
    run = me.detach("sleep", "60")
    succeeded(me.ctl("off"))
    assert me.ctl("resume", run).returncode == 123
    for _ in range(2):
        succeeded(me.ctl("kill", run, "--reason", "for good"))
    refused, stopped = (event for event in me.events() if event.get("for_run") == run)
    assert (refused["type"], refused["code"]) == ("launch-refused", "switch")
    assert (stopped["type"], stopped["reason"]) == ("stop-requested", "for good") and stopped["actor"]


def test_a_damaged_fingerprint_key_is_a_logged_refusal(me):
    succeeded(me.run("--env", f"MY_KEY={KEY}", "true"))
    me.state_file("fingerprint.key").write_text("short")
    assert me.run("--env", f"MY_KEY={KEY}", "true").returncode == 125
    assert "is damaged" in me.events("--type", "launch-refused")[0]["reason"]
