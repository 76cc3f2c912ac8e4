"""A run that comes back has its own credentials, and exactly the runs that the switch kept down come back."""

import hashlib
import itertools
import json

import pytest

from support.account import refusal, succeeded, wait_until
from support.cases import extra
from support.ledger import detach, effect_in, live, notes, states
from support.servers import Web

OWN, OTHER = "dummy-key-of-this-tenant", "dummy-key-of-another-tenant"
ALLOW = "--allow-changed-secrets"
# The agent and each command that it leaves make one call, whose path says which of them it was.
CALLS = """
    source = '''if True:
        import os, sys, urllib.request as u
        headers = dict(Authorization="Bearer " + os.environ["SHOP_API_KEY"])
        u.urlopen(u.Request(os.environ["SHOP_BASE_URL"] + "/" + sys.argv[1], headers=headers)).read()
    '''
    def call(path): return ["python", "-c", source, path]
    {}
    import subprocess
    subprocess.check_call(call("agent"))
    mark("up")
    {}
"""


@pytest.fixture
def shop(me, serve):
    server = serve(Web)
    text = f"""
        grants = ["secret:SHOP_API_KEY"]
        secrets.SHOP_API_KEY.upstream = "http://127.0.0.1:{server.port}"
    """
    profile = me.write(me.outside / "shop.toml", text)

    def start(key, *options, first="pass", last="time.sleep(60)"):
        return detach(me, CALLS.format(first, last), "--profile", profile, *options, env=holding(key))

    def keys(path):
        return [headers["Authorization"].split()[1] for asked, headers, _ in server.seen if asked == path]

    server.start, server.keys = start, keys
    return server


def holding(key):
    return {"SHOP_API_KEY": key}


def is_stored(account, value):
    """As it is, or as a hash against which anyone could test a guess."""
    texts = [value.encode(), f"SHOP_API_KEY={value}".encode()]
    hashes = [
        hashlib.new(kind, text).hexdigest()[:24] for kind in ("md5", "sha1", "sha256") for text in texts
    ]
    stored = b"".join(path.read_bytes() for path in account.state.rglob("*") if path.is_file())
    return any(form.encode() in stored for form in (value, *hashes))


@pytest.mark.parametrize("how", ["resume", extra("on --resume")])
def test_a_changed_secret_is_refused_until_it_is_allowed(me, shop, how):
    run = shop.start(OWN)

    def come_back(key, *options):
        succeeded(me.ctl("off"))
        if how == "on --resume":
            return me.ctl("on", "--resume", *options, env=holding(key))
        succeeded(me.ctl("on"))
        return me.ctl("resume", run, *options, env=holding(key))

    def has_called(*keys):
        return wait_until(lambda: notes(me).count("up") == len(keys)) and shop.keys("/agent") == list(keys)

    assert succeeded(come_back(OWN)) and has_called(OWN, OWN)
    assert succeeded(come_back(OTHER, ALLOW)) and has_called(OWN, OWN, OTHER)
    done = come_back(OWN)  # the rotated one is now the run's own
    assert done.returncode == (125 if how == "resume" else 1) and live(me) == []
    assert "SHOP_API_KEY" in done.stderr and ALLOW in done.stderr and OWN not in done.stderr
    succeeded(me.ctl("resume", run, env=holding(OTHER)))
    assert has_called(OWN, OWN, OTHER, OTHER) and not is_stored(me, OWN) and not is_stored(me, OTHER)


def test_on_resume_gives_no_tenant_anothers_key(me, shop):
    first, second = shop.start(OWN, "--tenant=a"), shop.start(OTHER, "--tenant=b")
    succeeded(me.ctl("off"))
    done = me.ctl("on", "--resume", "--json", env=holding(OTHER))
    report = json.loads(done.stdout)
    assert (done.returncode, report["resumed"], report["failed"], live(me)) == (
        1,
        [second],
        [first],
        [second],
    )
    assert json.loads(me.ctl("on", "--resume", "--json", env=holding(OWN)).stdout)["resumed"] == [first]
    wait_until(lambda: notes(me).count("up") == 4)
    assert sorted(shop.keys("/agent")) == sorted([OWN, OTHER] * 2)


@pytest.mark.parametrize("then", [extra(OWN), ALLOW])
def test_a_counter_action_waits_for_the_runs_own_secret(me, shop, then):
    run = shop.start(OWN, first="with guest.effect('order', compensate=call('undo')): pass")
    succeeded(me.ctl("kill", run))
    assert ALLOW in refusal(me.ctl("compensate", run, env=holding(OTHER))) and shop.keys("/undo") == []
    key, options = (OTHER, [ALLOW]) if then == ALLOW else (OWN, [])
    succeeded(me.ctl("compensate", run, *options, env=holding(key)))
    assert shop.keys("/undo") == [key]


