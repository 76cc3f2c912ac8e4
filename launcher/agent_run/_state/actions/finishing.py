"""Ending a run in the history. `finish_run` does it, for a supervisor or in place of a dead or stuck one."""

import contextlib
import os
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from agent_run._policy.lifecycle.model import Cause, Gone, Input, Log, Stop, Usage
from agent_run._policy.lifecycle.state_machine import closing_log, step
from agent_run._sandbox.host.files import entries
from agent_run._sandbox.posix import scratch
from agent_run._sandbox.system import left_ipc, processes
from agent_run._state.actions.entries import entries_for, left_open
from agent_run._state.history.events import Entry, closing_key, ending_key, event
from agent_run._state.history.history import TIMEOUT_SECONDS
from agent_run._state.live.record import INTENTS, Record, ended_view
from agent_run._state.live.run import LiveRun
from agent_run._state.store import Store
from agent_run.errors import LAUNCHER_FAILED, Error

if TYPE_CHECKING:
    from agent_run._state.actions.end_marks import EndMarks

KILL_TIMEOUT_SECONDS = 10.0
_SECONDS_FOR_EACH = 0.02
_SECONDS_TO_SEARCH = 1.0  # for new hooks, while whoever stopped the run waits
_LOST = Cause("lost", "supervisor-died", "its supervisor or the machine died", LAUNCHER_FAILED)


def marks_directory(store: Store, run_id: str = "") -> str:
    """Where runs with a snapshot have their `EndMarks`."""
    return f"{store.path}/ends/{run_id}"


def marks_path(store: Store, run_id: str, life: str) -> str:
    return f"{marks_directory(store, run_id)}/life{life}"


def marks_of(store: Store, record: Record) -> "EndMarks | None":
    """None for a run with no snapshot, whose stop then loads no code for them."""
    if not os.path.exists(path := marks_path(store, record.identity.id, record.identity.life)):
        return None
    from agent_run._state.actions.end_marks import EndMarks

    return EndMarks(path)


def reap_orphans(store: Store) -> list[str]:
    """End the runs whose supervisor has died. One is reported lost only once it is empty."""
    return [run.id for run in store.runs.all() if reap(store, run)]


def reap(store: Store, run: LiveRun) -> bool:
    if run.is_supervised():
        return False
    if record := run.read():
        record.status.tree.kill()
        if not record.status.tree.kill_until_gone(time.monotonic() + KILL_TIMEOUT_SECONDS):
            return False
        _finish_for_supervisor(store, record)
    elif run.exists():
        return finish_unreadable(store, run)
    return record is not None


def finish_ended_runs(store: Store) -> list[Record]:
    """For whoever is about to look: no run that is over is still shown as live. Returns the live ones."""
    records = store.runs.scan_thoroughly()[0]
    if reap_orphans(store):
        records = store.runs.records()
    if over := [record for record in records if record.is_killed_and_gone()]:
        wait_until_finished(store, over, is_looking=True)
        return store.runs.records()
    return records


def wait_until_finished(
    store: Store, records: Sequence[Record], *, wait: bool = True, is_looking: bool = False
) -> list[str]:
    """For runs that were stopped and are empty. Their supervisors know the exit code, so they go first.

    Whoever stopped them also waits for their --on-stop commands, and gets what went wrong with those.
    """
    deadline = time.monotonic() + TIMEOUT_SECONDS + 1 + _SECONDS_FOR_EACH * len(records)
    for record in records:
        run = store.runs[record.identity.id]
        if not wait and _can_log(run, record):
            continue
        while wait and _can_log(run, record) and time.monotonic() < deadline:
            time.sleep(0.002)
        if latest := run.read():
            # An intent that could not be written is only in the caller's copy.
            latest = replace(latest, **{s: getattr(latest, s) or getattr(record, s) for s in INTENTS})
            if latest.status.tree.is_gone():
                must_wait = not is_looking and _can_log(run, record)
                seconds = deadline + _SECONDS_TO_SEARCH - max(deadline, time.monotonic())
                _finish_for_supervisor(store, latest, wait=must_wait, seconds_to_search=seconds)
    with_hooks = (record for record in records if record.identity.hook)
    return [problem for record in with_hooks for problem in _hook_problems(store, record)]


def _hook_problems(store: Store, record: Record) -> list[str]:
    with contextlib.suppress(Error):
        events = store.history.for_reading().events(run=record.identity.id, types=["launched", "on-stop"])
        last = list(events)[-1:]
        if last and last[0]["type"] == "on-stop":
            return [last[0]["reason"]] if last[0]["code"] == "failed" else []
    run_id = record.identity.id
    return [f"--on-stop has not reported for run {run_id} yet. See: agent-ctl events --type on-stop"]


def _can_log(run: LiveRun, record: Record) -> bool:
    """Whether its supervisor is alive and not stopped."""
    return run.is_supervised() and not processes.is_stopped(record.identity.supervisor)


def _put_back_protected_paths(store: Store, record: Record, seconds_to_search: float) -> None:
    """Only a backend that cannot keep them read-only leaves a baseline."""
    if not any(entry.name.startswith(f"{record.identity.id}-") for entry in entries(store.baselines)):
        return
    from agent_run._state.protected import baselines
    from agent_run._state.protected.putting_back import PutBack

    for path in (path for path in baselines.pending(store) if baselines.run_of(path) == record.identity.id):
        job = PutBack(store, path)
        logs = [*job.carry_out(seconds_to_search), *job.unsearched()]
        store.history.append(entries_for(logs, record, store.switch))
        for log in logs:
            store.history.report(log.reason)
        job.forget()


