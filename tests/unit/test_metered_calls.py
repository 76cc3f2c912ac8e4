"""Free calls cost nothing, and an agent cannot make a billed one look free."""

import gzip
import json
import socket
import struct

import pytest

from agent_run._policy.policy import Price
from support.providers import HI, chat_stream, chunk, costs, events, proxy_fixture, status  # noqa: F401

CHAT, STREAM = "/chat/completions", {"model": "gpt-4o", "messages": HI, "stream": True}
LONG = {"model": "gpt-4o", "messages": [{"role": "user", "content": "word " * 6000}]}
EXACT = {"tokens": 1500, "input": 1000, "output": 500}
USED = {"id": "c", "model": "gpt-4o", "usage": {"prompt_tokens": 1000, "completion_tokens": 500}}
RUNNING = {"id": "resp_1", "model": "gpt-4o", "status": "queued"}
BACKGROUND = {"model": "gpt-4o", "input": "hi", "background": True, "max_output_tokens": 90_000}


@pytest.fixture
def proxy(proxy_with):
    return proxy_with("tokens=1m")


@pytest.mark.parametrize(
    ("code", "error", "is_charged"),
    [
        *((code, {}, False) for code in (307, 400, 401, 404, 413, 429, 503, 529)),
        *((code, {}, True) for code in (200, 408, 500, 502, 504)),
        (400, {"failed_generation": "what the model wrote"}, True),
    ],
)
def test_an_error_is_free_only_if_no_model_can_have_run(proxy, code, error, is_charged):
    proxy.script[CHAT] = status(code, {"error": {"message": "no"} | error})
    assert proxy.call(CHAT, LONG)[0] == code
    assert 10_000 < proxy.spent()["tokens"] < 10_100 if is_charged else proxy.spent() == {}


@pytest.mark.parametrize(
    ("method", "path", "code"), [("POST", CHAT, 429), ("POST", "/files", 200), ("GET", CHAT, 200)]
)
def test_reported_usage_is_charged_wherever_it_turns_up(proxy, method, path, code):
    proxy.script[path] = status(code, USED)
    proxy.call(path, LONG, method)
    assert proxy.spent() == EXACT


@pytest.mark.parametrize(
    "path",
    [
        "/chat/%63ompletions",
        "/CHAT/completions/",
        "/chat//completions;x",
        f"{CHAT}#/files",
        f"{CHAT}%3f/files",
    ],
)
def test_no_spelling_of_a_path_avoids_the_usage(proxy, path):
    proxy.script[path] = chat_stream()
    proxy.call(path, STREAM)
    assert proxy.spent() == EXACT


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        (gzip.compress(json.dumps(STREAM).encode()), {"Content_Encoding": "gzip"}),
        ([json.dumps(STREAM).encode()], {}),  # chunked
        (json.dumps(STREAM).encode("utf-16"), {}),
        (STREAM, {"Content_Type": "image/png"}),
        (STREAM, {"method": "GET", "X_HTTP_Method_Override": "POST"}),
        (STREAM | {"stream": "true"}, {}),
        (STREAM | {"user": "\ud83d"}, {}),
        (STREAM | {"stream_options": {"include_usage": False}}, {}),
    ],
    ids=range(8),
)
def test_no_form_of_request_avoids_the_usage(proxy, body, headers):
    proxy.script[CHAT] = chat_stream()
    code, text = proxy.call(CHAT, body, **headers)
    assert (code, proxy.spent()) == (200, EXACT)
    assert text == "".join(
        f"data: {one}\n\n" for one in (json.dumps(chunk("one")), json.dumps(chunk("two")), "[DONE]")
    )


@pytest.mark.parametrize("headers", [{}, {"Content-Type": "text/plain"}])
def test_a_stream_is_read_whatever_it_is_labelled(proxy, headers):
    proxy.script[CHAT] = lambda it: it.send(
        f"data: {json.dumps(USED)}\n\ndata: [DONE]\n\n".encode(), **headers
    )
    assert proxy.call(CHAT, STREAM) == (200, "data: [DONE]\n\n") and proxy.spent() == EXACT


