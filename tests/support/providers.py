"""A scripted provider behind the real proxy, with a real tally. Both run in the test's own process."""

import contextlib
import http.client
import json
import socketserver
import urllib.parse

import pytest

from agent_run._policy.budgets import parse_budgets
from agent_run._policy.policy import Route
from agent_run._state.live import spending
from agent_run._supervisor.proxy.config import Config, Secret
from agent_run._supervisor.proxy.dialer import Dialer, prepared
from agent_run._supervisor.proxy.permissions import Permissions
from agent_run._supervisor.proxy.session import Session
from support.account import wait_until
from support.servers import Web, serving

KEY = "stand-in-for-the-key"
HI = [{"role": "user", "content": "hi"}]


class Scripted(Web):
    """`server.script` has an answer for each path: a value for JSON, or a function of this handler."""

    do_DELETE = do_PUT = Web.do_GET

    def reply(self):
        missing = status(404, {"error": {"message": f"{self.path} is not in the script"}})
        answer = self.server.script.get(self.path.partition("?")[0], missing)
        answer(self) if callable(answer) else self.send(answer)

    @property
    def asked(self):
        return json.loads(self.body)

    def stream(self, *events):
        """A callable among them is called in its turn."""
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for event in events:
            if callable(event):
                event()
                continue
            name = f"event: {event['type']}\n" if "type" in event else ""
            text = f"{name}data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode()
            self.wfile.write(b"%x\r\n%s\r\n" % (len(text), text))
        self.wfile.write(b"0\r\n\r\n")


def events(*all_of_them):
    return lambda handler: handler.stream(*all_of_them)


def status(code, body):
    return lambda handler: handler.send(body, code)


def chunk(text, **more):
    choice = {"index": 0, "delta": {"content": text}, "finish_reason": None}
    return {
        "id": "c",
        "object": "chat.completion.chunk",
        "created": 1,
        "model": "gpt-4o",
        "choices": [choice],
    } | more


def chat_stream(*before_usage):
    """As OpenAI sends it: 1,000 tokens in, and 500 out, which it reports only if asked."""

    def answer(handler):
        if not handler.asked.get("stream_options", {}).get("include_usage"):
            return handler.stream(chunk("one"), chunk("two"), "[DONE]")
        last = chunk(
            "", choices=[], usage={"prompt_tokens": 1000, "completion_tokens": 500, "total_tokens": 1500}
        )
        handler.stream(chunk("one", usage=None), chunk("two", usage=None), *before_usage, last, "[DONE]")

    return answer


class Metered:
    def __init__(self, provider, port, quota, audited):
        self.script, self.seen, self.go_on = provider.script, provider.seen, provider.go_on
        self.url, self.quota, self.audited = f"http://127.0.0.1:{port}/KEY", quota, audited

    def send(self, path, body=None, method="POST", **headers):
        """Returns the connection, with the reply unread."""
        connection = http.client.HTTPConnection(urllib.parse.urlsplit(self.url).netloc, timeout=60)
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request(method, f"/KEY{path}", data, {"Authorization": f"Bearer {KEY}"} | headers)
        return connection

    def call(self, *arguments, **options):
        with contextlib.closing(self.send(*arguments, **options)) as connection:
            reply = connection.getresponse()
            return reply.status, reply.read().decode()

    def spent(self):
        """Without the count of requests, and amounts that are zero."""
        return {key: n for key, n in spending.spent(self.quota.tally).items() if n and key != "requests"}

    def settled(self):
        wait_until(lambda: self.seen and not spending.read(self.quota.tally).reserved.get("tokens"))
        return self.spent()

    def spent_if_killed(self):
        spending.charge_unfinished([self.quota])
        return self.spent()


@contextlib.contextmanager
def metered(directory, *budgets, prices=(), name="OPENAI_API_KEY"):
    quota = spending.Quota(
        str(directory / "tally"), str(directory / "fifo"), parse_budgets(budgets, "budget")
    )
    spending.create(quota.tally, {})
    audited, crashes = [], []
    with serving(Scripted) as provider:
        provider.script = {}
        route = Route(name, f"http://127.0.0.1:{provider.port}", "Authorization: Bearer {}")
        config = Config(
            hosts=(), port=0, password=None, secrets=(Secret(route, "dummy-real-value", KEY, "KEY"),),
            prices=tuple(prices), quotas=(quota,), corporate={}, no_proxy="", trusts_names=False,
            trust=(None, None),
        )  # fmt: skip
        dialer = Dialer(config, Permissions(config), None, lambda *event: audited.append(event), None)

        class Proxy(socketserver.BaseRequestHandler):
            def handle(self):
                try:
                    Session(prepared(self.request), config, dialer, "run").serve()
                except Exception as error:
                    crashes.append(error)

        with serving(Proxy) as proxy:
            yield Metered(provider, proxy.port, quota, audited)
        for crash in crashes:
            raise crash


@pytest.fixture(name="proxy_with")
def proxy_fixture(tmp_path):
    with contextlib.ExitStack() as cleanup:
        yield lambda *budgets, **more: cleanup.enter_context(metered(tmp_path, *budgets, **more))


def costs(usd, *, input=0, cached=0, output=0, **more):
    amounts = {
        "tokens": input + cached + output,
        "input": input,
        "cached": cached,
        "output": output,
        "usd": usd,
    }
    return pytest.approx({key: n for key, n in (amounts | more).items() if n})
