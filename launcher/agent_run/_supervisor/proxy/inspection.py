"""Looking at a request before it is sent: what it may cost, and whether that can be known."""

import contextlib
import threading
from dataclasses import dataclass, field

import h11
import msgspec
from msgspec.structs import replace

from agent_run._policy.metering import endpoints, requests
from agent_run._policy.metering.endpoints import Endpoint
from agent_run._policy.metering.requests import Asked, Batch, Fields
from agent_run._supervisor.proxy import jobs
from agent_run._supervisor.proxy.body import MAX_HELD_BYTES, Body
from agent_run._supervisor.proxy.credentials import Outgoing
from agent_run._supervisor.proxy.http import header

_ESTIMATED_FROM_THE_BODY = ("chat", "image", "speech", "transcription")
_TEXT_TYPES = (b"text/", b"application/json", b"application/x-www-form")
_ALWAYS_REPORT_USAGE = ("openrouter.ai",)
_LARGE_BYTES = 1 << 20
_one_at_a_time = threading.Lock()  # inflating and parsing take many times a body's size


class Unmeterable(Exception):
    """Under a budget in tokens or dollars, this request cannot be allowed. It says why, and what to do."""


@dataclass
class Inspection:
    endpoint: Endpoint
    asked: Asked = field(default_factory=Asked)
    is_text_of_unknown_size: bool = False
    batch: Batch | None = None  # what it starts, or for an upload, could start
    body: bytes | None = None  # to be sent in the place of the agent's
    body_asking_usage: bytes | None = None


def _is_at_provider(outgoing: Outgoing) -> bool:
    return endpoints.is_provider(outgoing.name, outgoing.upstream.host)


def _endpoint_for(request: h11.Request, outgoing: Outgoing) -> Endpoint:
    names = frozenset([name.lower() for name, _ in outgoing.headers])
    at_provider = _is_at_provider(outgoing)
    return endpoints.endpoint_of(
        request.method.decode().upper(), outgoing.target, names, at_provider=at_provider
    )


def inspect(request: h11.Request, outgoing: Outgoing, body: Body, *, is_limited: bool) -> Inspection:
    """Raises Unmeterable only if `is_limited`."""
    endpoint = _endpoint_for(request, outgoing)
    found, content_type = Inspection(endpoint), header(request, b"content-type")
    size = int(header(request, b"content-length") or 0)
    if (
        endpoint.kind == "upload"
        and size <= MAX_HELD_BYTES
        and not header(request, b"content-encoding")
        and content_type.lower().startswith(b"multipart/")
    ):
        upload = body.whole() or b""
        with _turn_for(upload, b""):
            found.batch = _batch_in_upload(upload, content_type)
    if endpoint.is_free:
        return found
    encoding = header(request, b"content-encoding").lower()
    is_worth_holding = endpoint.kind != "unknown" or encoding or body.start(64).lstrip()[:1] in (b"{", b"")
    held = body.whole() if is_worth_holding else None
    with _turn_for(held or b"", encoding):
        is_understood = _read_body(found, request, outgoing, held, is_limited)
        # Within its turn, or hundreds of inflated bodies could wait for room at once.
        body.make_room(len(found.body or b"") + len(found.body_asking_usage or b""))
    if is_limited:
        is_for_model = _is_at_provider(outgoing) or bool(found.asked.model)
        # Other services have paths such as /completions too, and no model can be asked without JSON.
        has_no_json = held is not None and not encoding and b"{" not in held
        is_harmless = held == b"" or (endpoint.kind == "chat" and has_no_json and not is_for_model)
        _refuse_if_unmeterable(found, is_understood=is_understood or is_harmless, is_for_model=is_for_model)
    return found


def _turn_for(held: bytes, encoding: bytes) -> contextlib.AbstractContextManager[object]:
    is_large = len(held) > _LARGE_BYTES or (
        encoding and requests.inflated(held, encoding, _LARGE_BYTES) is None
    )
    return _one_at_a_time if is_large else contextlib.nullcontext()


