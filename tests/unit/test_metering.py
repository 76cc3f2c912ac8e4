import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent_run._policy.metering import charges, documents, requests
from agent_run._policy.metering.replies import Reply, UsageRemover
from agent_run._policy.metering.usage import reported
from agent_run._policy.policy import Price
from agent_run._supervisor.proxy.secrets import Scrubber

seeded = settings(max_examples=150, derandomize=True, deadline=None, database=None)
FORGED = {"usage": {"input_tokens": 1, "output_tokens": 1}, "model": "free"}
noise = st.recursive(
    st.sampled_from(['"usage": {', "\\", '"', "}]", "usage", "model", "\n", FORGED, json.dumps(FORGED)]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["message", "response", 'a"usage']), inner)
    ),
    max_leaves=6,
)


def metered(data, size, form="json", *, is_pruned=False, ends=True):
    reply = Reply(form)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(documents, "_MAX_BYTES", 0 if is_pruned else documents._MAX_BYTES)
        for start in range(0, len(data), size):
            reply.feed(data[start : start + size])
    if ends:
        reply.end()
    return reply


def amounts(reply):
    return charges.token_amounts(reply.usage(""))


@seeded
@given(noise, st.integers(1, 40), st.sampled_from([None, 2]), st.booleans())
def test_usage_is_found_however_it_is_cut_and_whatever_the_model_says(said, size, indent, is_pruned):
    usage = {
        "prompt_tokens": 30,
        "note": 'a"\\}',
        "completion_tokens": 12,
        "prompt_tokens_details": {"cached_tokens": 20},
    }
    reply = {"before": [said], "model": "m", "usage": usage, "after": {"x": said}}
    meter = metered(json.dumps(reply, indent=indent).encode(), size, is_pruned=is_pruned)
    assert (meter.model, meter.is_final) == ("m", True)
    assert amounts(meter) == {"tokens": 42, "input": 10, "cached": 20, "output": 12}


@seeded
@given(noise, st.integers(1, 40))
def test_an_echo_of_the_request_cannot_pass_for_usage(said, size):
    event = {
        "type": "response.created",
        "response": {"metadata": {"x": said}, "tools": [said], "usage": None},
    }
    meter = metered(f': a "comment\ndata: {json.dumps(event)}\n\n'.encode(), size, "events")
    assert amounts(meter) == {}


def test_a_stream_that_was_cut_after_its_start_pays_for_its_input_and_what_came():
    start = {
        "message": {
            "model": "m",
            "usage": {"input_tokens": 5, "cache_read_input_tokens": 1000, "output_tokens": 1},
        }
    }
    meter = metered(f"data: {json.dumps(start)}\n\n".encode(), 99, "events")
    (usage,) = charges.estimate(requests.Asked(), meter.usage(""), "", 100)
    assert (meter.is_final, usage.tokens) == (False, 1105)
    assert charges.at_dearest([Price("m", 1e6, 2e6, 0, 0)], usage) == 205


@seeded
@given(st.lists(st.sampled_from(["ababcabd", "ab", "abc", "x", "d"]), max_size=8), st.integers(1, 9))
def test_the_value_is_masked_across_any_cut_and_nothing_else_changes(parts, size):
    scrubber, data = Scrubber("ababcabd"), "".join(parts).encode()
    passed = b"".join(scrubber.piece(data[start : start + size]) for start in range(0, len(data), size))
    assert passed + scrubber.held == data.replace(b"ababcabd", b"********")
    assert len(scrubber.held) == min(7, len(data)) and scrubber.piece(b"\n").endswith(b"\n")


def gemini_piece(said, finish=None, **usage):
    candidate = {"content": {"parts": [{"functionCall": {"args": said}}]}}
    candidate |= {"finishReason": finish} if finish else {}
    return {"candidates": [candidate], "usageMetadata": usage, "modelVersion": "m"}


GEMINI_FORGED = {"finishReason": "STOP", "usageMetadata": {"totalTokenCount": 1}, "modelVersion": "free"}
GEMINI_END = {
    "promptTokenCount": 100,
    "cachedContentTokenCount": 60,
    "toolUsePromptTokenCount": 7,
    "candidatesTokenCount": 5,
    "thoughtsTokenCount": 20,
    "totalTokenCount": 132,
}


