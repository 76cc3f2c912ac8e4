"""Finding the runs that an operator means."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from agent_run._policy.grants import Grant
from agent_run._state.history.events import RunView
from agent_run._state.history.history import History
from agent_run._state.live import spending
from agent_run._state.live.record import Identity, Record, view_of
from agent_run._state.live.run import LiveRun, live_records
from agent_run._state.store import Store
from agent_run._text import quoted, storable
from agent_run.errors import Error


class Selection(Struct, frozen=True):
    """Every part that is given must match."""

    runs: Sequence[str] = ()
    agent: str | None = None
    tenant: str | None = None
    grants: Sequence[Grant] = ()

    def admits(self, identity: Identity | RunView) -> bool:
        return (
            self.agent in (None, identity.agent)
            and self.tenant in (None, identity.tenant)
            and all(_holds(identity.grants, storable(str(grant))) for grant in self.grants)
        )


def _holds(grants: Sequence[str], wanted: str) -> bool:
    """Whoever selects by `network` means every way out."""
    return wanted in grants or (
        wanted == "network" and any(g.startswith(("network:", "secret:")) for g in grants)
    )


def find_live(reference: str, records: Sequence[Record], journal: History) -> Record | None:
    """By id, else by name, else by the start of an id, unless that is the name of a run that has ended."""
    for field in ("id", "name"):
        if exact := [record for record in records if getattr(record.identity, field) == reference]:
            return exact[-1]
    matches = [record for record in records if reference and record.identity.id.startswith(reference)]
    with contextlib.suppress(Error):  # a stop must not depend on history
        if matches and journal.for_reading().latest_run_named(reference):
            return None
    if len(matches) > 1:
        raise _ambiguous(reference)
    return matches[0] if matches else None


def find_ended(reference: str, journal: History) -> RunView:
    reference = storable(reference)
    database = journal.for_reading()
    by_prefix = database.runs_with_prefix(reference) if reference else []
    by_name = database.latest_run_named(reference)
    if by_name and not (by_prefix and by_prefix[0].id == reference):
        return by_name
    if len(by_prefix) > 1:
        raise _ambiguous(reference)
    if not by_prefix:
        raise Error(
            f"there is no run {quoted(reference)}, so nothing was done. List them with: agent-ctl ps -a"
        )
    return by_prefix[0]


def find(reference: str, state: Store, journal: History) -> RunView:
    record = LiveRun(state, reference).read() if reference.isalnum() else None
    record = record or find_live(reference, live_records(state), journal)
    if record is None:
        return find_ended(reference, journal)
    return view_of(replace(record, spent=spending.spent(LiveRun(state, record.identity.id).tally)))


def select(selection: Selection, state: Store, journal: History) -> tuple[list[Record], list[RunView]]:
    """The live runs, and those that were named but have ended. A name also means that run's follow-ups."""
    records, ended = live_records(state), []
    if selection.runs:
        named = {}
        for reference in selection.runs:
            if record := find_live(reference, records, journal):
                named[record.identity.id] = record
            elif (view := find_ended(reference, journal)).ended:
                ended.append(view)
                named |= {r.identity.id: r for r in records if r.identity.for_run == view.id}
            else:
                raise Error(f"the record of run {view.id} is gone. Stop it with: kill {view.supervisor_pid}")
        records = list(named.values())
    return [record for record in records if selection.admits(record.identity)], ended


def dismiss(selection: Selection, journal: History) -> list[str]:
    """A stop also means the ended runs that it selects. Returns those that the switch had killed."""
    with contextlib.suppress(Error, OSError):  # a stop must not depend on history
        views = journal.for_reading().runs_left_to_the_switch()
        named = {view.id for view in views if {view.id, view.name} & {*selection.runs}}
        chosen = [v for v in views if selection.admits(v) and (v.id in named or not selection.runs)]
        for view in chosen:
            journal.open().dismiss(view.id)
        return [view.id for view in chosen if view.detached and not view.sandbox]
    return []


def _ambiguous(reference: str) -> Error:
    return Error(f"more than one run's id starts with {quoted(reference)}. Give more of the id")
