"""HTTP/1.1 over blocking sockets. Bodies pass in pieces, so memory stays constant.

h11 parses every head, and every body whose length is not announced. Counting bytes and writing are done
here, since h11's checks of what it has already parsed would double the time that the proxy adds.
"""

import re
import socket
from collections.abc import Callable, Iterable
from http import HTTPStatus

import h11
import msgspec

from agent_run._supervisor.proxy.config import MAX_HEAD_BYTES

Headers = list[tuple[bytes, bytes]]
_READ_BYTES = 64 << 10
_RECHECK_SECONDS = 3.0
_FRAMING = {b"content-length", b"transfer-encoding"}
# All that h11 must know of a request, to read its reply.
_ASKED = {
    method: h11.Request(method=method, target="/", headers=[("Host", "-")]) for method in (b"GET", b"HEAD")
}
_TARGET = re.compile("[!-~]+")
_WITHOUT_BODY = (204, 304)
_HOP_BY_HOP = {
    b"connection", b"keep-alive", b"proxy-connection", b"proxy-authorization", b"proxy-authenticate", b"te",
    b"trailer", b"upgrade", b"expect",
}  # fmt: skip


class Refusal(Exception):
    """An answer of the proxy's own. Its text is ASCII, and holds nothing unchecked from a client."""

    page: tuple[bytes, bytes] | None = None  # a type and a body, for a client that shows no other

    def __init__(self, status: int, text: str, headers: Iterable[tuple[bytes, bytes]] = ()) -> None:
        self.status, self.text, self.headers = status, f"agent-run: {text}", list(headers)


def _go_on() -> None:
    pass


