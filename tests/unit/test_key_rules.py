"""What rules on a key say of a request, and which requests they refuse to judge."""

import fnmatch
import gzip
import json
import random
import tomllib
from pathlib import Path

import pytest

from agent_run._policy import caveats, github, routes
from agent_run._policy.policy import Route, RuleList
from agent_run._policy.rules import graphql, judging, parsing, patterns, wording
from agent_run._policy.rules.reading import Request, Unclear
from agent_run.errors import PolicyError

JSON = {"content-type": "application/json"}
FORM = {"content-type": "application/x-www-form-urlencoded"}
PARTS = {"content-type": "multipart/form-data; boundary=b0"}
ANYTHING = {"action": "allow"}
SMALL = {"model": "small-*", "action": "allow"}
NOT_LARGE = ({"model": "large*", "action": "deny"}, ANYTHING)
NEW, OLD, NONE = "1" * 40, "2" * 40, "0" * 40


class Body:
    def __init__(self, data):
        self.data = data.encode() if isinstance(data, str) else data

    def start(self, size):
        return self.data[:size]

    def whole(self):
        return self.data


def listed(*tables, origin="launch"):
    return RuleList("KEY", origin, parsing.parse_rules(tables, "rules"))


def request(line, body="", headers=JSON):
    pairs = list(headers.items()) if isinstance(headers, dict) else headers
    return Request(*line.split(" "), pairs, Body(json.dumps(body) if isinstance(body, dict | list) else body))


def answer(tables, *sent):
    try:
        verdict = judging.judge([listed(*tables)], request(*sent))
    except Unclear:
        return "unclear"
    return "deny" if verdict.denied else "ask" if verdict.asking else "allow"


def form(*parts):
    return (
        "".join(f"--b0\r\nContent-Disposition: form-data; {h}\r\n\r\n{v}\r\n" for h, v in parts)
        + "--b0--\r\n"
    )


def push(*lines):
    return "".join(f"{len(line) + 4:04x}{line}" for line in lines) + "0000PACK\0\0"


def test_the_first_match_wins_and_no_match_is_a_denial():
    rules = [
        {"method": "put", "path": "/repos/*/pulls/*/merge", "action": "ask"},
        {"path": "/repos/secret/**", "action": "deny"},
        {"method": ["GET", "PUT"], "path": "/repos/**", "action": "allow"},
    ]
    expected = {
        "PUT /repos/secret/pulls/1/merge": "ask",
        "PUT /repos/a/pulls/1/%6derge/?x=1": "ask",
        "PUT /repos/a/b/pulls/1/merge": "allow",
        "GET /repos/secret": "deny",
        "GET /repos/secrets": "allow",
        "GET /repos": "allow",
        "POST /repos/a": "deny",
        "GET /": "deny",
    }
    assert {line: answer(rules, line) for line in expected} == expected


def test_another_spelling_escapes_no_rule_and_gains_no_leave():
    rules = [{"method": "GET", "path": "/acme/app.git/secret", "action": "deny"}, ANYTHING]
    for line in ("GET /ACME/app.git/Secret", "GET /acme/app/secret.json", "HEAD /acme/app.git/secret"):
        assert answer(rules, line) == "deny"
        assert answer([rules[0] | ANYTHING], line) == "deny"
    assert answer(rules, "GET /acme/app.git/other") == "allow"
    marked = listed({"path": "/pulls", "action": "allow", "effect": "open"}, ANYTHING)
    assert [one.rule.effect for one in judging.judge([marked], request("POST /Pulls")).entries()] == ["open"]


@pytest.mark.parametrize(
    "sent",
    [
        *((f"GET {path}",) for path in (
            "/a/./b", "/a/../b", "/a/%2e%2E/b", "/a/.", "/a%2Fb", "/a%5cb", "/a\\b", "/a%252fb", "//a",
            "/a//b", "/a;x=1/b", "/a%00", "/a%0a", "/a%ff", "/a%zz", "/a%3Fb", "/a#b", "/a%20", "/a.",
            "/" + "a" * 5000, "/a?_method=DELETE", "/a?x=1;%5Fmethod=DELETE", "/a?$httpMethod=DELETE",
        )),
        ("delete /a",),
        ("POST /a", "", {"x-http-method-override": "DELETE"}),
        ("POST /a", "", {"x_http_method": "DELETE"}),
        ("GET /a", "", {"x-original-url": "/b"}),
        ("POST /a", "x=1&%5fmethod=DELETE", FORM),
        ("POST /a", "_method=DELETE", {}),
        ("POST /a", ".method=DELETE", FORM),
        ("POST /a?%2Emethod=DELETE",),
        ("POST /a", {"x": 1, "_method": "DELETE"}),
        ("POST /a", '{"_m\\u0065thod": "DELETE"}', {"content-type": "text/plain; a=/json"}),
        ("POST /a", form(('name="_method"', "DELETE")), PARTS),
        ("POST /a", "{}", [*JSON.items(), *FORM.items()]),
    ],
    ids=lambda sent: sent[0][:30],
)  # fmt: skip
def test_a_request_that_servers_read_differently_is_refused(sent):
    assert answer([ANYTHING], *sent) == "unclear"


