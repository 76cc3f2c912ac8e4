"""agent-ctl learn."""

import os

import click

from agent_run._cli import output, streams
from agent_run._cli.ctl import acting, common
from agent_run._control.operator import Operator
from agent_run._sandbox.host.account import actor
from agent_run._text import plural


@click.command(short_help="Print the smallest profile that some runs need.")
@click.argument("runs", nargs=-1, required=True, metavar="RUN...", shell_complete=common.complete_run)
@common.json_option
def learn(runs: tuple[str, ...], as_json: bool) -> None:
    """Print a profile that allows what these runs used and were denied, with the reason for each line.

    Credential stores and protected paths are only commented out. A job often stops at its first denial, so
    repeat the last two lines of the example until it passes. Read the profile each time.

    \b
    Example:
      agent-run --trace --name job --profile coding -- pytest
      agent-ctl learn job > job.toml
      agent-run --trace --name job --profile job.toml -- pytest
    """
    learnt = Operator(acting.open_store(), actor()).learn(runs)
    if as_json:
        output.document(learnt)
        return
    streams.write(learnt.profile.encode())  # TOML is UTF-8, whatever the locale
    if not os.isatty(1):  # nobody has seen the comments
        for note in learnt.notes:
            acting.say(note)
        for line in learnt.withheld:
            acting.say(f"commented out {line['grant']}: {line['warning']}")
        acting.say(f"the profile has {plural(len(learnt.grants), 'grant')}. Read it before you use it")
