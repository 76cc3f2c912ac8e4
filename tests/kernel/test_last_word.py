"""A later layer overrides an earlier one: a profile over what it extends, and a keyword over a profile."""

import json

import pytest

import agent_run
from support.account import SECRET, refusal, succeeded, wait_until
from support.agents import agent
from support.cases import extra
from support.servers import Web


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {toml(item)}" for key, item in value.items()) + "}"
    return f"[{', '.join(map(toml, value))}]" if isinstance(value, list) else json.dumps(value)


def chain(account, *layers):
    """Profiles that each extend the one before. Returns the last."""
    for number, layer in enumerate(layers):
        layer = layer | ({"extends": f"layer{number - 1}.toml"} if number else {})
        text = "\n".join(f"{key} = {toml(value)}" for key, value in layer.items())
        path = account.write(account.outside / f"layer{number}.toml", text)
    return str(path)


STARTS = """
import json, sys, agent_run
try:
    run = agent_run.start(sys.argv[2:], **json.loads(sys.argv[1]))
except agent_run.Error as error:
    sys.exit(f"agent-run: {error}")
"""


@pytest.fixture(params=["extends", "keyword"])
def launch(request, me):
    """Detaches a run whose last layer is a profile, or the keywords of a call."""

    def launch(earlier, later, *command, token=None):
        earlier = {"detach": True} | earlier
        if request.param == "extends":
            return me.run(
                "--profile", chain(me, earlier, {}, later), *["--token", token] * bool(token), *command
            )
        options = later | {"profile": chain(me, earlier, {}), "token": token}
        return me.call("python", "-c", STARTS, json.dumps(options), *command)

    return launch


def last_run(account):
    return account.ps("-a")[-1]


TRIES_BOTH = """
    import threading
    def ask(name):
        with guest.effect(name, tier=3):
            pass
    for name in "ab":
        threading.Thread(target=ask, args=[name]).start()
"""


def let_through(account):
    """Which of the two effects needed no approval."""

    def settled():
        found = {effect["name"]: effect["state"] for effect in account.ctl_json("effects", run)}
        return len(found) == 2 and "started" not in found.values() and found

    run = last_run(account)["id"]
    found = wait_until(settled)
    assert set(found.values()) <= {"done", "awaiting-approval"}
    return "".join(name for name in "ab" if found[name] == "done")


@pytest.mark.parametrize(
    ("earlier", "later", "allowed"),
    [
        (True, False, ""),
        (["a"], ["b"], "b"),
        extra(True, [], ""),
        extra(True, ["a"], "a"),
        extra(["a", "b"], False, ""),
        extra(["a"], [], ""),
        extra(False, True, "ab"),
        extra(["a"], True, "ab"),
        extra([], ["b"], "b"),
        extra(["a"], None, "a"),
        extra(True, None, "ab"),
    ],
    ids=str,
)
def test_allow_irreversible(me, launch, earlier, later, allowed):
    last = {} if later is None else {"allow_irreversible": later}
    succeeded(launch({"allow_irreversible": earlier}, last, *agent(TRIES_BOTH)))
    assert let_through(me) == allowed


@pytest.mark.thorough
def test_none_as_a_keyword_says_nothing(me):
    profile = chain(me, {"allow_irreversible": ["a"], "name": "kept", "detach": True})
    options = {"profile": profile, "allow_irreversible": None, "name": None, "detach": None}
    succeeded(me.call("python", "-c", STARTS, json.dumps(options), *agent(TRIES_BOTH)))
    assert let_through(me) == "a" and last_run(me)["name"] == "kept"


# Two values of each key that a dry run shows.
SHOWN = {
    "workspace": ("first", "second"),
    "name": ("first", "second"),
    "agent": ("first", "second"),
    "tenant": ("first", "second"),
    "timeout": (10, 20),
    "memory": (1 << 28, 1 << 29),
    "pids": (50, 60),
    "cpus": (0.5, 1),
    "lease": (10, 20),
    "health_cmd": ("true", "false"),
    "grace": (10, 0),
    "on_stop": ("/usr/bin/true", "/usr/bin/false"),
    "restart": ("on-crash", "no"),
    "max_restarts": (3, 0),
    "backoff": (3, 0),
    "isolation": ("namespaces", "landlock"),
    "max_concurrent": (1, 2),
    "ask_timeout": (10, 20),
    "snapshot": (True, False),
    "snapshot_max": (1 << 28, 1 << 29),
}
BY_BEHAVIOUR = {
    "detach",
    "strict",
    "health_interval",
    "breaker_failures",
    "breaker_cooldown",
    "allow_irreversible",
    "home",
    "entrypoint",
    "tty",
    "log",
    "trace",
    "private_tmp",
}
ADD_UP = {"grants", "hide", "env", "publish", "budget", "secrets", "prices"}
ADD_UP |= {"credentials", "home_files", "expected_denials", "snapshot_skip"}


