"""Runs that the last release started can still be stopped after an upgrade."""

import contextlib
import os
from pathlib import Path

import pytest

from compatibility.releases import LAST_RELEASE, build_release, build_wheel, install, is_in_clone
from support.account import CODING, ENDINGS, processes_with, refusal, succeeded, wait_until
from support.agents import agent
from support.installation import CHECKOUT
from support.servers import Web

pytestmark = pytest.mark.thorough

# It leaves a child in a session of its own, counts in a file, and crashes once if told to.
PROGRAM = """
    name = sys.argv[1]
    if name == "hooked":
        guest.claim("lock", release=["sh", "-c", "echo released >>notes"])
    if name == "proxied":
        import urllib.request
        urllib.request.urlopen(os.environ["URL"]).read()
    if os.fork() == 0:
        os.setsid()
        time.sleep(300)
        os._exit(0)
    with open(f"{name}.beats", "ab", buffering=0) as beats:
        for _ in range(6000):
            beats.write(b".")
            if os.path.exists(f"{name}.crash"):
                os.unlink(f"{name}.crash")
                sys.exit(1)
            time.sleep(0.05)
"""


@pytest.fixture(scope="session")
def old_wheel(tmp_path_factory):
    if not is_in_clone(LAST_RELEASE):
        pytest.skip(f"the commit {LAST_RELEASE} is not in this clone")
    return build_release(LAST_RELEASE, tmp_path_factory.mktemp("wheel"))


@pytest.fixture(scope="session")
def old_venv(old_wheel, tmp_path_factory):
    return install(tmp_path_factory.mktemp("old") / "venv", old_wheel)


def commands_of(venv):
    return {"PATH": f"{venv}/bin:/usr/local/bin:/usr/bin:/bin"}


def test_the_last_release_refuses_what_has_rules_and_never_drops_them(me, old_venv):
    rules = me.write(me.outside / "rules.toml", '[[secrets.OPENAI_API_KEY.rules]]\naction = "deny"')
    grant, old = ("--grant", "secret:OPENAI_API_KEY"), commands_of(old_venv)
    me.environment["OPENAI_API_KEY"] = "dummy-value"
    plain, ruled = (succeeded(me.ctl("token", "mint", *grant, *more)) for more in ((), ("--rules", rules)))
    succeeded(me.run("true", env=old | {"AGENT_RUN_TOKEN": plain}))
    assert "Upgrade" in refusal(me.run("true", env=old | {"AGENT_RUN_TOKEN": ruled}))
    succeeded(me.run(*grant, "--name", "plain", "true"))
    succeeded(me.run(*grant, "--name", "ruled", "--profile", rules, "true"))
    succeeded(me.ctl("resume", "plain", env=old))
    assert "Upgrade" in me.ctl("resume", "ruled", env=old).stderr and me.show("ruled")["attempt"] == 1


def start_runs(account, venv, server):
    """Their ids, by name."""
    kinds = {
        "plain": (),
        "restarting": ("--restart=on-crash", "--backoff=0"),
        "hooked": ("--on-stop", f"/bin/sh -c 'echo $AGENT_RUN_OUTCOME >>{account.outside}/hook'"),
        "proxied": (f"--grant=network:localhost:{server.port}", f"--env=URL=http://127.0.0.1:{server.port}"),
    }
    runs = {}
    for name, options in kinds.items():
        words = ("--detach", "--name", name, *CODING, *options, *agent(PROGRAM), name, account.marker)
        runs[name] = succeeded(account.call(venv / "bin/agent-run", *words, env=commands_of(venv))).strip()
    wait_until(lambda: all(beats(account).get(name) for name in runs))
    assert len(processes_with(account.marker)) >= 2 * len(runs) and len(processes_of(venv)) >= len(runs)
    return runs


def beats(account):
    return {path.stem: path.stat().st_size for path in account.workspace.glob("*.beats")}


def processes_of(venv):
    """Supervisors, proxies and whatever else that installation has started."""
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if os.fsencode(venv) in Path("/proc", pid, "cmdline").read_bytes():
                found.append(int(pid))
    return found


def check_all_is_over(account, venv, runs):
    """Once no process of the installation is left, nothing can restart. Returns each run's events."""
    assert processes_with(account.marker) == []
    written = beats(account)
    wait_until(lambda: not processes_of(venv))
    assert (account.ps(), processes_with(account.marker), beats(account)) == ([], [], written)
    events = {name: account.events("--run", run) for name, run in runs.items()}
    for name, own in events.items():
        assert [event["type"] for event in own].count("ended") == 1, (name, own)
    return events