@pytest.mark.parametrize(
    ("kind", "then"),
    [("claim", OWN), extra("claim", ALLOW), extra("deferred", OWN), extra("deferred", ALLOW)],
)
def test_a_parked_command_waits_for_the_runs_own_secret(me, shop, kind, then):
    leaves = {
        "claim": "guest.claim('x', release=call('left'))",
        "deferred": "guest.defer('x', command=call('left'))",
    }
    run = shop.start(OWN, first=leaves[kind], last="until(lambda: os.path.exists('go'))")
    succeeded(me.ctl("off", "--drain"))
    me.write("go")
    succeeded(me.ctl("wait", run))
    assert ALLOW in me.ctl("on", env=holding(OTHER)).stderr
    assert shop.keys("/left") == [] and states(me, run) == ["owed"]
    key, options = (OTHER, [ALLOW]) if then == ALLOW else (OWN, [])
    succeeded(me.ctl("on", *options, env=holding(key)))
    assert shop.keys("/left") == [key] and states(me, run) == ["done"]


@pytest.mark.thorough
def test_the_python_switch_gives_a_parked_release_no_other_secret(me, shop):
    run = shop.start(OWN, first="guest.claim('x', release=call('left'))")
    succeeded(me.ctl("off"))
    me.call("python", "-c", "import agent_run; agent_run.switch.on()", env=holding(OTHER))
    assert me.ctl_json("status")["state"] == "on" and shop.keys("/left") == [] and states(me, run) == ["owed"]


@pytest.mark.parametrize("damage", ["deleted", "replaced", "cut short"])
@pytest.mark.thorough
def test_without_its_key_a_fingerprint_lets_no_other_secret_through(me, shop, damage):
    run = shop.start(OWN)
    succeeded(me.ctl("kill", run))
    key = me.state_file("fingerprint.key")
    assert key.stat().st_mode & 0o077 == 0
    key.unlink() if damage == "deleted" else key.write_bytes(bytes(32 if damage == "replaced" else 5))
    assert ALLOW in refusal(me.ctl("resume", run, env=holding(OTHER))) and live(me) == []


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("GITHUB_TOKEN", "{}"),
        extra("db_password", "{}"),
        extra("AWS_SECRET_ACCESS_KEY", "{}"),
        extra("DATABASE_URL", "postgres://app:{}@db.example.com/app"),
    ],
)
def test_on_resume_refuses_a_changed_credential_in_a_variable_and_resume_takes_it(me, name, form):
    own, other = form.format(OWN), form.format(OTHER)
    run = detach(me, f"mark(os.environ[{name!r}]); mark('up'); time.sleep(60)", f"--env={name}={own}")
    succeeded(me.ctl("off"))
    done = me.ctl("on", "--resume", env={name: other})
    assert done.returncode == 1 and name in done.stderr and OTHER not in done.stderr and live(me) == []
    succeeded(me.ctl("resume", run, env={name: other}))
    wait_until(lambda: notes(me) == [own, "up", other, "up"])
    assert not is_stored(me, OWN) and not is_stored(me, OTHER)


@pytest.mark.thorough
def test_on_resume_takes_another_value_for_a_plain_variable(me):
    run = detach(me, "mark(os.environ['LEVEL']); mark('up'); time.sleep(60)", "--env=LEVEL=info")
    succeeded(me.ctl("off"))
    assert run in succeeded(me.ctl("on", "--resume", env={"LEVEL": "debug"}))
    wait_until(lambda: notes(me) == ["info", "up", "debug", "up"])


SCOPES = {"global": (), "tenant": ("--tenant=acme",), "agent": ("--agent=crawler",)}


def sleeper(account):
    return account.detach(*SCOPES["tenant"], *SCOPES["agent"], "sleep", "100")


def orders():
    usual = [
        (("tenant", "global"), ("tenant", "global")),
        (("global", "agent", "tenant"), ("agent", "global", "tenant")),
    ]
    for size in (2, 3):
        for offs in itertools.permutations(SCOPES, size):
            for ons in itertools.permutations(offs):
                marks = () if (offs, ons) in usual else pytest.mark.thorough
                yield pytest.param(offs, ons, marks=marks, id=f"off-{'-'.join(offs)}-on-{'-'.join(ons)}")


@pytest.mark.parametrize(("offs", "ons"), list(orders()))
def test_a_run_comes_back_when_the_last_of_its_scopes_is_cleared(me, offs, ons):
    run = sleeper(me)
    for scope in offs:
        succeeded(me.ctl("off", *SCOPES[scope]))
    for scope in ons[:-1]:
        done = me.ctl("on", "--resume", "--json", *SCOPES[scope])
        assert json.loads(done.stdout)["resumed"] == [] and run in done.stderr
    assert me.ctl_json("on", "--resume", *SCOPES[ons[-1]])["resumed"] == [run]
    assert [(one["id"], one["attempt"]) for one in me.ps()] == [(run, 2)]


