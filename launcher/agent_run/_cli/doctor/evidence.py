"""What the doctor's runs printed, in a form that can be pasted into a bug report."""

from __future__ import annotations

import re
import subprocess
import traceback
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from msgspec.structs import asdict

from agent_run._policy.options import BACKENDS
from agent_run.errors import Error, describe

if TYPE_CHECKING:
    from agent_run import Result

_MAX_CHARACTERS = 4000
_SHORTEST_HIDDEN = 8  # shorter values, such as `1` or `xterm`, turn up in any text
_MOST_TELLING_NAMES = ("HOME", "PWD")


class Evidence(Struct, frozen=True, kw_only=True):
    """One run."""

    tried: str
    outcome: str  # a run's, or `refused`
    code: str
    reason: str  # what the launcher said
    exit_code: int | None = None
    stdout: str = ""
    stderr: str = ""
    denials: tuple[str, ...] = ()


def evidence_of(tried: str, result: Result) -> Evidence:
    return Evidence(
        tried=tried,
        outcome=result.outcome,
        code=result.code,
        reason=result.reason,
        exit_code=result.exit_code,
        stdout=result.stdout.decode(errors="replace")[-_MAX_CHARACTERS:],
        stderr=result.stderr.decode(errors="replace")[-_MAX_CHARACTERS:],
        denials=tuple(result.denials),
    )


def evidence_of_control(done: subprocess.CompletedProcess[str]) -> Evidence:
    return Evidence(
        tried="the same outside a run",
        outcome="crashed" if done.returncode else "exited",
        code="exit",
        reason="",
        exit_code=done.returncode,
        stdout=done.stdout[-_MAX_CHARACTERS:],
        stderr=done.stderr[-_MAX_CHARACTERS:],
    )


def evidence_of_error(tried: str, error: Exception) -> Evidence:
    if isinstance(error, Error):
        return Evidence(
            tried=tried, outcome="refused", code=error.code, reason=str(error), exit_code=error.exit_status
        )
    stack = "".join(traceback.format_exception(error))[-_MAX_CHARACTERS:]
    return Evidence(tried=tried, outcome="refused", code=Error.code, reason=describe(error), stderr=stack)


class Redactor:
    """Writes `$NAME` wherever the value of one of the caller's variables stands in a text."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        last_wins = sorted(environment.items(), key=lambda pair: pair[0] in _MOST_TELLING_NAMES)
        self._names = {
            value: name
            for name, value in last_wins
            if len(value) >= _SHORTEST_HIDDEN and value not in BACKENDS
        }
        longest_first = sorted(self._names, key=len, reverse=True)
        self._values = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def redact(self, value: Any) -> Any:
        """Text, or whatever holds text."""
        if isinstance(value, str):
            return self._values.sub(lambda found: f"${self._names[found[0]]}", value)
        if isinstance(value, dict):
            return {key: self.redact(inner) for key, inner in value.items()}
        if isinstance(value, Evidence):
            return Evidence(**self.redact(asdict(value)))
        return type(value)(map(self.redact, value)) if isinstance(value, list | tuple) else value
