"""What passes through the proxy: an agent's requests and look-ups, and an upstream's replies."""

import gzip
import json
import math
import struct
from types import SimpleNamespace

import h11
import msgspec

from agent_run._policy import hosts, routes
from agent_run._policy.metering import replies
from agent_run._policy.policy import RuleList
from agent_run._policy.rules import graphql, judging, parsing, pushes
from agent_run._policy.rules.reading import Request, Unclear
from agent_run._supervisor.proxy import dns, inspection
from agent_run._supervisor.proxy.pricing import Pricing
from agent_run.errors import PolicyError
from unit.fuzz.target import pieces, target

_RULES = [
    {"path": "/graphql", "graphql": ["query.*", "mutation.add*"], "action": "ask"},
    {"path": "/*/**/git-receive-pack", "push": "*:refs/heads/*", "action": "allow", "effect": "push"},
    {"method": "POST", "path": ["/v1/**", "/**/a*b*c/**/d"], "model": "small-*", "action": "ask"},
]
_LISTS = [RuleList("KEY", "launch", parsing.parse_rules(_RULES, "rules"))]
_PRICING = Pricing((), "https://api.openai.com/v1", uses_table=True)
_FORM = b"multipart/form-data; boundary=B\n"
_PART = b'--B\r\nContent-Disposition: form-data; name="%s"%s\r\n\r\n%s\r\n'
_PARTS = _PART % (b"model", b"", b"small-1") + _PART % (b"file", b'; filename="a"', b"x") + b"--B--\r\n"
_CHAT = b'{"model":"small-1","messages":[{"role":"user","content":"hi"}],"max_tokens":9,"n":2,"stream":true}'
_HTTP_WORDS = (
    b"%2f",
    b"%",
    b"/..",
    b";",
    b"&",
    b"?",
    b"_method=",
    b"model",
    b"--B",
    b"\r\n\r\n",
    b"/models/",
)


def _split(data):
    """The target, the content type and the body, each after a newline."""
    path, kind, body = (*data.split(b"\n", 2), b"", b"")[:3]
    held = SimpleNamespace(start=lambda size: body[:size], whole=lambda: body, make_room=lambda size: None)
    return path.decode("latin-1"), kind, held


def _judged(data):
    path, kind, body = _split(data)
    request = Request("POST", path, [("content-type", kind.decode("latin-1"))], body)
    pushes.rejection(request, "no")
    verdict = judging.judge(_LISTS, request)
    for match in verdict.entries():
        msgspec.json.encode(match.things)  # the ledger must be able to hold them
    return not verdict.denied


@target(
    b"/v1/chat?a=b;c\napplication/json\n" + _CHAT,
    b'/v1/batches\napplication/json; charset=utf-8\n{"requests":[{"params":{"models":["small-2"]}}]}',
    b"/v1/models/small-1:generate\napplication/x-www-form-urlencoded\nx=1&model=small%2d1",
    b"/v1/audio\n" + _FORM + _PARTS,
    words=(*_HTTP_WORDS, b'"tools":', b"\\u005f", b"; name=", b"; charset=x"),
    refusals=(Unclear,),
)
def rules_on_requests(data, folder):
    return _judged(data)


_QUERY = b'''query Q($a: [Int!] = [1, -2.5e3]) @x(y: "\\u00e9") { me: viewer { id } ...F ... on Query { a } }
# note
fragment F on Query { b(text: """long "" text""") } mutation { addStar(input: {id: "1"}) { id } }'''


@target(_QUERY, words=(b"{", b"}", b"...", b"...F ", b"...{", b'"""', b"(", b"#"), refusals=(Unclear,))
def rules_on_graphql(data, folder):
    text = data.decode(errors="replace")
    assert all(field.count(".") == 1 for field in graphql.top_fields(text))
    return _judged(b"/graphql\napplication/json\n" + json.dumps([{"query": text}]).encode())


def _line(text):
    return b"%04x%s" % (len(text) + 4, text)


@target(
    _line(b"shallow " + b"a" * 40)
    + _line(b"%s %s refs/heads/a\0 report-status side-band-64k" % (b"0" * 40, b"b" * 40))
    + _line(b"%s %s refs/heads/b\n" % (b"c" * 64, b"0" * 64))
    + b"0000PACK",
    words=(b"0000", b"0001", b"0004", b"ffff", b"..", b"//"),
    refusals=(Unclear,),
)
def rules_on_pushes(data, folder):
    return _judged(b"/a/b.git/git-receive-pack\n\n" + data)


def _check_amounts(parts):
    msgspec.json.encode(parts)  # the log must be able to hold them
    assert all(math.isfinite(n) and n >= 0 for n in _PRICING.amounts(parts, is_estimate=False).values())


_BATCH_LINE = b'{"url":"/v1/chat/completions","body":%s}\n' % _CHAT


