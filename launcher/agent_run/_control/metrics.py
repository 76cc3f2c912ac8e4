"""One account's state as numbers. No label holds a name that a user or an agent chose."""

import contextlib
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from msgspec import Struct

from agent_run._control.reports import DECISIONS, FAULTS, StatusReport
from agent_run._policy.lifecycle.model import ENDINGS
from agent_run._state.history.events import EVENT_TYPES
from agent_run._state.live.record import view_of
from agent_run._state.store import Store
from agent_run.errors import Error

_STATES = ("queued", "running", "paused", "backoff", "grace", "stop-requested")
_SCOPE_KINDS = ("global", "agent", "tenant")
_BUDGET_KEYS = ("usd", "tokens", "requests", "turns", "other")


class Metric(Struct, frozen=True):
    name: str
    kind: str  # gauge or counter
    help: str
    samples: list[tuple[dict[str, str], float]]


def _by(label: str, values: Iterable[str], counts: Mapping[str, float]) -> list[tuple[dict[str, str], float]]:
    """Every value is there, with 0 if need be, so that a rule sees the first one that happens."""
    return [({label: value}, counts.get(value, 0)) for value in values]


def collect(store: Store, status: StatusReport) -> Iterator[Metric]:
    states = _by("state", ("on", "draining", "off"), {status.state: 1})
    yield Metric("switch", "gauge", "1 for the state that a launch of any type and tenant meets.", states)
    scopes = _by("kind", _SCOPE_KINDS, Counter(flip.scope.kind for flip in status.switches))
    yield Metric("scopes_off", "gauge", "Switches that are off or draining.", scopes)
    runs = _by("state", _STATES, Counter(view_of(record).state for record in store.runs.records()))
    yield Metric("live_runs", "gauge", "Live runs.", runs)
    needs = _by("kind", (*DECISIONS, *FAULTS), Counter(one["kind"] for one in status.needs_attention))
    yield Metric("needs_attention", "gauge", "Things that need a person, as for status --check.", needs)
    used = dict[str, float]()
    for budget in (one for one in status.budgets if one["key"]):
        key = budget["key"] if budget["key"] in _BUDGET_KEYS else "other"
        used[key] = max(used.get(key, 0), budget["spent"] / budget["limit"] if budget["limit"] else 1)
    about = "The largest share of a standing budget that is spent."
    yield Metric("budget_used_ratio", "gauge", about, _by("key", _BUDGET_KEYS, used))
    with contextlib.suppress(Error, OSError):  # needs_attention then says so
        counts = store.history.for_reading().event_counts() if os.path.exists(store.history.path) else {}
        yield Metric("endings_total", "counter", "Attempts that ended.", _by("outcome", ENDINGS, counts))
        others = [kind for kind in EVENT_TYPES if kind not in ENDINGS]
        yield Metric("events_total", "counter", "Other events in the history.", _by("type", others, counts))


def as_text(metrics: Iterable[Metric]) -> Iterator[str]:
    """In Prometheus's text format. The labels are our own words, so nothing needs escaping."""
    for metric in metrics:
        name = f"agent_run_{metric.name}"
        yield f"# HELP {name} {metric.help}"
        yield f"# TYPE {name} {metric.kind}"
        for labels, value in metric.samples:
            spelt = ",".join(f'{label}="{text}"' for label, text in labels.items())
            yield f"{name}{{{spelt}}} {value}"
