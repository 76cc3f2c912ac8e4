"""Running a click command with this project's errors and exit statuses."""

import io
import os
import string
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

import click
from click.shell_completion import shell_complete

from agent_run._cli import streams
from agent_run._cli.flags import FLAGS, Values
from agent_run._policy.grants import GRANTS
from agent_run._policy.options import BACKENDS, GROUPS, RESTART_CHOICES, Option
from agent_run._text import duration
from agent_run.errors import PolicyError

CONTEXT = {"help_option_names": ["-h", "--help"], "max_content_width": 100}


def as_click(option: Option) -> click.Option:
    default = duration(option.default) if isinstance(option.default, float) else option.default
    remarks = ["May be repeated."] if option.adds_up else [f"Default: {default}."] if default else []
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
    return {key: value for key, value in parameters.items() if value not in (None, False, ())}


def invoke(command: click.Command, program: str, words: Sequence[str]) -> Any:
    """The command's result. None where help, the version or completions were printed instead."""
    variable = f"_{program.upper().replace('-', '_')}_COMPLETE"
    if instruction := os.environ.get(variable):
        if shell_complete(command, {}, program, variable, instruction):
            raise PolicyError(f"{variable} must be bash_source, zsh_source or fish_source")
        return None
    help_text = io.StringIO() if {"-h", "--help", "--version"} & set(words) else None
    try:
        with redirect_stdout(help_text or sys.stdout), command.make_context(program, [*words]) as context:
            return command.invoke(context)
    except click.exceptions.Exit:
        streams.write(help_text.getvalue().encode() if help_text else b"")
        return None
    except click.ClickException as error:
        used = getattr(error, "ctx", None)
        message = " ".join(error.format_message().split("\n"))
        message += "" if message.endswith((".", "?", "?)")) else "."
        if "extra argument" in message and used and "reason" in (param.name for param in used.command.params):
            message += ' A reason goes in --reason "...".'
        raise PolicyError(f"{message} See: {used.command_path if used else program} --help") from None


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
