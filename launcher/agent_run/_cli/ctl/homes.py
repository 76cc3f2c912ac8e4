"""agent-ctl homes."""

from typing import Any

import click

from agent_run._cli import output, streams
from agent_run._cli.ctl import acting, common
from agent_run._policy.homes import named
from agent_run._sandbox.host.files import current_directory
from agent_run._state.history.events import timestamp
from agent_run._text import size


@click.group(invoke_without_command=True, short_help="List or remove kept homes.")
@common.json_option
@click.pass_context
def homes(context: click.Context, as_json: bool) -> None:
    """List the homes that `agent-run --home` has kept, the most recently used first.

    \b
    Examples:
      agent-ctl homes
      agent-ctl homes rm caches
      agent-ctl homes rm project       the home of the project that you are in
    """
    if context.invoked_subcommand:
        return
    kept = sorted(acting.open_store().homes.all(), key=lambda one: one.last_used(), reverse=True)
    listed = [
        {
            "name": one.label(),
            "size": one.size(),
            "last_used": timestamp(one.last_used()),
            "in_use": one.is_in_use(),
            "workspace": (about := one.about()) and about.workspace,
            "agent": about and about.home.agent,
            "tenant": about and about.home.tenant,
            "path": one.path,
        }
        for one in kept
    ]
    if as_json:
        output.document(listed)
    elif listed:
        output.table([("NAME", "SIZE", "LAST USED", "AGENT", "WORKSPACE"), *map(_row, listed)])
    else:
        output.line("No home is kept. To keep one: agent-run --home project -- COMMAND")


def _row(home: dict[str, Any]) -> tuple[object, ...]:
    last_used = "in use" if home["in_use"] else home["last_used"][:16].replace("T", " ") + " UTC"
    return home["name"], size(home["size"]), last_used, home["agent"], home["workspace"]


@homes.command(short_help="Delete kept homes.")
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
@common.json_option
def rm(names: tuple[str, ...], as_json: bool) -> int:
    """Delete kept homes, with their logins and history. One that is in use stays, and then this exits 1."""
    streams.output_is_only_a_receipt()
    store = acting.open_store().homes
    store.finish_removals()
    kept = {one.label(): one for one in store.all()}
    known = {label: about.home if (about := one.about()) else None for label, one in kept.items()}
    labels = dict.fromkeys(named(name, known, current_directory) for name in names)
    in_use = [label for label in labels if not kept[label].remove()]
    removed = [label for label in labels if label not in in_use]
    if as_json:
        output.document({"removed": removed, "in_use": in_use})
    else:
        output.lines(f"the home {label} is removed." for label in removed)
    for label in in_use:
        acting.say(f"the home {label} is in use, so it stays. Stop its runs first. See: agent-ctl ps")
    return int(bool(in_use))
