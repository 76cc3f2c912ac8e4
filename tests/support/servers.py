"""Servers on loopback, each started by the test that talks to it."""

import contextlib
import http.server
import json
import socket
import socketserver
import threading


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads, request_queue_size = True, 512

    def handle_error(self, *_):
        """Clients are killed on purpose."""


@contextlib.contextmanager
def serving(handler, address="127.0.0.1", tls=None):
    with _Server((address, 0), handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
        server.port, server.seen, server.go_on = server.server_address[1], [], threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.go_on.set()
        server.shutdown()


class Web(http.server.BaseHTTPRequestHandler):
    """Notes each request, and answers with what `reply` says."""

    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.body = b""
        if self.headers.get("Transfer-Encoding"):
            while size := int(self.rfile.readline(), 16):
                self.body += self.rfile.read(size + 2)[:-2]
            self.rfile.readline()
        else:
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append((self.path, self.headers, self.body))
        self.reply()

    do_POST = do_GET

    def reply(self):
        self.send(self.body or b"hello")

    def send(self, body, status=200, **headers):
        if not isinstance(body, bytes):
            body, headers = json.dumps(body).encode(), headers | {"Content-Type": "application/json"}
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)


class Models(Web):
    """Both providers' APIs. Each call uses 30 tokens of input and 12 of output."""

    def reply(self):
        asked = json.loads(self.body or "{}")
        if self.path.endswith("/chat/completions"):
            self.openai(asked)
        elif self.path.endswith("/messages"):
            self.anthropic(asked)
        elif self.path.endswith("/redirect"):
            self.send(b"", 307, Location=asked["to"])
        elif self.path.endswith("/hang"):
            self.server.go_on.wait(60)
        else:
            self.send(dict(self.headers), Echo=self.headers["Authorization"])

    def openai(self, asked):
        usage = {"prompt_tokens": 30, "completion_tokens": 12, "total_tokens": 42}
        common = {"id": "c", "created": 1, "model": asked.get("model", "small")}
        if not asked.get("stream"):
            choice = {
                "index": 0,
                "finish_reason": "stop",
                "message": {"role": "assistant", "content": "onetwo"},
            }
            return self.send(common | {"choices": [choice], "usage": usage})
        chunks = [common | {"choices": [{"index": 0, "delta": {"content": word}}]} for word in ("one", "two")]
        chunks += [common | {"choices": [], "usage": usage}] if asked.get("stream_options") else []
        self.stream([*(f"data: {json.dumps(chunk)}" for chunk in chunks), "data: [DONE]"], 1)

    def anthropic(self, asked):
        message = {"id": "m", "type": "message", "role": "assistant", "model": asked["model"], "content": []}
        if not asked.get("stream"):
            usage = {"input_tokens": 30, "output_tokens": 12}
            return self.send(message | {"content": [{"type": "text", "text": "onetwo"}], "usage": usage})
        events = [
            ("message_start", {"message": message | {"usage": {"input_tokens": 30, "output_tokens": 1}}}),
            ("content_block_start", {"index": 0, "content_block": {"type": "text", "text": ""}}),
            *(
                ("content_block_delta", {"index": 0, "delta": {"type": "text_delta", "text": w}})
                for w in ("one", "two")
            ),
            ("content_block_stop", {"index": 0}),
            ("message_delta", {"delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 12}}),
            ("message_stop", {}),
        ]
        self.stream([f"event: {kind}\ndata: {json.dumps({'type': kind} | more)}" for kind, more in events], 3)

    def stream(self, events, held_after):
        """The rest comes only when the test has seen the client get the start."""
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for number, event in enumerate([*(f"{event}\n\n" for event in events), ""]):
            if number == held_after:
                self.server.go_on.wait(60)
            self.wfile.write(f"{len(event):x}\r\n{event}\r\n".encode())


class Corporate(Web):
    """Knows every name: it answers plain requests itself, and tunnels to `server.tunnels_to`."""

    def do_CONNECT(self):
        self.server.seen.append((self.path, self.headers, b""))
        with socket.create_connection(("127.0.0.1", self.server.tunnels_to)) as target:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            threading.Thread(target=_copy, args=(target, self.connection), daemon=True).start()
            _copy(self.connection, target)
        self.close_connection = True


def _copy(source, sink):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)


class Sink(socketserver.BaseRequestHandler):
    """Notes the size of each piece that it gets, and then how the connection ended."""

    def handle(self):
        try:
            while data := self.request.recv(1 << 20):
                self.server.seen.append(len(data))
            self.server.seen.append("closed")
        except ConnectionResetError:
            self.server.seen.append("reset")


def tls_for(directory, *names):
    """A server's context, and the file of the authority that signed for it."""
    import ssl

    import trustme

    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(*names).configure_cert(context)
    authority.cert_pem.write_to_path(path := directory / f"authority-{id(context)}.pem")
    path.chmod(0o644)
    return context, path


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
