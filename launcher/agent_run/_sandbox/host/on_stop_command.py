"""--on-stop runs outside any sandbox, so nothing of it may be the agent's to write."""

import os
import re
import shlex
from collections.abc import Iterator

from agent_run._policy import paths
from agent_run._policy.policy import Policy
from agent_run._sandbox.host.files import trace
from agent_run._text import quoted, storable
from agent_run.errors import PolicyError

_SHELL_OPERATOR = r"[0-9]?(\||\|\||&&?|;|<|>.*)"


def resolve_hook(text: str, policy: Policy, cwd: str) -> tuple[str, ...]:
    """Its words, with the program as an absolute path."""
    try:
        first, *arguments = shlex.split(text)
    except ValueError as error:
        raise PolicyError(f"--on-stop cannot be split into words ({error}). Check its quotes") from None
    if storable(text) != text:
        raise PolicyError("--on-stop is not UTF-8 text. Put the command in a script")
    if any(re.fullmatch(_SHELL_OPERATOR, word) for word in arguments):
        raise PolicyError("""--on-stop is not read by a shell. Write: --on-stop "sh -c '...'" """.strip())
    check_hook(words := (_find(os.path.expanduser(first), cwd), *arguments), policy)
    return words


def check_hook(words: tuple[str, ...], policy: Policy) -> None:
    program, *arguments = words
    for path in (program, *_interpreters(program), *_mentioned(arguments)):
        real, links = trace(path)
        if any(paths.within_any(step, policy.writable) for step in (real, *(link.path for link in links))):
            raise PolicyError(
                f"--on-stop runs outside the sandbox, and this run could write {path}. "
                "Move that out of the workspace and of every write: grant"
            )


def _find(word: str, cwd: str) -> str:
    for directory in [cwd] if "/" in word else os.environ.get("PATH", os.defpath).split(":"):
        program = os.path.join(cwd, directory, word)
        if os.path.isfile(program) and os.access(program, os.X_OK):
            return program
    raise PolicyError(f"--on-stop: there is no program {quoted(word)}. Check its path and its mode")


def _interpreters(program: str) -> list[str]:
    try:
        with open(program, "rb") as file:
            line = file.readline(512)
    except OSError:
        return []
    return list(_mentioned([os.fsdecode(line[2:])])) if line.startswith(b"#!") else []


def _mentioned(words: list[str]) -> Iterator[str]:
    """Whatever could be a script's path, also inside a line for a shell. That may change its directory."""
    directories = ["/"]
    for word in words:
        for piece in filter(None, dict.fromkeys([word, *re.split(r"""[\s=:;|&<>()'"`@,]+""", word)])):
            expanded = os.path.expanduser(os.path.expandvars(piece))
            found = {os.path.join(directory, expanded) for directory in directories}
            directories += filter(os.path.isdir, found - {*directories}) if len(directories) < 100 else ()
            yield from found
