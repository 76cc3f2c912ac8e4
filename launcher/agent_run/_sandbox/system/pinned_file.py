"""Finding a process by a file that it holds. That takes /proc, so on macOS nothing is found."""

import sys
from collections.abc import Iterator, Sequence

if sys.platform == "darwin":

    def create(name: str) -> int | None:
        return None

    def find(prefix: str, only: int | None = None) -> Iterator[tuple[int, str]]:
        return iter(())

    def borrow(pid: int, name: str, others: Sequence[int]) -> list[int]:
        return []

else:
    from agent_run._sandbox.linux.pinned_file import borrow, create, find

__all__ = ["borrow", "create", "find"]
