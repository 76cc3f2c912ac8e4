"""Who may use the dashboard. A run with `network` can reach its port, and so can any page in the browser."""

import hmac
from collections.abc import Collection

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types emulator"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def objection(
    method: str, path: str, headers: Headers, hosts: Collection[str], secret: str
) -> tuple[int, str] | None:
    """The secret comes in a header. A cookie would also go to an agent's server on another port."""
    if headers.get("host", "").lower() not in hosts:
        return 403, "this is not a name of the dashboard's. Start it with: --allow-host NAME"
    origin = headers.get("origin")
    if (origin or method != "GET") and (origin or "").lower().partition("://")[2] not in hosts:
        return 403, "the request does not come from the dashboard's own page"
    given = headers.get("authorization", "").encode("latin-1")
    if path.startswith("/api/") and not hmac.compare_digest(given, f"Bearer {secret}".encode()):
        return 401, "open the address that `agent-ctl dashboard` printed. Its secret is new at each start"
    return None


class Guard:
    def __init__(self, app: ASGIApp, hosts: Collection[str], secret: str) -> None:
        self._app, self._hosts, self._secret = app, hosts, secret

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        refused = objection(scope["method"], scope["path"], Headers(scope=scope), self._hosts, self._secret)
        app = JSONResponse({"error": refused[1]}, refused[0]) if refused else self._app
        await app(scope, receive, with_headers)
