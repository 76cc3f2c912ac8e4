"""Supervisors put off their book-keeping while `off` kills a crowd of runs."""

import contextlib

import pytest

from agent_run._state import switch as module
from agent_run._state.store import Store
from support.clocks import replace_time


@pytest.mark.parametrize(("off_takes", "least", "most"), [(0, 0, 0.2), (3, 3, 4), (float("inf"), 5, 7)])
def test_a_supervisor_waits_for_off_but_not_for_ever(tmp_path, monkeypatch, off_takes, least, most):
    naps = []
    with Store(str(tmp_path), print) as store, contextlib.ExitStack() as off:
        store.create()
        store.switch.set(module.Flip(module.GLOBAL, "off", "id", "2026-01-01T00:00:00Z", "root", "why"))
        off.enter_context(store.switch.taking_priority())

        def sleep(seconds):
            naps.append(seconds)
            if sum(naps) >= off_takes:
                off.close()

        replace_time(monkeypatch, module, sleep=sleep, monotonic=lambda: sum(naps))
        store.switch.yield_to_off()
    assert least <= sum(naps) <= most and len(naps) < 15
