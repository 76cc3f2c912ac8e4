"""Each provider's own client, through the proxy. The dollars are worked out from the listed prices."""

import json

import pytest

from support.providers import HI, KEY, chat_stream, chunk, costs, events, proxy_fixture, status  # noqa: F401

pytestmark = pytest.mark.xdist_group("clients")  # they are slow to import
SONNET, FLASH = "claude-sonnet-4-5", "gemini-2.0-flash"


@pytest.fixture
def proxy(proxy_with):
    return proxy_with("usd=100")


@pytest.fixture
def gpt(proxy):
    import openai

    with openai.OpenAI(base_url=proxy.url, api_key=KEY, max_retries=0) as client:
        yield client


@pytest.fixture
def claude(proxy):
    import anthropic

    with anthropic.Anthropic(base_url=proxy.url, api_key=KEY, max_retries=0) as client:
        yield client


@pytest.fixture
def gemini(proxy):
    from google import genai

    with genai.Client(api_key=KEY, http_options={"base_url": proxy.url, "api_version": "v1"}) as client:
        yield client


def response(status="completed", **more):
    return {"id": "resp_1", "object": "response", "model": "gpt-4o", "status": status, "output": []} | more


RESPONSE_USAGE = {"input_tokens": 1000, "input_tokens_details": {"cached_tokens": 400}, "output_tokens": 100}
RESPONSE_COST = {"usd": (600 * 2.5 + 400 * 1.25 + 100 * 10) / 1e6, "input": 600, "cached": 400, "output": 100}


@pytest.mark.parametrize("asks", [False, True])
def test_openai_chat_stream_is_exact_and_shows_usage_only_if_the_client_asked(proxy, gpt, asks):
    proxy.script["/chat/completions"] = chat_stream()
    options = {"stream_options": {"include_usage": True}} if asks else {}
    chunks = list(gpt.chat.completions.create(model="gpt-4o", messages=HI, stream=True, **options))
    assert len(chunks) == 2 + asks
    assert asks or [one.to_dict() for one in chunks] == [chunk("one"), chunk("two")]
    assert proxy.spent() == costs(0.0075, input=1000, output=500)


def test_openai_response_is_charged_once_however_often_it_is_fetched(proxy, gpt):
    done = response(usage=RESPONSE_USAGE)
    proxy.script["/responses/resp_1"] = done
    proxy.script["/responses/input_tokens"] = {"object": "response.input_tokens", "input_tokens": 1000}
    proxy.script["/responses"] = events(
        {"type": "response.created", "response": response("in_progress", usage=None)},
        {"type": "response.completed", "response": done},
    )
    assert len(list(gpt.responses.create(model="gpt-4o", input="hi", stream=True))) == 2
    gpt.responses.retrieve("resp_1")
    gpt.responses.input_tokens.count(model="gpt-4o", input="hi")
    assert proxy.spent() == costs(**RESPONSE_COST)


def test_openai_service_tier_and_hosted_tools_are_priced(proxy, gpt):
    tools = {"web_search": {"num_requests": 2}, "image_gen": {"input_tokens": 10, "output_tokens": 1000}}
    usage = {"input_tokens": 1000, "output_tokens": 100}
    proxy.script["/responses"] = response(
        model="gpt-5", service_tier="priority", usage=usage, tool_usage=tools
    )
    gpt.responses.create(model="gpt-5", input="hi")
    assert proxy.spent() == costs(0.0025 + 0.002 + 0.02 + 0.00005 + 0.04, input=1010, output=1100)


def test_openai_background_response_is_exact_once_the_agent_has_it(proxy, gpt):
    proxy.script["/responses"] = response("queued", background=True)
    proxy.script["/responses/resp_1"] = response(usage=RESPONSE_USAGE)
    started = gpt.responses.create(model="gpt-4o", input="hi", background=True)
    gpt.responses.retrieve(started.id)
    gpt.responses.retrieve(started.id)
    assert proxy.settled() == costs(**RESPONSE_COST)


