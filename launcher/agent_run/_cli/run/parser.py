"""The full parser of agent-run: help, completion, and whatever `quick_parse` leaves."""

from __future__ import annotations

from typing import Any

import click

from agent_run import __version__
from agent_run._cli.parsing import CONTEXT, as_click, given, invoke
from agent_run._policy.options import OPTIONS, Values

_EPILOG = """\b
Grants:
  workspace_rw    write in the workspace
  subprocess      start child processes
  network         use the host's network, unfiltered
  network:HOST    reach HOST[:PORT], *.DOMAIN, @public or localhost:PORT, through the run's proxy
  secret:NAME     use the credential in $NAME, without seeing it
  delegate        start sub-agents with the same grants or fewer
  read:PATH       read one more file or tree
  write:PATH      write one more file or tree
  socket:PATH     connect to one Unix socket of the host's

\b
Examples:
  agent-run -- python report.py
  agent-run --grant workspace_rw,subprocess --restart on-crash -- python agent.py
  agent-run --profile coding --timeout 10m --memory 2G -- pytest
  agent-run --profile coding-online --env API_KEY --detach --name nightly -- ./agent
  agent-run --profile coding --dry-run -- make

\b
Exit status: the command's own, or
  123  stopped by an operator, or the switch is off      124  a limit ran out
  125  refused, or the launcher failed                   126, 127  not executable, not found

To see and stop runs: agent-ctl --help
"""


@click.command(
    params=[as_click(option) for option in OPTIONS],
    context_settings=CONTEXT | {"allow_interspersed_args": False},
    options_metavar="[OPTIONS] [--]",
    epilog=_EPILOG,
)
@click.version_option(__version__, prog_name="agent-run")
@click.argument("command", nargs=-1, metavar="COMMAND...")
def _command(command: tuple[str, ...], **parameters: Any) -> tuple[Values, list[str]]:
    """Run COMMAND with exactly the powers that you grant it.

    With no grant it can read the system and the workspace, and write only to a throwaway home and temp
    directory. It cannot start a process, reach a network, or see your secrets.
    """
    return given(parameters), list(command)


def parse(words: list[str]) -> tuple[Values, list[str]] | None:
    parsed: tuple[Values, list[str]] | None = invoke(_command, "agent-run", words)
    return parsed
