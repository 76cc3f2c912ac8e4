"""The proxy counts and frames bodies itself. What it reads and writes must mean the same to h11."""

import h11
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent_run._supervisor.proxy.http import Peer, end_to_end

seeded = settings(max_examples=150, derandomize=True, deadline=None, database=None)
SMUGGLED = b"0\r\n\r\nGET /smuggled HTTP/1.1\r\nHost: h\r\n\r\n"
bodies, sizes = st.sampled_from([b"", b"x", SMUGGLED]), st.sampled_from([1, 7, 999])


class Wire:
    def __init__(self, incoming=b"", size=999):
        self.incoming, self.size, self.sent = incoming, size, b""

    def recv(self, _):
        data, self.incoming = self.incoming[: self.size], self.incoming[self.size :]
        return data

    def sendall(self, data):
        self.sent += data


def framed(framing, body):
    chunks = b"%x;a=b\r\n%s\r\n" % (len(body), body) * bool(body) + b"0\r\nTrailer: t\r\n\r\n"
    return {
        "length": b"Content-Length: %d\r\n\r\n%s" % (len(body), body),
        "repeated": b"content-length: %d, %d\r\nConnection: content-length\r\n\r\n%s"
        % (len(body), len(body), body),
        "chunked": b"Transfer-Encoding: Chunked\r\n\r\n" + chunks,
        "both": b"Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n" + chunks,
        "until closed": b"\r\n" + body,
    }[framing]


def relay_body(source, sink):
    while (piece := source.receive_piece()) is not None:
        sink.send_piece(piece)
    sink.send_end()
    sink.flush()


def as_h11_reads(parser, data):
    parser.receive_data(data)
    parser.receive_data(b"")
    head, body = parser.next_event(), b""
    while not isinstance(event := parser.next_event(), h11.EndOfMessage):
        body += event.data
    assert parser.trailing_data[0] == b""
    return head, body


FRAMINGS = ["length", "repeated", "chunked", "both"]


@seeded
@given(st.lists(st.tuples(st.sampled_from(FRAMINGS), bodies), min_size=1, max_size=3), sizes)
def test_pipelined_requests_reach_the_server_one_by_one_and_whole(requests, size):
    sent = b"".join(b"POST /real HTTP/1.1\r\nHost: h\r\n" + framed(*request) for request in requests)
    client = Peer(Wire(sent, size), h11.SERVER)
    for _, body in requests:
        request, upstream = client.receive_head(), Peer(Wire(), h11.CLIENT)
        upstream.send_request(request.method, request.target.decode(), end_to_end(request))
        relay_body(client, upstream)
        head, passed = as_h11_reads(h11.Connection(h11.SERVER), upstream.socket.sent)
        assert (head.target, passed) == (b"/real", body)
        client.send_response(204, [], b"")
        client.send_end()
        assert client.start_next()
    assert client.receive_head() is None


@seeded
@given(
    st.sampled_from([b"GET", b"HEAD"]), st.sampled_from([b"1.0", b"1.1"]), st.sampled_from([200, 204, 304]),
    st.sampled_from([*FRAMINGS, "until closed"]), bodies, sizes,
)  # fmt: skip
def test_a_reply_reaches_any_client_whole(method, version, status, framing, body, size):
    has_body = method == b"GET" and status == 200
    rest = framed(framing, body)
    rest = (
        rest
        if has_body
        else (b"\r\n" + rest).partition(b"\r\n\r\n")[0][2:] + b"\r\n" * (1 + (framing != "until closed"))
    )
    client = Peer(Wire(b"%s / HTTP/%s\r\nHost: h\r\n\r\n" % (method, version)), h11.SERVER)
    upstream = Peer(Wire(b"HTTP/1.1 103 Hints\r\n\r\nHTTP/1.1 %d X\r\n" % status + rest, size), h11.CLIENT)
    upstream.send_request(client.receive_head().method, "/", [(b"Host", b"h")])
    upstream.send_end()
    response = upstream.receive_head()
    client.send_response(response.status_code, end_to_end(response), b"")
    relay_body(upstream, client)
    reader = h11.Connection(h11.CLIENT)
    reader.send(h11.Request(method=method, target="/", headers=[("Host", "h")]))
    head, passed = as_h11_reads(reader, client.socket.sent)
    assert (head.status_code, passed) == (status, body * has_body)
    assert not (has_body and version == b"1.0" and b"chunked" in client.socket.sent)
    assert client.start_next() == (version == b"1.1")
    assert upstream.start_next() == (not has_body or framing != "until closed")


@pytest.mark.parametrize("framing", FRAMINGS)
def test_a_body_that_is_cut_short_is_an_error(framing):
    client = Peer(Wire(b"POST / HTTP/1.1\r\nHost: h\r\n" + framed(framing, b"whole")[:-1]), h11.SERVER)
    client.receive_head()
    with pytest.raises(h11.RemoteProtocolError):
        list(iter(client.receive_piece, None))
    assert client.has_broken_protocol


def test_nothing_is_sent_that_would_start_another_message():
    for target, value in (("/ HTTP/1.1\r\n", b"v"), ("/", b"v\r\nEvil: 1"), ("/", b"v\n"), ("/", b"v\r")):
        with pytest.raises(h11.LocalProtocolError):
            Peer(Wire(), h11.CLIENT).send_request(b"GET", target, [(b"Name", value)])
    upstream = Peer(Wire(), h11.CLIENT)
    upstream.send_request(b"POST", "/", [(b"Content-Length", b"1")])
    for wrong in (upstream.send_end, lambda: upstream.send_piece(b"xx")):
        with pytest.raises(h11.LocalProtocolError):
            wrong()
