"""What the agent-ctl commands share, once their options are parsed. It does without click."""

from __future__ import annotations

import contextlib
import functools
import signal
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from agent_run._cli import output, streams
from agent_run._cli.ctl.closing import opened
from agent_run._control.operator import Operator
from agent_run._sandbox.host.account import actor
from agent_run._state.store import Store, default_root
from agent_run._text import shorten
from agent_run.errors import Error

if TYPE_CHECKING:
    from agent_run._control.reports import StopReport, Survivors

say = functools.partial(streams.complain, "agent-ctl")
warn = functools.lru_cache(maxsize=256)(say)  # each is said once


def open_store(all_accounts: bool = False) -> Store:
    try:
        store = Store(warn=warn)
    except Error:
        if not all_accounts:
            raise
        store = Store(default_root(), warn)  # sudo -E passes on its caller's AGENT_RUN_HOME
    return opened.enter_context(store)


def operator(all_accounts: bool = False) -> Operator:
    """For commands that act."""
    streams.output_is_only_a_receipt()
    return Operator(open_store(all_accounts), actor())


def look() -> Store:
    """For commands that report."""
    return Operator(open_store(), actor()).look()


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """A dropped ssh connection or a second Ctrl-C must not leave a kill half done."""
    held = (signal.SIGINT, signal.SIGHUP, signal.SIGTERM, signal.SIGTSTP)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, held)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def print_report(store: Store, report: StopReport, verb: str, as_json: bool, **more: object) -> int:
    """Returns the exit status. `more` goes into the JSON."""
    from agent_run._policy.lifecycle.state_machine import WAITING

    if as_json:
        problems = [*report.problems, *filter(None, [store.history.problem])]
        output.document(more | report.fields() | {"problems": problems})
    for record in [] if as_json else report.stopped:
        is_parked = record.status.lifecycle.phase in WAITING and not (record.stop or record.kill)
        output.line(f"{'parked' if is_parked else verb} {record.identity.label}")
    return print_trouble(report.notes, report.left)


def print_trouble(notes: Iterable[str], left: Sequence[Survivors]) -> int:
    for note in notes:
        warn(note)
    for one in left:
        warn(f"run {one.run} is NOT gone. Left: {', '.join(one.processes) or 'its init'}")
    return 1 if left else 0


def others_note(store: Store) -> str:
    """So that a mistyped selector does not pass for a quiet machine."""
    identities = [record.identity for record in store.runs.records() if not record.is_stopping]
    named = ((field, getattr(one, field)) for one in identities for field in ("agent", "tenant"))
    labels = {f"--{field} {value}" for field, value in named if value}
    return f"; still live: {shorten(', '.join(sorted(labels)), 300)}" if labels else ""
