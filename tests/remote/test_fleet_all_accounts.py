"""One relay of root's for a whole machine."""

import json

import pytest

from support.account import refusal, succeeded


@pytest.mark.thorough
def test_roots_relay_serves_every_account(private_machine, broker, machine):
    root, user, operator = private_machine.root, private_machine.account(54321), machine("operator")
    assert "only root" in refusal(user.ctl("fleet", "join", broker.url, "--all-accounts"))
    relay = root.spawn("agent-ctl", "fleet", "join", broker.url, "--host", "shared", "--all-accounts")
    assert any(" joined " in line for line in relay.stderr)
    succeeded(operator.ctl("fleet", "join", broker.url, "--no-relay"))
    wrappers = {name: user.start_sleeper("--name", name) for name in ("stopped", "killed", "last")}
    (found,) = json.loads(succeeded(operator.ctl("fleet", "ps", "--json")))["machines"]
    assert [(run["account"], run["name"]) for run in found["runs"]] == [
        ("uid 54321", name) for name in wrappers
    ]
    assert operator.fleet("pause", "--all") == (1, {"shared": "failed"})
    for words in (("stop", "stopped"), ("kill", "killed"), ("off",)):
        assert operator.fleet(*words) == (0, {"shared": "confirmed"})
    assert [run["outcome"] for run in user.ps("-a")] == ["user-killed", "user-killed", "toggle-killed"]
    succeeded(root.ctl("on", "--all-accounts"))
    succeeded(user.ctl("on", "--fleet"))
    assert "can be reached" in refusal(root.ctl("on", "--all-accounts", "--fleet"))
    assert user.run("true").returncode == 123
    succeeded(root.ctl("off", "--all-accounts", "--tenant", "t"))
    assert operator.fleet("on")[0] == operator.fleet("on", "--tenant", "t")[0] == 0
    assert [user.run("--tenant", tenant, "true").returncode for tenant in "st"] == [0, 123]