def _finish_for_supervisor(
    store: Store, record: Record, *, wait: bool = False, seconds_to_search: float = float("inf")
) -> None:
    """Run the lifecycle to its end, as the supervisor would have. The record's tree must be empty."""
    status, logs = record.status, list[Log]()
    lifecycle = status.lifecycle
    drain = [record.drain] if record.drain else []
    inputs: list[Input] = [*record.stops, *drain, Stop(_LOST), Gone()]
    if status.scratch:
        from agent_run._sandbox.host.git import git_copies

        left_ipc.remove(status.scratch)
        logs += git_copies.merge_back(status.scratch)
        scratch.remove(status.scratch)
    _put_back_protected_paths(store, record, seconds_to_search)
    if (marks := marks_of(store, record)) and marks.is_recent("stopped"):
        marks.mark("finished")
    for happened in inputs:
        lifecycle, actions = step(lifecycle, happened, time.monotonic())
        logs += [action for action in actions if isinstance(action, Log)]
    usage = status.usage.plus(status.tree.usage() or Usage())
    status.tree.remove()
    record = replace(record, status=replace(status, lifecycle=lifecycle, usage=usage))
    run = store.runs.reach_through_supervisor(record.identity.id, record.identity.supervisor.pid)
    # With nothing to log, its supervisor had got as far as the --on-stop command.
    for log in finish_run(store, run, record, logs or [closing_log(lifecycle)], os.environ, wait=wait):
        if log.type == "on-stop" and log.code == "failed":
            store.history.report(log.reason)


def finish_run(
    store: Store, run: LiveRun, record: Record, logs: list[Log], caller: Mapping[str, str], *, wait: bool
) -> list[Log]:
    """Log a run's last step, run its --on-stop command, and remove its record. Returns what was logged.

    Once the record is gone, the run's standby process releases its claims and sends its outbox.
    """
    if os.path.exists(run.tally):
        from agent_run._state.live import spending

        _charge_unfinished_calls(store, run, record)
        record = replace(record, spent=spending.spent(run.tally))
    if record.status.has_ledger and logs[-1].type == "ended":
        logs = [*logs[:-1], *left_open(store, record), logs[-1]]
    with contextlib.ExitStack() as stack:
        early = list[Log]()
        if record.identity.hook and logs[-1].type == "ended" and not _is_in_history(store, record):
            from agent_run._state.actions import on_stop

            early, logs = logs[:-1], logs[-1:]
            store.history.append(entries_for(early, record, store.switch))
            if not stack.enter_context(on_stop.turn(run, wait=wait)):
                return early + logs
            logs = [on_stop.carry_out(record, caller), *logs]
        store.history.append(entries_for(logs, record, store.switch))
        with contextlib.suppress(OSError):  # on a read-only disk; it is finished again later, to no effect
            run.remove()
    return early + logs


def charge_orphans_calls(store: Store) -> None:
    """For a launch. A service manager kills a run's standby process too, so nobody else may have done it."""
    for run in store.runs.all():
        if os.path.exists(run.tally) and not run.is_supervised() and (record := run.read()):
            _charge_unfinished_calls(store, run, record)


def _charge_unfinished_calls(store: Store, run: LiveRun, record: Record) -> None:
    from agent_run._state.live import spending

    family = [run, *(store.runs[ancestor] for ancestor in record.identity.ancestors)]
    agents, whose = record.identity.agents, (record.identity.tenant, record.identity.family)
    live = [(one, agents[depth:]) for depth, one in enumerate(family) if one is run or one.exists()]
    quotas = [spending.Quota(one.tally, one.fifo, (), store.standing, own, *whose) for one, own in live]
    spending.charge_unfinished(quotas)


def _is_in_history(store: Store, record: Record) -> bool:
    """It has been finished already, but its record could not be removed."""
    with contextlib.suppress(Error, OSError):
        return store.history.open().has_entry(closing_key(record.identity.id, record.identity.life))
    return False


def finish_unreadable(store: Store, run: LiveRun) -> bool:
    """For a run whose supervisor and record are both lost, as after a power cut. History may know it."""
    store.runs.scan_thoroughly()
    if store.runs[run.id].is_supervised():
        return False  # only its files were lost
    try:
        database = store.history.for_reading()
        known = database.runs_with_prefix(run.id)
        resumes = len(list(database.events(run=run.id, types=["resumed"])))
    except Error:
        return False
    for view in (view for view in known if not view.ended):
        life = f"unreadable{resumes}" if resumes else ""
        lost = event("lost", run.id, _LOST.code, _LOST.reason, attempt=view.attempt, exit_code=None)
        ended = lost | {"type": "ended", "outcome": "lost"}
        ending = Entry(ending_key(run.id, view.attempt), lost, run.id, life=life)
        closing = Entry(closing_key(run.id, life), ended, run.id, ended_view(view, _LOST, None), life)
        store.history.append([ending, closing])
    run.remove()
    return True
