"""What is off, and what waits for a person."""

import contextlib
import os
import time
from collections.abc import Iterable
from typing import Any

from agent_run._control import effects, lookup
from agent_run._control.reports import StatusReport
from agent_run._policy import hosts, widening
from agent_run._state.actions.finishing import finish_ended_runs
from agent_run._state.history.events import timestamp
from agent_run._state.live.record import Record
from agent_run._state.store import Store
from agent_run.errors import Error


def read_status(store: Store) -> StatusReport:
    flips = store.switch.flips()
    states = {flip.state for flip in flips if flip.scope.value is None}
    overall = next((name for name in ("off", "draining") if name in states), "on")
    live = finish_ended_runs(store)
    report = StatusReport(overall, flips, len(live), awaiting_hosts=awaiting_hosts(live))
    if store.has_budgets():
        report.budgets = [found.fields() for found in store.budgets.all()]
    if os.path.exists(store.history.path):
        with contextlib.suppress(Error, OSError):  # the switch must be readable without the history
            _add_ledger(store, report)
    return report


def awaiting_hosts(records: Iterable[Record]) -> list[dict[str, Any]]:
    """One entry for each run and grant, however many connections wait for it."""
    found: dict[tuple[str, str], dict[str, Any]] = {}
    for record in records:
        for one in record.open_questions():
            run, grant = record.identity, hosts.grant_for(one.host, one.port)
            entry = {"run": run.id, "name": run.name, "host": one.host, "port": one.port, "grant": grant}
            allow, refuse = widening.answers(run.id, one.host, one.port)
            entry |= {"since": timestamp(one.since), "allow": allow, "refuse": refuse}
            found.setdefault((run.id, grant), entry)
    return sorted(found.values(), key=lambda entry: entry["since"])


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
