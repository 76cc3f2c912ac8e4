"""The options of a launch as click parses them: help, completion, and whatever `quick_parse` leaves."""

import string
from typing import Any

import click

from agent_run import __version__
from agent_run._cli.flags import FLAGS, OPPOSITES, Values
from agent_run._cli.parsing import CONTEXT, invoke
from agent_run._policy.grants import GRANTS
from agent_run._policy.options import BACKENDS, GROUPS, RESTART_CHOICES, Option
from agent_run._text import duration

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


def as_click(option: Option) -> click.Option:
    default = duration(option.default) if isinstance(option.default, float) else option.default
    remarks = ["May be repeated."] if option.adds_up else [f"Default: {default}."] if default else []
    if opposite := OPPOSITES.get(option.name):
        return click.Option([f"{option.flag}/{opposite}", option.name], help=option.help, default=None)
    return click.Option(
        [option.flag, option.name],
        metavar=option.metavar,
        help=" ".join([option.help, *remarks]),
        is_flag=option.metavar is None or None,
        multiple=option.adds_up,
        type=click.Path(readable=False) if option.name == "workspace" else None,
        shell_complete=_COMPLETERS.get(option.name),
    )


def flags_named(*names: str) -> list[click.Parameter]:
    return [as_click(FLAGS[name]) for name in names]


class GroupedOptions(click.Command):
    """Its help lists the options of a launch by job."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        groups: dict[str, list[tuple[str, str]]] = {title: [] for title in (*GROUPS, "Other options")}
        for parameter in self.get_params(ctx):
            option = FLAGS.get(parameter.name or "")
            if isinstance(parameter, click.Option) and (row := parameter.get_help_record(ctx)):
                groups[(option and option.group) or "Other options"].append(row)
        for title in filter(groups.get, groups):
            with formatter.section(title):
                formatter.write_dl(groups[title])


def given(parameters: dict[str, Any]) -> Values:
    said = {key: value for key, value in parameters.items() if value not in (None, ())}
    return {key: value for key, value in said.items() if value is not False or key in OPPOSITES}


def _completer(*words: str) -> Any:
    return lambda _context, _parameter, start: [word for word in words if word.startswith(start)]


def _complete_profile(_context: click.Context, _parameter: click.Parameter, start: str) -> list[Any]:
    from agent_run._sandbox.host.profiles import builtin_names

    if "/" in start or start.startswith("."):
        return [click.shell_completion.CompletionItem(start, type="file")]
    return [name for name in builtin_names() if name.startswith(start)]


_COMPLETERS = {
    "grants": _completer(*(form.rstrip(string.ascii_uppercase) for form in GRANTS)),
    "restart": _completer(*RESTART_CHOICES),
    "isolation": _completer("auto", *BACKENDS),
    "profile": _complete_profile,
}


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
