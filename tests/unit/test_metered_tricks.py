"""Requests that the proxy and a provider could read differently, and calls that wait or are held."""

import gzip
import json
import threading
import tracemalloc
from types import SimpleNamespace

import pytest

from agent_run._policy.metering import requests
from agent_run._policy.metering.endpoints import Endpoint
from agent_run._policy.policy import Price
from agent_run._supervisor.proxy import body, price_table, secrets, session
from support.account import wait_until
from support.providers import HI, chat_stream, chunk, proxy_fixture, status  # noqa: F401

CHAT, STREAM = "/chat/completions", {"model": "gpt-4o", "messages": HI, "stream": True}
USED = {"id": "c", "model": "gpt-4o", "usage": {"prompt_tokens": 1000, "completion_tokens": 500}}
SMALL, LARGE = ({"model": "m", "messages": HI, "max_tokens": limit} for limit in (1, 100_000))
FORM = b"multipart/form-data; boundary=B"


def part(parameters, content=b"x"):
    return b"--B\r\nContent-Disposition: form-data; %s\r\n\r\n%s\r\n" % (parameters, content)


@pytest.mark.parametrize(
    ("form", "content_type"),
    [
        (part(b'filename="a; name=junk"; name="file"') + part(b'filename="; name=file"; name="junk"'), FORM),
        (part(b'name="file"') + part(b'name="junk"; name="file"'), FORM),
        (part(b'name="file"') + part(b'name="junk"', b"x\n" + part(b'name="file"')), FORM),
        (part(b'name="file"\r\nContent-Transfer-Encoding: quoted-printable'), FORM),
        (part(b'name="file"'), b'multipart/form-data; boundary=A; x="boundary=B"'),
        (b"--B--\r\n" + part(b'name="file"'), FORM),
    ],
)
def test_a_form_that_a_server_could_read_otherwise_is_not_understood(form, content_type):
    assert requests.form_of(form + b"--B--\r\n", content_type) is None
    honest = part(b'name="file"; filename="a; name=b.jsonl"\r\nContent-Type: text/plain')
    assert requests.form_of(honest + b"--B--\r\n", FORM) == {"file": b"x"}


@pytest.mark.parametrize(
    "entry",
    [
        {"body": LARGE | {"best_of": 1e-9}},
        {"body": LARGE, "url": "/v1/embeddings"},
        {"body": {"model": "m", "messages": HI, "maxOutputTokens": 1, "parameters": {"max_tokens": 1}}},
        {"body": {"model": "m", "messages": HI, "input": "", "max_output_tokens": 1}},
        {"body": LARGE, "params": SMALL},
    ],
)
def test_a_field_that_a_provider_ignores_does_not_lower_a_batchs_most(entry):
    batch = requests.batch_in_file(json.dumps(entry).encode())
    assert batch is None if "params" in entry else batch.most[0].count("output_tokens") >= 100_000


@pytest.mark.parametrize(("name", "most"), [("max_output_tokens", 9), ("max_tokens", 128_000)])
def test_a_response_is_limited_only_by_its_own_field(name, most):
    data = json.dumps({"input": "hi", name: 9}).encode()
    asked = requests.asked_in_json(Endpoint("response", "/responses"), data, requests.fields_of(data))
    assert asked.max_output == most


def test_a_small_file_does_not_vouch_for_a_large_batch(proxy_with):
    proxy = proxy_with("tokens=1k")
    proxy.script |= {"/files": {"id": "f"}, "/batches": {"id": "b"}}
    form = part(b'name="file"', json.dumps({"body": SMALL}).encode()) + b"--B--\r\n"
    proxy.call("/files", form, Content_Type=FORM, Content_Encoding="br")
    assert proxy.call("/batches", {"input_file_id": "f"})[0] == 403
    proxy.call("/files", form, Content_Type=FORM)
    assert proxy.call("/batches", {"input_file_id": "f", "requests": [{"body": LARGE}]})[0] == 403
    assert proxy.call("/batches", {"input_file_id": "f"})[0] == 200


def test_a_reply_in_an_unknown_form_is_charged_by_its_size(proxy_with):
    proxy, path = proxy_with("tokens=1m"), "/models/m:generateContent"
    proxy.script[path] = [[[["word " * 600]]]]
    assert proxy.call(path, b'[["hi"]]', Content_Type="application/json+protobuf")[0] == 200
    assert 1000 <= proxy.spent()["output"] < 1010
    assert proxy.call(f"{path}?$httpHeaders=X-Goog-FieldMask:candidates", {})[0] == 403


def test_a_models_words_in_an_error_earn_no_second_try(proxy_with):
    proxy = proxy_with("tokens=1m")
    proxy.script[CHAT] = status(400, {"error": {"failed_generation": "include_usage"}})
    assert proxy.call(CHAT, STREAM)[0] == 400 and len(proxy.seen) == 1


