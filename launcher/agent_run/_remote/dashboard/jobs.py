"""Work that may outlast its request.

A browser opens only six connections to the dashboard, and the switch must always find one free. So a request
is answered soon, if need be with the number of a job, for which the page then asks again.
"""

import asyncio
import itertools
from collections.abc import Coroutine
from typing import Any

from agent_run._remote.local import Answer
from agent_run._supervisor.client.waiting import start_task
from agent_run.errors import Error

_WAIT_SECONDS, _MOST_WAITING = 1.5, 2
_MOST_UNCOLLECTED = 200


class Jobs:
    def __init__(self) -> None:
        self._numbers, self._waiting = itertools.count(1), 0
        self._tasks: dict[int, asyncio.Task[Answer]] = {}

    def start(self, work: Coroutine[Any, Any, Answer]) -> int:
        for number in [number for number, task in self._tasks.items() if task.done()][:-_MOST_UNCOLLECTED]:
            del self._tasks[number]
        self._tasks[number := next(self._numbers)] = start_task(work)
        return number

    async def result(self, number: int, host: str = "") -> Answer:
        if (task := self._tasks.get(number)) is None:
            raise Error("the dashboard no longer has that result. See: agent-ctl events")
        if self._waiting < _MOST_WAITING:
            self._waiting += 1
            try:
                await asyncio.wait([task], timeout=_WAIT_SECONDS)
            finally:
                self._waiting -= 1
        if not task.done():
            return {"job": number, "machines": [{"host": host, "status": "pending"}]}
        self._tasks.pop(number, None)
        return task.result()