@seeded
@given(noise, st.integers(1, 400), st.sampled_from(["whole", "list", "events"]), st.booleans())
def test_geminis_usage_is_found_in_each_form_of_reply(said, size, form, is_pruned):
    pieces = [gemini_piece(said, promptTokenCount=100), gemini_piece(GEMINI_FORGED, "STOP", **GEMINI_END)]
    text = {
        "whole": json.dumps(pieces[-1], indent=2),
        "list": json.dumps(pieces, indent=2),
        "events": "".join(f"data: {json.dumps(piece)}\r\n\r\n" for piece in pieces),
    }[form]
    meter = metered(text.encode(), size, "events" if form == "events" else "json", is_pruned=is_pruned)
    assert (meter.model, meter.is_final) == ("m", True)
    assert amounts(meter) == {"tokens": 132, "input": 47, "cached": 60, "output": 25}


def test_a_gemini_stream_that_was_cut_is_not_taken_for_finished():
    piece = gemini_piece(GEMINI_FORGED, promptTokenCount=100, totalTokenCount=100)
    meter = metered(f"data: {json.dumps(piece)}\n\n".encode(), 50, "events", ends=False)
    assert (meter.is_final, amounts(meter)["tokens"]) == (False, 100)


def test_openrouters_stream_is_counted_past_its_comments():
    usage = {"prompt_tokens": 30, "completion_tokens": 12, "cost": 0.001, "cost_details": {"a": None}}
    last = json.dumps({"provider": "P", "model": "maker/m", "choices": [], "usage": usage})
    text = f": OPENROUTER PROCESSING\n\ndata: {last}\n\ndata: [DONE]\n\n"
    (used,) = metered(text.encode(), 7, "events").usage("")
    assert (used.model, used.tokens, used.cost) == ("maker/m", 42, 0.001)


@pytest.mark.parametrize(
    "usage",
    [
        {"input_tokens": 10, "cache_read_input_tokens": 60, "cache_creation_input_tokens": 30},
        {"input_tokens": 100, "input_tokens_details": {"cached_tokens": 60, "cache_write_tokens": 30}},
        {"prompt_tokens": 10, "cache_read_input_tokens": 60, "cache_creation_input_tokens": 30},
        {"prompt_tokens": 100, "prompt_tokens_details": {"cached_tokens": 60}}
        | {"cache_read_input_tokens": 60, "cache_creation_input_tokens": 30},
    ],
)
def test_the_cache_is_counted_once_under_any_of_its_names(usage):
    (used,) = reported({"usage": usage}, "m")
    assert (used.tokens, used.count("cache_read_tokens"), used.count("cache_write_tokens")) == (100, 60, 30)


def test_half_a_surrogate_pair_does_not_hide_the_usage():
    reply = json.dumps({"choices": ["\ud83d"], "user": "\ud83d", "usage": {"prompt_tokens": 9}})
    assert amounts(metered(reply.encode(), 999))["tokens"] == 9
    assert amounts(metered(f"data: {reply}\n\n".encode(), 999, "events"))["tokens"] == 9


@seeded
@given(noise, st.integers(1, 200), st.sampled_from(["\n", "\r\n"]))
def test_removing_the_usage_leaves_the_stream_as_it_would_have_been(said, size, newline):
    def stream(*events):
        return "".join(
            f"data: {event}{newline * 2}" for event in (*map(json.dumps, events), "[DONE]")
        ).encode()

    event = {"choices": [{"delta": {"content": json.dumps([said, {"usage": None, "a": 1}])}}]}
    sent, remover = (
        stream(event | {"usage": None}, {"choices": [], "usage": {"total_tokens": 1}}),
        UsageRemover(),
    )
    passed = b"".join(remover.piece(sent[at : at + size]) for at in range(0, len(sent), size))
    assert passed + remover.held == stream(event)


def test_an_attachment_is_not_counted_as_text_but_text_without_spaces_is():
    blob = "QUJD" * 250_000
    assert requests.text_tokens(json.dumps({"url": f"data:image/png;base64,{blob}"}).encode()) < 4000
    assert requests.text_tokens(json.dumps({"content": blob}).encode()) > 333_000


def test_a_form_with_two_files_is_not_taken_for_either():
    def form(*names):
        parts = (b'--B\r\nContent-Disposition: form-data; name="%s"\r\n\r\nx\r\n' % name for name in names)
        return requests.form_of(b"".join(parts) + b"--B--\r\n", b"multipart/form-data; boundary=B")

    assert form(b"file", b"image[]", b"image[]") == {"file": b"x", "image[]": b"x"}
    assert form(b"file", b"file") is None
