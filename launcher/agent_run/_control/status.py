"""What is off, and what waits for a person."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from agent_run._control import effects
from agent_run._control.reports import StatusReport
from agent_run._sandbox.host import admin_file
from agent_run._state.actions.finishing import finish_ended_runs
from agent_run._state.history.events import timestamp
from agent_run._state.live.record import Record
from agent_run._state.store import Store
from agent_run._state.switch import UNREADABLE_ID, Flip
from agent_run.errors import Error, PolicyError, describe

if TYPE_CHECKING:
    from agent_run._control.accounts.verbs import MachineReport

Need = tuple[str, str]  # its kind, and its reason


def read_status(store: Store) -> StatusReport:
    flips, live = store.switch.flips(), finish_ended_runs(store)
    report = StatusReport(_overall(flips), flips, len(live), awaiting_hosts=awaiting_hosts(live))
    faults = [*_switch_faults(flips), *_policy_fault(), *_relay_fault(store)]
    if store.has_budgets():
        report.budgets = [found.fields() for found in store.budgets.all()]
    try:
        if os.path.exists(store.history.path):
            _add_ledger(store, report)
    except (Error, OSError) as error:  # the switch must be readable without the history
        faults.append(("history", describe(error)))
    report.needs_attention = _listed([*_decisions(report), *faults])
    return report


def machine_status(store: Store, found: MachineReport) -> StatusReport:
    flips = [flip for flip in store.switch.flips() if flip.scope.is_roots]
    faults = [
        *_switch_faults(flips),
        *_policy_fault(),
        *_relay_fault(store),
        *(("record", one) for one in found.unseen),
    ]
    return StatusReport(_overall(flips), flips, len(found.runs), needs_attention=_listed(faults))


def _overall(flips: Iterable[Flip]) -> str:
    states = {flip.state for flip in flips if flip.scope.value is None}
    return next((name for name in ("off", "draining") if name in states), "on")


def _listed(needs: Iterable[Need]) -> list[dict[str, str]]:
    return [{"kind": kind, "reason": reason} for kind, reason in needs]


def _decisions(report: StatusReport) -> Iterator[Need]:
    for effect_id in report.awaiting_approval:
        yield "approval", f"the effect {effect_id} awaits approval"
    for one in report.awaiting_hosts:
        yield "host", f"run {one['run']} asks for {one['grant']}"
    for effect in report.unknown_effects:
        yield "unknown-effect", f"the result of {effect.title} is unknown"
    yield from (("budget", one["reason"]) for one in report.budgets if one["state"] != "open")
    for one in (one for one in report.breakers if one["state"] == "open"):
        yield "breaker", f"the breaker for {one['tool']} is open"
    for effect_id in () if report.switches else (*report.claims_owed, *report.outbox_owed):
        yield "follow-up", f"the follow-up {effect_id} has yet to run"


def _switch_faults(flips: Iterable[Flip]) -> Iterator[Need]:
    """An `off` that a person chose needs nobody."""
    for flip in flips:
        if flip.toggle_id == UNREADABLE_ID:
            yield "switch", f"nobody turned {flip.scope.title} off. To mend its file: {flip.scope.remedy}"
        elif (flip.scope.origin or "").endswith("lease"):
            yield "lease", "this machine is off until its relay reaches the broker. Check the broker"


def _policy_fault() -> Iterator[Need]:
    try:
        admin_file.read()
    except PolicyError as error:
        yield "policy", str(error)


def _relay_fault(store: Store) -> Iterator[Need]:
    if not store.is_in_a_fleet():
        return
    from agent_run._state import membership

    with contextlib.suppress(Error, OSError):
        own = membership.load(store, membership.Membership)
        if own and own.has_relay and not store.is_locked(membership.RELAY_LOCK):
            yield (
                "relay",
                "no relay runs, so the fleet's switch does not reach here. Run: agent-ctl fleet join",
            )


def awaiting_hosts(records: Iterable[Record]) -> list[dict[str, Any]]:
    """One entry for each run and grant, however many connections wait for it."""
    found: dict[tuple[str, str], dict[str, Any]] = {}
    for record in records:
        for one in record.open_questions():
            from agent_run._policy import hosts, widening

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
            continue
        from agent_run._control import lookup

        if lookup.find_ended(owed.run, store).outcome == "exited":
            report.outbox_owed.append(owed.id)
