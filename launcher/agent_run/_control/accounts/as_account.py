"""One account's share of a job, in a process that has only that account's rights.

Each state directory gets a thread, since its file system may hang. The runs of one that does are reached
through the copies of their records that their supervisors keep in memory.
"""

import contextlib
import importlib
import os
import threading
import time
from collections import defaultdict
from collections.abc import Sequence

from msgspec import Struct

from agent_run._control import switching
from agent_run._control.accounts.jobs import Job, Outcome
from agent_run._control.reports import OffReport
from agent_run._policy.lifecycle.model import Cause, Stop
from agent_run._sandbox.system import accounts, processes
from agent_run._state import slots
from agent_run._state.actions import stopping
from agent_run._state.actions.finishing import KILL_TIMEOUT_SECONDS
from agent_run._state.live.record import Record, read_record, view_of, write_slot
from agent_run._state.store import Store
from agent_run.errors import Error, describe

_FILES_SECONDS = 1.0  # that a state directory gets before its runs are killed without it
_LOGGING_SECONDS = 2.0
LONGEST_STOP_SECONDS = 3600.0
# The account may be unable to read root's installation.
_NEEDED_LATER = (
    "agent_run._state.actions.end_marks",
    "agent_run._state.history.database",
    "agent_run._state.live.registry",
    "agent_run._policy.widening",
    *accounts.LOADED_TO_KILL,
)


class Supervisor(Struct, frozen=True):
    """A process that seems to supervise a run."""

    pid: int
    run_id: str
    root: str  # its state directory
    backup: str | None  # the name of its pinned file


def load_what_is_needed() -> None:
    for name in _NEEDED_LATER:
        importlib.import_module(name)


def carry_out(job: Job, supervisors: Sequence[Supervisor]) -> Outcome:
    by_root = defaultdict[str, list[Supervisor]](list)
    for one in supervisors:
        by_root[one.root].append(one)
    directories = [_Directory(job, root, some) for root, some in by_root.items()]
    for directory in directories:
        directory.start()
    _join(directories, LONGEST_STOP_SECONDS if job.verb == "stop" else _FILES_SECONDS)
    if cause := job.emergency:
        _kill_without_files(job, cause, [one for one in directories if one.outcome is None])
    _join(directories, 0 if job.verb == "list" else _LOGGING_SECONDS)
    whole = Outcome()
    for outcome in (one.outcome or one.from_memory for one in directories):
        whole.runs += outcome.runs
        whole.stopped += outcome.stopped
        whole.left += outcome.left
        whole.problems += outcome.problems
    return whole


def _join(threads: Sequence[threading.Thread], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for thread in threads:
        thread.join(max(0.0, deadline - time.monotonic()))


class _Directory(threading.Thread):
    def __init__(self, job: Job, root: str, supervisors: list[Supervisor]) -> None:
        super().__init__(daemon=True)
        self._job, self._root, self.supervisors = job, root, supervisors
        self._trouble = "does not answer"
        self.outcome: Outcome | None = None
        self.backups = {one: path for one in supervisors if (path := _borrow_backup(one))}
        self.copies = [record for record in map(_read, self.backups.values()) if record]
        self.killed: list[str] = []

    def run(self) -> None:
        try:
            store = Store(self._root)
            found, unread = self._records(store)
            records = [one for one in found if self._job.is_about(one.identity)]
            report = self._act(store, records)
        except (Error, OSError, ImportError) as error:
            self._trouble = f"cannot be used ({describe(error)})"
            return
        stopped = [record.identity.id for record in report.stopped]
        outcome = Outcome(list(map(view_of, records)), stopped, report.left, report.problems)
        self.outcome = self._with_unread(outcome, unread)
        deadline = time.monotonic() + _LOGGING_SECONDS
        for run_id in stopped:  # its supervisor logs its ending
            store.runs[run_id].wait_until_removed(deadline)

    def _records(self, store: Store) -> tuple[list[Record], set[str]]:
        """And the ids of the runs that may be live, but whose records cannot be read."""
        found, unread = list[Record](), set[str]()
        for one in self.supervisors:
            if one.backup:
                store.runs.reach_through(one.pid, one.backup)  # failing that, its files will do
            run = store.runs[one.run_id]
            if record := run.read():
                found += [record] if record.identity.supervisor.pid == one.pid else []
            elif accounts.is_out_of_reach(one.pid) if one.backup else run.exists():
                unread.add(one.run_id)
        return found, unread

    def _with_unread(self, outcome: Outcome, run_ids: set[str]) -> Outcome:
        for run_id in sorted(run_ids):
            if self._job.ends_runs:
                outcome.left.append(stopping.Survivors(run_id, ["unknown, as its record cannot be read"]))
            else:
                outcome.problems.append(f"the record of run {run_id} cannot be read")
        return outcome

    def _act(self, store: Store, records: list[Record]) -> OffReport:
        job, report = self._job, OffReport()
        if job.flip:
            switching.apply(store, records, job.flip, report)
        elif job.cause and job.verb == "kill":
            stopping.kill_runs(store, records, job.cause, report)
        elif job.cause:
            stopping.stop_runs(store, records, job.cause, job.grace, lambda waiting, seconds: None, report)
        return report

    @property
    def from_memory(self) -> Outcome:
        """For when the thread has not finished."""
        records = [record for record in self.copies if self._job.is_about(record.identity)]
        outcome = Outcome(list(map(view_of, records)), self.killed)
        outcome.problems.append(f"the state directory {self._root} {self._trouble}")
        if self._job.ends_runs:
            alive = (one for one in records if one.identity.id not in self.killed)
            outcome.left = [stopping.Survivors(one.identity.id, one.status.tree.survivors()) for one in alive]
        unread = (one for one in self.supervisors if not one.backup or accounts.is_out_of_reach(one.pid))
        return self._with_unread(outcome, {one.run_id for one in unread})


def _borrow_backup(supervisor: Supervisor) -> str | None:
    handles = processes.borrow_pinned(supervisor.pid, supervisor.backup, ()) if supervisor.backup else []
    return f"/proc/self/fd/{handles[-1]}" if handles else None


def _read(backup: str) -> Record | None:
    with contextlib.suppress(OSError, slots.Damaged), slots.opened(backup, os.O_RDONLY) as descriptor:
        return read_record(descriptor)
    return None


def _kill_without_files(job: Job, cause: Cause, directories: Sequence[_Directory]) -> None:
    """The intent goes into the copy, where the supervisor finds it once it can go on."""
    doomed = []
    for directory, backup in ((one, path) for one in directories for path in one.backups.values()):
        if (record := _read(backup)) and job.is_about(record.identity):
            with contextlib.suppress(OSError), slots.opened(backup, os.O_WRONLY) as descriptor:
                write_slot(descriptor, "switch" if job.flip else "kill", Stop(cause))
            doomed.append((directory, record := _read(backup) or record))
            with contextlib.suppress(OSError):
                record.status.tree.kill()
        elif not record:  # it has ended meanwhile
            directory.copies = [one for one in map(_read, directory.backups.values()) if one]
    killed_at = time.monotonic()
    for directory, record in doomed:
        with contextlib.suppress(OSError):
            if record.status.tree.kill_until_gone(killed_at + KILL_TIMEOUT_SECONDS, killed_at=killed_at):
                directory.killed.append(record.identity.id)