def test_another_service_may_have_completions(proxy_with):
    proxy = proxy_with("tokens=1m", name="SCHOOL_KEY")
    proxy.script["/completions"] = {}
    codes = [proxy.call("/completions", data)[0] for data in (b"", b"lesson=4", b"{'model': 'm'}")]
    assert codes == [200, 200, 403]


def test_an_inflated_request_needs_room_too(proxy_with, monkeypatch):
    monkeypatch.setattr(body, "_mebibytes", threading.BoundedSemaphore(2))
    monkeypatch.setattr(body, "_WAIT_SECONDS", 0)
    proxy = proxy_with("tokens=100m")
    proxy.script[CHAT] = chat_stream()
    for size, code in ((1 << 20, 200), (3 << 20, 503)):
        data = gzip.compress(json.dumps(STREAM | {"user": " " * size}).encode())
        assert proxy.call(CHAT, data, Content_Encoding="gzip")[0] == code


def test_a_request_is_let_go_once_its_reply_has_begun(proxy_with):
    proxy, size = proxy_with("tokens=100m"), 4 << 20
    proxy.script[CHAT] = lambda handler: handler.stream(chunk("one"), proxy.go_on.wait)
    data = json.dumps(STREAM | {"user": " " * size}).encode()
    tracemalloc.start()
    try:
        reply = proxy.send(CHAT, data).getresponse()
        ours = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/agent_run/_*")])
    finally:
        tracemalloc.stop()
        proxy.go_on.set()
    assert b"one" in reply.read() and max(trace.size for trace in ours.traces) < size


def test_a_call_that_was_given_up_while_it_waited_is_not_sent(proxy_with, monkeypatch):
    monkeypatch.setattr(session, "_LONG_WAIT_SECONDS", -1)
    proxy, settled, settle = proxy_with("tokens=4k"), [], secrets.Call.settle
    monkeypatch.setattr(secrets.Call, "settle", lambda call: settled.append(settle(call)))
    proxy.script[CHAT] = lambda handler: proxy.go_on.wait() and handler.send(USED)
    first = proxy.send(CHAT, LARGE)
    wait_until(lambda: proxy.seen)
    proxy.send(CHAT, LARGE).close()
    proxy.go_on.set()
    assert first.getresponse().status == 200
    wait_until(lambda: len(settled) == 2)
    assert (len(proxy.seen), proxy.spent()["tokens"]) == (1, 1500)


def test_an_approved_stream_asks_for_usage_where_that_has_worked_and_is_sent_once(proxy_with, monkeypatch):
    proxy, prepare = proxy_with("tokens=1m"), secrets.Call.prepare

    def approve_if_marked(call, request, data):
        if (b"approved", b"yes") in request.headers:
            call.permit = SimpleNamespace(is_approved=True, confirm=id, on_reply=id)
        prepare(call, request, data)

    monkeypatch.setattr(secrets.Call, "prepare", approve_if_marked)
    monkeypatch.setattr(secrets, "_offering_usage", set())
    proxy.script[CHAT] = chat_stream()
    assert len({proxy.call(CHAT, STREAM, Approved=answer) for answer in ("yes", "no", "yes")}) == 1
    assert [b"include_usage" in sent for _, _, sent in proxy.seen] == [False, True, True]
    assert proxy.spent()["estimated"] == 1
    proxy.script[CHAT] = status(400, {"error": "stream_options"})
    assert proxy.call(CHAT, STREAM, Approved="yes")[0] == 400 and len(proxy.seen) == 4


@pytest.mark.parametrize(
    ("answer", "prices", "named"),
    [
        (USED | {"model": "own-dummy-real-value"}, [], ["own-" + "*" * 16]),
        (USED | {"model": "own"}, [Price("own", 1, 1, 1, 1)], []),
        ({"model": "own", "usage": USED["usage"] | {"cost": 0.1}}, [], []),
        (USED, [], []),
        (status(404, {}), [], []),
    ],
)
def test_a_guessed_price_is_reported(proxy_with, answer, prices, named):
    proxy = proxy_with("usd=1000", prices=prices)
    proxy.script[CHAT] = answer
    proxy.call(CHAT, SMALL)
    assert [event[4] for event in proxy.audited if event[0] == "unpriced"] == named


def test_made_up_models_are_not_remembered_without_end():
    before = repr(vars(price_table._snapshot) | {"providers": None})
    assert price_table.has("gpt-4o-2024-11-20", "") and not price_table.has("made-up/by-an-agent", "")
    assert repr(vars(price_table._snapshot) | {"providers": None}) == before
