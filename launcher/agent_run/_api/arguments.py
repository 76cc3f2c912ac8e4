"""A call's arguments, as plain values for a supervisor. That checks them, by the command line's rules."""

import os
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

from agent_run._policy.options import Options, Path
from agent_run._policy.values import parse_text
from agent_run._sandbox.host import token_file
from agent_run._sandbox.host.files import current_directory
from agent_run._sandbox.system import caller
from agent_run._supervisor.request import LaunchRequest
from agent_run._text import quoted
from agent_run.errors import PolicyError

Command = Sequence[Path]


def plain(value: object) -> Any:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [plain(item) for item in value]
    if isinstance(value, str):
        return str.__str__(value)  # marshal takes no subclass
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    raise PolicyError(f"{quoted(value)} will not do as an option. Give text, a number, a path or a list")


def words_of(command: Command) -> list[str]:
    if isinstance(command, str | bytes | os.PathLike):
        raise PolicyError('the command must be a list of words. For a shell, write: ["sh", "-c", "..."]')
    try:
        words = [plain(os.fsdecode(word)) for word in command]
    except TypeError:
        raise PolicyError(f"the command {quoted(command)} is not all text. Use str() on its words") from None
    if not words or not words[0]:
        raise PolicyError('there is no command to run. Give one, like ["pytest", "-q"]')
    for word in words:
        check_passable(word, "the command")
    return words


def check_passable(text: str, what: str) -> None:
    try:
        is_passable = b"\0" not in os.fsencode(text)
    except UnicodeEncodeError:
        is_passable = False
    if not is_passable:
        raise PolicyError(f"{what} holds a NUL or a character that cannot be encoded. Remove it")


def launch_request(command: list[str], options: Options, **more: Any) -> LaunchRequest:
    given = {key: plain(value) for key, value in options.items() if value is not None}
    if isinstance(profile := options.get("profile"), os.PathLike):
        given["profile"] = os.path.abspath(profile)  # a path is never a built-in's name
    if "token" in given:
        token = parse_text(given.pop("token"), "token")
        is_text = token.strip().startswith(token_file.PREFIX)
        more["token"] = (token, None) if is_text else token_file.presented(token)
    caller.check_host()
    more |= {"cwd": current_directory(), "environment": dict(os.environ), "umask": caller.umask()}
    return LaunchRequest(command=command, options=given, **more)