def test_ordinary_requests_are_not():
    for target in ("", "?a=b", "/", "/.github/a%20b.txt", "/caf%C3%A9", "/a...b", "/100%25", "/a?b=../%2F;c"):
        assert answer([ANYTHING], f"GET {target}") == "allow"
    assert answer([ANYTHING], "POST /a", "payment_method=card&xmethod=1", FORM) == "allow"
    for body in ({"payment_method": 1, "a": {"_method": 1}}, '{"a_method": 1}\n{}', '["_method"]'):
        assert answer([ANYTHING], "POST /a", body) == "allow"
    assert answer([ANYTHING], "POST /a", gzip.compress(b"{}"), JSON | {"content-encoding": "gzip"}) == "allow"


@pytest.mark.parametrize(
    "sent",
    [
        lambda name: ("POST /chat", {"messages": [{"model": "other"}], "model": name}),
        lambda name: ("POST /chat", f' {{"m\\u006fdel": "{name}"}}\n', FORM),
        lambda name: ("POST /chat", {"Model": name}, {"content-type": "text/plain"}),
        lambda name: ("POST /chat", {"model": "small-1", "models": ["small-2", name]}),
        lambda name: ("POST /chat", {"model": "small-1", "tools": [{"type": "advisor", "model": name}]}),
        lambda name: (
            "POST /batches",
            {"requests": [{"params": {"model": one}} for one in ("small-1", name)]},
        ),
        lambda name: (f"POST /v1beta/models/{name}%3AgenerateContent", {"model": "models/small-1"}),
        lambda name: (f"POST /openai/deployments/{name}/chat/completions", {}),
        lambda name: (f"GET /realtime?model={name}",),
        lambda name: (
            "POST /audio",
            form(('name="file"; filename="a"', "\0\r\n"), ("name=model", name)),
            PARTS,
        ),
        lambda name: ("POST /audio", f"a=b&model={name}", FORM),
    ],
)
def test_a_model_is_found_wherever_it_is_named(sent):
    for rules in ([SMALL], NOT_LARGE):
        assert [answer(rules, *sent(name)) for name in ("small-9", "large", "LARGE")] == [
            "allow",
            "deny",
            "deny",
        ]


@pytest.mark.parametrize(
    "sent",
    [
        ('{"model": "small-1", "model": "large"}',),
        ('{"model": "small-1", "MODEL": "large"}',),
        ('{"requests": [{"params": {"model": "small-1", "mod\\u0065l": "large"}}]}',),
        ('{"model": "large"} {}', {"content-type": "application/octet-stream"}),
        ('\ufeff{"model": "large"}',),
        ('{"model": "large"}'.encode("utf-16"), {"content-type": "text/plain"}),
        ('{"model": "large",}',),
        ('{"model": " large"}',),
        ('{"model": {"name": "large"}}',),
        ('{"model": "+AGw-arge"}', {"content-type": "application/json; charset=utf-7"}),
        ('{"model": "small-1", "_method": "DELETE"}',),
        ("[" * 100_000,),
        (gzip.compress(b'{"model": "large"}', mtime=0), JSON | {"content-encoding": "gzip"}),
        (form(("name=model", "small-1"), ("name=model", "large")), PARTS),
        (form(("name*=utf-8''model", "large")), PARTS),
        (form(("name=a; filename=b; name=model", "large")), PARTS),
        (form(("name=model", "large")).replace("\r\n", "\n"), PARTS),
    ],
    ids=lambda sent: ascii(sent[0][:40]),
)
def test_a_model_that_could_be_read_in_two_ways_is_refused(sent):
    assert answer(NOT_LARGE, "POST /chat", *sent) == "unclear"


def test_a_rule_for_a_model_matches_no_request_without_one():
    assert (answer([SMALL], "GET /files"), answer(NOT_LARGE, "GET /files")) == ("deny", "allow")


