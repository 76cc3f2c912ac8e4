"""Running a click command with this project's errors and exit statuses."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import click
from click.shell_completion import shell_complete

from agent_run._policy.options import Option, Values
from agent_run._policy.settings import ISOLATION_CHOICES
from agent_run.errors import PolicyError

CONTEXT = {"help_option_names": ["-h", "--help"], "max_content_width": 100}


def as_click(option: Option) -> click.Option:
    return click.Option(
        [option.flag, option.key],
        metavar=option.metavar,
        help=option.help,
        is_flag=option.metavar is None or None,
        multiple=option.many,
        type=click.Path(readable=False) if option.key == "workspace" else None,
        shell_complete=_COMPLETERS.get(option.key),
    )


def given(parameters: dict[str, Any]) -> Values:
    return {key: value for key, value in parameters.items() if value not in (None, False, ())}


def invoke(command: click.Command, program: str, words: Sequence[str]) -> Any:
    """The command's result. None where help, the version or completions were printed instead."""
    variable = f"_{program.upper().replace('-', '_')}_COMPLETE"
    if instruction := os.environ.get(variable):
        if shell_complete(command, {}, program, variable, instruction):
            raise PolicyError(
                f"{variable} is not understood. Set it to bash_source, zsh_source or fish_source"
            )
        return None
    try:
        with command.make_context(program, list(words)) as context:
            return command.invoke(context)
    except click.exceptions.Exit:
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
    "grants": _completer(
        "workspace_rw",
        "subprocess",
        "network",
        "network:",
        "secret:",
        "delegate",
        "read:",
        "write:",
        "socket:",
    ),
    "restart": _completer("no", "on-crash"),
    "isolation": _completer(*ISOLATION_CHOICES),
    "profile": _complete_profile,
}
