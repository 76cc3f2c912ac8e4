"""agent-ctl ps, show, logs, attach, wait and events."""

import codecs
import heapq
import operator
import os
import re
import shlex
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import click
import msgspec
from msgspec.structs import asdict, replace

from agent_run import _text as text
from agent_run._cli import output, streams
from agent_run._cli.ctl import acting, common
from agent_run._cli.ctl.acting import warn
from agent_run._control import lookup
from agent_run._control.operator import Operator
from agent_run._policy import budgets
from agent_run._policy.values import parse_duration
from agent_run._sandbox.host.account import actor
from agent_run._state.actions.finishing import reap_orphans
from agent_run._state.history import output_log
from agent_run._state.history.events import EVENT_TYPES, RunView, timestamp
from agent_run._state.store import Store
from agent_run.errors import LAUNCHER_FAILED, PolicyError

_follow = click.option("-f", "--follow", is_flag=True, help="Keep printing what comes.")
_POLL_SECONDS = 0.05


def state_cell(view: RunView) -> str:
    if view.grace_remaining is not None:
        return f"grace ({text.duration(view.grace_remaining)} left)"
    return view.state if view.outcome is None else f"{view.outcome} ({view.exit_status})"


def _spent_cell(view: RunView) -> str | None:
    keys = [key for key in ("turns", "tokens", "usd") if view.spent.get(key)]
    return ", ".join(budgets.amount(key, view.spent[key]) for key in keys) or None


@click.command(short_help="List runs.")
@click.option("-a", "--all", "everything", is_flag=True, help="Ended runs too.")
@common.all_accounts_option
@common.json_option
def ps(everything: bool, all_accounts: bool, as_json: bool) -> int:
    """List live runs, oldest first."""
    if all_accounts:
        return _list_all_accounts(everything, as_json)
    store = acting.look()
    views = {record.identity.id: lookup.view_with_spending(record, store) for record in store.runs.records()}
    ended = store.history.for_reading().ended_runs() if everything else ()
    by_start = operator.attrgetter("started")
    live = sorted(views.values(), key=by_start)
    ordered = heapq.merge((view for view in ended if view.id not in views), live, key=by_start)
    output.long_list(ordered) if as_json else output.table(_rows(ordered), optional="SPENT")
    return 0


def _list_all_accounts(everything: bool, as_json: bool) -> int:
    if everything:
        raise PolicyError("an ended run is only in its own account's history. Leave out --all")
    found = Operator(acting.open_store(all_accounts=True), actor()).runs_of_all_accounts()
    if as_json:
        output.document(found.runs)
    else:
        accounts = ["ACCOUNT", *(run["account"] for run in found.runs)]
        rows = _rows([msgspec.convert(run, RunView) for run in found.runs])
        output.table(((one, *row) for one, row in zip(accounts, rows, strict=True)), optional="SPENT")
    for note in found.unseen:
        warn(note)
    return int(bool(found.left))


def _rows(ordered: Iterable[RunView]) -> Iterator[tuple[object, ...]]:
    yield "ID", "NAME", "AGENT", "TENANT", "STATE", "TRY", "STARTED", "SPENT", "COMMAND"
    for v in ordered:
        command, started = text.shorten(shlex.join(v.command), 60), v.started[:19] + "Z"
        yield v.id, v.name, v.agent, v.tenant, state_cell(v), v.attempt, started, _spent_cell(v), command


@click.command(short_help="Show one run in full.")
@common.run_argument
@common.json_option
def show(run: str, as_json: bool) -> None:
    """Show one run, live or ended, in full."""
    from agent_run._control import key_rules

    store = acting.look()
    print_run(key_rules.with_rules(store, lookup.find(run, store)), as_json)


def print_run(shown: dict[str, Any], as_json: bool, **more: object) -> None:
    """`more` comes first."""
    if as_json:
        output.document(more | {name: value for name, value in shown.items() if name != "rule_rows"})
        return
    view = msgspec.convert(shown, RunView)
    fields = more | asdict(replace(view, usage=None)) | (asdict(view.usage) if view.usage else {})
    fields |= {"command": shlex.join(view.command), "grants": ", ".join(view.grants) or "none"}
    fields["spent"] = ", ".join(f"{key}={amount}" for key, amount in view.spent.items()) or None
    fields["budgets"] = "; ".join(budgets.beside_limit(one, view.spent) for one in view.budgets) or None
    fields |= {"detached": "yes" if view.detached else "no", "logged": "yes" if view.logged else None}
    rows = [(name, value) for name, value in fields.items() if value is not None]
    output.table([*rows, *shown["rule_rows"]])