def test_a_body_is_sent_as_it_came_unless_it_repeats_a_key(proxy):
    proxy.script[CHAT] = USED
    bodies = [b'{ "model": "m",\n "stream": false }', b'{"stream": true, "model": "m", "stream": false}']
    for body in bodies:
        proxy.call(CHAT, body)
    assert [body for _, _, body in proxy.seen] == [bodies[0], b'{"stream":false,"model":"m"}']


def test_an_upstream_that_does_not_offer_usage_gets_the_request_as_it_was(proxy):
    def strict(handler):
        if "stream_options" in handler.asked:
            return handler.send({"detail": [{"loc": ["body", "stream_options"]}]}, 422)
        handler.stream(*[chunk(" word")] * 500, "[DONE]")

    proxy.script[CHAT] = strict
    assert proxy.call(CHAT, STREAM)[0] == 200 and proxy.seen[-1][2] == json.dumps(STREAM).encode()
    assert 500 < proxy.spent()["tokens"] < 1000 and proxy.spent()["estimated"] == 1
    proxy.script[CHAT] = status(400, {"error": "no such model"})
    assert proxy.call(CHAT, STREAM) == (400, '{"error": "no such model"}') and len(proxy.seen) == 3


def hang_up_after_the_answer(proxy):
    proxy.script[CHAT] = chat_stream(proxy.go_on.wait, *[chunk("more")] * 200)
    connection = proxy.send(CHAT, STREAM)
    client, reply = connection.sock, connection.getresponse()
    assert any(b"two" in line for line in reply)
    client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    reply.close()
    connection.close()


def test_hanging_up_before_the_usage_saves_nothing(proxy):
    hang_up_after_the_answer(proxy)
    proxy.go_on.set()
    assert proxy.settled() == EXACT


def test_with_no_budget_a_hang_up_cancels_the_reply(proxy_with):
    hang_up_after_the_answer(proxy := proxy_with())
    assert proxy.settled()["estimated"] == 1


def test_a_call_that_its_run_does_not_outlive_pays_for_what_has_streamed(proxy):
    opening = {
        "type": "message_start",
        "message": {"usage": {"input_tokens": 7, "cache_read_input_tokens": 90_000}},
    }
    text = {"type": "content_block_delta", "delta": {"text": "word " * 6000}}
    proxy.script["/messages"] = events(opening, text, proxy.go_on.wait)
    assert any(b"word" in line for line in proxy.send("/messages", STREAM).getresponse())
    spent = proxy.spent_if_killed()
    assert spent == {"tokens": 100_007, "input": 7, "cached": 90_000, "output": 10_000, "estimated": 1}


def test_a_compressed_reply_is_withheld_and_not_free(proxy):
    proxy.script[CHAT] = lambda it: it.send(gzip.compress(b"{}"), **{"Content-Encoding": "gzip"})
    assert proxy.call(CHAT, LONG, Accept_Encoding="gzip")[0] == 502 and proxy.spent()["tokens"] > 10_000


@pytest.mark.parametrize("budgets", [(), ("requests=5",), ("tokens=1m",)])
@pytest.mark.parametrize(
    ("path", "body", "headers"),
    [
        ("/fine_tuning/jobs", {}, {}),
        ("/threads/t/%72uns/", {}, {}),
        ("/videos", {}, {}),
        ("/batches", {"input_file_id": "file-from-elsewhere"}, {}),
        ("/models/m:embedContent?fields=embedding", {}, {}),
        ("/models/m:generateContent?%24alt=proto", {}, {}),
        (CHAT, b"\x28\xb5\x2f\xfd", {"Content_Encoding": "zstd"}),
    ],
)
def test_what_cannot_be_metered_is_refused_only_under_a_budget_that_needs_it(
    proxy_with, budgets, path, body, headers
):
    proxy = proxy_with(*budgets)
    proxy.script[path.partition("?")[0]] = {}
    is_refused = budgets == ("tokens=1m",)
    assert proxy.call(path, body, **headers)[0] == (403 if is_refused else 200)
    assert (not proxy.seen, proxy.audited[-1][-1] == "budget") == (is_refused, is_refused)


