import signal
import textwrap
from pathlib import Path

import pytest

from support.account import CODING, SECRET, processes_with, succeeded, wait_until
from support.hostile import STUBBORN, is_writing

DELEGATE = (*CODING, "--grant", "delegate")


def start_family(account, *options):
    account.write("stubborn.py", STUBBORN)
    script = (
        f"agent-run --grant workspace_rw,subprocess python stubborn.py {account.marker[:-1]}$LAST & read line"
    )
    words = (*DELEGATE, *options, f"--env=LAST={account.marker[-1]}", "sh", "-c", script)
    wrapper, parent = account.start(*words, stdin=-1)
    (child,) = [run for run in account.ps() if run["parent"] == parent["id"]]
    return wrapper, parent, child


def test_a_sub_agent_has_what_it_asks_for_and_no_more_than_its_parent(account, backend):
    script = """
        echo in | agent-run --grant workspace_rw tee made
        agent-run touch other 2>/dev/null || echo $?
        agent-run --grant network true 2>&1 || echo $?
        agent-run --grant subprocess sh -c 'agent-run true' 2>&1 || echo $?
        agent-run --on-stop true true 2>&1 || echo $?
    """
    lines = succeeded(account.run_shell(script, *backend, *DELEGATE, "--tenant", "acme")).splitlines()
    assert lines[:2] == ["in", "1"] and lines[3::2] == ["125"] * 3
    assert "cannot have the grant network" in lines[2] and "Add: --grant delegate" in lines[4]
    assert [path.name for path in account.workspace.iterdir()] == ["made"]
    assert [run["tenant"] for run in account.ps("-a")] == ["acme"] * 4


def test_it_cannot_be_used_to_reach_what_the_parent_cannot(me):
    me.shell("git init -q")
    me.write(".env", SECRET)
    me.write("key.pem", SECRET)
    outside = me.write(me.outside / "secret", SECRET, 0o755)
    code = f"""
        import os
        from agent_run import guest
        def tried(*command, **options):
            try:
                return guest.delegate(command, **options).wait()["outcome"]
            except guest.Refused as refusal:
                return refusal.code
        os.symlink("{me.outside}", "link")
        print(
            tried("cat", ".env", grants=["read:.env"]),
            tried("cat", "link/secret", grants=["read:link"]),
            tried("touch", "hooks/new", grants=["workspace_rw"], workspace=".git"),
            tried("cat", "key.pem"),
            tried("/bin/cat", "{outside}", env={{"PATH": "{me.outside}"}}),
            tried("printenv", "KEY", env=["KEY"]),
            tried("cat", stdin=os.open(".git/HEAD", os.O_PATH)),
            tried("cat", stdin=os.open("/dev/null", 3)),
            tried("true", profile="{outside}"),
            tried("test", "-e", ".git/HEAD"),
        )
    """
    done = me.run_python(code, *DELEGATE, "--hide", "*.pem", env={"KEY": SECRET})
    assert succeeded(done).split() == ["policy"] * 2 + ["crashed"] * 4 + ["policy"] * 3 + ["exited"]
    assert SECRET not in done.stderr and not (me.workspace / ".git/hooks/new").exists()


def test_it_is_paused_and_killed_with_its_parent(account, backend):
    wrapper, parent, child = start_family(account, *backend)
    assert child["cgroup"] is parent["cgroup"] is None or Path(child["cgroup"]).parent == Path(
        parent["cgroup"], "work"
    )
    succeeded(account.ctl("pause", parent["id"]))
    assert not is_writing(account) and account.show(child["id"])["state"] == "paused"
    succeeded(account.ctl("unpause", parent["id"]))
    wait_until(lambda: is_writing(account, 0.05))
    wrapper.send_signal(signal.SIGSTOP)
    assert account.ctl_json("kill", parent["id"])["stopped"] == [parent["id"], child["id"]]
    assert processes_with(account.marker) == [] and not is_writing(account)
    assert [run["outcome"] for run in account.ps("-a")] == ["user-killed"] * 2


@pytest.mark.parametrize(("how", "outcome"), [("exit", "user-killed"), ("supervisor", "lost")])
def test_it_does_not_outlast_its_parent(account, how, outcome):
    wrapper, parent, child = start_family(account)
    if how == "exit":
        wrapper.communicate("\n", timeout=60)
        assert wrapper.returncode == 0
    else:
        wrapper.kill()
        wait_until(lambda: not processes_with(account.marker), 15)
    assert processes_with(account.marker) == [] and not is_writing(account)
    assert account.ctl("wait", child["id"]).stdout.startswith(outcome)
    assert not (parent["cgroup"] and Path(parent["cgroup"]).exists())


def test_it_shares_its_parents_clean_stop_and_can_be_killed_by_it(me):
    me.write("child.sh", "trap 'sleep 0.3; touch saved; exit' TERM; echo up; sleep 100 & wait")
    code = """
        from agent_run import guest
        first = guest.delegate(["sleep", "100"])
        first.kill()
        assert first.wait()["outcome"] == "user-killed"
        guest.delegate(["sh", "child.sh"], grants=["workspace_rw", "subprocess"]).wait()
    """
    wrapper, _ = me.start(*DELEGATE, "--grace=30", "python", "-c", textwrap.dedent(code))
    wrapper.terminate()
    assert wrapper.wait(60) == 143 and (me.workspace / "saved").exists()
