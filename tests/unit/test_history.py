import contextlib
import sqlite3

import msgspec

from agent_run._policy import budgets
from agent_run._policy.options import build_policy, parse_options
from agent_run._state.history import stored_policy
from agent_run._state.history.database import Database
from agent_run._state.history.ledger import Ledger

VERSION_1 = """
CREATE TABLE events (
    seq INTEGER PRIMARY KEY AUTOINCREMENT, key TEXT NOT NULL UNIQUE, time TEXT NOT NULL, type TEXT NOT NULL,
    run TEXT, body TEXT NOT NULL
);
CREATE TABLE runs (id TEXT PRIMARY KEY, name TEXT, started TEXT NOT NULL, ended TEXT, body TEXT NOT NULL);
INSERT INTO events VALUES (7, 'a:end', 't', 'ended', 'a',
    '{"time": "t", "type": "ended", "run": "a", "code": "exit", "reason": ""}');
INSERT INTO runs VALUES ('a', NULL, 't', 't', '{"id": "a", "name": null, "agent": "x", "tenant": null,
    "command": ["x"], "grants": [], "workspace": "/", "isolation": "namespaces", "detached": false,
    "sandbox": false, "started": "t", "state": "ended", "attempt": 1, "supervisor_pid": 2}');
PRAGMA user_version = 1;
"""


def test_a_version_1_history_opens_whole_and_gains_a_ledger(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "db")) as connection:
        connection.executescript(VERSION_1)
    with contextlib.closing(Database(str(tmp_path / "db"), 1)) as database:
        assert list(database.events()) == [
            {"seq": 7, "time": "t", "type": "ended", "run": "a", "code": "exit", "reason": ""}
        ]
        assert [run.id for run in database.ended_runs()] == ["a"] and database.stored_policy("a") is None
        Ledger(database).save_checkpoint("a", b"1")
        assert Ledger(database).checkpoint("a") == b"1"


def test_a_recipe_keeps_odd_bytes_and_the_names_of_variables_but_no_value():
    settings = parse_options({"env": ["A=hidden", "B", "UNSET"], "budget": ["errors=5/1m"]})
    policy = build_policy(settings, ("\udcff",), cwd="/w")
    text = stored_policy.encode(policy, {"B": "hidden"}, is_resumable=True)
    restored = stored_policy.with_values(stored_policy.decode(text).policy, {"A": "1", "B": "2"})
    assert "hidden" not in text and restored == msgspec.structs.replace(policy, env=(("A", "1"), ("B", "2")))


def test_errors_leave_their_window_and_the_larger_count_stands():
    limits, tally = [budgets.parse_budget(text, "") for text in ("errors=2/1m", "tokens=10")], budgets.Tally()
    for now in (0, 30, 61, 91):
        budgets.report(limits, tally, {"errors": 1, "tokens": 2}, now)
    budgets.add(tally.metered, {"tokens": 10})
    assert budgets.exceeded(limits, tally) is None and tally.spent()["tokens"] == 10
    budgets.report(limits, tally, {"errors": 1}, 92)
    assert budgets.exceeded(limits, tally).key == "errors"
