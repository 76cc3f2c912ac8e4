"""Commands, and the examples of docs/frameworks.md, for the tests of every adapter."""

import asyncio
import os
import re

import pytest

from support.account import processes_with, wait_until
from support.installation import CHECKOUT

FORKS = "/bin/true | /bin/true"
DENIAL = "ask the operator for the grant `subprocess`"
FLOOD = "head -c 11000000 /dev/zero | tr '\\0' x"


def example(heading, name="frameworks"):
    page = (CHECKOUT / f"docs/{name}.md").read_text()
    return re.search(rf"^##? {heading}\n.*?^```python\n(.*?)^```", page, re.M | re.S)[1]


class Tree:
    """A command with two children, one in a session of its own. All end by themselves within a minute."""

    def __init__(self):
        seconds = f"59.{int.from_bytes(os.urandom(6))}"
        self.command = f"setsid sleep {seconds} & sleep {seconds} & echo started; wait"
        self._child = f"sleep\0{seconds}"

    def children(self):
        return processes_with(self._child)

    def wait_until_up(self):
        wait_until(lambda: len(self.children()) == 2, 30)

    async def start(self, call):
        task = asyncio.ensure_future(call)
        await asyncio.to_thread(self.wait_until_up)
        return task

    async def check_that_cancelling_kills(self, call):
        task = await self.start(call)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        wait_until(lambda: not self.children(), 10)
