"""The dashboard's routes. They serve its own page, and are no public interface."""

from __future__ import annotations

import asyncio
import importlib.util
import os
import secrets
import socket
from collections.abc import Awaitable, Callable, Iterator, Sequence
from importlib.resources import files
from typing import TYPE_CHECKING, Literal, TypeVar

import msgspec
import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from agent_run._remote import local, looking
from agent_run._remote.dashboard.guard import Guard
from agent_run._remote.dashboard.jobs import Jobs
from agent_run._remote.fleet import switching
from agent_run._remote.local import Action, Answer
from agent_run._sandbox.host.account import actor
from agent_run._state import membership
from agent_run._state.store import Store
from agent_run._state.switch import GLOBAL
from agent_run._supervisor.client.waiting import in_thread
from agent_run.errors import Error, PolicyError, describe

if TYPE_CHECKING:
    from agent_run._remote.dashboard.fleet_view import FleetView

T = TypeVar("T")
_MAX_BODY_BYTES = 16 << 10
_KINDS = {".html": "text/html", ".js": "text/javascript", ".css": "text/css"}
_SWITCH_SECONDS = 15.0


class _Act(msgspec.Struct):
    host: str
    action: Action


class _Look(msgspec.Struct):
    host: str
    query: looking.Query


class _Job(msgspec.Struct):
    job: int


class _Flip(msgspec.Struct):
    state: Literal["off", "on"]
    fleet: bool = False
    reason: str | None = None


class _Api:
    def __init__(self, member: membership.Membership | None) -> None:
        self._host = f"{member.host} (here)" if member else os.uname().nodename
        self._actor = f"{actor()} at the dashboard"
        self._lacks_extra = bool(member and not importlib.util.find_spec("nats"))
        self._jobs = Jobs()
        self.others: FleetView | None = None
        if member and not self._lacks_extra:
            from agent_run._remote.dashboard import fleet_view

            self.others = fleet_view.FleetView(member)

    def _fleet(self) -> FleetView:
        if self.others is None:
            raise Error("this machine knows no broker")
        return self.others

    async def state(self, _: Request) -> Answer:
        own = await in_thread(looking.snapshot, with_history=True)
        own |= {"host": self._host, "status": "confirmed"}
        fleet = self.others.view() if self.others else None
        if self._lacks_extra:
            problem = "install the fleet extra to see the other machines"
            fleet = {"problem": problem, "is_off": False, "machines": []}
        return {"machines": [own, *(fleet.pop("machines") if fleet else ())], "fleet": fleet}

    async def output(self, request: Request) -> Answer:
        host, run = (request.query_params.get(name, "") for name in ("host", "run"))
        return await (
            in_thread(looking.plain_output, run) if host == self._host else self._fleet().output(host, run)
        )

    async def look(self, request: Request) -> Answer:
        asked = await _body(request, _Look)
        if asked.host == self._host:
            work = local.answered(_confirmed(in_thread(looking.answer, asked.query)), self._host)
        else:
            work = self._fleet().look(asked.host, asked.query)
        return await self._jobs.result(self._jobs.start(work), asked.host)

    async def act(self, request: Request) -> Answer:
        asked = await _body(request, _Act)
        return await self._jobs.result(self._jobs.start(self._act(asked.host, asked.action)), asked.host)

    async def _act(self, host: str, action: Action) -> Answer:
        if host != self._host:
            return {"machines": [await self._fleet().act(host, action)]}
        return {"machines": [local.with_status(await local.act_in_thread(action, self._actor), host)]}

    async def job(self, request: Request) -> Answer:
        return await self._jobs.result((await _body(request, _Job)).job)

    async def flip(self, request: Request) -> Answer:
        """An `off` is not answered before this machine is off."""
        asked, has_acted = await _body(request, _Flip), asyncio.Event()
        number = self._jobs.start(self._flip(asked, has_acted))
        if asked.state == "off":
            await has_acted.wait()
        return await self._jobs.result(number, self._host)

    async def _flip(self, asked: _Flip, has_acted: asyncio.Event) -> Answer:
        try:
            if not asked.fleet:
                answer = await local.flip(GLOBAL, asked.state, self._actor, asked.reason)
                return {"machines": [local.with_status(answer, self._host)]}
            if asked.state == "on":
                flipped = await switching.turn_on(GLOBAL, reason=asked.reason, seconds=_SWITCH_SECONDS)
            else:
                flipped = await switching.turn_off(
                    GLOBAL, reason=asked.reason, seconds=_SWITCH_SECONDS, on_acted_here=has_acted.set
                )
        finally:
            has_acted.set()
            if self.others:
                self.others.look_again()
        machines = ([flipped.here | {"host": self._host}] if flipped.here else []) + flipped.machines
        if flipped.problem:
            machines.append(
                {"host": "the other machines", "status": "unreachable", "problems": [flipped.problem]}
            )
        return {"machines": machines}


async def _confirmed(work: Awaitable[Answer]) -> Answer:
    return {"verified": True, **await work}


async def _body(request: Request, kind: type[T]) -> T:
    data = b""
    async for piece in request.stream():
        if len(data := data + piece) > _MAX_BODY_BYTES:
            raise PolicyError(f"a request is limited to {_MAX_BODY_BYTES} bytes")
    return msgspec.json.decode(data, type=kind)


def _route(path: str, method: str, handler: Callable[[Request], Awaitable[Answer]]) -> Route:
    async def endpoint(request: Request) -> Response:
        try:
            answer, status = await handler(request), 200
        except Exception as error:
            answer = {"error": describe(error)}
            status = 400 if isinstance(error, Error | msgspec.DecodeError) else 500
        return Response(msgspec.json.encode(answer), status, media_type="application/json")

    return Route(path, endpoint, methods=[method])


def _pages() -> Iterator[Route]:
    """The files of page/ and vendor/, all at the top."""
    folders = (files("agent_run._remote.dashboard").joinpath(name) for name in ("page", "vendor"))
    for file in (file for folder in folders for file in folder.iterdir()):
        if kind := _KINDS.get(os.path.splitext(file.name)[1]):
            yield _page("/" + file.name.removesuffix("index.html"), file.read_bytes(), kind)


def _page(path: str, content: bytes, kind: str) -> Route:
    async def endpoint(_: Request) -> Response:
        return Response(content, media_type=kind)

    return Route(path, endpoint)


def serve(port: int, more_hosts: Sequence[str], announce: Callable[[str], None]) -> None:
    api, secret = _Api(membership.load(Store(), membership.Membership)), secrets.token_urlsafe(32)
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        problem = os.strerror(error.errno or 0)
        raise PolicyError(f"port {port} cannot be used: {problem}. Choose another") from None
    port = listener.getsockname()[1]
    routes = list(_pages())
    routes += [_route("/api/state", "GET", api.state), _route("/api/output", "GET", api.output)]
    routes += [_route("/api/act", "POST", api.act), _route("/api/switch", "POST", api.flip)]
    routes += [_route("/api/look", "POST", api.look), _route("/api/job", "POST", api.job)]
    hosts = {f"127.0.0.1:{port}", f"localhost:{port}", *(host.lower() for host in more_hosts)}
    config = uvicorn.Config(
        Guard(Starlette(routes=routes), hosts, secret),
        log_level="error",
        use_colors=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=1,
    )

    async def main() -> None:
        polling = asyncio.create_task(api.others.keep_up()) if api.others else None
        await uvicorn.Server(config).serve([listener])
        if polling:
            polling.cancel()

    # After the #, a browser keeps it out of every request.
    announce(f"http://127.0.0.1:{port}/#{secret}")
    asyncio.run(main())