def flip(account, steps):
    """Steps are like `off tenant`. `resume` is `on --resume`."""
    words = {"off": ["off"], "drain": ["off", "--drain"], "on": ["on"], "resume": ["on", "--resume"]}
    for verb, scope in map(str.split, steps.split(",")):
        done = account.ctl(*words[verb], *(SCOPES | {"other": ("--tenant=other",)})[scope])
        assert done.returncode in (0, 1), done.stderr


@pytest.mark.parametrize(
    "steps",
    [
        "off global, on global, off tenant, resume tenant",
        extra("off global, on global, off global, resume global"),
        extra("off tenant, on tenant, off global, resume global"),
        extra("off agent, on agent, drain agent, resume agent"),
        extra("off tenant, off global, on tenant, on global, off global, resume global"),
        extra("off other, off tenant, on tenant, off global, resume other, resume global"),
        extra("off tenant, on tenant, resume global"),
        extra("off tenant, off other, on tenant, resume other"),
    ],
)
def test_a_run_that_a_plain_on_left_down_stays_down_after_later_flips(me, steps):
    run = sleeper(me)
    flip(me, steps)
    assert live(me) == [] and me.show(run)["attempt"] == 1


@pytest.mark.parametrize(
    "steps",
    [
        "drain global, off global, resume global",
        "off global, off global, drain global, resume global",
        "off global, resume global, off tenant, resume tenant",
        "off tenant, off global, on tenant, resume global",
        "off tenant, off global, on tenant, off agent, on global, resume agent",
        "off other, off tenant, resume tenant",
    ],
)
@pytest.mark.thorough
def test_a_run_that_was_kept_down_without_a_break_comes_back(me, steps):
    run = sleeper(me)
    flip(me, steps)
    assert live(me) == [run]


ASKS = """
    mark("up")
    with guest.effect("delete", tier=3, key="k"):
        mark("deleted")
"""


@pytest.mark.parametrize("queued", [extra(False), True])
def test_a_parked_approval_is_asked_for_again_after_a_resume(me, queued):
    profile = me.write(me.outside / "p.toml", "max_concurrent = 1" * queued)
    run = detach(me, ASKS, "--profile", profile)
    first = effect_in(me, run, "awaiting-approval")
    succeeded(me.ctl("off"))
    assert effect_in(me, run, "parked") == first == me.events("--type", "parked")[0]["effect"]
    assert "not awaiting" in refusal(me.ctl("approve", first))
    assert me.ctl_json("on", "--resume")["resumed"] == [run]
    second = effect_in(me, run, "awaiting-approval")
    assert me.ctl_json("status")["awaiting_approval"] == [second] and "deleted" not in notes(me)
    succeeded(me.ctl("approve", second))
    succeeded(me.ctl("wait", run))
    assert notes(me) == ["up", "up", "deleted"] and "parked" not in states(me, run)


@pytest.mark.parametrize("how", ["deny", extra("kill")])
def test_a_parked_approval_can_be_put_to_rest(me, how):
    run = detach(me, ASKS)
    effect = effect_in(me, run, "awaiting-approval")
    succeeded(me.ctl("off"))
    succeeded(me.ctl(how, effect if how == "deny" else run))
    assert states(me, run) == ["failed"] and "not awaiting" in refusal(me.ctl("approve", effect))
    assert [event["code"] for event in me.events("--type", "approval")] == ["denied"] * (how == "deny")


@pytest.mark.thorough
def test_a_resumed_run_does_not_do_what_was_denied_while_it_was_parked(me):
    run = detach(me, ASKS)
    effect = effect_in(me, run, "awaiting-approval")
    succeeded(me.ctl("off"))
    succeeded(me.ctl("deny", effect))
    succeeded(me.ctl("on", "--resume"))
    assert effect_in(me, run, "awaiting-approval") != effect and notes(me) == ["up", "up"]


@pytest.mark.parametrize("name", ["GH_PAT", extra("DB_PASS"), extra("MY_API_KEY")])
def test_another_value_for_a_credential_in_env_is_never_taken_in_silence(me, name):
    run = me.detach("--env", f"{name}={OWN}", "sleep", "60")
    succeeded(me.ctl("off"))
    assert me.ctl("on", "--resume", env={name: OTHER}).returncode == 1 and me.ps() == []
    done = me.ctl("resume", run, env={name: OTHER})
    assert done.returncode == 0 and f"${name} is not the value" in done.stderr
