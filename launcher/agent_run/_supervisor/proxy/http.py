"""HTTP/1.1 over blocking sockets, through h11. Bodies pass in pieces, so memory stays constant."""

import socket
from collections.abc import Callable, Iterable
from http import HTTPStatus

import h11
import msgspec

from agent_run._supervisor.proxy.config import MAX_HEAD_BYTES

Headers = list[tuple[bytes, bytes]]
_READ_BYTES = 64 << 10
_RECHECK_SECONDS = 3.0
_HOP_BY_HOP = {
    b"connection", b"keep-alive", b"proxy-connection", b"proxy-authorization", b"proxy-authenticate", b"te",
    b"trailer", b"upgrade", b"expect",
}  # fmt: skip


class Refusal(Exception):
    """An answer of the proxy's own. Its text is ASCII, and holds nothing unchecked from a client."""

    def __init__(self, status: int, text: str, headers: Iterable[tuple[bytes, bytes]] = ()) -> None:
        self.status, self.text, self.headers = status, f"agent-run: {text}", list(headers)


class Peer:
    """What it sends is gathered until `flush`, so that a short message takes one write."""

    def __init__(self, connection: socket.socket, role: type[h11.CLIENT] | type[h11.SERVER]) -> None:
        self.socket = connection
        self.http = h11.Connection(role, max_incomplete_event_size=MAX_HEAD_BYTES)
        self._unsent: list[bytes] = []

    def receive(
        self,
        before_waiting: Callable[[], None] = lambda: None,
        while_waiting: Callable[[], None] | None = None,
    ) -> object:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            before_waiting()
            data = self._read(while_waiting) if while_waiting else self.socket.recv(_READ_BYTES)
            self.http.receive_data(data)
        return event

    def _read(self, while_waiting: Callable[[], None]) -> bytes:
        self.socket.settimeout(_RECHECK_SECONDS)
        try:
            while True:
                try:
                    return self.socket.recv(_READ_BYTES)
                except TimeoutError as error:
                    if error.errno:  # the connection's own, not ours
                        raise
                    while_waiting()
        finally:
            self.socket.settimeout(None)

    def send(self, *events: h11.Event) -> None:
        self._unsent += [self.http.send(event) or b"" for event in events]

    def flush(self) -> None:
        data, self._unsent = b"".join(self._unsent), []
        if data:
            self.socket.sendall(data)

    def start_next(self) -> bool:
        """Whether the connection can take another request."""
        if is_reusable := self.http.our_state is h11.DONE and self.http.their_state is h11.DONE:
            self.http.start_next_cycle()
        return is_reusable

    def refuse(self, refusal: Refusal, request: h11.Request | None) -> None:
        """The status line says why too: for CONNECT, that is all that most clients show."""
        error = {"type": "error", "error": {"type": "agent_run", "message": refusal.text}}
        error["message"] = refusal.text  # where gh, and other clients of GitHub, look for it
        kind, body = b"application/json", msgspec.json.encode(error)
        if request and header(request, b"user-agent").startswith(b"git/"):  # it shows only plain text
            kind, body = b"text/plain", refusal.text.encode()
        headers = [(b"Content-Type", kind), (b"Content-Length", b"%d" % (len(body) + 1))]
        headers += [(b"Connection", b"close"), *refusal.headers]
        reason = f"{HTTPStatus(refusal.status).phrase} ({refusal.text})".encode("ascii", "replace")
        self.send(h11.Response(status_code=refusal.status, headers=headers, reason=reason))
        is_head = request is not None and request.method == b"HEAD"
        self.send(*([] if is_head else [h11.Data(body + b"\n")]), h11.EndOfMessage())
        self.flush()


def header(message: h11.Request | h11.Response, name: bytes) -> bytes:
    return b", ".join(value for key, value in message.headers if key == name)


def end_to_end(message: h11.Request | h11.Response, *also_dropped: bytes) -> Headers:
    """With two framings, whoever is next could cut the body otherwise than we did."""
    named = {word.strip() for word in header(message, b"connection").lower().split(b",")}
    dropped = _HOP_BY_HOP | (named - {b"content-length", b"transfer-encoding"}) | {*also_dropped}
    if header(message, b"transfer-encoding"):
        dropped.add(b"content-length")
    return [(name, value) for name, value in message.headers.raw_items() if name.lower() not in dropped]
