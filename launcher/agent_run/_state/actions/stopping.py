"""Stopping runs from outside: record the intent, signal, see that they are gone, and only then log."""

from __future__ import annotations

import contextlib
import signal
import time
from collections.abc import Callable, Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from agent_run._policy.lifecycle.model import Cause, Stop
from agent_run._policy.lifecycle.state_machine import stop_requested
from agent_run._sandbox.system import processes
from agent_run._state import slots
from agent_run._state.actions.entries import entries_for
from agent_run._state.actions.finishing import KILL_TIMEOUT_SECONDS
from agent_run._state.history.history import History
from agent_run._state.live.record import Record
from agent_run._state.live.run import LiveRun, descendants
from agent_run._state.store import Store
from agent_run._state.switch import NO_REASON, Switch
from agent_run.errors import STOPPED_BY_OPERATOR, describe

# Called about once a second with the runs that are still in their grace, and the seconds left.
Countdown = Callable[[Sequence[Record], float], None]


class Survivors(Struct, frozen=True):
    run: str
    processes: list[str]


class Report(Struct):
    stopped: list[Record] = []
    left: list[Survivors] = []
    problems: list[str] = []


def user_cause(mode: str, actor: str, reason: str | None) -> Cause:
    code = "stop" if mode == "clean" else "kill"
    return Cause("user-killed", code, slots.clip(reason or NO_REASON), STOPPED_BY_OPERATOR, actor, mode)


def kill_runs(state: Store, records: Sequence[Record], cause: Cause) -> Report:
    """The emergency stop. It touches neither history nor a supervisor."""
    report = Report()
    slot = "kill" if cause.outcome == "user-killed" else "switch"
    # In passes: dying takes processor time, and the last run must not work on while the first one dies.
    marked = [_record_intent(state, record, slot, Stop(cause), report) for record in records]
    marked += [
        _record_intent(state, record, slot, Stop(cause), report) for record in descendants(state, marked)
    ]
    for record in marked:
        record.status.tree.hold()
    for record in marked:
        record.status.tree.kill_held()
    _verify(state, marked, report)
    for record in marked:
        LiveRun(state, record.identity.id).wake()
    return report


def stop_runs(
    state: Store,
    journal: History,
    records: Sequence[Record],
    cause: Cause,
    grace: float | None,
    countdown: Countdown,
) -> Report:
    """The clean stop. The supervisors keep the same deadlines, in case this process does not last."""
    report, marked, now = Report(), list[Record](), time.monotonic()
    for record in _with_descendants(state, records):
        seconds = record.status.lifecycle.rules.grace if grace is None else grace
        kill_at = min(now + seconds, (record.stop and record.stop.kill_at) or float("inf"))
        marked.append(_record_intent(state, record, "stop", Stop(cause, kill_at), report))
        if not record.is_stopping and not _is_left_to_its_supervisor(marked[-1]):
            with contextlib.suppress(OSError):  # the kill at the deadline does not depend on it
                marked[-1].status.tree.ask_to_stop(signal.SIGTERM)
        LiveRun(state, record.identity.id).wake()
    _wait_out_grace(marked, countdown, lambda: _log_requests(state, journal, marked))
    _verify(state, marked, report)
    return report


def _is_left_to_its_supervisor(record: Record) -> bool:
    """That raises a cooperative run's flag, and signals later. If it cannot, the signal has to do."""
    lifecycle = record.status.lifecycle
    return lifecycle.is_cooperative and bool(
        lifecycle.effects or not processes.is_stopped(record.identity.supervisor)
    )


def _with_descendants(state: Store, records: Sequence[Record]) -> Iterator[Record]:
    """Sub-agents are looked for only once their ancestors have been dealt with."""
    yield from records
    yield from descendants(state, records)


def _log_requests(state: Store, journal: History, records: Sequence[Record]) -> None:
    """On behalf of any supervisor that is wedged."""
    switch, now = Switch(state.switch), time.monotonic()
    requests = [(stop_requested(record.stop, now), record) for record in records if record.stop]
    journal.append([entry for log, record in requests for entry in entries_for([log], record, switch)])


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


def _record_intent(state: Store, record: Record, slot: str, stop: Stop, report: Report) -> Record:
    """Returns the record as it is after the intent, which is the one to act on."""
    run = LiveRun(state, record.identity.id)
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


def _verify(state: Store, records: Sequence[Record], report: Report) -> None:
    deadline = time.monotonic() + KILL_TIMEOUT_SECONDS
    for record in records:
        tree, run = record.status.tree, LiveRun(state, record.identity.id)
        if tree.is_out_of_sight:
            run.wake()
            is_gone = _wait_for_own_ending(run, deadline)
        else:
            is_gone = tree.kill_until_gone(deadline)
        if is_gone:
            report.stopped.append(record)
        else:
            report.left.append(Survivors(record.identity.id, tree.survivors()))


def end_damaged(runs: Sequence[LiveRun], report: Report) -> None:
    """A damaged record names no process. Its supervisor, woken, finds the damage and ends the run."""
    runs = [run for run in runs if run.is_supervised()]
    for run in runs:
        run.wake()
    deadline = time.monotonic() + KILL_TIMEOUT_SECONDS
    for run in runs:
        if _wait_for_own_ending(run, deadline):
            report.problems.append(f"the record of run {run.id} was damaged; its supervisor has ended it")
        else:
            report.left.append(Survivors(run.id, ["unknown, as its record is damaged; kill its supervisor"]))


def _wait_for_own_ending(run: LiveRun, deadline: float) -> bool:
    """For a run that only its supervisor can reach. That removes the record once it has seen it empty."""
    while run.exists():
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.005)
    return True
