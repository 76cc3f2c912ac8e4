"""One client's connection to the proxy."""

from __future__ import annotations

import contextlib
import functools
import hmac
import socket
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

import h11

from agent_run._policy import hosts, routes
from agent_run._policy.github import GIT_PATH, Site
from agent_run._sandbox.posix.polling import is_readable
from agent_run._supervisor.proxy import credentials, github, secrets, tunnel
from agent_run._supervisor.proxy.body import Body
from agent_run._supervisor.proxy.config import MAX_HEAD_BYTES, USER, Config, Corporate, Secret, basic
from agent_run._supervisor.proxy.dialer import Dialer, close_gently
from agent_run._supervisor.proxy.exchange import Exchange, HangUp, OnHead, UsageNotOffered, check_is_there
from agent_run._supervisor.proxy.http import Headers, Peer, Refusal, end_to_end, header
from agent_run._text import printable
from agent_run.errors import describe

if TYPE_CHECKING:
    from agent_run._supervisor.proxy.ruling import Rulebook

_IDLE_SECONDS = 120.0
_LINGER_SECONDS = 2.0
_LONG_WAIT_SECONDS = 1.0
_TOO_LARGE = f"a request's head is limited to {MAX_HEAD_BYTES >> 10} KiB"

# Who is calling: a program of the run; gh, on its socket; or anyone, who must show the password.
Client = Literal["run", "gh", "unknown"]


