"""Tasks that nobody awaits. The event loop itself holds them only weakly."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine
from typing import Any

_tasks: set[asyncio.Task[None]] = set()


def start(work: Coroutine[Any, Any, None]) -> None:
    _tasks.add(task := asyncio.create_task(work))
    task.add_done_callback(_tasks.discard)
