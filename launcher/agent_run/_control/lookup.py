"""Finding the runs that an operator means."""

import contextlib
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from agent_run._policy.grants import Grant, parse_grants
from agent_run._policy.values import parse_label
from agent_run._sandbox.host.files import real_path
from agent_run._state.history.events import RunView
from agent_run._state.live import spending
from agent_run._state.live.record import Identity, Record, view_of
from agent_run._state.live.run import LiveRun
from agent_run._state.store import Store
from agent_run._text import quoted, storable
from agent_run.errors import Error, PolicyError


class Selection(Struct, frozen=True):
    """Every part that is given must match."""

    runs: Sequence[str] = ()
    agent: str | None = None
    tenant: str | None = None
    grants: Sequence[Grant] = ()
    is_exact: bool = False  # only whole ids and names count, and one that means no run is no error

    def admits(self, identity: Identity | RunView) -> bool:
        return (
            self.agent in (None, identity.agent)
            and self.tenant in (None, identity.tenant)
            and all(_holds(identity.grants, storable(str(grant))) for grant in self.grants)
        )


class Selected(Struct):
    live: list[Record]
    unreadable: list[LiveRun]  # these could be anything
    ended: list[RunView] = []
    unmatched: list[str] = []


def parse_selection(
    runs: Sequence[str],
    agent: str | None,
    tenant: str | None,
    grants: Sequence[str],
    everything: bool,
    cwd: str,
) -> Selection:
    if bool(runs or grants or agent is not None or tenant is not None) == everything:
        raise PolicyError("say which runs, with either RUN..., --agent, --tenant and --grant, or --all")
    wanted = [grant for text in grants for grant in parse_grants(text)]
    return Selection(
        runs,
        agent if agent is None else parse_label(agent, "--agent"),
        tenant if tenant is None else parse_label(tenant, "--tenant"),
        [replace(grant, path=grant.path and real_path(grant.path, cwd)) for grant in wanted],
    )


def _holds(grants: Sequence[str], wanted: str) -> bool:
    """Whoever selects by `network` means every way out."""
    is_way_out = wanted == "network" and any(grant.startswith(("network:", "secret:")) for grant in grants)
    return is_way_out or wanted in grants


def find_live(
    reference: str, records: Sequence[Record], store: Store, *, is_exact: bool = False
) -> Record | None:
    """By id, else by name, else by the start of an id, unless that is the name of a run that has ended."""
    for field in ("id", "name"):
        if exact := [record for record in records if getattr(record.identity, field) == reference]:
            return exact[-1]
    matches = [record for record in records if reference and record.identity.id.startswith(reference)]
    if is_exact or not matches:
        return None
    with contextlib.suppress(Error):  # a stop must not depend on history
        if store.history.for_reading().latest_run_named(reference):
            return None
    if len(matches) > 1:
        raise _ambiguous(reference)
    return matches[0]


def find_ended(reference: str, store: Store) -> RunView:
    reference = storable(reference)
    database = store.history.for_reading()
    by_prefix = database.runs_with_prefix(reference) if reference else []
    by_name = database.latest_run_named(reference)
    if by_name and not (by_prefix and by_prefix[0].id == reference):
        return by_name
    if len(by_prefix) > 1:
        raise _ambiguous(reference)
    if not by_prefix:
        raise Error(f"there is no run {quoted(reference)}, so nothing was done. See: agent-ctl ps -a")
    return by_prefix[0]


def find(reference: str, store: Store) -> RunView:
    record = store.runs[reference].read() if reference.isalnum() else None
    record = record or find_live(reference, store.runs.records(), store)
    if record is None:
        return find_ended(reference, store)
    return view_with_spending(record, store)


def find_exactly(reference: str, store: Store) -> RunView | None:
    """By whole id or name only: in a fleet, the start of an id could mean another run on each machine."""
    record = find_live(reference, store.runs.records(), store, is_exact=True)
    return view_with_spending(record, store) if record else _named_in_history(reference, store)


def output_log_of(view: RunView, store: Store) -> str:
    if not view.has_output_log:
        raise Error(
            f"run {view.id} was not detached, so its output went to its caller. Launch with --detach or --log"
        )
    return store.output_log(view.id)


def view_with_spending(record: Record, store: Store) -> RunView:
    return view_of(replace(record, spent=spending.spent(store.runs[record.identity.id].tally)))


def select(selection: Selection, store: Store) -> Selected:
    """The name of a run that has ended also means its follow-ups."""
    records, unreadable = store.runs.scan_thoroughly(listed_only=bool(selection.runs))
    labels = {label for record in records for label in (record.identity.id, record.identity.name)}
    if selection.runs and (unreadable or not labels.issuperset(selection.runs)):
        records, unreadable = store.runs.scan_thoroughly()
    found, named = Selected([], unreadable), set[str]()
    for reference in selection.runs:
        if record := find_live(reference, records, store, is_exact=selection.is_exact):
            named.add(record.identity.id)
            continue
        view = _named_in_history(reference, store) if selection.is_exact else find_ended(reference, store)
        if view and view.ended:
            found.ended += [view] if selection.admits(view) else []
        elif selection.is_exact:
            found.unmatched.append(reference)
        elif view and view.id not in {run.id for run in unreadable}:
            raise Error(f"the record of run {view.id} is gone. Stop it with: kill {view.supervisor_pid}")
        named |= {r.identity.id for r in records if r.identity.for_run == (view.id if view else reference)}
    meant = (record for record in records if record.identity.id in named or not selection.runs)
    found.live = [record for record in meant if selection.admits(record.identity)]
    return found


def _named_in_history(reference: str, store: Store) -> RunView | None:
    with contextlib.suppress(Error, OSError):
        view = find_ended(reference, store)
        return view if reference in (view.id, view.name) else None
    return None


def ended_but_pending(selection: Selection, store: Store) -> list[RunView]:
    """The selected runs that have ended, but that `on` could resume, or whose outbox could still be sent."""
    with contextlib.suppress(Error, OSError):  # a stop must not depend on history
        views = store.history.for_reading().runs_that_could_go_on([storable(one) for one in selection.runs])
        return [view for view in views if selection.admits(view)]
    return []


def _ambiguous(reference: str) -> Error:
    return Error(f"more than one run's id starts with {quoted(reference)}. Give more of the id")
