"""What is off, and what waits for a person."""

import contextlib
import os
import time

from agent_run._control import effects, lookup
from agent_run._control.reports import StatusReport
from agent_run._state.actions.finishing import finish_ended_runs
from agent_run._state.history.events import timestamp
from agent_run._state.store import Store
from agent_run.errors import Error


def read_status(store: Store) -> StatusReport:
    flips = store.switch.flips()
    states = {flip.state for flip in flips if flip.scope.value is None}
    overall = next((name for name in ("off", "draining") if name in states), "on")
    report = StatusReport(overall, flips, len(finish_ended_runs(store)))
    if os.path.exists(store.history.path):
        with contextlib.suppress(Error, OSError):  # the switch must be readable without the history
            _add_ledger(store, report)
    return report


def _add_ledger(store: Store, report: StatusReport) -> None:
    report.breakers = [
        {"tool": name, "tenant": tenant, "state": "open" if one.is_open(time.time()) else "half-open"}
        | {"failures": one.failures, "retry_at": timestamp(one.retry_at)}
        for tenant, name, one in store.ledger.tripped_breakers()
    ]
    report.awaiting_approval = [effect.id for effect in effects.awaiting_approval(store)]
    report.unknown_effects = effects.unknown(store)
    for owed in (effect for effect in store.ledger.in_state("held") if not store.runs[effect.run].exists()):
        if owed.kind == "claim":
            report.claims_owed.append(owed.id)
        elif lookup.find_ended(owed.run, store).outcome == "exited":
            report.outbox_owed.append(owed.id)
