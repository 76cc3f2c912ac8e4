"""The standby's part in --snapshot: it notes when the run was alive, and records the trees at its end."""

import contextlib
import os
import time

from agent_run._sandbox.posix.starting import close_all_but
from agent_run._state.actions.finishing import KILL_TIMEOUT_SECONDS
from agent_run._state.actions.recording import Life, keep_within_cap
from agent_run._state.live.run import LiveRun
from agent_run._state.store import Store


class EndWatch:
    def __init__(self, store: Store, run: LiveRun, life: str, lock: int) -> None:
        """`diff` and `undo` wait for the lock, which is held until the end has been recorded."""
        self._life, self._run = Life(store, run.id, life), run
        self._lock: int | None = lock

    def note_if_alive(self) -> None:
        now, record = time.time(), self._run.read()
        if record and record.status.lifecycle.released and not record.status.tree.is_gone():
            self._life.marks.set("alive", now)

    def on_supervisor_death(self) -> None:
        record, deadline = self._run.read(), time.monotonic() + KILL_TIMEOUT_SECONDS
        # A supervisor that was stuck may have died long after its run.
        is_gone = record is None or record.status.tree.kill_until_gone(deadline)
        if is_gone and self._life.marks.is_recent("alive"):
            self._life.marks.mark("stopped")

    def record_in_background(self) -> None:
        """In a process that holds no pipe or channel, so that nobody waits for it."""
        lock, self._lock = self._lock, None
        if lock is None:
            return
        with contextlib.suppress(OSError):  # if it fails, the first `diff` or `undo` does it
            if os.fork() == 0:
                try:
                    self._record(lock)
                finally:
                    os._exit(0)
        os.close(lock)

    def _record(self, lock: int) -> None:
        for stream in (0, 1, 2):
            os.dup2(os.open(os.devnull, os.O_RDWR), stream)
        close_all_but(lock)
        if before := self._life.before():
            try:
                self._life.after(before)
            finally:
                os.close(lock)
                keep_within_cap(Store(self._life.store.root))
