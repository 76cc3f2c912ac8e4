import json

from hypothesis import given, settings
from hypothesis import strategies as st

from agent_run._policy.policy import Price
from agent_run._supervisor.proxy.metering import Meter, charge_for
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


def metered(data, size, **kind):
    meter = Meter(**{"is_event_stream": False} | kind)
    for start in range(0, len(data), size):
        meter.feed(data[start : start + size])
    return meter


@seeded
@given(noise, st.integers(1, 40), st.sampled_from([None, 2]))
def test_usage_is_found_however_it_is_cut_and_whatever_the_model_says(said, size, indent):
    usage = {
        "prompt_tokens": 30,
        "note": 'a"\\}',
        "completion_tokens": 12,
        "prompt_tokens_details": {"cached_tokens": 20},
    }
    reply = {"before": [said], "model": "m", "usage": usage, "after": {"x": said}}
    meter = metered(json.dumps(reply, indent=indent).encode(), size)
    assert (meter.model, meter.is_final) == ("m", True)
    assert meter.counts == {"input": 10, "output": 12, "cache_read": 20, "cache_write": 0}


@seeded
@given(noise, st.integers(1, 40))
def test_an_echo_of_the_request_cannot_pass_for_usage(said, size):
    event = {
        "type": "response.created",
        "response": {"metadata": {"x": said}, "tools": [said], "usage": None},
    }
    meter = metered(f': a "comment\ndata: {json.dumps(event)}\n\n'.encode(), size, is_event_stream=True)
    assert charge_for(meter, 300, 30, ()) == {"estimated": 1, "tokens": 110}


def test_a_stream_that_was_cut_after_its_start_pays_for_its_input_and_what_came():
    start = {
        "message": {
            "model": "m",
            "usage": {"input_tokens": 5, "cache_read_input_tokens": 1000, "output_tokens": 1},
        }
    }
    meter = metered(f"data: {json.dumps(start)}\n\n".encode(), 99, is_event_stream=True)
    assert charge_for(meter, 9, 300, [Price("m", 1e6, 2e6, 0, 0)]) == {
        "estimated": 1,
        "tokens": 1105,
        "usd": 205,
    }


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
@given(noise, st.integers(1, 400), st.sampled_from(["whole", "list", "events"]))
def test_geminis_usage_is_found_in_each_form_of_reply(said, size, form):
    pieces = [gemini_piece(said, promptTokenCount=100), gemini_piece(GEMINI_FORGED, "STOP", **GEMINI_END)]
    text = {
        "whole": json.dumps(pieces[-1], indent=2),
        "list": json.dumps(pieces, indent=2),
        "events": "".join(f"data: {json.dumps(piece)}\r\n\r\n" for piece in pieces),
    }[form]
    meter = metered(text.encode(), size, is_event_stream=form == "events")
    assert (meter.model, meter.is_final) == ("m", True)
    assert meter.counts == {"input": 47, "output": 25, "cache_read": 60, "cache_write": 0}


def test_a_gemini_stream_that_was_cut_pays_for_what_came():
    piece = gemini_piece(GEMINI_FORGED, promptTokenCount=100, totalTokenCount=100)
    meter = metered(f"data: {json.dumps(piece)}\n\n".encode(), 50, is_event_stream=True)
    assert charge_for(meter, 9, 300, ()) == {"estimated": 1, "tokens": 200}


def test_openrouters_stream_is_counted_past_its_comments():
    usage = {"prompt_tokens": 30, "completion_tokens": 12, "cost": 0.001, "cost_details": {"a": None}}
    last = json.dumps({"provider": "P", "model": "maker/m", "choices": [], "usage": usage})
    text = f": OPENROUTER PROCESSING\n\ndata: {last}\n\ndata: [DONE]\n\n"
    meter = metered(text.encode(), 7, is_event_stream=True)
    assert charge_for(meter, 9, 300, [Price("maker/*", 1e6, 2e6, 0, 0)]) == {"tokens": 42, "usd": 54}
