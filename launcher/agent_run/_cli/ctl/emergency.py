"""What agent-ctl off and status do. Usually click is not loaded for them: see `quick`."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from msgspec.structs import asdict

from agent_run._cli import output
from agent_run._cli.ctl import acting
from agent_run._cli.ctl.acting import warn
from agent_run._control.operator import Operator
from agent_run._sandbox.host.account import account_name, actor
from agent_run._state.store import Store
from agent_run._state.switch import GLOBAL, MACHINE, MACHINE_DIRECTORY, Flip, Scope, scope_of
from agent_run._text import plural

if TYPE_CHECKING:
    from agent_run._control.reports import StatusReport

_MACHINE_REACH = "This covers every account on {host} ({directory})."


def _reach(store: Store) -> dict[str, str]:
    return {"account": account_name(), "host": os.uname().nodename, "directory": store.root}


def _reach_of_machine() -> dict[str, str]:
    return {"account": "all", "host": os.uname().nodename, "directory": MACHINE_DIRECTORY}


def _reach_line(store: Store) -> str:
    return "This covers the account {account} on {host} ({directory}), and no other.".format(**_reach(store))


def flip_line(flip: Flip) -> str:
    by = f" since {flip.time[:19]}Z, by {flip.actor}" if flip.actor else ""
    return f"{flip.scope.title} is {flip.state}{by}: {flip.reason}"


def _question_lines(question: dict[str, Any]) -> list[str]:
    from agent_run._policy.widening import shown

    run = f"{question['name']} ({question['run']})" if question["name"] else question["run"]
    host, since = shown(question["host"], question["port"]), question["since"][:19]
    head = f"run {run} has waited since {since}Z to connect to {host}. Answer with one of:"
    return [head, f"  {question['allow']}", f"  {question['refuse']}"]


def off(
    agent: str | None = None,
    tenant: str | None = None,
    drain: bool = False,
    reason: str | None = None,
    all_accounts: bool = False,
    as_json: bool = False,
) -> int:
    scope, operator = scope_of(agent, tenant), acting.operator(all_accounts)
    if all_accounts:
        return _off_for_all_accounts(operator, scope, drain, reason, as_json)
    with acting.uninterrupted():
        report = operator.off(scope, drain=drain, reason=reason)
    store, flip = operator.store, report.flip
    fields = flip.fields() if flip else {"scope": str(scope), "state": "on"}
    status = acting.print_report(store, report, "killed", as_json, **fields, reach=_reach(store))
    if flip and not as_json:
        others = acting.others_note(store) if scope != GLOBAL or drain else ""
        result = f"launches blocked, {plural(len(report.stopped), 'run')} ended{others}"
        already = "" if report.is_new else "already "
        output.lines([f"{scope.title} is {already}{flip.state}: {result}.", _reach_line(store)])
    return status if flip else 1


def _off_for_all_accounts(
    operator: Operator, scope: Scope, drain: bool, reason: str | None, as_json: bool
) -> int:
    with acting.uninterrupted():
        report = operator.off_for_all_accounts(scope, drain=drain, reason=reason)
    flip, reach = report.flip, _reach_of_machine()
    if as_json:
        fields = flip.fields() if flip else {"scope": str(scope), "state": "on"}
        output.document(fields | report.fields() | {"reach": reach})
    else:
        output.lines(
            f"{'parked' if drain else 'killed'} {run_id} of {account}" for account, run_id in report.stopped
        )
    status = acting.print_trouble(report.problems, report.left)
    if flip and not as_json:
        result = f"launches blocked, {plural(len(report.stopped), 'run')} ended"
        output.line(f"{flip.scope.title} is {'' if report.is_new else 'already '}{flip.state}: {result}.")
        output.line(_MACHINE_REACH.format(**reach))
    return status if flip else 1


def status(check: bool = False, all_accounts: bool = False, as_json: bool = False) -> int:
    store = acting.open_store(all_accounts)
    operator = Operator(store, actor())
    report = operator.status_of_machine() if all_accounts else operator.status()
    reach = _reach_of_machine() if all_accounts else _reach(store)
    if as_json:
        fields = asdict(report) | {"switches": [flip.fields() for flip in report.switches]}
        fields["unknown_effects"] = [effect.id for effect in report.unknown_effects]
        output.document(fields | {"reach": reach})
    else:
        _print_status(report, MACHINE if all_accounts else GLOBAL)
        reach_line = _MACHINE_REACH.format(**reach) if all_accounts else _reach_line(store)
        output.line(f"{plural(report.live_runs, 'live run')}. {reach_line}")
    if check and (kinds := dict.fromkeys(one["kind"] for one in report.needs_attention)):
        warn(f"a person is needed for: {', '.join(kinds)}")
        return 1
    return 0


def _print_status(report: StatusReport, whole: Scope) -> None:
    from agent_run._control.reports import FAULTS, unknown_notes

    if report.state == "on":
        output.line(f"{whole.title} is on")
    output.lines(map(flip_line, report.switches))
    output.lines(budget["reason"] for budget in report.budgets)
    for one in report.breakers:
        whose = f" of tenant {one['tenant']}" if one["tenant"] else ""
        until = f"until {one['retry_at'][:19]}Z" if one["state"] == "open" else "and lets one call try"
        failures = plural(one["failures"], "failure")
        output.line(f"the breaker for {one['tool']}{whose} is {one['state']} {until}, after {failures}")
    output.lines(line for one in report.awaiting_hosts for line in _question_lines(one))
    if count := len(report.awaiting_approval):
        output.line(f"{plural(count, 'effect')} awaiting approval. See: agent-ctl effects")
    if count := len(report.claims_owed):
        output.line(f"{plural(count, 'claim')} of ended runs not yet released. That is done by: agent-ctl on")
    if count := len(report.outbox_owed):
        output.line(f"{plural(count, 'deferred command')} of ended runs will run at: agent-ctl on")
    output.lines(unknown_notes(report.unknown_effects))
    output.lines(one["reason"] for one in report.needs_attention if one["kind"] in FAULTS)
