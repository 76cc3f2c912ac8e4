"""The sweep against a simulated process table, in which processes fork and die between any two calls."""

import importlib.util
import random
import signal
import sys
import types

import pytest

from support.installation import CHECKOUT

MARKER = "agent-run.test"


class Table:
    SSTOP, SZOMB, PROC_ALL_PIDS, PROC_UID_ONLY = 4, 5, 1, 4

    def __init__(self, seed):
        self.random, self.next_pid, self.moves_left = random.Random(seed), 100, 300
        self.kinds, self.stopped, self.signalled = {}, set(), set()
        self.exiting = set()
        for kind in ["member"] * 4 + ["free", "stranger"] * 3:
            self.add(kind)

    def add(self, kind):
        self.next_pid += 1
        self.kinds[self.next_pid] = kind

    def pass_time(self):
        if self.moves_left and self.random.random() < 0.3:
            self.moves_left -= 1
            pid = self.random.choice([pid for pid in self.kinds if pid not in self.stopped])
            self.add(self.kinds[pid])
            if self.random.random() < 0.9:  # it hops to its child's pid
                del self.kinds[pid]

    def proc_listpids(self, *_):
        self.pass_time()
        return sorted(self.kinds, reverse=True)

    def may_look_up(self, pid, name):
        self.pass_time()
        if pid in self.exiting:
            return None
        return {"free": True, "stranger": False, "member": name == MARKER}.get(self.kinds.get(pid))

    def proc_pidinfo(self, pid):
        self.pass_time()
        state = self.SSTOP if pid in self.stopped else 2
        status = types.SimpleNamespace(name="p", state=state, started=pid, is_exiting=pid in self.exiting)
        return status if pid in self.kinds else None

    def kill(self, pid, number):
        self.pass_time()
        if pid not in self.kinds:
            raise ProcessLookupError
        if pid in self.exiting:
            return
        self.signalled.add(self.kinds[pid])
        if number == signal.SIGKILL:
            del self.kinds[pid]
        else:
            self.stopped.add(pid)

    def members(self):
        return {pid for pid, kind in self.kinds.items() if kind == "member"}


@pytest.fixture
def sweep_of(monkeypatch):
    """A copy of the module that can reach nothing but the table."""

    def load(table):
        import agent_run._sandbox.macos

        monkeypatch.setitem(sys.modules, "agent_run._sandbox.macos.libsystem", table)
        monkeypatch.setattr(agent_run._sandbox.macos, "libsystem", table, raising=False)
        spec = importlib.util.spec_from_file_location(
            "sweep", CHECKOUT / "launcher/agent_run/_sandbox/macos/sweep.py"
        )
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        module.os = types.SimpleNamespace(kill=table.kill, geteuid=lambda: 501)
        return module.Sweep(MARKER)

    return load


def test_a_kill_leaves_no_member_and_touches_no_other(sweep_of):
    for seed in range(150):
        table = Table(seed)
        assert sweep_of(table).kill(float("inf"))
        assert (table.members(), table.signalled) == (set(), {"member"}), seed


def test_a_hold_that_reports_success_has_stopped_every_member(sweep_of):
    for seed in range(150):
        table = Table(seed)
        assert sweep_of(table).hold()
        assert table.members() <= table.stopped and table.signalled == {"member"}, seed


def test_a_member_that_hops_from_pid_to_pid_is_never_taken_for_gone(sweep_of):
    for seed in range(150):
        table = Table(seed)
        table.kinds = {1: "free", 2: "member"}
        assert not sweep_of(table).is_empty(), seed


def test_a_process_that_lingers_in_exit_does_not_leave_a_stop_unfinished(sweep_of):
    table = Table(0)
    table.moves_left, table.kinds = 0, {1: "free", 2: "member", 3: "stranger"}
    assert not sweep_of(table).is_empty()
    table.exiting = {2, 3}
    assert sweep_of(table).is_empty() and sweep_of(table).kill() and table.signalled == set()


def test_a_member_that_begins_to_exit_is_at_rest_and_is_waited_for(sweep_of):
    table = Table(0)
    table.moves_left, table.kinds = 0, {1: "free", 2: "member"}
    sweep = sweep_of(table)
    assert sweep.count()
    table.exiting = {2}
    assert sweep.hold() and not sweep.kill()
    del table.kinds[2]
    assert sweep.kill()
