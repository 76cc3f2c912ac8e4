"""What a request's body says about its cost, for as long as the provider has not said."""

import contextlib
import json
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

import msgspec
from msgspec import Raw, Struct

from agent_run._policy.metering.documents import decoded
from agent_run._policy.metering.endpoints import Endpoint
from agent_run._policy.metering.usage import MAX_MODEL_NAME, Usage, items, number, table
from agent_run._text import storable

Fields = dict[str, Raw]

BYTES_PER_TOKEN = 3
MAX_OUTPUT_TOKENS = 128_000  # taken for the limit of a request that sets none
BATCH_TERMS = {"processing": "batch"}
_IMAGE_TOKENS = 4160  # of a square one of high quality
_SPEECH_TOKENS_PER_CHARACTER = 1.5
_AUDIO_BYTES_PER_SECOND, _AUDIO_TOKENS_PER_SECOND = 4000, 17
_MIN_ATTACHMENT_TOKENS, _ATTACHMENT_BYTES_PER_TOKEN = 1000, 300
_ATTACHMENT = re.compile(rb'"(?:data|file_data|url|image_url|b64_json)": ?$')
_CHAT_LIMITS, _TABLE_LIMITS = (
    ("max_tokens", "max_completion_tokens"),
    ("maxOutputTokens", "max_output_tokens"),
)
_COPIES = ("n", "best_of", "candidateCount", "candidate_count", "sampleCount")
_FORM_TYPE = re.compile(
    rb'(?i)multipart/form-data(?:; ?charset=[\w-]+)?; ?boundary=("?)([^";,\\]+)\1(?:; ?charset=[\w-]+)?'
)
_DISPOSITION = re.compile(
    rb'(?i)content-disposition: ?form-data; ?name=("?)([\w.\[\]-]+)\1'
    rb'(?:; ?filename\*?=(?:"(?:[^"\\\r\n]|\\[^"\r\n])*"|[^";\\\r\n]*))*'
)
_HARMLESS_HEADER = re.compile(
    rb"(?i)content-(?:type|length):[^\r\n]*|content-transfer-encoding: ?(?:binary|[78]bit)"
)
_MAX_PARTS, _MAX_PART_HEAD_BYTES = 1000, 4096
_fields = msgspec.json.Decoder(Fields)


class Asked(Struct, frozen=True):
    model: str = ""
    counts: Mapping[str, float] = {}  # all that can be estimated before there is a reply
    max_output: float = MAX_OUTPUT_TOKENS
    is_background: bool = False


class Batch(Struct, frozen=True):
    most: list[Usage]  # if every request runs to its limit
    requests: int


def tokens_in(size: int) -> int:
    return -(-size // BYTES_PER_TOKEN)


def inflated(body: bytes, encoding: bytes, limit: int) -> bytes | None:
    """None if it is compressed in another way, or grows past the limit."""
    if encoding in (b"", b"identity"):
        return body
    if encoding in (b"gzip", b"deflate"):
        inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)
        with contextlib.suppress(zlib.error):
            data = inflater.decompress(body, limit)
            return data if inflater.eof and not inflater.unused_data else None
    return None


def fields_of(body: bytes) -> Fields | None:
    """The top level of a JSON object. Its values are not decoded, as that would take long."""
    with contextlib.suppress(ValueError, msgspec.DecodeError, RecursionError):
        return _fields.decode(body)
    # Many servers take more than is strictly JSON, such as half a surrogate pair.
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(body), dict) and all(name.isascii() for name in value):
            return {name: _raw(item) for name, item in value.items()}
    return None


def _raw(value: object) -> Raw:
    return Raw(json.dumps(value, separators=(",", ":")).encode())


def value_of(fields: Fields, name: str) -> object:
    if name not in fields:
        return None
    if (value := decoded(text := bytes(fields[name]))) is not None:
        return value
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    return None


