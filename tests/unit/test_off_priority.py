"""Supervisors put off their book-keeping while `off` kills a crowd of runs."""

import contextlib
import os
from unittest.mock import Mock

import pytest

from agent_run._control import switching
from agent_run._state import slots
from agent_run._state import switch as module
from agent_run._state.store import Store
from support.clocks import replace_time

OFF = module.Flip(module.scope_of("a", None), "off", "id", "2026-01-01T00:00:00Z", "root", "why")


@pytest.mark.parametrize(
    ("agent", "off_takes", "least", "most"),
    [("a", 0, 0, 0.2), ("a", 3, 3, 4), ("a", float("inf"), 5, 7), ("b", float("inf"), 0, 0)],
)
def test_a_supervisor_waits_only_for_an_off_that_covers_it_and_not_for_ever(
    tmp_path, monkeypatch, agent, off_takes, least, most
):
    naps = []
    with Store(str(tmp_path), print) as store, contextlib.ExitStack() as off:
        store.create()
        store.switch.set(OFF)
        off.enter_context(store.switch.taking_priority())

        def sleep(seconds):
            naps.append(seconds)
            if sum(naps) >= off_takes:
                off.close()

        replace_time(monkeypatch, module, sleep=sleep, monotonic=lambda: sum(naps))
        store.switch.yield_to_off((agent,), None)
    assert least <= sum(naps) <= most and len(naps) < 15


def record(number, is_out_of_sight=False):
    one = Mock()
    one.identity.id, one.identity.agents, one.identity.tenant = str(number), ("a",), None
    one.status.tree.is_out_of_sight = is_out_of_sight
    return one


@pytest.mark.parametrize(
    ("listed", "late", "unreadable", "expected"),
    [
        ([], [], [], [True, True, True]),
        ([record("far", True)], [], [], [False, False, False]),
        ([], [record("far", True)], [], [True, False, False]),
        ([], [], [Mock()], [True, False, False]),
    ],
    ids=["none", "out of sight", "out of sight and late", "unreadable"],
)
def test_off_has_no_priority_while_it_needs_a_supervisor(
    tmp_path, monkeypatch, listed, late, unreadable, expected
):
    crowd, had_priority = [*map(record, range(17)), *listed], []

    def note(*_):
        with slots.opened(store.switch.path, os.O_RDONLY) as descriptor:
            had_priority.append(slots.is_locked(descriptor, module._PRIORITY_BYTE))
        return []

    monkeypatch.setattr(switching, "kill_runs", note)
    monkeypatch.setattr(switching, "end_unreadable", note)
    with Store(str(tmp_path), print) as store:
        store.create()
        store.switch.set(OFF)
        scans = [(crowd, []), (crowd + late, unreadable)]
        monkeypatch.setattr(store.runs, "scan_thoroughly", Mock(side_effect=scans))
        switching.enforce_off(store, OFF, OFF, [])
    assert had_priority[:3] == expected
