"""Nothing that a run leaves behind makes its ending wait."""

import os
import time

from agent_run._sandbox.host.git import git_write_back
from support.clocks import replace_time

AT_START = b"[core]\n"


def write_back(directory):
    (directory / "config").write_bytes(AT_START)
    (directory / "copy").write_bytes(AT_START + b"[pull]\nff = only\n")
    logs = git_write_back.write_back([(f"{directory.resolve()}/config", AT_START, f"{directory}/copy")], [])
    return [log.reason for log in logs]


def test_a_lock_that_was_left_behind_is_not_waited_for(tmp_path, monkeypatch):
    (tmp_path / "config.lock").touch()
    later, waits = time.time() + 1, []
    replace_time(monkeypatch, git_write_back, time=lambda: later, sleep=waits.append)
    assert "it is locked" in write_back(tmp_path)[0] and not waits


def test_a_lock_that_git_holds_is_waited_for(tmp_path, monkeypatch):
    (lock := tmp_path / "config.lock").touch()
    now = lock.stat().st_ctime
    replace_time(monkeypatch, git_write_back, time=lambda: now, sleep=lambda _: os.unlink(lock))
    assert write_back(tmp_path) == [] and b"only" in (tmp_path / "config").read_bytes()
