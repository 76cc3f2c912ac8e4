"""Running a click command with this project's errors and exit statuses."""

import io
import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

import click
from click.shell_completion import shell_complete

from agent_run._cli import streams
from agent_run.errors import PolicyError

CONTEXT = {"help_option_names": ["-h", "--help"], "max_content_width": 100}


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
