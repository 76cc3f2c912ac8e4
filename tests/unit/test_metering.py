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