@pytest.mark.parametrize(
    ("document", "fields"),
    [
        ("{ viewer { login } }", "query.viewer"),
        ('query Q($a: In = {b: "}"}) @c(d: 1.5e3) { e: f(g: [$a]) @h { i } j }', "query.f query.j"),
        ("mutation { createPullRequest: deleteRef(input: {}) { a } }", "mutation.deleteRef"),
        ("query A { a } mutation B { b }", "query.a mutation.b"),
        ("mutation { ...F ... on M { ... { b } } } fragment F on M { a ...F }", "mutation.a mutation.b"),
        ('# mutation { a }\r\n{ b(c: "\\"# )") d(e: """ " ) \\n\n""") }', "query.b query.d"),
    ],
)
def test_graphql_is_read_down_to_its_top_fields(document, fields):
    assert graphql.top_fields(document) == fields.split()


@pytest.mark.parametrize(
    "document",
    [
        "", "{ a", "{ a(] }", "{ ...F }", "type T { a }", "# \rmutation { a }\n{ b }",
        "# \u2028 mutation { a }\n{ b }", '{ a(b: "\n") }', '{ a(b: """ \\""" """) }',
        '{ a(b: """ """") }', "{ a(b: 1c) }", "{" + "... {" * 5000,
    ],
    ids=lambda document: ascii(document[:30]),
)  # fmt: skip
def test_graphql_that_could_be_read_in_two_ways_is_refused(document):
    with pytest.raises(Unclear):
        graphql.top_fields(document)


def test_every_operation_of_a_graphql_request_is_judged():
    rules = [{"path": "/graphql", "graphql": "query.*", "action": "allow"}]
    read, write = {"query": "{ a }"}, {"query": "mutation { a }"}
    assert answer(rules, "POST /graphql", read) == answer(rules, "GET /graphql?query={a}") == "allow"
    assert answer(rules, "POST /graphql", [read, write]) == "deny"
    assert answer(rules, "GET /graphql?query=mutation{a}") == "deny"
    assert answer(rules, "POST /graphql?query=mutation{a}", read) == "unclear"
    assert answer(rules, "POST /graphql", read | {"a": "&query=mutation{a}&"}, FORM) == "unclear"
    assert answer(rules, "POST /graphql", '{"query": "{ a }", "query": "mutation { a }"}') == "unclear"
    assert answer(rules, "POST /graphql", {"id": "persisted"}) == "unclear"
    assert answer(rules, "POST /graphql", read | {"documentId": "persisted"}) == "unclear"
    assert answer(rules, "GET /graphql?query={a}&doc_id=1") == "unclear"
    assert answer(rules, "POST /graphql", read | {"documentId": None, "operationName": "A"}) == "allow"


@pytest.mark.parametrize("marked", [{"action": "ask"}, {"action": "allow", "effect": "merge"}])
def test_one_approval_or_entry_does_not_cover_a_mutation_twice(marked):
    rule = {"path": "/graphql", "graphql": "*"}
    once = {"query": "mutation { a: merge(n: 1) }"}
    for body in (once, {"query": "{ a: issue(n: 1) b: issue(n: 2) }"}):
        assert answer([rule | marked], "POST /graphql", body) == marked["action"]
    for body in (
        [once, once],
        {"query": "mutation { a: merge(n: 1) b: merge(n: 2) }"},
        {"query": "mutation { merge(n: 1) ...F } fragment F on M { b: merge(n: 2) }"},
    ):
        assert answer([rule | marked], "POST /graphql", body) == "unclear"
        assert answer([rule | ANYTHING], "POST /graphql", body) == "allow"


def test_only_rules_for_git_take_an_empty_push_for_a_read():
    reading, line = {"method": "GET", "action": "allow"}, "POST /notes/a/git-receive-pack"
    assert answer([reading], line, "0000") == "deny"
    assert answer([{"push": "delete:*", "action": "deny"}, reading], line, "0000") == "deny"
    assert answer([{"method": "POST", "action": "ask"}, reading], line, "0000") == "ask"
    assert answer([{"path": "/**/git-receive-pack", "action": "ask"}, reading], line, "0000") == "allow"
    assert answer([{"push": "*", "action": "ask"}, reading], f"{line}?text=a", "0000") == "unclear"


def test_the_examples_leave_to_push_opens_nothing_in_the_api():
    text = (Path(__file__).parents[2] / "docs/examples/github.toml").read_text()
    rules = tomllib.loads(text)["secrets"]["GITHUB_TOKEN"]["rules"]
    for body in ("0000", push(f"{NONE} {NEW} refs/heads/a")):
        assert answer(rules, "POST /acme/app.git/git-receive-pack", body) == "allow"
        assert answer(rules, "POST /repos/acme/app/git/refs/heads/git-receive-pack", body) == "deny"