def test_every_option_is_covered_here():
    assert set(agent_run.Options.__annotations__) == {*SHOWN, *BY_BEHAVIOUR, *ADD_UP, "profile", "token"}


def flag(key, value):
    name = key.replace("_", "-")
    return f"--{'' if value else 'no-'}{name}" if isinstance(value, bool) else f"--{name}={value}"


@pytest.mark.parametrize("last", [0, 1])
def test_a_dry_run_shows_the_last_value_of_each_key(me, last):
    earlier, later = ({key: pair[index] for key, pair in SHOWN.items()} for index in (1 - last, last))
    for layer in (earlier, later):
        layer["workspace"] = str(me.write(f"{layer['workspace']}/file").parent)

    def shown(*options):
        plan = json.loads(succeeded(me.run("--dry-run", "--json", "--platform=linux", *options, "true")))
        return {key: (plan | plan["limits"])[key] for key in SHOWN}

    alone = shown("--profile", chain(me, later))
    assert all(value != alone[key] for key, value in shown("--profile", chain(me, earlier)).items())
    assert shown("--profile", chain(me, later, earlier, {}, later, {})) == alone
    flags = [flag(key, value) for key, value in later.items() if key != "max_concurrent"]
    assert (
        shown("--profile", chain(me, earlier | {"max_concurrent": later["max_concurrent"]}), *flags) == alone
    )


def test_a_run_has_the_later_names_and_is_stopped_in_the_later_way(me, launch):
    earlier = {
        "name": "x",
        "agent": "x",
        "tenant": "x",
        "workspace": str(me.outside),
        "isolation": "landlock",
    }
    later = {
        "name": "n",
        "agent": "a",
        "tenant": "t",
        "workspace": str(me.workspace),
        "isolation": "namespaces",
    }
    earlier |= {"timeout": 600, "grace": 60, "on_stop": "false", "restart": "on-crash"}
    succeeded(launch(earlier, later | {"timeout": 0.2, "grace": 0, "on_stop": "true"}, "sleep", "100"))
    assert me.ctl("wait", "n").returncode == 124
    assert {key: last_run(me)[key] for key in later} == later
    assert [event["code"] for event in me.events("--type", "on-stop")] == ["ok"]
    assert not any(event["grace"] for event in me.events("--type", "stop-requested"))


@pytest.mark.parametrize(
    ("later", "launches"), [({"restart": "no"}, 1), ({"max_restarts": 0}, 1), ({"backoff": 0}, 3)], ids=str
)
@pytest.mark.thorough
def test_restarts(me, launch, later, launches):
    succeeded(launch({"restart": "on-crash", "max_restarts": 2, "backoff": 200}, later, "false"))
    wait_until(lambda: last_run(me)["ended"])
    assert me.types().count("launched") == launches


@pytest.mark.parametrize(
    ("earlier", "later", "code"),
    [
        ({"lease": 600}, {"lease": 0.2}, "lease"),
        (
            {"health_cmd": "true", "health_interval": 600},
            {"health_cmd": "false", "health_interval": 0.1},
            "health",
        ),
        ({"budget": ["turns=100"]}, {"budget": ["turns=1"]}, "budget"),
        ({"budget": ["turns=1"]}, {"budget": ["turns=100"], "timeout": 1}, "timeout"),
    ],
    ids=["lease", "health", "lower-budget", "higher-budget"],
)
@pytest.mark.thorough
def test_limits_that_end_a_run(me, launch, earlier, later, code):
    succeeded(launch(earlier | {"grace": 0}, later, *agent("guest.report(turns=2); time.sleep(100)")))
    assert [event["code"] for event in wait_until(lambda: me.events("--type", "limit-exceeded"))] == [code]


