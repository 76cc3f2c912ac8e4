"""Which events the wrapper mentions on standard error, and in what words."""

from __future__ import annotations

from agent_run._policy.lifecycle.model import Log
from agent_run._text import duration

_SIGINT, _SIGPIPE = 2, 13
_AS_THEY_ARE = (
    "denied",
    "restart-scheduled",
    "gave-up",
    "protected-path-changed",
    "launch-refused",
    "queued",
    "approval-requested",
    "effect-unknown",
    "breaker-opened",
)


def messages_for(logs: list[Log]) -> list[str]:
    """A run that ends by itself, with a status of its own, needs no word from us."""
    is_retold = any(log.type in ("restart-scheduled", "gave-up") for log in logs)
    if logs and logs[-1].type == "ended":
        logs = [log for log in logs if log.type != "stop-requested"]
    return [line for log in logs if (line := _line(log, is_retold))]


def _line(log: Log, is_retold: bool) -> str | None:
    by = f" by {log.fields['actor']}" if log.fields.get("actor") else ""
    if log.type == "launch-refused" and log.code == "switch":
        return f"the master switch is off (set{by}: {log.reason}). See: agent-ctl status"
    if log.fields.get("repeat"):
        return None
    if (
        log.type in _AS_THEY_ARE
        or (log.type == "parked" and "effect" in log.fields)
        or (log.type, log.code) == ("on-stop", "failed")
    ):
        return log.reason
    if log.type == "stop-requested" and log.fields["grace"]:
        return f"asked to stop{by} ({log.reason}). The kill follows in {duration(log.fields['grace'])}"
    if log.type == "crashed" and not is_retold and log.code != "exit":
        return None if log.fields["signal"] in (_SIGINT, _SIGPIPE) else log.reason
    if log.type != "ended" or log.code in ("interrupt", "wrapper-signal"):
        return None
    verb = {
        "user-killed": f"{'stopped' if log.fields.get('mode') == 'clean' else 'killed'}{by}",
        "toggle-killed": f"ended by the master switch (set{by or ' by a fault'})",
        "limit-exceeded": "ended",
        "revoked": f"ended{by}",
        "lost": "lost",
    }.get(log.fields["outcome"])
    return f"{verb}: {log.reason}" if verb else None
