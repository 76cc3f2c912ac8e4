"""The entry point of agent-ctl."""

from __future__ import annotations

import sys

from agent_run import __version__
from agent_run.cli.entry import run_and_exit

_HELP = """See, stop and switch off the runs that agent-run started.

RUN is an id, the start of one, or a name. Every command that reports takes --json.
"""
_EPILOG = """\b
Examples:
  agent-ctl off --reason "bad prompt shipped"    block launches and kill every run
  agent-ctl on                                   allow launches again
  agent-ctl ps                                   what is running
  agent-ctl stop nightly --grace 30s             SIGTERM, then the kill
  agent-ctl kill --tenant acme                   no grace
  agent-ctl events --since 1h                    what happened, and who did it
  agent-ctl why ~/.aws --profile coding          why a run cannot reach something
  agent-ctl effects nightly                      what it did, and what is unknown
  agent-ctl on --resume                          and bring back what the switch killed
  agent-ctl doctor                               what this host enforces

\b
Completion, for bash (zsh_source and fish_source work alike):
  eval "$(_AGENT_CTL_COMPLETE=bash_source agent-ctl)"
  eval "$(_AGENT_RUN_COMPLETE=bash_source agent-run)"
"""


def main() -> None:
    run_and_exit("agent-ctl", _main)


def _main() -> int:
    import click

    from agent_run.cli import ctl_aftermath, ctl_doctor, ctl_host, ctl_look, ctl_stop, ctl_switch, ctl_token
    from agent_run.cli.parsing import CONTEXT, invoke

    modules = (ctl_switch, ctl_stop, ctl_look, ctl_aftermath, ctl_host, ctl_token, ctl_doctor)
    commands = [command for module in modules for command in module.COMMANDS]
    group = click.Group("agent-ctl", commands, help=_HELP, epilog=_EPILOG, context_settings=CONTEXT)
    click.version_option(__version__, prog_name="agent-ctl")(group)
    return invoke(group, "agent-ctl", sys.argv[1:] or ["--help"]) or 0
