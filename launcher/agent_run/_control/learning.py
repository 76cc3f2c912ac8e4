"""Reads what runs used and were denied out of history, for `agent-ctl learn`."""

import itertools
import os
from collections.abc import Sequence
from typing import Any

from agent_run._control import lookup
from agent_run._policy.learning.evidence import EVENT_TYPES
from agent_run._policy.learning.model import Learnt, PastRun
from agent_run._policy.learning.profile import learn
from agent_run._sandbox.host.files import current_directory
from agent_run._sandbox.learning_host import LearningHost
from agent_run._state.history import stored_policy
from agent_run._state.history.events import RunView
from agent_run._state.history.stored_policy import StoredPolicy
from agent_run._state.store import Store
from agent_run.errors import Error, PolicyError

MAX_RUNS = 100
MAX_EVENTS = 200_000


def learn_profile(store: Store, references: Sequence[str]) -> Learnt:
    if not 0 < len(references) <= MAX_RUNS:
        raise PolicyError(f"name from 1 to {MAX_RUNS} runs to learn from. To list them: agent-ctl ps -a")
    found = {view.id: view for view in (lookup.find(reference, store) for reference in references)}
    views = sorted(found.values(), key=lambda view: view.started)
    launches = store.history.for_reading().events(types=["launched"], since=views[0].started)
    offspring = [event for event in launches if event.get("parent") in found or event.get("for_run") in found]
    runs = [_past_run(store, view, offspring) for view in views]
    host = LearningHost([run.policy for run in runs], store.to_hide([]), store.credential_files())
    return learn(runs, host, current_directory())


def _past_run(store: Store, view: RunView, offspring: Sequence[dict[str, Any]]) -> PastRun:
    """`offspring` holds the `launched` events of sub-agents and follow-ups."""
    database = store.history.for_reading()
    if view.for_run:
        raise Error(f"run {view.id} is a follow-up. Learn from the run that left it: {view.for_run}")
    if (text := database.stored_policy(view.id)) is None:
        raise Error(
            f"history does not have the options of run {view.id}, or not yet. Run it again with --trace"
        )
    stored = stored_policy.decode(text)
    followups = dict.fromkeys(event["run"] for event in offspring if event.get("for_run") == view.id)
    logs = (database.events(run=run_id, types=EVENT_TYPES) for run_id in (view.id, *followups))
    events = list(itertools.islice(itertools.chain(*logs), MAX_EVENTS + 1))
    if len(events) > MAX_EVENTS:
        raise Error(
            f"run {view.id} has over {MAX_EVENTS} events, which is the limit. Learn from a shorter run"
        )
    return PastRun(
        id=view.id,
        policy=stored.policy,
        outcome=view.outcome,
        events=events,
        delegated=[event["grants"] for event in offspring if event.get("parent") == view.id],
        unset=[name for name, _ in stored.policy.env if name not in os.environ],
        other_values=_with_other_values(store, stored),
    )


def _with_other_values(store: Store, stored: StoredPolicy) -> list[str]:
    """The run's credentials that have another value here than they had at its launch."""
    present = {name: os.environ[name] for name in stored.fingerprints if name in os.environ}
    now = store.fingerprints(present) if present else {}
    return [name for name in now if now[name] != stored.fingerprints[name]]
