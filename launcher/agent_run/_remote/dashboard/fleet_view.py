"""The fleet's other machines.

They are asked in the background, so that a lost broker never slows this one's view.
"""

import asyncio
import time

from agent_run._remote.fleet import client, protocol
from agent_run._remote.local import SLOW_ACTION_SECONDS, Action, Answer
from agent_run._remote.looking import Query
from agent_run._state.membership import Membership
from agent_run.errors import Error, describe

_POLL_SECONDS, _TIMEOUT_SECONDS, _WATCHED_SECONDS, _ACTION_SECONDS = 0.7, 2.0, 10.0, 60.0
_ROSTER_SECONDS = 3.0


class FleetView:
    def __init__(self, membership: Membership) -> None:
        self._membership = membership
        self._fleet: client.Fleet | None = None
        self._problem: str | None = "connecting to the broker"
        self._answers: dict[str, tuple[float, Answer]] = {}
        self._wanted: list[protocol.Order] = []
        self._wanted_until = self._roster_due = 0.0

    def view(self) -> Answer:
        """A machine is shown only as it has just been heard."""
        now = time.monotonic()
        self._wanted_until = now + _WATCHED_SECONDS
        silent = {"status": "unreachable", "problems": ["it has not been heard from just now"]}
        machines = [
            answer if now - heard < 2 * _TIMEOUT_SECONDS and not self._problem else {"host": host, **silent}
            for host, (heard, answer) in sorted(self._answers.items())
        ]
        is_off = any(order.kind == "global" for order in self._wanted)
        return {"problem": self._problem, "is_off": is_off, "machines": machines}

    async def keep_up(self) -> None:
        while True:
            try:
                async with client.opened(self._membership) as self._fleet:
                    await self._poll(self._fleet)
            except Error as error:
                self._fleet, self._problem = None, describe(error)
            await asyncio.sleep(1)

    async def _poll(self, fleet: client.Fleet) -> None:
        async def hear(host: str) -> None:
            answer = await fleet.ask(host, protocol.Snapshot(with_history=True), _TIMEOUT_SECONDS)
            self._answers[host] = time.monotonic(), answer

        self._roster_due = 0
        while True:
            if time.monotonic() >= self._roster_due:
                hosts = [one.host for one in await fleet.members() if one.machine != self._membership.machine]
                self._answers = {host: self._answers.get(host, (float("-inf"), {})) for host in hosts}
                self._wanted = [order for order in (await fleet.orders()).values() if order.state != "on"]
                self._problem = None
                self._roster_due = time.monotonic() + _ROSTER_SECONDS
            if time.monotonic() < self._wanted_until:
                await asyncio.gather(*map(hear, self._answers))
            await asyncio.sleep(_POLL_SECONDS)

    def _connected(self) -> client.Fleet:
        if self._fleet is None:
            raise Error(self._problem or "the broker cannot be reached")
        return self._fleet

    def look_again(self) -> None:
        self._roster_due = 0

    async def act(self, host: str, action: Action) -> Answer:
        is_slow = action.verb in ("resume", "resume-all", "undo")
        return await self._connected().act(host, action, SLOW_ACTION_SECONDS if is_slow else _ACTION_SECONDS)

    async def look(self, host: str, query: Query) -> Answer:
        return await self._connected().look(host, query, _ACTION_SECONDS / 4)

    async def output(self, host: str, run: str) -> Answer:
        return await self._connected().ask(host, protocol.Output(run), _TIMEOUT_SECONDS)
