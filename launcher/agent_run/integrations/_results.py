"""What the adapters share: reading a result, and wording it for a model."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

from agent_run import Result, SandboxClosed, SwitchedOff
from agent_run.errors import sandbox_ended

ENDED = (SandboxClosed, SwitchedOff)
DEFAULT_COMMAND_SECONDS = 120.0
# Models write bash, whatever they are told.
SHELL = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"
TRUNCATED = "The output was too long, so its middle is left out."


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise ImportError(
            f"this adapter needs the extra `{extra}` ({error}). "
            f'In agent-run\'s checkout, run: pip install ".[{extra}]"',
            name=error.name,
        ) from error


@contextmanager
def explaining_refused_writes() -> Iterator[None]:
    """Frameworks show a model a PermissionError, and take any other OSError for a fault of their own."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EROFS, errno.EACCES, errno.EPERM):  # each backend has its own
            raise
        advice = "This sandbox may not write there. Write in $TMPDIR, or ask the operator for a grant"
        raise PermissionError(error.errno, f"{error.strerror}. {advice}", error.filename) from None


def raise_if_ended(result: Result) -> None:
    """A command cut short by the sandbox's end raises what the next command would."""
    if result.outcome not in ("exited", "crashed") and result.code != "timeout":
        raise sandbox_ended(result.run_id, result.outcome, result.reason, fix="")


def exit_code(result: Result) -> int:
    """Never None, which some frameworks read as success."""
    return 137 if result.exit_code is None else result.exit_code


def decoded(stream: bytes) -> str:
    return stream.decode(errors="replace")


def notes(result: Result) -> str:
    """What the model needs to know, and the command's own output does not say."""
    lines = list(result.denials)
    if result.outcome == "limit-exceeded":
        lines.append(f"The command was killed: {result.reason}.")
    if result.truncated:
        lines.append(TRUNCATED)
    return "".join(f"agent-run: {line}\n" for line in lines)


def joined(*parts: str) -> str:
    """Each part starts on a line of its own."""
    text = ""
    for part in filter(None, parts):
        text += part if not text or text.endswith("\n") else f"\n{part}"
    return text


def stderr_with_notes(result: Result) -> str:
    return joined(decoded(result.stderr), notes(result))


def whole_output(result: Result) -> str:
    return joined(decoded(result.stdout), stderr_with_notes(result))
