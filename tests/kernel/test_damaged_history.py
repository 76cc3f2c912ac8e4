"""Damage that leaves SQLite's pages sound is named as damage too, and `gc` mends it."""

import contextlib
import sqlite3
import subprocess

import pytest

from support.account import refusal, succeeded
from support.cases import usually

HARMS = {
    "not JSON": "UPDATE {} SET body = replace(body, ':', ';')",
    "not UTF-8": "UPDATE {} SET body = CAST(x'ff' AS TEXT) || body",
    "a field is lost": "UPDATE {} SET body = replace(replace(body, '\"grants', '\"x'), '\"type', '\"y')",
    "a column is lost": "ALTER TABLE {} RENAME body TO bodx",
}


@pytest.mark.parametrize(("table", "reader"), [("runs", ("ps", "--all")), ("events", ("events",))])
@pytest.mark.parametrize("harm", usually(list(HARMS), "not JSON"))
def test_a_damaged_row_is_named_and_set_aside(me, table, reader, harm):
    succeeded(me.run("true"))
    with contextlib.closing(sqlite3.connect(me.state_file("history.db"), isolation_level=None)) as history:
        history.execute(HARMS[harm].format(table))
    assert "Run: agent-ctl gc" in refusal(me.ctl(*reader))
    succeeded(me.ctl("gc"))
    succeeded(me.ctl(*reader))
    assert list(me.state.glob("v1/*/history.db.damaged-*"))


def damage_the_first_event(account):
    with contextlib.closing(sqlite3.connect(account.state_file("history.db"))) as history, history:
        history.execute(HARMS["not JSON"].format("events") + " WHERE seq = 1")


def test_a_live_run_keeps_its_ledger_though_a_row_of_another_is_damaged(me):
    agent = """
import sys
from agent_run import guest
for _ in range(2):
    with guest.effect("pay", key="once") as effect:
        print("skipped" if effect.already_done else "paid")
    sys.stdout.flush()
    sys.stdin.readline()
"""
    succeeded(me.run("true"))
    wrapper, _ = me.start("--", "python", "-c", agent, stdin=subprocess.PIPE)
    damage_the_first_event(me)
    tidied = me.ctl("gc")
    assert wrapper.communicate("\n\n")[0] == "skipped\n"
    assert tidied.returncode == 0 and "once no run is live" in tidied.stderr
    assert me.ctl_json("gc")["damaged_history"]