def test_openai_embeddings(proxy, gpt):
    usage = {"prompt_tokens": 50_000, "total_tokens": 50_000}
    data = [{"index": 0, "embedding": [0.123456789] * 1536}] * 100  # more than is read in one piece
    proxy.script["/embeddings"] = {"data": data, "model": "text-embedding-3-small", "usage": usage}
    gpt.embeddings.create(model="text-embedding-3-small", input=["hi"] * 100)
    assert proxy.spent() == costs(0.001, input=50_000)


@pytest.mark.parametrize("way", ["generate", "edit", "stream"])
def test_openai_images(proxy, gpt, way):
    usage = {"input_tokens": 300, "input_tokens_details": {"image_tokens": 200}, "output_tokens": 4000}
    picture = "A" * 3_000_000
    whole = {"created": 1, "data": [{"b64_json": picture}], "usage": usage}
    streamed = events({"type": "image_generation.completed", "b64_json": picture, "usage": usage})
    proxy.script |= {"/images/edits": whole, "/images/generations": streamed if way == "stream" else whole}
    if way == "edit":
        gpt.images.edit(model="gpt-image-1", prompt="a cat", image=("cat.png", bytes(2_000_000)))
    else:
        list(gpt.images.generate(model="gpt-image-1", prompt="a cat", stream=way == "stream"))
    assert proxy.spent() == costs((100 * 5 + 200 * 10 + 4000 * 40) / 1e6, input=300, output=4000)


def test_openai_transcription_is_priced_by_the_second(proxy, gpt):
    proxy.script["/audio/transcriptions"] = {"text": "hi", "usage": {"type": "duration", "seconds": 600}}
    gpt.audio.transcriptions.create(model="whisper-1", file=("talk.mp3", bytes(100_000)))
    assert proxy.spent() == costs(0.06)


def test_openai_transcription_as_plain_text_is_estimated_from_the_recording(proxy, gpt):
    proxy.script["/audio/transcriptions"] = lambda it: it.send(b"hi", **{"Content-Type": "text/plain"})
    gpt.audio.transcriptions.create(
        model="whisper-1", file=("a.mp3", bytes(2_400_000)), response_format="text"
    )
    assert (proxy.spent()["usd"], proxy.spent()["estimated"]) == (pytest.approx(0.06, rel=0.01), 1)


def test_openai_speech_is_priced_by_its_text_and_not_its_sound(proxy, gpt):
    proxy.script["/audio/speech"] = lambda it: it.send(bytes(2_000_000), **{"Content-Type": "audio/mpeg"})
    assert len(gpt.audio.speech.create(model="tts-1", voice="ash", input="word " * 200).content) == 2_000_000
    assert proxy.spent()["usd"] == pytest.approx(0.015) and proxy.spent()["tokens"] < 2000