@target(
    b"/v1/chat/completions\napplication/json\n" + _CHAT[:-1] + b',"stream_options":{"a":1}}',
    b'/v1/models/m:generateContent?alt=sse\n\n{"contents":[{"data":"AAAA"}],"generationConfig":{"n":2}}',
    b'/v1/audio/speech\n\n{"model":"m","input":"hello","speed":0.5,"background":true}',
    b'/v1/messages/batches\n\n{"model":"m","endpoint":"e","requests":[{"url":"/a","params":%s}]}' % _CHAT,
    b"/v1/images/edits\n" + _FORM + _PART % (b"n", b"", b"2") + _PARTS,
    b"/v1/files\n" + _FORM + _PART % (b"file", b"", _BATCH_LINE) + b"--B--",
    words=_HTTP_WORDS,
    refusals=(inspection.Unmeterable,),
)
def usage_in_requests(data, folder):
    path, kind, body = _split(data)
    headers = [(b"content-type", kind), (b"content-length", b"%d" % len(body.whole()))]
    if len(data) % 16 == 0:
        headers.append((b"content-encoding", b"gzip"))
        body = _split(b"\n\n" + gzip.compress(body.whole(), 1, mtime=0))[2]
    try:
        request = h11.Request(method="POST", target="/", headers=[(b"host", b"a"), *headers])
    except h11.LocalProtocolError:
        return False
    upstream = routes.parse_url("https://api.example.com")
    outgoing = SimpleNamespace(name="OPENAI_API_KEY", upstream=upstream, target=path, headers=headers)
    outgoing.uses_tokens = False
    if path.endswith("/batches") and b"input_file_id" in data:  # it would be looked up in the proxy's state
        return False
    found = inspection.inspect(request, outgoing, body, is_limited=True)
    _check_amounts([replies.Usage(found.asked.model, found.asked.counts)])
    _check_amounts(found.batch.most if found.batch else [])
    assert 0 < found.asked.max_output < math.inf
    return True


_USAGE = b'"usage":{"input_tokens":9,"output_tokens":4,"cache_read_input_tokens":2,"speed":"fast"'


@target(
    b'{"id":"a","model":"m","choices":[{"message":{"content":"x\\"y"}}],"usage":{"prompt_tokens":9,"cost":0.1,'
    b'"completion_tokens":4,"prompt_tokens_details":{"cached_tokens":2,"audio_tokens":1},"is_byok":true}}',
    b'event: a\ndata: {"type":"message_start","message":{"model":"m",%s}}}\n\n' % _USAGE
    + b'data: {"delta":{"text":"hi"},"usage":null}\n\ndata: {"type":"a.done",%s}}\n\n' % _USAGE,
    b'[{"candidates":[{"finishReason":"STOP","groundingMetadata":{"webSearchQueries":["a"]}}],"usageMetadata":'
    b'{"promptTokenCount":9,"promptTokensDetails":[{"modality":"AUDIO","tokenCount":2}]},"modelVersion":"m"}]',
    b'{"status":"completed","tool_usage":{"image_gen":{"input_tokens":1}},"svg_usage":{"model":"s"},%s,'
    % _USAGE
    + b'"iterations":[{"type":"compaction","input_tokens":3}],"server_tool_use":{"web_search_requests":1}}}',
    b'{"result":{"message":{"model":"m",%s}}}}\n' % _USAGE,
    words=(b"data:", b'"usage":{', b'"text":"', b'.done"', b'"done":true,', b'"response":', b"\\ud800"),
)
def usage_in_replies(data, folder):
    used, remover = [], replies.UsageRemover()
    for form in ("json", "events", "results"):
        reply = replies.Reply(form)
        for piece in pieces(data):
            reply.feed(piece)
        reply.end()
        assert reply.text_bytes() >= 0
        used += [*reply.usage("m"), *(part for result in reply.results for part in result)]
    _check_amounts(used)
    assert len(b"".join(map(remover.piece, pieces(data))) + remover.held) <= len(data)
    return used


@target(
    struct.pack("!6H", 7, 0x100, 1, 0, 0, 0) + b"\3www\7example\3com\0\0\1\0\1", words=(b"\xc0\x0c", b"\1a")
)
def dns_questions(data, folder):
    if question := dns.parse(data):
        hosts.normalise(question.name)
        answer = dns.answer(question, "127.0.0.2")
        assert answer[:2] == data[:2] and data[12:].startswith(question.encoded)
        assert len(answer) <= len(data) + 16 and dns.parse(answer) is None
    return question


@target(
    b"*.example.com:8443",
    b"[2001:db8::1]:443",
    "bücher.example".encode(),
    b"10.0.0.1",
    words=(b"0x", b".", b"::ffff:", b"%", b"xn--", b"localhost", b"@public", "ß。".encode()),
    refusals=(PolicyError,),
)
def host_names(data, folder):
    text = data.decode(errors="surrogateescape")
    routes.parse_url(f"https://{text}")
    if host := hosts.normalise(text):
        assert hosts.normalise(host) == host
        hosts.is_metadata(host)
        hosts.matching([hosts.Rule(hosts.PUBLIC)], host, 443)
    rule = hosts.parse_rule(text)
    assert hosts.parse_rule(str(rule)) == rule
    return True
