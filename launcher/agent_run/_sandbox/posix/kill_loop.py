"""Repeating a kill until it has worked, the same way on each platform."""

from __future__ import annotations

import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


def kill_until_gone(
    is_gone: Callable[[], bool],
    kill: Callable[[], None],
    kill_init: Callable[[], None],
    deadline: float,
    init_timeout: float,
) -> bool:
    """Init is spared for a while, where only it can be sure that the last process has gone."""
    spares_init_until = time.monotonic() + init_timeout
    while not is_gone():
        if time.monotonic() >= deadline:
            return False
        kill()
        if time.monotonic() >= spares_init_until:
            kill_init()
        time.sleep(0.001)
    return True
