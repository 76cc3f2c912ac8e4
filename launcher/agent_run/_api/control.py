"""Stopping and looking up runs from the caller's own process, just as agent-ctl does."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator

from agent_run._api.arguments import Duration, plain
from agent_run._control import lookup, switching
from agent_run._policy.units import parse_duration
from agent_run._sandbox.host.account import actor
from agent_run._state.actions import pausing, stopping
from agent_run._state.actions.finishing import reap_orphans, settle
from agent_run._state.history import output_log
from agent_run._state.history.history import History
from agent_run._state.live.run import LiveRun
from agent_run._state.store import Store
from agent_run._state.switch import Switch, new_flip, scope_of
from agent_run._supervisor.client.capture import Capture
from agent_run._supervisor.client.replies import Reply, warn
from agent_run.errors import Error, LaunchError, PolicyError, SandboxClosed, sandbox_ended


@contextlib.contextmanager
def _opened(root: str | None) -> Iterator[tuple[Store, History]]:
    state = Store(root)
    with state.held(), contextlib.closing(History(state.path, warn)) as journal:
        yield state, journal


def _check(report: stopping.Report) -> None:
    for problem in report.problems:
        warn(problem)
    if report.left:
        left = "; ".join(f"run {one.run}: {', '.join(one.processes) or 'its init'}" for one in report.left)
        raise Error(f"not every process is gone. Left: {left}")


def stop(root: str, run_id: str, mode: str, grace: Duration | None, reason: str | None) -> None:
    seconds = None if grace is None else parse_duration(plain(grace), "grace", allow_zero=True)
    with _opened(root) as (state, journal):
        run = LiveRun(state, run_id)
        records = [record] if (record := run.read()) else []
        cause = stopping.user_cause(mode, actor(), reason)
        if mode == "clean":
            report = stopping.stop_runs(state, journal, records, cause, seconds, lambda *_: None)
        else:
            report = stopping.kill_runs(state, records, cause)
        stopping.end_damaged([] if records else [run], report)
        report.problems += settle(state, journal, report.stopped)
    _check(report)


def set_paused(root: str, run_id: str, paused: bool) -> None:
    with _opened(root) as (state, journal):
        run = LiveRun(state, run_id)
        if not paused:
            pausing.unpause(run, journal, actor())
        elif (record := run.read()) and (record.is_stopping or not pausing.pause(run, journal, actor())):
            raise Error(f"run {run_id} could not be brought to rest. To end it, use kill()")


def turn_off(agent: str | None, tenant: str | None, drain: bool, reason: str | None) -> list[str]:
    wanted = new_flip(scope_of(agent, tenant), "draining" if drain else "off", actor(), reason)
    with _opened(None) as (state, journal):
        standing, report = switching.turn_off(state, journal, wanted)
    _check(report)
    if standing is None:
        raise Error("; ".join(report.problems))
    return [record.identity.id for record in report.stopped]


def turn_on(agent: str | None, tenant: str | None, reason: str | None) -> None:
    with _opened(None) as (state, journal):
        switching.turn_on(state, journal, new_flip(scope_of(agent, tenant), "on", actor(), reason))


def switch_state(agent: str | None, tenant: str | None) -> str:
    with _opened(None) as (state, _):
        flip = Switch(state.switch).blocking((agent or "",), tenant)
    return flip.state if flip else "on"


def ending(root: str, run_id: str) -> Reply:
    """How a run ended, from history. For when its supervisor has gone, or is about to."""
    with _opened(root) as (state, journal):
        run, deadline = LiveRun(state, run_id), time.monotonic() + 2
        while run.is_supervised() and time.monotonic() < deadline:
            time.sleep(0.002)
        reap_orphans(state, journal)
        try:
            *_, last = journal.for_reading().events(run=run_id, types=["ended"])
        except (Error, ValueError):
            last = {
                "outcome": "lost",
                "code": "unknown",
                "reason": "its end is not in history",
                "exit_code": None,
            }
    return last | {"denials": [], "symptoms": []}


def closed_error(root: str, run_id: str) -> LaunchError:
    ended = ending(root, run_id)
    return sandbox_ended(run_id, ended["outcome"], ended["reason"])


def read_log(root: str, run_id: str, capture: Capture) -> bool:
    """Returns whether the log's start may be gone."""
    path = Store(root).output_log(run_id)
    for chunk in output_log.read(path, lambda: False):
        capture.add(0, chunk)
    return os.path.exists(output_log.segments(path)[0])


def find_sandbox(reference: str) -> Reply:
    state = Store()
    state.create()
    with contextlib.closing(History(state.path, warn)) as journal:
        try:
            view = lookup.find(reference, state, journal)
        except Error as error:
            raise SandboxClosed(str(error)) from None
    run = LiveRun(state, view.id)
    if not view.sandbox:
        raise PolicyError(f"run {view.id} is not a sandbox. Give the run_id of a Sandbox(detach=True)")
    if not run.is_supervised():
        raise closed_error(state.root, view.id)
    if not view.detached:
        raise PolicyError(f"the sandbox {view.id} is its opener's alone. Open it with detach=True")
    return {"run_id": view.id, "state": state.root, "socket": run.socket}
