"""What operators do often takes no more work for a long history or a long log."""

import contextlib
import os
import random

import pytest
from msgspec.structs import replace

from agent_run._cli.ctl import acting, runs
from agent_run._control import cleanup
from agent_run._state.history import output_log
from agent_run._state.history.database import Database
from agent_run._state.history.events import Entry, RunView, closing_key, event
from agent_run._state.history.ledger import Effect
from agent_run._state.store import Store
from support.clocks import replace_time

LONG_AGO = "2001-01-01T00:00:00.000000Z"
VIEW = RunView(
    id="", name=None, agent="any", tenant=None, command=("true",), grants=(), workspace="/",
    isolation="landlock", detached=True, sandbox=False, started=LONG_AGO, state="ended", attempt=1,
    supervisor_pid=1, outcome="exited", ended=LONG_AGO,
)  # fmt: skip


@pytest.fixture
def store(tmp_path):
    with Store(str(tmp_path), print) as store:
        store.create()
        add_runs(store, ["switched"], outcome="toggle-killed")
        add_runs(store, ["sending"])
        outbox = Effect(
            id="e", run="sending", attempt=1, kind="deferred", name="n", key="", state="held", time=""
        )
        store.ledger.commit(outbox)
        store.log(event("sandbox-toggled", None, None, ""))
        yield store


def add_runs(store, ids, **fields):
    ended = ((one, event("ended", one, None, ""), replace(VIEW, id=one, **fields)) for one in map(str, ids))
    store.history.append([Entry(closing_key(one), logged, one, view) for one, logged, view in ended])


def steps_to_find_what_can_go_on(store):
    database, steps = store.history.open(), []
    database._connection.set_progress_handler(lambda: steps.append(1), 1)
    assert {view.id for view in database.runs_that_could_go_on(())} == {"switched", "sending"}
    assert [view.id for view in database.runs_that_could_go_on(["sending"])] == ["sending"]
    assert len(list(database.events(types=["sandbox-toggled"]))) == 1
    database._connection.set_progress_handler(None, 1)
    return len(steps)


def test_a_stop_and_a_resume_pass_over_the_runs_that_are_done(store):
    at_first = steps_to_find_what_can_go_on(store)
    add_runs(store, range(500))
    assert steps_to_find_what_can_go_on(store) < 1.5 * at_first


def test_gc_gives_an_older_history_its_indexes(store):
    add_runs(store, range(500))
    for name in ("runs_switched_off", "flips"):
        store.history.open().execute(f"DROP INDEX {name}")
    without = steps_to_find_what_can_go_on(store)
    cleanup.collect_garbage(store, None, force=False)
    assert steps_to_find_what_can_go_on(store) < without / 5


def test_others_can_write_while_gc_forgets_many_runs(store, monkeypatch):
    add_runs(store, range(35))
    left = []

    def write_meanwhile(seconds):
        with contextlib.closing(Database(store.history.path, 0)) as other, other.transaction():
            left.append(len(list(other.ended_runs())))

    monkeypatch.setattr(cleanup, "RUNS_AT_A_TIME", 10)
    replace_time(monkeypatch, cleanup, sleep=write_meanwhile)
    report = cleanup.collect_garbage(store, 60, force=False)
    assert (left, report.forgotten, report.kept) == ([27, 17, 7], 36, ["sending"])
    assert [view.id for view in store.history.open().ended_runs()] == ["sending"]


def test_a_long_log_keeps_its_end_and_renames_over_no_file(tmp_path, monkeypatch):
    """On ext4 that would send every byte to the disk, only for it to be deleted."""
    rename, replaced = os.rename, []

    def noting(source, target):
        replaced.append(os.path.exists(target))
        rename(source, target)

    monkeypatch.setattr(os, "rename", noting)
    monkeypatch.setattr(output_log, "SEGMENT_BYTES", 4)
    with contextlib.closing(output_log.OutputLog(path := str(tmp_path / "log"))) as log:
        for letter in "abcdefg":
            log.write(2 * letter.encode())
    assert (b"".join(output_log.read(path, lambda: False)), replaced) == (b"eeffgg", [False] * 3)


def test_ended_runs_come_oldest_first_across_pages(store):
    order = list(range(1200))
    random.Random(1).shuffle(order)
    for second in order:
        add_runs(store, [f"r{second}"], started=f"2002-01-01T00:00:00.{second:06}Z")
    found = [view.id for view in store.history.open().ended_runs()]
    assert found[2:] == [f"r{second}" for second in range(1200)]


@pytest.mark.parametrize("spent", [{}, {"turns": 3}])
def test_ps_has_a_column_for_spending_only_if_some_page_has_any(store, monkeypatch, capfd, spent):
    add_runs(store, range(600))
    add_runs(store, ["last"], started="2002-01-01T00:00:00.000000Z", spent=spent)
    monkeypatch.setattr(acting, "look", lambda: store)
    runs.ps.callback(everything=True, all_accounts=False, as_json=False)
    head, *rows = capfd.readouterr().out.splitlines()
    assert len(rows) == 603 and rows[-1].startswith("last")
    assert ("SPENT" in head) == ("3 turns" in rows[-1]) == bool(spent)
