"""The options that agent-ctl commands share."""

from collections.abc import Callable
from typing import Any

import click

from agent_run._state.store import Store
from agent_run.errors import Error

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
reason_option = click.option("--reason", metavar="TEXT", help="Why, for the log.")
all_accounts_option = click.option(
    "--all-accounts", is_flag=True, help="As root: every account of this machine."
)
changed_secrets_option = click.option(
    "--allow-changed-secrets", is_flag=True, help="Use credentials that differ from those that the run had."
)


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