class Peer:
    """What it sends is gathered until `flush`, so that a short message takes one write."""

    def __init__(self, connection: socket.socket, role: type[h11.CLIENT] | type[h11.SERVER]) -> None:
        self.socket, self._role = connection, role
        self.unread = b""  # received, and not yet part of a message
        self.has_broken_protocol = False
        self._unsent: list[bytes] = []
        self._begin()

    def _begin(self) -> None:
        self.has_sent_head = self.awaits_continue = False
        self._method, self._can_chunk, self._is_lasting = b"GET", False, False
        self._parser: h11.Connection | None = None  # while it is reading a body
        self._to_receive: int | None = None
        self._to_send: int | None = None
        self._sends_chunks = self._has_sent_all = False

    def start_next(self) -> bool:
        """Whether the connection can take another request."""
        has_said_more = self._role is h11.CLIENT and self.unread
        is_reusable = self._is_lasting and self._has_sent_all and self._to_receive == 0 and not has_said_more
        if is_reusable:
            self._begin()
        return is_reusable

    def receive_head(
        self, before_waiting: Callable[[], None] = _go_on, while_waiting: Callable[[], None] | None = None
    ) -> h11.Request | h11.Response | None:
        """None if the connection has ended. Informational replies are passed over."""
        parser = h11.Connection(self._role, max_incomplete_event_size=MAX_HEAD_BYTES)
        if self._role is h11.CLIENT:
            parser.send(_ASKED.get(self._method, _ASKED[b"GET"]))
        if self.unread:
            parser.receive_data(self.unread)
        else:
            parser.receive_data(self._wait_for_data(before_waiting, while_waiting))
        while (
            type(head := self._next_event(parser, before_waiting, while_waiting)) is h11.InformationalResponse
        ):
            pass
        if type(head) is not h11.Request and type(head) is not h11.Response:
            return None
        self._can_chunk = self._is_lasting = head.http_version >= b"1.1"
        self._is_lasting &= b"close" not in header(head, b"connection").lower()
        length, is_chunked = _framing_in(head.headers.raw_items())
        if isinstance(head, h11.Request):
            self._method, self.awaits_continue = head.method, parser.they_are_waiting_for_100_continue
            self._to_receive = None if is_chunked else length or 0
        elif self._method == b"HEAD" or head.status_code in _WITHOUT_BODY:
            self._to_receive = 0
        else:
            self._to_receive = None if is_chunked else length
            self._is_lasting &= is_chunked or length is not None
        self._parser, self.unread = (
            (parser, b"") if self._to_receive is None else (None, parser.trailing_data[0])
        )
        return head

    def receive_piece(
        self, before_waiting: Callable[[], None] = _go_on, while_waiting: Callable[[], None] | None = None
    ) -> bytes | None:
        """The next piece of the body, or None at its end."""
        if self._parser:
            if isinstance(event := self._next_event(self._parser, before_waiting, while_waiting), h11.Data):
                return bytes(event.data)
            self.unread, self._parser, self._to_receive = self._parser.trailing_data[0], None, 0
        if not self._to_receive:
            return None
        if not (data := self.unread or self._wait_for_data(before_waiting, while_waiting)):
            self.has_broken_protocol = True
            raise h11.RemoteProtocolError("the body was cut short")
        data, self.unread = data[: self._to_receive], data[self._to_receive :]
        self._to_receive -= len(data)
        return data

    def _next_event(
        self,
        parser: h11.Connection,
        before_waiting: Callable[[], None],
        while_waiting: Callable[[], None] | None,
    ) -> object:
        while True:
            try:
                if (event := parser.next_event()) is not h11.NEED_DATA:
                    return event
            except h11.RemoteProtocolError:
                self.has_broken_protocol = True
                raise
            parser.receive_data(self._wait_for_data(before_waiting, while_waiting))

    def _wait_for_data(
        self, before_waiting: Callable[[], None], while_waiting: Callable[[], None] | None
    ) -> bytes:
        before_waiting()
        return self._read(while_waiting) if while_waiting else self.socket.recv(_READ_BYTES)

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

    def send_request(self, method: bytes, target: str, headers: Headers) -> None:
        if not _TARGET.fullmatch(target):
            raise h11.LocalProtocolError("the target is not one word")
        length, self._sends_chunks = _framing_in(headers)
        self._method, self._to_send = method, None if self._sends_chunks else length or 0
        self._send_head(b"%s %s HTTP/1.1" % (method, target.encode()), headers)

    def send_continue(self) -> None:
        self._unsent.append(b"HTTP/1.1 100 Continue\r\n\r\n")
        self.awaits_continue = False

    def send_response(self, status: int, headers: Headers, reason: bytes) -> None:
        length, is_chunked = _framing_in(headers)
        if self._method == b"HEAD" or status in _WITHOUT_BODY:
            self._to_send = 0
        elif length is not None and not is_chunked:
            self._to_send = length
        else:
            headers = [pair for pair in headers if pair[0].lower() not in _FRAMING]
            self._sends_chunks = self._can_chunk
            headers += [(b"Transfer-Encoding", b"chunked")] * self._can_chunk
        if not self._is_lasting:
            headers = [*headers, (b"Connection", b"close")]
        self._send_head(b"HTTP/1.1 %d %s" % (status, reason), headers)

    def open_tunnel(self) -> None:
        self._send_head(b"HTTP/1.1 200 Connection established", [])

    def _send_head(self, first_line: bytes, headers: Headers) -> None:
        head = b"\r\n".join([first_line, *map(b": ".join, headers), b"", b""])
        if not head.count(b"\n") == head.count(b"\r") == len(headers) + 2 or b"\0" in head:
            raise h11.LocalProtocolError("a header holds a line break")
        self._unsent.append(head)
        self.has_sent_head = True

    def send_piece(self, data: bytes) -> None:
        if self._to_send is not None:
            self._to_send -= len(data)
            if self._to_send < 0:
                raise h11.LocalProtocolError("the body is longer than was announced")
        self._unsent += (b"%x\r\n" % len(data), data, b"\r\n") if data and self._sends_chunks else (data,)

    def send_end(self) -> None:
        if self._to_send:
            raise h11.LocalProtocolError("the body is shorter than was announced")
        if self._sends_chunks:
            self._unsent.append(b"0\r\n\r\n")
        self._has_sent_all = True

    def flush(self) -> None:
        data, self._unsent = b"".join(self._unsent), []
        if data:
            self.socket.sendall(data)

    def refuse(self, refusal: Refusal, request: h11.Request | None) -> None:
        """The status line says why too: for CONNECT, that is all that most clients show."""
        error = {"type": "error", "error": {"type": "agent_run", "message": refusal.text}}
        error["message"] = refusal.text  # where gh, and other clients of GitHub, look for it
        kind, body = b"application/json", msgspec.json.encode(error) + b"\n"
        if request and header(request, b"user-agent").startswith(b"git/"):  # it shows only plain text
            kind, body = b"text/plain", refusal.text.encode() + b"\n"
        kind, body = refusal.page or (kind, body)
        headers = [(b"Content-Type", kind), (b"Content-Length", b"%d" % len(body))]
        self._is_lasting = False
        reason = f"{HTTPStatus(refusal.status).phrase} ({refusal.text})".encode("ascii", "replace")
        self.send_response(refusal.status, [*headers, *refusal.headers], reason)
        if self._method != b"HEAD":
            self.send_piece(body)
        self.flush()


def _framing_in(headers: Headers) -> tuple[int | None, bool]:
    """The length of the body, and whether it is chunked."""
    length, is_chunked = None, False
    for name, value in headers:
        if (name := name.lower()) == b"content-length" and value.isdigit():
            length = int(value)
        is_chunked |= name == b"transfer-encoding"
    return length, is_chunked


def header(message: h11.Request | h11.Response, name: bytes) -> bytes:
    return b", ".join([value for key, value in message.headers.raw_items() if key.lower() == name])


def end_to_end(message: h11.Request | h11.Response, *also_dropped: bytes) -> Headers:
    """With two framings, whoever is next could cut the body otherwise than we did."""
    headers = [(name.lower(), name, value) for name, value in message.headers.raw_items()]
    dropped = _HOP_BY_HOP.union(also_dropped)
    for key, _, value in headers:
        if key == b"connection":
            dropped |= {word.strip() for word in value.lower().split(b",")} - _FRAMING
        elif key == b"transfer-encoding":
            dropped.add(b"content-length")
    return [(name, value) for key, name, value in headers if key not in dropped]