class OutputPrinter:
    """Byte for byte into a file or pipe. On a terminal, as text: only colours keep their effect."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self._is_terminal = os.isatty(1)

    def print(self, chunk: bytes) -> None:
        if self._is_terminal:
            parts = re.split(r"(\r?\n|\t|\x1b\[[0-9;]*m)", self._decoder.decode(chunk))
            parts[::2] = map(text.printable, parts[::2])
            chunk = "".join(parts).encode() + (b"\x1b[0m" if b"\x1b[" in chunk else b"")
        streams.write(chunk)


def _show_output(store: Store, view: RunView, keep_going: Callable[[], bool]) -> None:
    path = lookup.output_log_of(view, store)
    if os.path.exists(output_log.segments(path)[0]):
        warn(f"this log is capped at {text.size(2 * output_log.SEGMENT_BYTES)}, so its start may be gone")
    printer = OutputPrinter()
    for chunk in output_log.read(path, keep_going):
        printer.print(chunk)


@click.command(short_help="Print the output of a run with --detach or --log.")
@common.run_argument
@_follow
def logs(run: str, follow: bool) -> None:
    """Print the output of a run that was launched with --detach or --log. The newest 5 to 10 MiB are kept."""
    store = acting.look()
    view = lookup.find(run, store)
    _show_output(store, view, store.runs[view.id].is_supervised if follow else lambda: False)


def _wait_for_end(store: Store, run_id: str) -> RunView:
    run = store.runs[run_id]
    while (is_supervised := run.is_supervised()) or run.exists():
        if not is_supervised:
            reap_orphans(store)
        time.sleep(_POLL_SECONDS)
    return lookup.find_ended(run_id, store)


def _exit_status(view: RunView) -> int:
    return LAUNCHER_FAILED if view.exit_status is None else view.exit_status


def _join(store: Store, view: RunView) -> int:
    from agent_run._cli.ctl.joining import join

    if (status := join(store, view)) is not None:
        return status
    was_missed = view.ended and view.has_output_log
    hint = f". For its output: agent-ctl logs {view.id}" if was_missed else ""
    view = _wait_for_end(store, view.id)
    warn(f"run {view.id} has ended ({view.outcome}): {view.reason}{hint}")
    return _exit_status(view)


@click.command(short_help="Watch a detached run until it ends.")
@common.run_argument
@click.option("--input", "joins", is_flag=True, help="Join its terminal. Ctrl-P Ctrl-Q leaves it running.")
def attach(run: str, joins: bool) -> int:
    """Follow a detached run's output, then exit as it did. Ctrl-C leaves it running.

    With --input, join a run that was launched with --detach --tty. It then gets every key, Ctrl-C too.
    """
    store = acting.look()
    view = lookup.find(run, store)
    if joins:
        return _join(store, view)
    try:
        _show_output(store, view, store.runs[view.id].is_supervised)
        return _exit_status(_wait_for_end(store, view.id))
    except KeyboardInterrupt:
        warn(f"no longer attached; the run goes on. To end it: agent-ctl stop {view.id}")
        raise


@click.command(short_help="Wait for a run to end.")
@common.run_argument
@common.json_option
def wait(run: str, as_json: bool) -> int:
    """Wait for a run to end, print its outcome, and exit as agent-run did or would have."""
    streams.output_is_only_a_receipt()
    store = acting.look()
    view = _wait_for_end(store, lookup.find(run, store).id)
    output.document(view) if as_json else output.line(f"{view.outcome}: {view.reason}")
    return _exit_status(view)


def check_types(types: Iterable[str]) -> None:
    for kind in types:
        if kind not in EVENT_TYPES:
            known = ", ".join(sorted(EVENT_TYPES))
            raise PolicyError(f"--type: there is no event type {text.quoted(kind)}. Write one of: {known}")


def event_line(event: dict[str, Any]) -> str:
    notes = [str(event[key]) for key in ("outcome", "scope", "state", "mode") if key in event]
    notes += [f"by {event['actor']}"] if event.get("actor") else []
    head = f"{event['time'][:23]}Z  {event['run'] or '-':12}  {event['type']:17}"
    return f"{head}  {event['reason']}" + (f" ({', '.join(notes)})" if notes else "")


@click.command(short_help="Print the audit log.")
@click.option("--run", metavar="RUN", help="Only this run's.", shell_complete=common.complete_run)
@click.option("--type", "types", metavar="TYPE", multiple=True, help="Only this type; may be repeated.")
@click.option("--since", metavar="DURATION", help="Only the last while, like 10m.")
@_follow
@click.option("--json", "as_json", is_flag=True, help="Print JSON Lines.")
def events(run: str | None, types: tuple[str, ...], since: str | None, follow: bool, as_json: bool) -> None:
    """Print the audit log, oldest first.

    \b
    Examples:
      agent-ctl events --since 1h
      agent-ctl events --type sandbox-toggled --type user-killed --json
    """
    check_types(types)
    start = "" if since is None else timestamp(time.time() - parse_duration(since, "--since"))
    store = acting.look()
    run_id, last = None if run is None else lookup.find(run, store).id, 0
    while True:
        database = store.history.for_reading()
        for event in database.events(run=run_id, types=types, since=start, after=last):
            last = event["seq"]
            output.document(event, indent=None) if as_json else output.line(event_line(event))
        if not follow:
            return
        time.sleep(4 * _POLL_SECONDS)
        reap_orphans(store)