def _batch_in_upload(upload: bytes, content_type: bytes) -> Batch | None:
    form = requests.form_of(upload, content_type) or {}
    return (
        requests.batch_in_file(form.get("file", b"")) if form.get("purpose", b"batch") == b"batch" else None
    )


def _read_body(
    found: Inspection, request: h11.Request, outgoing: Outgoing, held: bytes | None, is_limited: bool
) -> bool:
    """Returns whether it was understood."""
    endpoint, content_type = found.endpoint, header(request, b"content-type")
    size, encoding = (
        int(header(request, b"content-length") or 0),
        header(request, b"content-encoding").lower(),
    )
    data = None if held is None else requests.inflated(held, encoding, MAX_HELD_BYTES)
    is_understood = True
    if data is not None and (fields := requests.fields_of(data)) is not None:
        try:
            _read_json(found, outgoing, data, fields, is_limited)
        except RecursionError:  # what was barely shallow enough to be read cannot be written again
            found.asked = Asked(endpoint.model, {"input_tokens": requests.tokens_in(len(data))})
            is_understood = False
    elif (
        data
        and endpoint.kind in ("image", "transcription")
        and (parts := requests.form_of(data, content_type))
    ):
        found.asked = requests.asked_in_form(endpoint, parts, len(data))
    else:
        is_understood = False
        is_text = (
            endpoint.kind != "unknown" or not content_type or content_type.lower().startswith(_TEXT_TYPES)
        )
        size = max(size, len(data or held or b"")) if is_text else 0
        found.asked = Asked(endpoint.model, {"input_tokens": requests.tokens_in(size)})
        found.is_text_of_unknown_size = is_text and held is None
    return is_understood


def _read_json(found: Inspection, outgoing: Outgoing, data: bytes, fields: Fields, is_limited: bool) -> None:
    endpoint = found.endpoint
    if endpoint.kind == "unknown" and not fields.keys().isdisjoint(("model", "input_file_id")):
        found.endpoint = endpoint = replace(endpoint, kind=endpoint.kind_with_model)
    found.asked = requests.asked_in_json(endpoint, data, fields)
    if endpoint.kind == "batch":
        found.batch = _batch_started_by(endpoint, outgoing, fields)
    if (
        is_limited
        and endpoint.kind != "unknown"
        and (plain := requests.without_repeats(data, fields)) is not data
    ):
        found.body = plain
    may_ask = endpoint.kind == "chat" and outgoing.upstream.host not in _ALWAYS_REPORT_USAGE
    if may_ask and (asking := requests.with_usage_asked(fields)):
        found.body_asking_usage = msgspec.json.encode(asking)


def _batch_started_by(endpoint: Endpoint, outgoing: Outgoing, fields: Fields) -> Batch | None:
    """None if its requests are in two places, as the provider may run the larger lot."""
    places = [name for name in ("input_file_id", "requests", "batch") if name in fields]
    if places == ["input_file_id"]:
        return jobs.uploaded(outgoing.upstream, str(requests.value_of(fields, "input_file_id")))
    return requests.inline_batch(endpoint, fields) if len(places) == 1 else None


def _refuse_if_unmeterable(found: Inspection, *, is_understood: bool, is_for_model: bool) -> None:
    kind = found.endpoint.kind
    if kind == "unmeterable":
        raise Unmeterable(
            "the provider does not report what this call costs, so a budget in tokens or usd cannot "
            "cover it. Make it from a run whose budget is in requests"
        )
    if found.endpoint.hides_usage and is_for_model:
        raise Unmeterable(
            "a budget needs the whole reply, as JSON. Leave out any field mask, alt, callback or $httpHeaders"
        )
    if kind == "batch" and found.batch is None:
        raise Unmeterable(
            "a budget must cover the most that a batch can cost, and its requests could not be read. "
            "Put them in the call, or upload their file from this run"
        )
    if kind in _ESTIMATED_FROM_THE_BODY and not is_understood:
        raise Unmeterable(
            f"a budget needs to read this request. Send valid JSON or a form, "
            f"of at most {MAX_HELD_BYTES >> 20} MiB, plain or with gzip"
        )
