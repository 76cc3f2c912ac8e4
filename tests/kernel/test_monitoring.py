"""status --check, and the metrics and alert rules as Prometheus reads them."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from support.account import succeeded, wait_until
from support.agents import agent


def promtool(*arguments, text=None):
    if not shutil.which("promtool"):
        pytest.skip("promtool, of the package prometheus, is not installed")
    succeeded(subprocess.run(["promtool", *arguments], input=text, capture_output=True, text=True))


def metrics_of(account):
    promtool("check", "metrics", text=(text := succeeded(account.ctl("metrics"))))
    return {name: float(value) for name, value in re.findall(r"^(agent_run_\S+) (\S+)$", text, re.M)}


def needs(account):
    kinds = [one["kind"] for one in account.ctl_json("status")["needs_attention"]]
    assert account.ctl("status", "--check").returncode == bool(kinds)
    return kinds


def test_check_fails_only_while_something_needs_a_person(me):
    assert needs(me) == []
    run = me.detach(*agent('with guest.effect("mail", tier=3): until(lambda: False)'))
    (effect,) = wait_until(lambda: me.ctl_json("effects"))
    assert needs(me) == ["approval"]
    succeeded(me.ctl("approve", effect["id"]))
    wait_until(lambda: me.ctl_json("effects", run)[0]["state"] == "started")
    succeeded(me.ctl("off"))
    assert needs(me) == ["unknown-effect"]
    succeeded(me.ctl("resolve", effect["id"], "done"))
    assert needs(me) == []
    me.state_file("switch").write_text("damage")
    me.state_file("history.db").write_text("damage" * 1000)
    assert needs(me) == ["switch", "history"]


def test_the_metrics_count_and_their_labels_never_grow(me):
    before = metrics_of(me)
    succeeded(me.ctl("budget", "set", "--tenant", 'a"b', "usd=4/1d"))
    succeeded(me.run("--tenant", 'a"b', "--budget", "usd=2", *agent("guest.report(usd=1)")))
    me.run("--agent", "odd}", "false")
    me.start_sleeper()
    succeeded(me.ctl("off", "--agent", "x"))
    after = metrics_of(me)
    assert before.keys() == after.keys() and before['agent_run_switch{state="on"}'] == 1
    assert {
        name: value for name, value in after.items() if value != before[name] and "events" not in name
    } == {
        'agent_run_scopes_off{kind="agent"}': 1,
        'agent_run_live_runs{state="running"}': 1,
        'agent_run_budget_used_ratio{key="usd"}': 0.25,
        'agent_run_endings_total{outcome="exited"}': 1,
        'agent_run_endings_total{outcome="crashed"}': 1,
    }


def test_the_runbooks_alert_rules_are_valid_and_name_real_series(me, tmp_path):
    page = (Path(__file__).parents[2] / "docs/runbook.md").read_text()
    (path := tmp_path / "rules.yml").write_text(rules := re.search(r"```yaml\n(.*?)```", page, re.S)[1])
    promtool("check", "rules", path)
    series, used = metrics_of(me), re.findall(r"agent_run_\w+(?:\{.*?\})?", rules)
    assert used and all(any(name.startswith(one) for name in series) for one in used)
