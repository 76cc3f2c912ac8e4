"""What a command gives back."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Result:
    """A command that fails, times out or is stopped gives a result too."""

    outcome: str
    """`exited` for status 0; else `crashed`, `limit-exceeded`, `user-killed`, `toggle-killed` or `lost`."""
    exit_code: int | None
    """128+N for signal N, and 126 or 127 if it could not be executed. None if nobody saw it exit."""
    stdout: bytes
    stderr: bytes
    truncated: bool
    """The middle of a stream was left out."""
    denials: list[str]
    """What the sandbox kept it from doing, worded for a model."""
    run_id: str
    code: str
    """The outcome in more detail, such as `timeout`, `oom` or `not-found`."""
    reason: str


class Chunk(bytes):
    """A piece of output, as `on_output` gets it."""

    __slots__ = ()
    stream: Literal["stdout", "stderr"] = "stdout"


class ErrorChunk(Chunk):
    __slots__ = ()
    stream = "stderr"


OnOutput = Callable[[Chunk], object]