class Session:
    def __init__(
        self,
        connection: socket.socket,
        config: Config,
        dialer: Dialer,
        client: Client,
        rules: Rulebook | None = None,
    ) -> None:
        self._kind, self._rules = client, rules
        self._client, self._config, self._dialer = Peer(connection, h11.SERVER), config, dialer
        self._upstream: Peer | None = None
        self._destination: object = None
        self._corporate: Corporate | None = None
        self._is_fresh = False
        self._request: h11.Request | None = None
        self._body = Body(self._client)

    def serve(self) -> None:
        try:
            while self._serve_one() and self._client.start_next():
                pass
        except HangUp:
            pass
        except Refusal as refusal:
            self._refuse(refusal)
        except h11.RemoteProtocolError as error:
            if self._client.has_broken_protocol:
                is_large = error.error_status_hint == 431
                self._refuse(Refusal(431, _TOO_LARGE) if is_large else Refusal(400, "this is not HTTP/1.1"))
            else:
                self._refuse(Refusal(502, "the server's reply is not HTTP/1.1, or was cut short"))
        except (OSError, h11.LocalProtocolError) as error:
            self._refuse(Refusal(502, f"the server cannot be reached: {printable(describe(error))}"))
        finally:
            self._body.close()
            self._drop_upstream()

    def _refuse(self, refusal: Refusal) -> None:
        client = self._client
        if client.has_sent_head:
            client.socket.close()  # with a reset, or half a reply could pass for a whole one
            return
        with contextlib.suppress(OSError):
            client.refuse(refusal, self._request)
            # To close with its request unread would reset the connection, and lose the answer.
            client.socket.shutdown(socket.SHUT_WR)
            deadline = time.monotonic() + _LINGER_SECONDS
            while is_readable(client.socket.fileno(), deadline - time.monotonic()):
                if not client.socket.recv(1 << 16) or time.monotonic() > deadline:
                    break

    def _serve_one(self) -> bool:
        self._body.close()
        self._request, self._body = None, Body(self._client)
        request = self._client.receive_head(self._wait_for_request)
        if not isinstance(request, h11.Request):
            return False
        self._request, target = request, request.target.decode()
        if len(target) + sum(len(name) + len(value) + 4 for name, value in request.headers) > MAX_HEAD_BYTES:
            raise Refusal(431, _TOO_LARGE)
        if self._kind == "gh":
            self._serve_gh(request, target)
            return True
        url = routes.parse_url(f"https://{target}" if request.method == b"CONNECT" else target)
        is_ours = url and (url.host, url.port, url.is_tls) == (hosts.LOCALHOST, self._config.port, False)
        if request.method != b"CONNECT" and (is_ours or target.startswith("/")):
            self._serve_own_path(request, url.path if url else target)
            return True
        if (
            url
            and (site := self._config.github)
            and github.is_from_git(site, request, url, self._config.secrets)
        ):
            self._serve_git(request, site, url.path)
            return True
        self._check_client(request)
        if url is None or (url.is_tls and (request.method != b"CONNECT" or url.path)):
            raise self._dialer.deny("", 0, None, "the proxy takes only plain host names and addresses")
        if request.method == b"CONNECT":
            self._tunnel(url)
            return False
        self._forward(request, url)
        return True

    def _wait_for_request(self) -> None:
        if not is_readable(self._client.socket.fileno(), _IDLE_SECONDS):
            raise HangUp

    def _check_client(self, request: h11.Request) -> None:
        wanted = basic(f"{USER}:{self._config.password}".encode())
        if self._kind == "unknown" and not hmac.compare_digest(
            header(request, b"proxy-authorization"), wanted
        ):
            challenge = [(b"Proxy-Authenticate", b'Basic realm="agent-run"')]
            raise Refusal(407, "send the name and password in $HTTPS_PROXY", challenge)

    def _tunnel(self, url: routes.Url) -> None:
        client = self._client
        if client.receive_piece() is not None:
            raise Refusal(400, "CONNECT takes no body")
        connection, _ = self._dialer.to_granted(url.host, url.port, client.socket, is_plain=False)
        try:
            client.open_tunnel()
            client.flush()
            connection.sendall(client.unread)
            tunnel.relay(client.socket, connection)
        finally:
            close_gently(connection)

    def _forward(self, request: h11.Request, url: routes.Url) -> None:
        if not self._keeps((url.host, url.port)):
            client = self._client.socket
            connection, self._corporate = self._dialer.to_granted(url.host, url.port, client, is_plain=True)
            self._upstream = Peer(connection, h11.CLIENT)
        target = url.path if url.path.startswith("/") else f"/{url.path}"
        headers = [(b"Host", url.authority.encode()), *end_to_end(request, b"host")]
        if corporate := self._corporate:
            if request.method == b"TRACE":
                raise Refusal(405, "TRACE would echo the password of the caller's own proxy")
            target = f"http://{hosts.authority(url.host, url.port)}{target}"
            headers += [(b"Proxy-Authorization", corporate.authorization)] if corporate.authorization else []
        self._exchange(request, target, headers, None)

    def _serve_own_path(self, request: h11.Request, path: str) -> None:
        if (site := self._config.github) and path.startswith(f"{GIT_PATH}/"):
            self._serve_git(request, site, path.removeprefix(GIT_PATH))
        else:
            self._call_with_secret(request, *credentials.secrets_at(path, self._config.secrets))

    def _serve_git(self, request: h11.Request, site: Site, path: str) -> None:
        token = github.for_git(site, github.token_among(self._config.secrets))
        self._call_with_secret(request, [token], path, git_site=site)

    def _serve_gh(self, request: h11.Request, target: str) -> None:
        """It sends here, in the clear, all that it would send over TLS, redirects to other hosts too."""
        url = routes.parse_url(f"https://{header(request, b'host').decode('latin-1')}")
        if url is None or url.path or not target.startswith("/"):
            raise Refusal(400, "this socket is for gh, which names a host and a path")
        assert self._config.github is not None
        token = github.token_among(self._config.secrets)
        if own := github.for_gh(self._config.github, token, url.host, target):
            self._call_with_secret(request, [own], target)
            return
        if not self._keeps(url):
            connection, _ = self._dialer.to_granted(url.host, url.port, self._client.socket, is_plain=False)
            self._upstream = Peer(self._dialer.with_tls(connection, url.host), h11.CLIENT)
        self._exchange(request, target, end_to_end(request), None)

    def _call_with_secret(
        self, request: h11.Request, candidates: Sequence[Secret], rest: str, git_site: Site | None = None
    ) -> None:
        name, url = candidates[0].route.name, credentials.upstream_of(candidates[0])

        def log_refusal(code: str, reason: str) -> None:
            reason = f"a call with {name} was refused: {reason}"
            self._dialer.audit("denied", url.host, url.port, None, reason, code)

        try:
            outgoing = credentials.outgoing(request, candidates, rest, has_site=bool(self._config.github))
        except Refusal as refusal:
            log_refusal("secret", refusal.text.removeprefix("agent-run: "))
            raise
        name, url = outgoing.name, outgoing.upstream
        if b"websocket" in header(request, b"upgrade").lower():
            # Only this status makes clients fall back at once.
            raise Refusal(426, "a secret cannot be used over a WebSocket. Use plain HTTP requests")
        call = secrets.Call(self._config, self._dialer, outgoing, log_refusal)
        with contextlib.ExitStack() as cleanup:
            if self._rules:
                check_client = functools.partial(check_is_there, self._client)
                asked = (request.method, outgoing, self._body, log_refusal, check_client)
                call.permit = cleanup.enter_context(self._rules.permit(*asked))
            call.prepare(request, self._body)
            self._connect_for(outgoing)
            connected_at = time.monotonic()
            call.admit()
            cleanup.callback(call.settle)
            if time.monotonic() - connected_at > _LONG_WAIT_SECONDS:  # either side may have given up
                check_is_there(self._client)
                self._drop_upstream()
                self._connect_for(outgoing)
            if call.permit:
                call.permit.confirm(call)
            headers = github.with_own_login(call.headers, request) if git_site else call.headers
            adapt = functools.partial(github.reply_for_git, git_site) if git_site else None
            try:
                self._exchange(request, outgoing.target, headers, call, adapt)
            except UsageNotOffered:
                call.stop_asking_for_usage(self._body)
                self._drop_upstream()
                self._connect_for(outgoing)
                if call.permit:
                    call.permit.confirm(call)
                self._exchange(request, outgoing.target, call.headers, call)

    def _connect_for(self, outgoing: credentials.Outgoing) -> None:
        if not self._keeps((outgoing.name, outgoing.upstream)):
            self._upstream = Peer(self._dialer.to_upstream(outgoing.upstream, outgoing.name), h11.CLIENT)

    def _keeps(self, destination: object) -> bool:
        """Whether the last request's connection will do."""
        upstream = self._upstream
        is_same = upstream is not None and self._destination == destination
        is_kept = bool(upstream and is_same and not is_readable(upstream.socket.fileno()))
        if not is_kept:
            self._drop_upstream()
        self._destination, self._is_fresh = destination, not is_kept
        return is_kept

    def _drop_upstream(self) -> None:
        if self._upstream:
            close_gently(self._upstream.socket)
        self._upstream = None

    def _exchange(
        self,
        request: h11.Request,
        target: str,
        headers: Headers,
        call: secrets.Call | None,
        adapt: OnHead | None = None,
    ) -> None:
        upstream = self._upstream
        assert upstream is not None
        exchange = Exchange(self._client, upstream, call, is_fresh=self._is_fresh)
        exchange.run(request.method, target, headers, self._body, adapt)
        if not upstream.start_next():
            self._drop_upstream()
