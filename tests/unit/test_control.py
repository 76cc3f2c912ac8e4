import contextlib
import os
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from agent_run._sandbox.linux import processes
from agent_run._state.history.events import Entry, closing_key, event
from agent_run._state.history.history import History
from agent_run._state.switch import GLOBAL, MAX_SCOPES, Scope, Switch, new_flip
from agent_run.errors import Error


@pytest.fixture
def switch(tmp_path):
    return Switch(str(tmp_path / "switch"))


def test_a_flip_takes_no_new_space_whatever_its_words(switch):
    switch.create()
    before = os.stat(switch.path)
    for reason in ("\x01" * 5000, "\U0001f600" * 5000, "\udcff"):
        scope = Scope("tenant", "\U0001f600" * 128)
        flip = switch.set(new_flip(scope, "off", "\U0001f600" * 80, reason))
        assert switch.flips() == [flip]
        switch.set(new_flip(scope, "on", "me", None))
    after = os.stat(switch.path)
    assert (after.st_ino, after.st_size, after.st_blocks) == (before.st_ino, before.st_size, before.st_blocks)


def test_racing_operators_lose_no_flip_and_the_global_switch_always_has_room(switch, monkeypatch):
    monkeypatch.setattr("agent_run._state.switch._LOCK_SECONDS", 0)  # as when the lock's holder is slow
    flips = [new_flip(Scope("tenant", str(number)), "off", "me", None) for number in range(MAX_SCOPES)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(switch.set, flips))
    assert set(switch.flips()) == set(flips)
    with pytest.raises(Error, match="no room"):
        switch.set(new_flip(Scope("agent", "one more"), "off", "me", None))
    switch.set(new_flip(GLOBAL, "off", "me", None))
    assert switch.blocking(("any",), None).scope == GLOBAL


def test_repairing_the_switch_keeps_the_scopes_that_are_intact(switch):
    kept = switch.set(new_flip(Scope("agent", "a"), "off", "me", None))
    with open(switch.path, "r+b") as file:
        file.write(b"x")
    assert switch.blocking(("b",), None).state == "off"
    switch.set(new_flip(GLOBAL, "on", "me", None))
    assert switch.flips() == [kept]


def test_the_first_report_stands_and_nothing_follows_the_end(tmp_path):
    journal = History(str(tmp_path), pytest.fail)
    for key, kind in (("e", "crashed"), ("e", "lost"), (closing_key("r"), "ended"), ("late", "paused")):
        journal.append([Entry(key, event(kind, "r", None, ""), "r")])
    database = journal.for_reading()
    assert [(found["seq"], found["type"]) for found in database.events()] == [
        (1, "crashed"),
        (2, "ended"),
    ]


def test_a_newer_history_is_left_alone(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "history.db")) as connection:
        connection.execute("PRAGMA user_version = 99")
    with pytest.raises(Error, match="newer agent-run"):
        History(str(tmp_path), pytest.fail).set_aside_if_damaged()
    assert (tmp_path / "history.db").exists()


def test_a_pid_from_another_time_names_no_process():
    ourselves = processes.identify(os.getpid())
    os.close(processes.open_pidfd(ourselves))
    assert processes.open_pidfd(replace(ourselves, started=ourselves.started - 1)) is None
    assert processes.open_pidfd(replace(ourselves, boot="before the reboot")) is None
