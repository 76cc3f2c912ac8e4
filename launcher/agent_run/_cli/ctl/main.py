"""The entry point of agent-ctl."""

import gc
import os
import sys

from agent_run import __version__, _startup
from agent_run._cli.ctl.closing import opened
from agent_run._cli.ctl.quick import quick_parse
from agent_run._cli.streams import run_and_exit

_MODULES = {
    "switch": "off on status",
    "stop": "stop kill pause unpause",
    "runs": "ps show logs attach wait events",
    "after_a_stop": "resume effects approve deny resolve compensate",
    "widen": "allow refuse",
    "budget": "budget",
    "undo": "diff undo",
    "host": "why profiles gc mcp dashboard",
    "homes": "homes",
    "learn": "learn",
    "metrics": "metrics",
    "token": "token",
    "doctor": "doctor drill",
    "fleet": "fleet",
}
_GROUPS = {
    "Stop runs": "off on stop kill pause unpause",
    "See what is going on": "ps status logs events show attach wait metrics",
    "Widen a live run": "allow refuse",
    "Cap spending": "budget",
    "See and take back changes": "diff undo",
    "After a stop": "effects resume compensate approve deny resolve",
    "Check and tidy this host": "doctor why learn profiles homes drill gc",
    "Work with others": "token mcp dashboard fleet",
}
_HELP = """See, stop and switch off the runs that agent-run started.

\b
Examples:
  agent-ctl ps                                   what is running
  agent-ctl stop nightly --grace 30s             SIGTERM, then the kill
  agent-ctl off --reason "bad prompt shipped"    block launches, and kill every run
  agent-ctl on --resume                          allow launches, and bring back what `off` killed
"""
_EPILOG = """RUN is an id, the start of one, or a name. Every command that reports takes --json.
For a command's own options: agent-ctl COMMAND --help

\b
Completion, for bash (zsh_source and fish_source work alike):
  eval "$(_AGENT_CTL_COMPLETE=bash_source agent-ctl)"
  eval "$(_AGENT_RUN_COMPLETE=bash_source agent-run)"
"""


def main() -> None:
    run_and_exit("agent-ctl", _main)


def _main() -> int:
    gc.disable()  # imports make no garbage worth looking for
    _startup.speed_up_imports()
    _startup.load_msgspec()
    with opened:
        if "_AGENT_CTL_COMPLETE" in os.environ or (options := quick_parse(sys.argv[1:])) is None:
            return _through_click()
        from agent_run._cli.ctl import emergency

        status: int = getattr(emergency, sys.argv[1])(**options)
        return status


def _through_click() -> int:
    from importlib import import_module

    import click

    from agent_run._cli.parsing import CONTEXT, invoke

    class Grouped(click.Group):
        def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
            for title, names in _GROUPS.items():
                rows = [(name, self.commands[name].short_help or "") for name in names.split()]
                with formatter.section(title):
                    formatter.write_dl(rows)

    # `off` should not wait for, or depend on, the code of other commands.
    wanted = [name for name, words in _MODULES.items() if set(sys.argv[1:2]) & set(words.split())] or _MODULES
    modules = {name: import_module(f"agent_run._cli.ctl.{name}") for name in wanted}
    commands = [getattr(modules[name], word) for name in wanted for word in _MODULES[name].split()]
    group = Grouped("agent-ctl", commands, help=_HELP, epilog=_EPILOG, context_settings=CONTEXT)
    click.version_option(__version__, prog_name="agent-ctl")(group)
    gc.freeze()
    gc.enable()
    return invoke(group, "agent-ctl", sys.argv[1:] or ["--help"]) or 0