@pytest.mark.parametrize(
    ("words", "ending", "code"),
    [
        (("stop", "--all", "--grace=2"), "user-killed", "stop"),
        (("kill", "--all"), "user-killed", "kill"),
        (("off",), "toggle-killed", "switch"),
    ],
    ids=["stop", "kill", "off"],
)
def test_this_agent_ctl_controls_the_last_releases_runs(me, old_venv, serve, words, ending, code):
    runs = start_runs(me, old_venv, serve(Web))
    assert {run["name"]: (run["id"], run["state"]) for run in me.ps()} == {
        name: (run, "running") for name, run in runs.items()
    }
    cgroups = [Path(run["cgroup"]) for run in me.ps() if run["cgroup"]]

    assert set(me.ctl_json("pause", "--all")["paused"]) == set(runs.values())
    held = beats(me)
    assert {run["state"] for run in me.ps()} == {"paused"}
    succeeded(me.ctl("unpause", "plain"))
    wait_until(lambda: beats(me)["plain"] > held["plain"] + 3)
    assert beats(me) | {"plain": held["plain"]} == held
    succeeded(me.ctl("unpause", "--all"))
    wait_until(lambda: all(count > held[name] for name, count in beats(me).items()))

    report = me.ctl_json(*words, "--reason=upgrade")
    assert (set(report["stopped"]), report["left"], report["problems"]) == (set(runs.values()), [], [])
    for name, events in check_all_is_over(me, old_venv, runs).items():
        endings = [(e["type"], e["code"], e["reason"]) for e in events if e["type"] in ENDINGS]
        assert endings == [(ending, code, "upgrade")], name
        assert [event["type"] for event in events].count("launched") == 1
        assert (me.show(name)["outcome"], me.ctl("wait", name).returncode) == (ending, 123)
    assert not any(cgroup.exists() for cgroup in cgroups)
    assert (me.outside / "hook").read_text() == f"{ending}\n"
    if words == ("off",):
        assert me.call(old_venv / "bin/agent-run", "true").returncode == 123
        assert not (me.workspace / "notes").exists()
        succeeded(me.ctl("on"))
    assert (me.workspace / "notes").read_text() == "released\n"


def test_either_release_stops_a_widened_run_and_an_old_run_is_widened_by_a_resume(me, old_venv):
    first, second = "network:first.example.com", "network:second.example.com"
    old = {"env": commands_of(old_venv)}
    words = ("--detach", "--grant", first, "sleep", "60")
    run = succeeded(me.call(old_venv / "bin/agent-run", *words, **old)).strip()
    message = refusal(me.ctl("allow", run, second))
    assert "older agent-run" in message
    me.shell(message.partition("again with that: ")[2])
    succeeded(me.ctl("allow", run, "third.example.com"))
    succeeded(me.call(old_venv / "bin/agent-ctl", "stop", run, **old))
    shown = me.show(run)
    assert (shown["outcome"], shown["grants"]) == (
        "user-killed",
        [first, second, "network:third.example.com"],
    )


@pytest.mark.parametrize("crashes", [False, True], ids=["quiet", "after-a-crash"])
def test_off_ends_runs_whose_installation_was_upgraded_under_them(me, old_wheel, serve, tmp_path, crashes):
    """Their supervisors may fail at any import, so nothing is asked of how each run ends."""
    venv, new_wheel = install(tmp_path / "venv", old_wheel), build_wheel(CHECKOUT, tmp_path / "wheel")
    runs = start_runs(me, venv, serve(Web))
    install(venv, "--force-reinstall", "--no-deps", new_wheel)  # the version may be the same
    install(venv, new_wheel)
    if crashes:
        me.write("restarting.crash")
        wait_until(lambda: ENDINGS.intersection(me.types("--run=restarting")))
    succeeded(me.call(venv / "bin/agent-ctl", "off", env=commands_of(venv)))
    for name, events in check_all_is_over(me, venv, runs).items():
        attempts = [event["type"] for event in events].count("launched")
        assert attempts == 1 or (crashes and name == "restarting" and attempts == 2), name
    assert me.run("true").returncode == 123
