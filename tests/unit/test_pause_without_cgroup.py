"""When a pause by SIGSTOP counts as complete."""

import time

from agent_run._sandbox.linux.process_table import Status
from agent_run._sandbox.linux.tree import Tree


def is_paused_with(monkeypatch, *looks):
    """Each look gives the state of each pid, as a reading of /proc would."""
    remaining = iter(looks)
    monkeypatch.setattr(
        Tree, "_members", lambda _: {pid: Status("", state, 1, 0) for pid, state in next(remaining).items()}
    )
    return Tree().wait_until_paused(time.monotonic())


def test_a_process_that_forked_and_exited_during_a_look_does_not_pass_for_paused(monkeypatch):
    assert is_paused_with(monkeypatch, {10: "T", 11: "Z"}, {10: "T", 11: "Z"})
    assert not is_paused_with(monkeypatch, {10: "T", 11: "Z"}, {10: "T", 11: "Z", 12: "S"})
    assert not is_paused_with(monkeypatch, {10: "T", 11: "Z"}, {10: "T", 12: "Z"})