@pytest.mark.parametrize(
    ("key", "ceiling", "more"), [("memory", "1G", "2G"), ("pids", 50, 60), ("cpus", 1, 2)]
)
@pytest.mark.thorough
def test_limits_that_a_token_caps(me, launch, key, ceiling, more):
    """A token refuses the later value, so no limit needs to be enforced to see which one counts."""
    token = str(me.write(me.outside / "t.token", succeeded(me.ctl("token", "mint", f"--{key}={ceiling}"))))
    done = launch({key: ceiling}, {key: more}, "true", token=token)
    assert done.returncode and key in done.stderr and "token" in done.stderr and me.ps("-a") == []


@pytest.mark.thorough
def test_false_overrides_true(me, launch):
    earlier = {"strict": True, "isolation": "landlock"}
    assert "strict" in refusal(me.run("--profile", chain(me, earlier), "true"))
    succeeded(launch(earlier, {"strict": False, "detach": False}, "true"))
    assert last_run(me)["detached"] is False


@pytest.mark.parametrize("later", [True, False])
def test_the_later_layer_says_whether_to_trace(me, launch, later):
    me.write(me.outside / "data", "dummy")
    succeeded(launch({"trace": not later}, {"trace": later}, "cat", str(me.outside / "data")))
    assert me.ctl("wait", last_run(me)["id"]).returncode == 1
    assert bool(me.events("--type", "denied")) == later


@pytest.mark.thorough
@pytest.mark.parametrize("later", [True, False])
def test_the_later_layer_says_whether_tmp_is_served(me, launch, later):
    earlier = {"isolation": "landlock", "private_tmp": not later}
    succeeded(launch(earlier, {"private_tmp": later}, "ls", "/tmp"))
    assert (me.ctl("wait", last_run(me)["id"]).returncode == 0) == later


def test_max_concurrent(me, launch):
    for _ in range(3):
        succeeded(launch({"max_concurrent": 1}, {"max_concurrent": 2}, "sleep", "100"))
    assert [run["state"] for run in me.ps()] == ["running", "running", "queued"]


@pytest.mark.thorough
def test_the_breaker(me, launch):
    code = "with guest.effect('flaky'): raise ValueError"
    earlier = {"breaker_failures": 9, "breaker_cooldown": "1s"}
    succeeded(launch(earlier, {"breaker_failures": 1, "breaker_cooldown": "2h"}, *agent(code)))
    (event,) = wait_until(lambda: me.events("--type", "breaker-opened"))
    assert "refused for 2h" in event["reason"]


@pytest.mark.thorough
def test_within_a_key_that_adds_up_the_later_entry_for_a_name_wins(me, launch, serve):
    first, second = serve(Web), serve(Web)
    earlier, later = (
        {
            "env": [f"WORD={word}"],
            "secrets": {"SHOP_API_KEY": {"upstream": f"http://127.0.0.1:{server.port}"}},
        }
        for word, server in (("earlier", first), ("later", second))
    )
    code = """
        import urllib.request as u
        headers = {"Authorization": "Bearer " + os.environ["SHOP_API_KEY"]}
        u.urlopen(u.Request(f"{os.environ['SHOP_BASE_URL']}/{os.environ['WORD']}", headers=headers))
    """
    me.environment["SHOP_API_KEY"] = SECRET
    succeeded(launch(earlier | {"grants": ["secret:SHOP_API_KEY"]}, later, *agent(code)))
    succeeded(me.ctl("wait", last_run(me)["id"]))
    assert first.seen == [] and [path for path, *_ in second.seen] == ["/later"]


def test_a_tool_is_set_up_by_the_later_layer(me, launch):
    script = 'test -t 1 || echo "$0 $WORD $(cat ~/file)" > seen'
    earlier, later = (
        {
            "home": word,
            "entrypoint": ["sh", "-c", script, word],
            "tty": word == "earlier",
            "home_files": {"file": word},
            "credentials": [{"env": [f"WORD={word}"]}],
        }
        for word in ("earlier", "later")
    )
    succeeded(launch(earlier | {"grants": ["workspace_rw", "subprocess"]}, later))
    succeeded(me.ctl("wait", last_run(me)["id"]))
    assert (me.workspace / "seen").read_text() == "later later later\n"
    assert [home["name"] for home in me.ctl_json("homes")] == ["later"]


@pytest.mark.parametrize("later", [True, False])
def test_log(me, launch, later):
    succeeded(launch({"log": not later}, {"log": later}, "true"))
    assert wait_until(lambda: me.ps("-a"))[-1]["logged"] is later
