"""The Operator, as the Python API presents it: notes go to the logger, and a failure is an exception."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from agent_run._control.operator import Operator
from agent_run._control.reports import StopReport
from agent_run._sandbox.host.account import actor
from agent_run._state.store import Store
from agent_run._supervisor.client.replies import warn
from agent_run.errors import Error


@contextlib.contextmanager
def operating(root: str | None = None) -> Iterator[Operator]:
    with Store(root, warn) as store:
        yield Operator(store, actor())


def check(report: StopReport) -> None:
    for note in report.notes:
        warn(note)
    if report.left:
        left = "; ".join(f"run {one.run}: {', '.join(one.processes) or 'its init'}" for one in report.left)
        raise Error(f"not every process is gone. Left: {left}")
