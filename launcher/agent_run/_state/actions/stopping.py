"""Stopping runs from outside: record the intent, signal, see that they are gone, and only then log."""

import contextlib
import functools
import signal
import time
from collections.abc import Callable, Collection, Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from agent_run._policy.lifecycle.model import Cause, Stop
from agent_run._policy.lifecycle.state_machine import stop_requested
from agent_run._sandbox.posix.polling import wait_until
from agent_run._sandbox.system import processes
from agent_run._state import slots
from agent_run._state.actions.entries import entries_for
from agent_run._state.actions.finishing import KILL_TIMEOUT_SECONDS, marks_of
from agent_run._state.live.record import Record
from agent_run._state.live.run import LiveRun
from agent_run._state.store import Store
from agent_run._state.switch import NO_REASON
from agent_run.errors import STOPPED_BY_OPERATOR, Error, describe

# Called about once a second with the runs that are still in their grace, and the seconds left.
Countdown = Callable[[Sequence[Record], float], None]


class Survivors(Struct, frozen=True):
    run: str
    processes: list[str]


class KillReport(Struct):
    stopped: list[Record] = []
    left: list[Survivors] = []
    problems: list[str] = []


def user_cause(mode: str, actor: str, reason: str | None) -> Cause:
    code = "stop" if mode == "clean" else "kill"
    return Cause("user-killed", code, slots.clip(reason or NO_REASON), STOPPED_BY_OPERATOR, actor, mode)


def kill_runs(store: Store, records: Sequence[Record], cause: Cause, report: KillReport) -> None:
    """The emergency stop. It touches neither history nor a supervisor."""
    slot = "kill" if cause.outcome == "user-killed" else "switch"
    # In passes: dying takes processor time, and the last run must not work on while the first one dies.
    marked = [_record_intent(store, record, slot, Stop(cause), report) for record in records]
    below = store.runs.descendants(marked)
    marked += [_record_intent(store, record, slot, Stop(cause), report) for record in below]
    for record in marked:
        record.status.tree.hold()
    for record in marked:
        record.status.tree.kill_held()
    _verify(store, marked, report)
    for record in marked:
        store.runs[record.identity.id].wake()


def stop_runs(
    store: Store,
    records: Sequence[Record],
    cause: Cause,
    grace: float | None,
    countdown: Countdown,
    report: KillReport,
) -> None:
    """The clean stop. The supervisors keep the same deadlines, in case this process does not last."""
    marked, now = list[Record](), time.monotonic()
    for record in _with_descendants(store, records):
        seconds = record.status.lifecycle.rules.grace if grace is None else grace
        kill_at = min(now + seconds, (record.stop and record.stop.kill_at) or float("inf"))
        marked.append(_record_intent(store, record, "stop", Stop(cause, kill_at), report))
        if not record.is_stopping and not _is_left_to_its_supervisor(marked[-1]):
            with contextlib.suppress(OSError):  # the kill at the deadline does not depend on it
                marked[-1].status.tree.ask_to_stop(signal.SIGTERM)
        store.runs[record.identity.id].wake()
    _wait_out_grace(marked, countdown, lambda: _log_requests(store, marked))
    _verify(store, marked, report)


def _is_left_to_its_supervisor(record: Record) -> bool:
    """That raises a cooperative run's flag, and signals later. If it cannot, the signal has to do."""
    lifecycle = record.status.lifecycle
    return lifecycle.is_cooperative and bool(
        lifecycle.effects or not processes.is_stopped(record.identity.supervisor)
    )


def _with_descendants(store: Store, records: Sequence[Record]) -> Iterator[Record]:
    """Sub-agents are looked for only once their ancestors have been dealt with."""
    yield from records
    yield from store.runs.descendants(records)


def _log_requests(store: Store, records: Sequence[Record]) -> None:
    """On behalf of any supervisor that is wedged."""
    switch, now = store.switch, time.monotonic()
    requests = [(stop_requested(record.stop, now), record) for record in records if record.stop]
    store.history.append([entry for log, record in requests for entry in entries_for([log], record, switch)])


