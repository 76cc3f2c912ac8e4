import json
import signal

import pytest

from support.account import CODING, SECRET, processes_with, refusal, succeeded
from support.hostile import STUBBORN


def token(account, name, *arguments, **options):
    return str(account.write(account.outside / name, succeeded(account.ctl("token", *arguments, **options))))


def test_a_launch_gets_the_tokens_grants_or_fewer_and_never_more(account):
    minted = token(account, "a", "mint", *CODING, "--tenant", "acme", "--timeout", "1h")
    write = "open('new', 'w')"
    assert account.errno_of(write, "--token", minted, cwd="/") == "OK"
    assert account.errno_of(write, "--token", minted, "--grant", "subprocess") == "EROFS"
    assert {run["tenant"] for run in account.ps("-a")} == {"acme"}
    more = (
        "--grant=network",
        f"--grant=read:{account.outside}",
        "--tenant=other",
        "--timeout=2h",
        "--workspace=..",
    )
    for option in (*more, "--profile=coding-online", "--publish=8080"):
        assert "the token does not allow" in refusal(account.run("--token", minted, option, "true"))


def test_attenuating_needs_no_key_and_only_narrows(me):
    minted = token(me, "a", "mint", *CODING, "--grant", "network:*.example.invalid")
    elsewhere = {"AGENT_RUN_HOME": str(me.outside / "no-state")}
    narrow = token(me, "b", "attenuate", minted, "--grant", "network:a.example.invalid:443", env=elsewhere)
    assert not (me.outside / "no-state").exists()
    seen = me.ctl_json("token", "inspect", narrow)
    assert (seen["status"], seen["grants"]) == ("valid", ["network:a.example.invalid:443"])
    assert seen["ancestors"] == [me.ctl_json("token", "inspect", minted)["id"]]
    assert "does not allow" in refusal(me.ctl("token", "attenuate", narrow, "--grant", "subprocess"))
    text = (me.outside / "b").read_text()
    assert me.errno_of("os.fork()", env={"AGENT_RUN_TOKEN": text}) == "EPERM"
    assert "not minted with the key" in refusal(me.run("--token", narrow, "true", env=elsewhere))
    assert "command line" in refusal(me.run("--token", text, "true"))
    assert "empty" in refusal(me.run("true", env={"AGENT_RUN_TOKEN": ""}))
    assert not any(
        text.strip().encode() in path.read_bytes() for path in me.state.rglob("*") if path.is_file()
    )


def test_no_path_beneath_the_tokens_opens_what_it_would_not(me):
    me.shell("git init -q; mkdir sub")
    me.write("sub/.env", SECRET)
    me.write(me.outside / "secret", SECRET)
    minted = token(me, "a", "mint", *CODING)
    (me.workspace / "link").symlink_to(me.outside)
    for grant in ("read:link", "read:sub/../../../outside", "read:sub/.env", "write:.git/hooks"):
        refusal(me.run("--token", minted, "--grant", grant, "true"))
    hook = f"open('{me.workspace}/.git/hooks/new', 'w')"
    assert me.errno_of(hook, "--token", minted, "--workspace", ".git") == "EROFS"
    reading = (f"open('{me.outside}/secret')", f"--env=PATH={me.outside}:{me.environment['PATH']}")
    assert (me.errno_of(*reading, "--token", minted), me.errno_of(*reading)) == ("ENOENT", "OK")
    assert me.errno_of("open('new', 'w')", "--token", minted, "--workspace", "sub") == "OK"


def test_revoking_kills_its_holders_and_its_descendants_and_no_others(account):
    root = token(account, "root", "mint", *CODING)
    one, other = (token(account, name, "attenuate", root) for name in ("one", "other"))
    below = token(account, "below", "attenuate", one, "--ttl", "1h")
    doomed, run = account.start(
        "--token", below, "--restart=on-crash", "python", "-c", STUBBORN, account.marker
    )
    spared, _ = account.start_sleeper("--token", other)
    doomed.send_signal(signal.SIGSTOP)
    assert account.ctl_json("token", "revoke", one)["stopped"] == [run["id"]]
    assert processes_with(account.marker) == [] and account.show(run["id"])["outcome"] == "revoked"
    doomed.send_signal(signal.SIGCONT)
    assert doomed.wait(60) == 123 and spared.poll() is None
    assert "was revoked" in refusal(account.run("--token", below, "true"), 123)
    assert json.loads(account.ctl("token", "inspect", "--json", below).stdout)["status"] == "revoked"
    succeeded(account.run("--token", root, "true"))


def test_expiry_ends_a_live_run(me):
    # One that expires before its run is up proves nothing, so a slow machine is given longer.
    for ttl in ("2s", "10s", "40s"):
        minted = token(me, "a", "mint", "--ttl", ttl)
        done = me.run("--token", minted, "sh", "-c", "echo up; exec sleep 100")
        assert done.returncode == 123 and "expired" in done.stderr
        if done.stdout:
            assert me.events("--type", "revoked")[0]["code"] == "expired"
            return
    pytest.fail("the run never came up")


def test_the_python_api_takes_one(me):
    minted = token(me, "a", "mint", "--grant", "workspace_rw")
    me.check(f"""
        assert agent_run.run(["touch", "new"], token=Path("{minted}").read_text()).exit_code == 0
        with pytest.raises(agent_run.PolicyError, match="does not allow"):
            agent_run.run(["true"], token="{minted}", grants=["network"])
        with agent_run.Sandbox(token=Path("{minted}")) as box:
            ctl("token", "revoke", "{minted}")
            pytest.raises(agent_run.Revoked, box.exec, ["true"])
        pytest.raises(agent_run.Revoked, agent_run.run, ["true"], token="{minted}")
    """)


def test_a_run_cannot_swap_its_token_for_a_wider_one(me):
    prices = me.write(me.outside / "prices.toml", "[prices.m]\ninput = 1\noutput = 2\n")
    wide = succeeded(me.ctl("token", "mint", *CODING, "--budget", "usd=1", "--prices", prices))
    me.write("wide.token", wide)
    own = me.write("own", succeeded(me.ctl("token", "attenuate", "wide.token", "--grant", "workspace_rw")))
    tries = ("open('wide.token')", "open('own', 'w')", "os.unlink('own')", "open('other', 'w')")
    assert [me.errno_of(one, "--token", own) for one in tries] == ["EACCES", "EROFS", "EBUSY", "OK"]
