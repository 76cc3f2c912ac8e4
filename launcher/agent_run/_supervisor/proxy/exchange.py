"""Passing one request to a server, and its reply back to the client."""

import contextlib
import socket
import time
from collections.abc import Callable, Iterator

import h11

from agent_run._sandbox.posix.polling import is_readable
from agent_run._supervisor.proxy.body import Body
from agent_run._supervisor.proxy.http import Headers, Peer, end_to_end
from agent_run._supervisor.proxy.secrets import Call

OnHead = Callable[[h11.Response, Headers], Headers]

_MAX_ABANDONED_SECONDS = 600.0
_MAX_ERROR_BYTES = 64 << 10


class HangUp(Exception):
    """The client has gone, or a kept connection was closed just as it was used, which clients expect."""


class UsageNotOffered(Exception):
    """The upstream has turned a request down because the proxy made it ask for the usage."""


def check_is_there(client: Peer) -> None:
    with contextlib.suppress(OSError):
        if not is_readable(client.socket.fileno()) or client.socket.recv(1, socket.MSG_PEEK):
            return
    raise HangUp


class Exchange:
    def __init__(self, client: Peer, upstream: Peer, call: Call | None, *, is_fresh: bool) -> None:
        self._client, self._upstream, self._call, self._is_fresh = client, upstream, call, is_fresh
        self._abandoned_at: float | None = None

    def run(self, method: bytes, target: str, headers: Headers, body: Body, adapt: OnHead | None) -> None:
        client, call = self._client, self._call
        self._upstream.send_request(method, target, headers)
        # A server may answer, and hang up, before it has the whole body.
        with contextlib.suppress(BrokenPipeError, ConnectionResetError):
            self._send_body(body)
        if not (call and call.may_try_again):
            body.close()
        response = self._response()
        start = (
            self._start_of_error()
            if call and call.may_try_again and response.status_code in (400, 422)
            else b""
        )
        # An error that quotes a model's words was billed, and the agent chose them.
        if (b"stream_options" in start or b"include_usage" in start) and b'"failed_generation"' not in start:
            raise UsageNotOffered
        body.close()
        headers = call.on_head(response, end_to_end(response)) if call else end_to_end(response)
        headers = adapt(response, headers) if adapt else headers
        reason = b"" if call else response.reason
        client.send_response(response.status_code, headers, reason)
        for piece in self._pieces(start):
            if data := call.on_data(piece) if call else piece:
                client.send_piece(data)
        if call and (rest := call.on_end()):
            client.send_piece(rest)
        client.send_end()
        self._flush()
        if self._abandoned_at is not None:
            raise HangUp

    def _send_body(self, body: Body) -> None:
        upstream, call, size = self._upstream, self._call, 0
        if call:
            call.was_sent = True
        for piece in body.pieces(upstream.flush):
            size += len(piece)
            upstream.send_piece(piece)
        if call:
            call.on_sent(size)
        upstream.send_end()
        upstream.flush()

    def _response(self) -> h11.Response:
        try:
            response = self._upstream.receive_head(while_waiting=self._check_client_is_there)
        except (ConnectionResetError, h11.RemoteProtocolError):
            if self._is_fresh:
                raise
            raise HangUp from None
        if not isinstance(response, h11.Response):
            raise HangUp
        return response

    def _start_of_error(self) -> bytes:
        start = b""
        for piece in self._pieces(b""):
            if len(start := start + piece) > _MAX_ERROR_BYTES:
                break
        return start

    def _pieces(self, start: bytes) -> Iterator[bytes]:
        upstream = self._upstream
        if start:
            yield start
        while (piece := upstream.receive_piece(self._flush, self._check_client_is_there)) is not None:
            yield piece

    def _flush(self) -> None:
        try:
            self._client.flush()
        except OSError:
            self._on_client_gone()

    def _check_client_is_there(self) -> None:
        """Or calls that were given up on would use up the run's connections."""
        try:
            check_is_there(self._client)
        except HangUp:
            self._on_client_gone()

    def _on_client_gone(self) -> None:
        now = time.monotonic()
        self._abandoned_at = self._abandoned_at or now
        is_worth_waiting = self._call and self._call.needs_whole_reply
        if not is_worth_waiting or now - self._abandoned_at > _MAX_ABANDONED_SECONDS:
            raise HangUp
