"""The full parser of agent-run: help, completion, and whatever `quick_parse` leaves."""

from typing import Any

import click

from agent_run import __version__
from agent_run._cli.flags import FLAGS, Values
from agent_run._cli.parsing import CONTEXT, GroupedOptions, flags_named, given, invoke
from agent_run._policy.grants import GRANTS

_GRANTS = "\n".join(f"  {form:14}  {meaning}" for form, meaning in GRANTS.items())
_EPILOG = f"""\b
Grants:
{_GRANTS}

\b
Exit status: the command's own, or
  123  stopped by an operator, or the switch is off      124  a limit ran out
  125  refused, or the launcher failed                   126, 127  not executable, not found

To see and stop runs: agent-ctl --help
"""


@click.command(
    cls=GroupedOptions,
    params=flags_named(*FLAGS),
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

    \b
    Examples:
      agent-run -- python report.py
      agent-run --profile coding --timeout 10m -- pytest
      agent-run --profile coding --grant secret:OPENAI_API_KEY --detach --name nightly -- ./agent
    """
    return given(parameters), list(command)


def parse(words: list[str]) -> tuple[Values, list[str]] | None:
    parsed: tuple[Values, list[str]] | None = invoke(_command, "agent-run", words)
    return parsed
