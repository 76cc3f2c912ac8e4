"""The flags that a message tells a person to add."""

from collections.abc import Sequence

from agent_run._text import shell_word

_MAX_CHARACTERS = 800  # a caller of the Python API gets no more than 1000 of a message


def grant_flag(grant: str) -> str:
    return f"--grant {shell_word(grant)}"


def grant_flags(grants: Sequence[str]) -> list[str]:
    """The first, and as many more as fit in a message."""
    flags, room = list[str](), _MAX_CHARACTERS
    for flag in map(grant_flag, grants):
        if (room := room - len(flag) - 1) >= 0 or not flags:
            flags.append(flag)
    return flags
