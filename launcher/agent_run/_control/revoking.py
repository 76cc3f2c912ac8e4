"""Revoking a token: record that, then scan, then kill, then log."""

from __future__ import annotations

from agent_run._control.reports import RevokeReport
from agent_run._state import revocations, tokens
from agent_run._state.actions.finishing import wait_until_finished
from agent_run._state.actions.stopping import kill_runs
from agent_run._state.history.events import Entry, event
from agent_run._state.store import Store
from agent_run.errors import describe


def revoke(store: Store, text: str, actor: str, reason: str) -> RevokeReport:
    token_id = tokens.verify(store, text)[1].lineage[-1]
    report = RevokeReport(token=token_id)
    try:
        revocations.record(store, token_id)
        report.is_recorded = True
    except OSError as error:
        report.problems.append(
            f"the revocation could not be written ({describe(error)}), so THE TOKEN STILL LAUNCHES"
        )
    records = store.runs.scan_thoroughly()[0]
    holders = [r for r in records if (held := r.identity.held_token) and token_id in held.lineage]
    cause = revocations.cause("revoked", f"the token {token_id} was revoked: {reason}", actor)
    kill_runs(store, holders, cause, report)
    if report.is_recorded:
        revocations.sync(store)
        logged = event("token-revoked", None, "revoked", cause.reason, actor=actor, token=token_id)
        store.history.append([Entry(f"revoked:{token_id}", logged)])
    report.problems += wait_until_finished(store, report.stopped)
    return report