def test_openai_batch_is_charged_its_most_and_then_what_it_used(proxy, gpt):
    body = {"model": "gpt-4o", "messages": HI, "max_tokens": 1000}
    line = json.dumps({"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": body})
    batch = {"id": "batch_1", "object": "batch", "status": "validating"}
    proxy.script |= {"/files": {"id": "file-1"}, "/batches": batch, "/batches/batch_1": batch}
    file = gpt.files.create(file=("in.jsonl", f"{line}\n".encode() * 10), purpose="batch")
    assert proxy.spent() == {}
    gpt.batches.create(input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h")
    gpt.batches.retrieve("batch_1")
    assert (proxy.spent()["output"], proxy.spent()["estimated"]) == (10_000, 1)
    batch |= {"status": "completed", "usage": {"input_tokens": 100, "output_tokens": 2000}}
    gpt.batches.retrieve("batch_1")
    gpt.batches.retrieve("batch_1")
    assert proxy.spent() == costs((100 * 1.25 + 2000 * 5) / 1e6, input=100, output=2000)


def test_openai_websockets_get_426_and_realtime_has_no_other_way(proxy, gpt):
    import openai

    for api, options in ((gpt.realtime, {"model": "gpt-realtime"}), (gpt.responses, {})):
        with pytest.raises(Exception, match="426"), api.connect(**options):
            pass
    with pytest.raises(openai.PermissionDeniedError, match="does not report what this call costs"):
        gpt.realtime.client_secrets.create()
    assert proxy.seen == []


def message(usage, **more):
    return {
        "id": "m",
        "type": "message",
        "role": "assistant",
        "model": SONNET,
        "content": [],
        "usage": usage,
    } | more


def test_anthropic_stream_with_caches_and_searches(proxy, claude):
    opening = {"input_tokens": 10, "output_tokens": 1, "cache_read_input_tokens": 5000}
    opening |= {"cache_creation_input_tokens": 300, "cache_creation": {"ephemeral_1h_input_tokens": 100}}
    closing = {"input_tokens": 900, "output_tokens": 200, "server_tool_use": {"web_search_requests": 3}}
    proxy.script["/v1/messages/count_tokens"] = {"input_tokens": 5000}
    proxy.script["/v1/messages"] = events(
        {"type": "message_start", "message": message(opening)},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": closing},
        {"type": "message_stop"},
    )
    claude.messages.count_tokens(model=SONNET, messages=HI)
    with claude.messages.stream(model=SONNET, max_tokens=500, messages=HI) as stream:
        stream.until_done()
    usd = (900 * 3 + 5000 * 0.3 + 200 * 3.75 + 100 * 6 + 200 * 15) / 1e6 + 0.03
    assert proxy.spent() == costs(usd, input=1200, cached=5000, output=200)


def test_anthropic_compactions_and_advisors_are_charged_at_their_own_prices(proxy, claude):
    own = {"input_tokens": 1000, "output_tokens": 100}
    advice = {
        "type": "advisor_message",
        "model": "claude-opus-4-5",
        "input_tokens": 2000,
        "output_tokens": 40,
    }
    steps = [
        {"type": "compaction", "input_tokens": 150_000, "output_tokens": 3000},
        advice,
        own | {"type": "message"},
    ]
    proxy.script["/v1/messages"] = message(own | {"iterations": steps})
    claude.beta.messages.create(model=SONNET, max_tokens=500, messages=HI)
    usd = (151_000 * 3 + 3100 * 15 + 2000 * 5 + 40 * 25) / 1e6
    assert proxy.spent() == costs(usd, input=153_000, output=3140)


def test_anthropic_batch_is_corrected_by_its_results(proxy, claude):
    path = "/v1/messages/batches"
    batch = {
        "id": "msgbatch_1",
        "processing_status": "ended",
        "results_url": f"{proxy.url}{path}/msgbatch_1/results",
    }
    good = {"type": "succeeded", "message": message({"input_tokens": 10, "output_tokens": 100})}
    lines = "\n".join(
        json.dumps({"custom_id": "a", "result": result}) for result in (good, {"type": "errored"})
    )
    proxy.script |= {
        path: batch,
        f"{path}/msgbatch_1": batch,
        f"{path}/msgbatch_1/results": status(200, lines.encode()),
    }
    request = {"custom_id": "a", "params": {"model": SONNET, "max_tokens": 2000, "messages": HI}}
    claude.messages.batches.create(requests=[request] * 2)
    assert proxy.spent()["output"] == 4000
    assert len(list(claude.messages.batches.results("msgbatch_1"))) == 2
    assert proxy.spent() == costs((10 * 1.5 + 100 * 7.5) / 1e6, input=10, output=100)


def generated(finish=None, **usage):
    candidate = {"content": {"role": "model", "parts": [{"text": "hi"}]}} | (
        {"finishReason": finish} if finish else {}
    )
    return {"candidates": [candidate], "usageMetadata": usage, "modelVersion": FLASH}


@pytest.mark.parametrize("streams", [False, True])
def test_gemini_thoughts_and_audio(proxy, gemini, streams):
    heard = [{"modality": "AUDIO", "tokenCount": 400}, {"modality": "TEXT", "tokenCount": 600}]
    last = generated(
        "STOP",
        promptTokenCount=1000,
        promptTokensDetails=heard,
        candidatesTokenCount=5,
        thoughtsTokenCount=195,
    )
    path = f"/v1/models/{FLASH}"
    proxy.script[f"{path}:streamGenerateContent"] = events(generated(promptTokenCount=1000), last)
    proxy.script |= {f"{path}:generateContent": last, f"{path}:countTokens": {"totalTokens": 1000}}
    gemini.models.count_tokens(model=FLASH, contents="hi")
    generate = gemini.models.generate_content_stream if streams else gemini.models.generate_content
    list(generate(model=FLASH, contents="hi"))
    assert proxy.spent() == costs((600 * 0.1 + 400 * 0.7 + 200 * 0.4) / 1e6, input=1000, output=200)


def test_gemini_cache_is_charged_when_it_is_made(proxy, gemini):
    cache = {
        "name": "cachedContents/c1",
        "model": f"models/{FLASH}",
        "usageMetadata": {"totalTokenCount": 10_000},
    }
    proxy.script |= {"/v1/cachedContents": cache, "/v1/cachedContents/c1": cache}
    gemini.caches.get(name=gemini.caches.create(model=FLASH, config={"contents": ["hi"]}).name)
    assert proxy.spent() == costs(0.001, input=10_000)


def test_gemini_embeddings_without_usage_are_estimated_from_their_text(proxy, gemini):
    vectors = {"embeddings": [{"values": [0.123456789] * 3072}]}
    proxy.script["/v1/models/gemini-embedding-001:batchEmbedContents"] = vectors
    gemini.models.embed_content(model="gemini-embedding-001", contents="word " * 600)
    spent = proxy.spent()
    assert 1000 <= spent["tokens"] == spent["input"] < 1100 and spent["estimated"] == 1
    assert spent["usd"] == pytest.approx(spent["tokens"] * 0.15 / 1e6)


def test_gemini_interactions(proxy, gemini):
    usage = {
        "total_input_tokens": 1000,
        "total_output_tokens": 10,
        "total_thought_tokens": 90,
        "total_tokens": 1100,
    }
    proxy.script["/v1/interactions"] = {"id": "i1", "model": FLASH, "status": "completed", "usage": usage}
    gemini.interactions.create(model=FLASH, input="hi")
    assert proxy.spent() == costs((1000 * 0.1 + 100 * 0.4) / 1e6, input=1000, output=100)


def test_gemini_batch(proxy, gemini):
    answers = {
        "inlinedResponses": [{"response": generated("STOP", promptTokenCount=100, candidatesTokenCount=20)}]
    }
    proxy.script[f"/v1/models/{FLASH}:batchGenerateContent"] = {"name": "batches/b1"}
    proxy.script["/v1/batches/b1"] = {
        "name": "batches/b1",
        "done": True,
        "response": {"inlinedResponses": answers},
    }
    gemini.batches.create(model=FLASH, src=[{"contents": "hi", "config": {"max_output_tokens": 700}}])
    assert proxy.spent()["output"] == 700
    gemini.batches.get(name="batches/b1")
    assert proxy.spent() == costs((100 * 0.1 + 20 * 0.4) / 1e6, input=100, output=20)


@pytest.mark.parametrize(("is_byok", "usd"), [(False, 0.25), (True, 1.25)])
def test_openrouter_says_what_a_call_cost(proxy, is_byok, usd):
    from openrouter import OpenRouter

    details = dict.fromkeys((f"upstream_inference_{part}cost" for part in ("", "prompt_", "completions_")), 1)
    usage = {"prompt_tokens": 30, "completion_tokens": 12, "total_tokens": 42}
    usage |= {"cost": 0.25, "is_byok": is_byok, "cost_details": details}
    proxy.script["/chat/completions"] = events(chunk("one"), chunk("", usage=usage), "[DONE]")
    with OpenRouter(api_key=KEY, server_url=proxy.url) as client:
        chunks = list(client.chat.send(model="openrouter/auto", messages=HI, stream=True))
    assert chunks[-1].usage.cost == 0.25 and proxy.spent() == costs(usd, input=30, output=12)