def test_another_kind_of_service_keeps_its_paths_and_costs_no_dollars(proxy_with):
    proxy = proxy_with("usd=1", name="SHOP_KEY")
    proxy.script |= {"/sessions": {"id": "s"}, "/videos": {}, "/orders": {"content": "word " * 999}}
    assert proxy.call("/sessions", {"cart": 1})[0] == proxy.call("/orders", method="GET")[0] == 200
    assert proxy.spent()["tokens"] < 10 and "usd" not in proxy.spent()
    assert proxy.call("/videos", {"model": "sora-2"})[0] == 403


def test_the_proxy_fetches_a_background_response_that_the_agent_does_not(proxy):
    states = iter([RUNNING, USED | RUNNING | {"status": "completed"}])
    proxy.script |= {"/responses": RUNNING, "/responses/resp_1": lambda it: it.send(next(states))}
    proxy.call("/responses", BACKGROUND)
    assert proxy.settled() == EXACT and proxy.seen[-1][1]["Authorization"] == "Bearer dummy-real-value"


def test_a_background_response_that_is_deleted_unseen_costs_its_most(proxy):
    proxy.script |= {"/responses": RUNNING, "/responses/resp_1": status(404, {})}
    proxy.call("/responses", BACKGROUND)
    assert proxy.settled()["output"] == 90_000


def test_a_background_response_that_outlives_its_run_costs_its_most(proxy):
    proxy.script |= {"/responses": RUNNING, "/responses/resp_1": RUNNING}
    proxy.call("/responses", BACKGROUND)
    assert proxy.spent() == {} and proxy.spent_if_killed()["output"] == 90_000


def batch_of(count):
    return {"requests": [{"params": {"model": "m", "max_tokens": 10_000, "messages": HI}}] * count}


def test_a_batch_must_fit_in_what_is_left(proxy):
    proxy.script["/messages/batches"] = {"id": "b"}
    assert proxy.call("/messages/batches", batch_of(60))[0] == 200
    code, text = proxy.call("/messages/batches", batch_of(60))
    assert code == 403 and "this batch can cost up to 601" in text
    proxy.script["/messages/batches"] = status(400, {})
    assert proxy.call("/messages/batches", batch_of(30))[0] == 400 and proxy.spent()["output"] == 600_000


def test_only_a_batchs_own_whole_result_corrects_its_charge(proxy):
    forged = {"id": "b", "status": "completed", "usage": {"input_tokens": 1}}
    one = json.dumps({"result": {"message": {"usage": {"input_tokens": 1}}}}).encode()
    fetches = {
        "/files/b/content": forged,
        "/files/f/content;/b": forged,
        "/messages/batches/b/results": status(200, one),
    }
    proxy.script |= {"/messages/batches": {"id": "b"}} | fetches
    proxy.call("/messages/batches", batch_of(2))
    for path in fetches:
        assert proxy.call(path, method="GET")[0] == 200
    assert proxy.spent()["output"] == 20_000
    proxy.script["/messages/batches/b/results"] = status(200, one + b"\n" + one)
    proxy.call("/messages/batches/b/results", method="GET")
    assert proxy.spent() == {"tokens": 2, "input": 2}


@pytest.mark.parametrize(
    ("model", "prices", "usd", "estimated"),
    [
        ("gpt-4o-2024-08-06", [], 0.0075, 0),
        ("anthropic/claude-sonnet-4-5", [], 0.0105, 0),
        ("gpt-4o", [Price("gpt-*", 1, 2, 1, 1)], 0.002, 0),
        ("gpt-4o", [Price("other", 1, 2, 1, 1)], 0.0075, 0),
        ("home-made", [Price("a", 1, 8, 1, 1), Price("b", 3, 2, 1, 1)], 0.007, 0),
        ("claude-sonnet-99", [], 0.0105, 1),
    ],
)
def test_the_reply_names_the_model_whose_price_counts(proxy_with, model, prices, usd, estimated):
    proxy = proxy_with("usd=1", prices=prices)
    proxy.script[CHAT] = USED | {"model": model}
    proxy.call(CHAT, {"model": "gpt-4o-mini"})
    assert proxy.spent() == costs(usd, input=1000, output=500, estimated=estimated)
