"""What the agent-ctl commands share."""

import contextlib
import functools
import signal
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import click

from agent_run._cli import output, streams
from agent_run._control.operator import Operator
from agent_run._control.reports import StopReport, Survivors
from agent_run._policy.lifecycle.state_machine import WAITING
from agent_run._sandbox.host.account import actor
from agent_run._state.store import Store, default_root
from agent_run._text import shorten
from agent_run.errors import Error

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
reason_option = click.option("--reason", metavar="TEXT", help="Why, for the log.")
all_accounts_option = click.option(
    "--all-accounts", is_flag=True, help="As root: every account of this machine."
)
changed_secrets_option = click.option(
    "--allow-changed-secrets", is_flag=True, help="Use credentials that differ from those that the run had."
)
say = functools.partial(streams.complain, "agent-ctl")
warn = functools.lru_cache(maxsize=256)(say)  # each is said once


def open_store(all_accounts: bool = False) -> Store:
    try:
        store = Store(warn=warn)
    except Error:
        if not all_accounts:
            raise
        store = Store(default_root(), warn)  # sudo -E passes on its caller's AGENT_RUN_HOME
    return click.get_current_context().with_resource(store)


def operator(all_accounts: bool = False) -> Operator:
    """For commands that act."""
    streams.output_is_only_a_receipt()
    return Operator(open_store(all_accounts), actor())


def look() -> Store:
    """For commands that report."""
    return Operator(open_store(), actor()).look()


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """A dropped ssh connection or a second Ctrl-C must not leave a kill half done."""
    held = (signal.SIGINT, signal.SIGHUP, signal.SIGTERM, signal.SIGTSTP)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, held)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def print_report(store: Store, report: StopReport, verb: str, as_json: bool, **more: object) -> int:
    """Returns the exit status. `more` goes into the JSON."""
    if as_json:
        problems = [*report.problems, *filter(None, [store.history.problem])]
        output.document(more | report.fields() | {"problems": problems})
    for record in [] if as_json else report.stopped:
        is_parked = record.status.lifecycle.phase in WAITING and not (record.stop or record.kill)
        output.line(f"{'parked' if is_parked else verb} {record.identity.label}")
    return print_trouble(report.notes, report.left)


def print_trouble(notes: Iterable[str], left: Sequence[Survivors]) -> int:
    for note in notes:
        warn(note)
    for one in left:
        warn(f"run {one.run} is NOT gone. Left: {', '.join(one.processes) or 'its init'}")
    return 1 if left else 0


def others_note(store: Store) -> str:
    """So that a mistyped selector does not pass for a quiet machine."""
    identities = [record.identity for record in store.runs.records() if not record.is_stopping]
    named = ((field, getattr(one, field)) for one in identities for field in ("agent", "tenant"))
    labels = {f"--{field} {value}" for field, value in named if value}
    return f"; still live: {shorten(', '.join(sorted(labels)), 300)}" if labels else ""


def completer(*fields: str) -> Any:
    """Completes from the live runs."""

    def complete(_context: click.Context, _parameter: click.Parameter, start: str) -> list[str]:
        try:
            identities = [record.identity for record in Store().runs.records()]
        except Error:
            return []
        words = {getattr(identity, field) for identity in identities for field in fields}
        return sorted(word for word in words if word and word.startswith(start))

    return complete


complete_run = completer("id", "name")
run_argument = click.argument("run", shell_complete=complete_run)
agent_option = click.option(
    "--agent", metavar="TYPE", help="Only this agent type.", shell_complete=completer("agent")
)
tenant_option = click.option(
    "--tenant", metavar="T", help="Only this tenant.", shell_complete=completer("tenant")
)
grace_option = click.option(
    "--grace", metavar="DURATION", help="How long they get. Default: each run's own --grace."
)
_SELECTORS = (
    click.argument("runs", nargs=-1, metavar="[RUN]...", shell_complete=complete_run),
    agent_option,
    tenant_option,
    click.option("--grant", "grants", metavar="GRANT", multiple=True, help="Only runs that hold this grant."),
    click.option("--all", "everything", is_flag=True, help="Every run."),
    json_option,
)


def selecting(function: Callable[..., int]) -> Callable[..., int]:
    """Adds the arguments that say which runs are meant."""
    for decorate in reversed(_SELECTORS):
        function = decorate(function)
    return function