def form_of(body: bytes, content_type: bytes) -> dict[str, bytes] | None:
    """The parts of a multipart form, by name. None if a server could read other parts from it than these."""
    if not (match := _FORM_TYPE.fullmatch(content_type)):
        return None
    boundary = b"--" + match[2]
    if not 2 <= (count := body.count(boundary)) <= _MAX_PARTS:
        return None
    sections = (b"\r\n" + body).split(b"\r\n" + boundary)[1:]
    if len(sections) != count or sections[-1].strip() != b"--":
        return None
    parts: dict[str, bytes] = {}
    for section in sections[:-1]:
        head, _, content = section.partition(b"\r\n\r\n")
        name = _name_of_part(head)
        if not name or (name in parts and name in ("file", "model", "n", "purpose")):
            return None
        parts[name] = content
    return parts


def _name_of_part(head: bytes) -> str:
    if len(head) > _MAX_PART_HEAD_BYTES or not head.startswith(b"\r\n"):
        return ""
    lines = [line for line in head[2:].split(b"\r\n") if not _HARMLESS_HEADER.fullmatch(line)]
    disposition = _DISPOSITION.fullmatch(lines[0]) if len(lines) == 1 else None
    return disposition[2].decode().lower() if disposition else ""


def text_tokens(body: bytes) -> int:
    """JSON is sampled for long strings with no space, so that an attachment does not count as text."""
    at, size, attachments = 0, len(body), 0
    while (at := at + 1024) < len(body):
        if body.find(b" ", at, at + 256) >= 0:
            continue
        start, end = body.rfind(b'"', 0, at), body.find(b'"', at)
        if end < 0:
            break
        is_named = _ATTACHMENT.search(body, max(0, start - 16), max(0, start))
        if is_named and end - start > 1024 and body.find(b" ", start, end) < 0:
            size -= end - start
            attachments += max(_MIN_ATTACHMENT_TOKENS, (end - start) // _ATTACHMENT_BYTES_PER_TOKEN)
        at = end
    return tokens_in(size) + attachments


def asked_in_json(endpoint: Endpoint, body: bytes, fields: Fields) -> Asked:
    counts: dict[str, float] = {"input_tokens": text_tokens(body)}
    model, settings = value_of(fields, "model"), _settings(fields)
    copies = max(number(settings, *_COPIES), 1)
    if endpoint.kind == "image":
        counts["output_tokens"] = copies * _IMAGE_TOKENS
    elif endpoint.kind == "speech":
        characters = len(str(value_of(fields, "input") or ""))
        speed = number({"speed": value_of(fields, "speed")}, "speed") or 1
        spoken = round(characters * _SPEECH_TOKENS_PER_CHARACTER / min(max(speed, 0.25), 1))
        counts |= {"input_characters": characters, "output_tokens": spoken}
    name = endpoint.model or _model_name(model)
    is_background = value_of(fields, "background") is True
    return Asked(name, counts, copies * _output_limit(endpoint, fields), is_background)


def _model_name(value: object) -> str:
    """It goes into the log, which cannot hold half a surrogate pair."""
    return storable(value[:MAX_MODEL_NAME]) if isinstance(value, str) else ""


def asked_in_form(endpoint: Endpoint, form: Mapping[str, bytes], size: int) -> Asked:
    prompt, copies = tokens_in(len(form.get("prompt", b""))), form.get("n", b"1").strip()
    counts: dict[str, float]
    if endpoint.kind == "transcription":
        seconds = -(-size // _AUDIO_BYTES_PER_SECOND)
        heard = seconds * _AUDIO_TOKENS_PER_SECOND
        counts = {"input_tokens": prompt + heard, "input_audio_tokens": heard}
        counts |= {"audio_seconds": seconds, "input_audio_seconds": seconds}
    else:
        images = int(copies) if copies.isdigit() and len(copies) < 4 else 10
        counts = {"input_tokens": prompt + _MIN_ATTACHMENT_TOKENS, "output_tokens": images * _IMAGE_TOKENS}
    return Asked(form.get("model", b"")[:MAX_MODEL_NAME].decode(errors="replace"), counts)


def _settings(fields: Fields) -> dict[str, object]:
    """Gemini has them in a table."""
    found = {name: value_of(fields, name) for name in _COPIES if name in fields}
    for name in fields.keys() & ("generationConfig", "generation_config", "parameters"):
        found = table(value_of(fields, name)) | found
    return found


def _output_limit(endpoint: Endpoint, fields: Fields) -> float:
    """Only a limit of the API that is called counts, since a server may ignore another API's."""

    def at_top(*names: str) -> float:
        return number({name: value_of(fields, name) for name in names}, *names)

    def in_table() -> float:
        return max(
            number(value_of(fields, name), *_TABLE_LIMITS)
            for name in ("generationConfig", "generation_config")
        )

    if endpoint.kind == "response":
        limits = [in_table() if endpoint.path.endswith("/interactions") else at_top("max_output_tokens")]
    else:
        limits = [at_top(*_CHAT_LIMITS) for name in ("messages", "prompt") if name in fields]
        limits += [in_table()] if "contents" in fields else []
        limits += [at_top("max_output_tokens")] if "input" in fields else []
    return max((limit if limit >= 1 else MAX_OUTPUT_TOKENS for limit in limits), default=MAX_OUTPUT_TOKENS)


def with_usage_asked(fields: Fields) -> Fields | None:
    """For a chat stream that would not report it. Some servers ignore case, and take "true" for true."""
    streams = (value_of(fields, name) for name in fields if name.casefold() == "stream")
    if all(stream in (None, False, "false") for stream in streams):
        return None
    spellings = [name for name in fields if name.casefold() == "stream_options"]
    options = table(value_of(fields, "stream_options"))
    others = {name: value for name, value in options.items() if name.casefold() != "include_usage"}
    if options.get("include_usage") is True and len(spellings) == len(options) - len(others) == 1:
        return None
    kept = {name: value for name, value in fields.items() if name not in spellings}
    return kept | {"stream_options": _raw(others | {"include_usage": True})}


def without_repeats(body: bytes, fields: Fields) -> bytes:
    """Of two values for one key, an upstream might take the one that was not read here."""
    if "stream_options" in fields:
        fields = fields | {"stream_options": _raw(value_of(fields, "stream_options"))}
    plain, blanks = msgspec.json.encode(fields), b" \t\r\n"
    is_same = len(plain) == len(body) or len(plain.translate(None, blanks)) == len(
        body.translate(None, blanks)
    )
    return body if is_same else plain


def inline_batch(endpoint: Endpoint, fields: Fields) -> Batch | None:
    """Anthropic and OpenRouter have the requests in a list at the top, and Gemini deep inside."""
    listed = value_of(fields, "requests")
    if listed is None:
        batch = table(value_of(fields, "batch"))
        listed = table(table(batch.get("inputConfig") or batch.get("input_config")).get("requests")).get(
            "requests"
        )
    model = endpoint.model or _model_name(value_of(fields, "model"))
    return _batch(items(listed), model, "embed" in f"{endpoint.path} {value_of(fields, 'endpoint')}")


def batch_in_file(content: bytes) -> Batch | None:
    lines = (found[0] for found in re.finditer(rb"[^\n]+", content))  # one at a time, as a file may be large
    with contextlib.suppress(RecursionError):
        return _batch((decoded(line) for line in lines if line.strip()), "", False)
    return None


def _batch(entries: Iterable[object], model: str, is_embedding: bool) -> Batch | None:
    """None unless every entry is understood."""
    sums, calls = defaultdict[str, dict[str, float]](dict), Counter[str]()
    for entry in map(table, entries):
        found = [entry[name] for name in ("params", "body", "request") if name in entry]
        request = table(found[0]) if len(found) == 1 else {}  # of two, one would be a decoy
        url = str(entry.get("url", ""))
        if not request or "/videos" in url:
            return None
        body = bytes(_raw(request))
        asked = asked_in_json(Endpoint("model", ""), body, fields_of(body) or {})
        name = asked.model or model[:MAX_MODEL_NAME]
        writes_nothing = is_embedding or url.endswith(("/embeddings", "/moderations"))
        is_prompt = not request.keys().isdisjoint(("messages", "prompt", "contents"))
        made = 0 if writes_nothing and not is_prompt else asked.max_output
        for unit, count in (("input_tokens", asked.counts["input_tokens"]), ("output_tokens", made)):
            sums[name][unit] = sums[name].get(unit, 0) + count
        calls[name] += 1
        if len(calls) > 100:
            return None
    most = [Usage(name, counts, BATCH_TERMS, calls=calls[name]) for name, counts in sums.items()]
    return Batch(most, calls.total()) if most else None