def _wait_out_grace(
    records: Sequence[Record], countdown: Countdown, log_requests: Callable[[], None]
) -> None:
    def kill_at(record: Record) -> float:
        is_running = record.status.lifecycle.released
        return (record.stop.kill_at or 0.0) if record.stop and is_running else 0.0

    waiting = sorted(records, key=kill_at)
    next_tick, is_logged = time.monotonic(), False
    while waiting:
        now, first = time.monotonic(), waiting[0]
        if now >= kill_at(first):
            waiting.pop(0).status.tree.kill()
            continue
        if now >= next_tick:
            countdown(waiting, kill_at(waiting[-1]) - now)
            next_tick = now + 1
        if not is_logged and kill_at(first) - now > 2:  # only where a locked history cannot delay the kill
            log_requests()
            is_logged = True
        elif first.status.tree.is_gone(wait=min(next_tick, kill_at(first)) - now):
            waiting.pop(0)
        else:
            time.sleep(0.001)


def _record_intent(store: Store, record: Record, slot: str, stop: Stop, report: KillReport) -> Record:
    """Returns the record as it is after the intent, which is the one to act on."""
    run = store.runs[record.identity.id]
    if not run.is_supervised():
        return run.read() or record  # lost already, and to be reported as that
    try:
        run.write(slot, stop)
    except OSError as error:
        # Without the intent, its supervisor would take the kill for a crash and restart it.
        supervisor = record.identity.supervisor
        processes.send_signal(supervisor, signal.SIGKILL)
        processes.wait_for_exit(supervisor, 1)
        report.problems.append(
            f"the stop of {record.identity.label} could not be recorded ({describe(error)}), "
            "so its supervisor was killed too"
        )
    return replace(run.read() or record, **{slot: stop})


def _verify(store: Store, records: Sequence[Record], report: KillReport) -> None:
    killed_at, count = time.monotonic(), len(report.stopped)
    deadline = killed_at + KILL_TIMEOUT_SECONDS
    for record in records:
        tree, run = record.status.tree, store.runs[record.identity.id]
        if tree.is_out_of_sight:
            run.wake()
            is_gone = run.wait_until_removed(deadline)  # only its supervisor can see it empty
        else:
            is_gone = tree.kill_until_gone(deadline, killed_at=killed_at)
        if is_gone:
            report.stopped.append(record)
        else:
            report.left.append(Survivors(record.identity.id, tree.survivors()))
    _mark_ends(store, report.stopped[count:])


def _mark_ends(store: Store, records: Sequence[Record]) -> None:
    """What changes after a stop has returned is not the run's, even if its supervisor has yet to notice."""
    now = time.time()
    for record in records:
        marks = marks_of(store, record)
        if marks and store.runs[record.identity.id].is_supervised() and marks.is_recent("alive"):
            marks.mark("stopped", now)


def dismiss(store: Store, run_ids: Collection[str], cause: Cause, report: KillReport) -> None:
    """Stop runs that have ended: they are not resumed, and their outboxes end. Claims are still released.

    It marks and then scans, and a deferred command registers and then reads the mark. So neither is missed.
    """
    for run_id in run_ids:
        try:
            store.history.open().dismiss(run_id)
        except (Error, OSError) as error:
            report.problems.append(f"run {run_id} could not be marked as stopped: {describe(error)}")
    dealt_with = {record.identity.id for record in report.stopped} | {one.run for one in report.left}
    sending = [r for r in store.runs.records() if r.identity.is_deferred and r.identity.for_run in run_ids]
    kill_runs(store, [record for record in sending if record.identity.id not in dealt_with], cause, report)


def end_unreadable(runs: Sequence[LiveRun], report: KillReport) -> list[Record]:
    """For runs with no record and no backup. Each one's supervisor, once woken, finds that and ends it.

    Returns the records that can be read again. Those runs may be alive, and are for the caller to stop.
    """
    runs = [run for run in runs if run.is_supervised() and not run.is_registering()]
    damaged = [run for run in runs if run.exists()]  # the others may be an older release's, registering
    for run in runs:
        if run in damaged and (supervisor := run.supervisor()):
            processes.send_signal(supervisor, signal.SIGCONT)
        run.wake()
    deadline, mended = time.monotonic() + KILL_TIMEOUT_SECONDS, list[Record]()
    for run in runs:
        if not wait_until(functools.partial(_is_over_or_readable, run), deadline):
            report.left.append(Survivors(run.id, ["unknown, as its record is damaged; kill its supervisor"]))
        elif record := run.read():
            mended.append(record)
        elif run in damaged and not run.exists():
            report.problems.append(f"the record of run {run.id} was damaged; its supervisor has ended it")
    return mended


def _is_over_or_readable(run: LiveRun) -> bool:
    return not run.is_supervised() or run.read() is not None
