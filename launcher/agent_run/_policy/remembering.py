"""A cache of one result, for arguments that have no hash or a slow one."""

from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")


def remembering_the_last(function: "Callable[[*Arguments], Result]") -> "Callable[[*Arguments], Result]":
    """For a pure function that is called with equal arguments again and again."""
    last: tuple[tuple[*Arguments], Result] | None = None

    def remembering(*arguments: *Arguments) -> Result:
        nonlocal last
        known = last  # another thread may replace it
        if known is None or known[0] != arguments:
            known = last = arguments, function(*arguments)
        return known[1]

    return remembering