def test_no_spelling_of_an_enterprise_servers_prefix_hides_a_path():
    for prefix in ("/api/v3", "/API/V3", "/%61pi/v%33", "/api/uploads", ""):
        assert github.as_on_github_com(f"{prefix}/repos/a?b") == "/repos/a?b"
    assert github.as_on_github_com("/%61pi/graphql") == "/graphql"
    assert github.as_on_github_com("/api/v30/a") == "/api/v30/a"


def test_a_person_is_not_asked_about_a_body_that_they_would_misread():
    asking = [{"action": "ask"}]
    twice = '{"refund": {"cents": 1,' + " " * 2000 + '"cents": 99999}}'
    assert [answer(rules, "PUT /a", twice) for rules in (asking, [ANYTHING])] == ["unclear", "allow"]
    assert answer(asking, "PUT /a", gzip.compress(b"{}"), JSON | {"content-encoding": "gzip"}) == "unclear"
    for body in ("", "[section]", '[{"a": 1}, {"a": 2}]', b"{\xff"):
        assert answer(asking, "PUT /a", body) == "ask"
    sent = request(f"PUT /a?{'b' * 300}&to=me")
    assert wording.detail(judging.judge([listed(*asking)], sent), sent, b"").endswith("&to=me")


def test_a_model_may_be_written_as_gemini_lists_it():
    rules = [{"model": "models/large", "action": "deny"}, ANYTHING]
    assert [answer(rules, f"POST /models/{name}:generate") for name in ("large", "small")] == [
        "deny",
        "allow",
    ]


def test_a_path_that_repeats_the_upstreams_own_is_refused():
    granted = [Route("KEY", "https://api.example.com/v1")]
    routes.check_rules(granted, [listed(ANYTHING | {"path": ["/v1beta/a", "/v1*/a", "/a/v1"]})])
    with pytest.raises(PolicyError, match="Write '/files/\\*\\*'"):
        routes.check_rules(granted, [listed(ANYTHING | {"path": "/v1/files/**"})])


def test_every_ref_of_a_push_is_judged():
    rules = [
        {"push": "create:*", "action": "allow"},
        {"push": "update:refs/heads/main", "action": "ask"},
        {"method": "GET", "action": "allow"},
    ]
    create, line = f"{NONE} {NEW} refs/heads/a\0 report-status", "POST /acme/app/git-receive-pack"
    assert answer(rules, line, push(f"shallow {OLD}", create)) == "allow"
    assert answer(rules, line, push(create, f"{OLD} {NEW} refs/heads/main\n")) == "ask"
    assert answer(rules, line, push(create, f"{OLD} {NONE} refs/heads/b")) == "deny"
    assert answer(rules, line, push(f"{NONE} {NONE} refs/heads/b")) == "deny"
    assert answer(rules, line, push(f"{NONE} {NEW} refs/heads/a/../main")) == "unclear"
    assert answer(rules, line, "0000") == "allow"
    assert answer(rules, line, "0000" + push(create)) == "deny"
    for odd in (
        push("push-cert\0", create),
        push(create)[:50],
        "0001" + push(create),
        push(*[create] * 3000),
    ):
        assert answer(rules, line, odd) == "unclear"


def test_a_person_sees_all_that_is_asked_as_plain_text():
    rules = [listed({"push": "*", "action": "ask"}, {"action": "ask"})]
    sent = request("PUT /a/%6d?b=1", b"\x1b[2J\n\xe2\x80\xae\xff" + b"x" * 2000)
    shown = wording.detail(judging.judge(rules, sent), sent, sent.body_start(1000))
    assert shown.startswith("PUT /a/m [only its start is shown] ?b=1 \\x1b[2J\\n\\u202e\\xffxx")
    assert len(shown) == 1000
    sent = request("POST /git-receive-pack", push(*(f"{OLD} {NEW} refs/heads/{n}" for n in range(100))))
    with pytest.raises(Unclear, match="more than can be shown"):
        wording.detail(judging.judge(rules, sent), sent, b"")


