"""The decisions behind GitHub's set-up and the run's name server."""

import struct

import h11
import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent_run._policy import direct, github, hosts, routes
from agent_run._policy.policy import Route
from agent_run._supervisor.proxy import credentials, dns
from agent_run._supervisor.proxy.config import Secret

seeded = settings(max_examples=200, derandomize=True, deadline=None, database=None)
QUERY = struct.pack("!6H", 7, 0x0100, 1, 0, 0, 0) + b"\2db\7example\3com\0\0\1\0\1"


@pytest.mark.parametrize(
    ("upstream", "web", "apis"),
    [
        ("https://github.com", "https://github.com", {"github.com", "api.github.com", "uploads.github.com"}),
        ("https://API.a.ghe.com", "https://a.ghe.com", {"a.ghe.com", "api.a.ghe.com", "uploads.a.ghe.com"}),
        ("https://api.example.com:8443/api/v3", "https://api.example.com:8443", {"api.example.com"}),
        ("https://github.com.example.com", "https://github.com.example.com", {"github.com.example.com"}),
    ],
)
def test_the_token_goes_only_to_the_site_that_its_upstream_belongs_to(upstream, web, apis):
    site = github.site_of([Route(routes.GITHUB, upstream, serves_git=True)])
    assert (site.web, set(site.apis), bool(site.storage)) == (web, apis, web == "https://github.com")
    assert {routes.parse_url(url).host for url in site.apis.values()} == apis


@pytest.mark.parametrize(
    ("upstream", "path", "uses_tokens"),
    [
        ("https://models.inference.ai.azure.com", "/anything", True),
        ("https://gateway.example.com/v1", "/anything", True),
        ("http://127.0.0.1:9", "/chat/Completion%73/", True),
        ("http://127.0.0.1:9", "/repos/acme/app/pulls", False),
    ],
)
def test_githubs_token_is_free_of_token_budgets_only_at_a_site(upstream, path, uses_tokens):
    route = routes.route_for(routes.GITHUB, [Route(routes.GITHUB, upstream)], {})
    has_site = github.site_of([route]) is not None
    request = h11.Request(method="POST", target="/", headers=[("Host", "proxy"), ("Key", "stand-in")])
    call = credentials.outgoing(request, [Secret(route, "dummy", "stand-in", "")], path, has_site=has_site)
    assert (call.uses_tokens, has_site) == (uses_tokens, upstream.startswith("http:"))


def test_a_run_that_was_stored_before_git_was_served_resumes_without_it():
    stored = b'{"name": "GITHUB_TOKEN", "upstream": "https://git.example.com/api/v3"}'
    assert github.site_of([msgspec.json.decode(stored, type=Route)]) is None


def test_a_count_that_git_would_refuse_is_left_for_git_to_explain():
    assert github.git_variables([("a.b", "c")], {"GIT_CONFIG_COUNT": "many"}) == {}
    assert github.git_variables([("a.b", "c")], {"GIT_CONFIG_COUNT": ""})["GIT_CONFIG_KEY_0"] == "a.b"


@seeded
@given(st.integers(0, len(QUERY)), st.binary(max_size=8), st.integers(0, len(QUERY)))
def test_a_damaged_question_is_dropped_or_answered_in_kind(start, junk, end):
    message = QUERY[:start] + junk + QUERY[end:]
    if question := dns.parse(message):
        answer = dns.answer(question, None)
        assert answer[:2] == message[:2] and message[12:].startswith(answer[12:])
        assert dns.parse(answer) is None


@pytest.mark.parametrize(
    ("name", "grant", "is_quiet"),
    [
        ("denied.example.com", "a.example.com", False),
        ("wiki.corp.example", "a.example.com", False),
        ("box", "a.example.com", True),
        ("box.corp.example", "@public", True),
        ("a.example.com.corp.example", "@public", True),
        ("a.b.corp.example", "*.corp.example", False),
        ("refused.example.com.corp.example", "*.corp.example", True),
    ],
)
def test_what_the_resolver_makes_up_is_neither_reported_nor_given_an_address(name, grant, is_quiet):
    text = "# a comment\r\nnameserver 10.0.0.2\r\nnameserver fe80::1%eth0\nnameserver\nsearch Corp.Example.\n"
    resolver = direct.parse_resolver(text, "Box")
    assert resolver.servers == ("127.0.0.1", "10.0.0.2")
    rules = [hosts.parse_rule(grant)]
    assert direct.is_resolvers_own(name, resolver, rules, {"refused.example.com"}) == is_quiet
