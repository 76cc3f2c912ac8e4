"""agent-ctl metrics."""

import click

from agent_run._cli import output
from agent_run._cli.ctl import acting
from agent_run._control.metrics import as_text, collect
from agent_run._control.operator import Operator
from agent_run._sandbox.host.account import actor


@click.command(short_help="Print numbers for Prometheus.")
def metrics() -> None:
    """Print the switch, the runs and what needs a person, in Prometheus's text format."""
    store = acting.open_store()
    output.lines(as_text(collect(store, Operator(store, actor()).status())))