def test_patterns_agree_with_a_plain_matcher_and_never_blow_up():
    def matches(pattern, path):
        if pattern[:1] == ["**"]:
            return any(matches(pattern[1:], path[at:]) for at in range(len(path) + 1))
        if not (pattern and path):
            return pattern == path
        return fnmatch.fnmatchcase(path[0], pattern[0]) and matches(pattern[1:], path[1:])

    chance, hits = random.Random(1), 0
    for _ in range(1500):
        pattern = chance.choices(
            ["a", "ab", "*", "**", "a*", "*a*b", "a.git", "*.git"], k=chance.randint(1, 4)
        )
        path = chance.choices(["a", "ab", "aab", "bab", "a.git"], k=chance.randint(0, 4))
        exact, loose = (
            bool(
                patterns.for_paths(("/" + "/".join(pattern),), is_loose).fullmatch(
                    "".join(f"/{s}" for s in path)
                )
            )
            for is_loose in (False, True)
        )
        assert exact == matches(pattern, path) and loose >= exact, (pattern, path)
        hits += exact
    assert hits > 100
    assert not patterns.for_paths(("/**/a" * 40 + "/b",), True).fullmatch("/a" * 2000)
    assert not patterns.for_names(("*a" * 100 + "b",), True).fullmatch("a" * 256)


def test_a_further_list_only_narrows():
    chance, order = random.Random(2), ("allow", "ask", "deny")

    def some_list():
        paths = chance.choices(["/a", "/*", "/b/**", "/**"], k=3)
        return listed(*({"path": path, "action": chance.choice(order)} for path in paths))

    def strictness(lists, sent):
        verdict = judging.judge(lists, sent)
        return 2 if verdict.denied else len(verdict.asking[:1])

    for _ in range(200):
        lists, sent = (
            [some_list(), some_list()],
            request("GET " + chance.choice(["/a", "/b", "/b/c", "/c/d"])),
        )
        assert strictness(lists, sent) == max(strictness([one], sent) for one in lists)


def test_each_caveat_adds_its_rules_and_bad_ones_spoil_the_token():
    first = b'{"workspace": "/w", "expires": 1, "rules": {"KEY": [{"method": "GET", "action": "allow"}]}}'
    terms = caveats.read_caveats([first, b'{"rules": {"KEY": [{"action": "allow"}]}}', b"{}"])
    assert judging.judge(terms.rules, request("POST /a")).denied.rules.origin == "token"
    with pytest.raises(PolicyError, match="unknown key 'header'"):
        caveats.read_caveats([first, b'{"rules": {"KEY": [{"header": "a", "action": "allow"}]}}'])


def test_a_later_profiles_rules_go_first_and_a_misspelt_secret_is_refused():
    def said(name, action):
        return routes.parse_routes({name: {"rules": [{"action": action}]}}, "secrets")

    (joined,) = routes.rules_in(said("GITHUB_TOKEN", "deny") + said("GITHUB_TOKEN", "ask"), "launch")
    assert [rule.action for rule in joined.rules] == ["ask", "deny"]
    with pytest.raises(PolicyError, match="Did you mean GITHUB_TOKEN"):
        routes.rules_in(said("GITHUB_TOKN", "deny"), "launch")


@pytest.mark.parametrize(
    ("rules", "words"),
    [
        (ANYTHING, "Start each rule with [[rules]]"),
        ([], "is empty"),
        ([ANYTHING] * 1001, "limit of 1000"),
        ([ANYTHING, {"path": "/a"}], "rule 2: it has no action"),
        ([{"action": "permit"}], "'permit' is no action"),
        ([ANYTHING | {"methods": "GET"}], "Did you mean method?"),
        ([ANYTHING | {"method": "DELTE"}], "Did you mean DELETE?"),
        ([ANYTHING | {"method": []}], "leave it out"),
        ([ANYTHING | {"model": "one,other"}], "for several"),
        ([ANYTHING | {"push": "update:refs/heads/v[0-9]"}], "update:refs/heads/main"),
        ([ANYTHING | {"model": 4}], "text in quotes"),
        *(
            ([ANYTHING | {"path": p}], "/files/**")
            for p in ("a", "https://a/b", "/a?b", "/a**", "/../a", "/{a}", "/:id", "/<id>", "/[0-9]+")
        ),
        ([ANYTHING | {"graphql": "query.*"}], "needs the path"),
        ([ANYTHING | {"graphql": "deleteRef", "path": "/g"}], "mutation.addComment"),
        ([ANYTHING | {"push": "update:main"}], "update:refs/heads/main"),
        ([SMALL | {"push": "*"}], "Write two rules"),
        ([{"action": "deny", "effect": "a"}], "allowed or asked about"),
    ],
)
def test_a_bad_rule_says_what_to_write(rules, words):
    with pytest.raises(PolicyError) as raised:
        parsing.parse_rules(rules, "rules")
    assert words in str(raised.value)
