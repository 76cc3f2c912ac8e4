"""The flags of agent-run.

click builds the real parser and the help from them. Importing click would be a third of a launch, though,
so a command line with nothing unusual in it is read by `quick_parse`.
"""

from typing import Any

from agent_run._policy.options import CHECKING, OPTIONS, Option
from agent_run._policy.values import parse_boolean, parse_text

# These steer the command itself, so they are no part of a launch.
_OWN = (
    Option(parse_boolean, CHECKING, None, "Print the plan, and start nothing.").named("dry_run"),
    Option(parse_text, CHECKING, "linux|macos", "With --dry-run: which to plan for.").named("platform"),
    Option(parse_boolean, CHECKING, None, "With --dry-run: print JSON.").named("json"),
)
FLAGS = {option.name: option for option in (*OPTIONS.values(), *_OWN) if option.group}
_BY_FLAG = {option.flag: option for option in FLAGS.values()}
OPPOSITES = {"snapshot": "--no-snapshot"}  # these turn off what a profile turns on

Values = dict[str, Any]  # as typed, by the option's name


def quick_parse(words: list[str]) -> tuple[Values, list[str]] | None:
    """The options that were given, and the command. None leaves the line to click."""
    values: Values = {}
    rest, repeated = words[::-1], dict[str, list[str]]()
    while rest and rest[-1].startswith("-"):
        flag, equals, value = rest.pop().partition("=")
        if flag == "--" and not equals:
            break
        option = _BY_FLAG.get(flag)
        if option is None or (option.metavar is None and equals):
            return None
        if option.metavar is None:
            values[option.name] = True
            continue
        if not equals:
            if not rest or rest[-1].startswith("-"):
                return None
            value = rest.pop()
        values[option.name] = value
        if option.adds_up:
            repeated.setdefault(option.name, []).append(value)
    values |= {name: tuple(given) for name, given in repeated.items()}
    return (values, rest[::-1]) if rest or "profile" in values else None
