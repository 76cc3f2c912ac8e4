"""Each built-in secret reaches its provider, or the caller's own base URL, in the right header."""

import base64
import json

import pytest

from support.account import succeeded
from support.servers import Web

REAL, OTHER = "dummy-real-value-0123456789", "dummy-other-value-9876543210"
CALL = """
import base64, os, urllib.error, urllib.request
from os import environ as E
def call(variable, path="/call", **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    try:
        reply = urllib.request.urlopen(urllib.request.Request(E[variable] + path, b"{}", headers))
    except urllib.error.HTTPError as error:
        reply = error
    print(reply.status, reply.read().decode().strip())
"""
BEARER, GEMINI = "Authorization: Bearer {}", "https://generativelanguage.googleapis.com"
BUILT_IN = [
    ("CODEX_API_KEY", "OPENAI_BASE_URL", "https://api.openai.com/v1", BEARER),
    ("ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_BASE_URL", "https://api.anthropic.com", BEARER),
    ("CLAUDE_CODE_OAUTH_TOKEN", "ANTHROPIC_BASE_URL", "https://api.anthropic.com", BEARER),
    ("GEMINI_API_KEY", "GOOGLE_GEMINI_BASE_URL", GEMINI, "x-goog-api-key: {}"),
    ("GOOGLE_API_KEY", "GOOGLE_GEMINI_BASE_URL", GEMINI, "x-goog-api-key: {}"),
    ("OPENROUTER_API_KEY", "OPENROUTER_BASE_URL", "https://openrouter.ai/api/v1", BEARER),
    ("GITHUB_TOKEN", "GITHUB_BASE_URL", "https://api.github.com", BEARER),
]


def url_of(server):
    return f"http://127.0.0.1:{server.port}"


def keys_seen(server):
    names = ("Authorization", "x-api-key", "x-goog-api-key")
    return [(path, {n: headers[n] for n in names if n in headers}) for path, headers, _ in server.seen]


def test_each_goes_to_its_provider_unless_the_caller_uses_it_elsewhere(me, serve):
    me.environment |= {name: f"{REAL}-{name}" for name, *_ in BUILT_IN}
    grants = ("--grant", ",".join(f"secret:{name}" for name, *_ in BUILT_IN))
    planned = json.loads(succeeded(me.run(*grants, "--dry-run", "--json", "true")))["secrets"]
    assert {(r["name"], r["base_url_env"], r["upstream"], r["header"]) for r in planned} == set(BUILT_IN)
    server = serve(Web)
    own = {variable: f"{url_of(server)}/own" for _, variable, *_ in BUILT_IN}
    calls = "".join(f"call({variable!r}, Anywhere=E[{name!r}])\n" for name, variable, *_ in BUILT_IN)
    succeeded(me.run_python(CALL + calls, *grants, env=own))
    sent = (header.format(f"{REAL}-{name}").split(": ") for name, *_, header in BUILT_IN)
    assert keys_seen(server) == [("/own/call", dict([header])) for header in sent]
    assert "placeholder" not in str([dict(headers) for _, headers, _ in server.seen])


@pytest.mark.parametrize(
    ("name", "variable", "path"),
    [
        ("OPENROUTER_API_KEY", "OPENROUTER_API_BASE", "/v1"),
        ("GEMINI_API_KEY", "GEMINI_API_BASE", "/v1beta"),
        ("GEMINI_API_KEY", "GEMINI_API_BASE", "/odd"),
    ],
)
def test_other_clients_names_for_the_base_url_mean_inside_what_they_do_outside(
    me, serve, name, variable, path
):
    server = serve(Web)
    code, env = f"{CALL}call({variable!r}, Key=E[{name!r}])", {name: REAL, variable: url_of(server) + path}
    succeeded(me.run_python(code, "--grant", f"secret:{name}", env=env))
    assert [seen for seen, *_ in server.seen] == [f"{path}/call"]


def test_a_variable_that_was_set_for_another_client_does_not_redirect_a_key(me):
    names = ["OPENAI_API_KEY", "ANTHROPIC_API_KEY", "CODEX_API_KEY", "CLAUDE_CODE_OAUTH_TOKEN"]
    me.environment |= {name: f"{REAL}-{name}" for name in names}
    me.environment |= {"OPENAI_API_BASE": "http://10.0.0.5:8000", "ANTHROPIC_API_BASE": "https://example.com"}
    grants = ("--grant", ",".join(f"secret:{name}" for name in names))
    planned = json.loads(succeeded(me.run(*grants, "--dry-run", "--json", "true")))["secrets"]
    assert {route["upstream"] for route in planned} == {
        "https://api.openai.com/v1",
        "https://api.anthropic.com",
    }


def test_but_it_does_for_a_guarded_agent(me):
    me.environment |= {"OPENAI_API_KEY": REAL, "OPENAI_API_BASE": "https://example.com/v1"}
    done = me.run("--profile", "guarded-aider", "--entrypoint", "true", "--dry-run", "--json")
    assert [route["upstream"] for route in json.loads(succeeded(done))["secrets"]] == [
        "https://example.com/v1"
    ]


def test_the_stand_in_may_come_in_the_query_or_as_a_password(me, serve):
    server = serve(Web)
    code = f"""{CALL}
key = E["GEMINI_API_KEY"]
call("GOOGLE_GEMINI_BASE_URL", f"/a?alt=sse&key={{key}}&b=%20")
call("GOOGLE_GEMINI_BASE_URL", f"/b?key={{key}}")
call("GOOGLE_GEMINI_BASE_URL", Authorization="Basic " + base64.b64encode(f"me:{{key}}".encode()).decode())
call("GOOGLE_GEMINI_BASE_URL", "/c?key=guess", Authorization="Basic ?")
"""
    env = {"GEMINI_API_KEY": REAL, "GOOGLE_GEMINI_BASE_URL": url_of(server)}
    printed = succeeded(me.run_python(code, "--grant", "secret:GEMINI_API_KEY", env=env))
    assert [line.split()[0] for line in printed.splitlines()] == ["200", "200", "200", "401"]
    assert keys_seen(server) == [(p, {"x-goog-api-key": REAL}) for p in ("/a?alt=sse&b=%20", "/b", "/call")]


def test_a_profile_from_before_the_name_was_built_in_keeps_its_header_and_variable(me, serve):
    server = serve(Web)
    profile = me.write(me.outside / "p.toml", f'[secrets.GEMINI_API_KEY]\nupstream = "{url_of(server)}"')
    code = f"""{CALL}
call("GEMINI_BASE_URL", x_goog_api_key=E["GEMINI_API_KEY"])
call("GOOGLE_GEMINI_BASE_URL", x_goog_api_key=E["GEMINI_API_KEY"])
"""
    options = ("--profile", str(profile), "--grant", "secret:GEMINI_API_KEY")
    me.environment |= {"GEMINI_API_KEY": REAL, "GOOGLE_GEMINI_BASE_URL": "https://unused.invalid"}
    succeeded(me.run_python(code, *options))
    assert [keys for _, keys in keys_seen(server)] == [
        {"Authorization": f"Bearer {REAL}"},
        {"x-goog-api-key": REAL},
    ]
    passed = me.run(*options, "--env", "GOOGLE_GEMINI_BASE_URL", "printenv", "GOOGLE_GEMINI_BASE_URL")
    assert succeeded(passed) == "https://unused.invalid\n"


@pytest.mark.parametrize("share_an_upstream", [True, False])
def test_two_secrets_that_share_a_variable_both_work(me, serve, share_an_upstream):
    one = serve(Web)
    two = one if share_an_upstream else serve(Web)
    profile = me.write(me.outside / "p.toml", f'[secrets.ANTHROPIC_AUTH_TOKEN]\nupstream = "{url_of(two)}"')
    code = f"""{CALL}
key, token = {{"x_api_key": E["ANTHROPIC_API_KEY"]}}, {{"Authorization": E["ANTHROPIC_AUTH_TOKEN"]}}
call("ANTHROPIC_BASE_URL", "/key", **key)
call("ANTHROPIC_BASE_URL", "/both", **key, **token)
call("ANTHROPIC_BASE_URL", "/token", **token)
"""
    env = {"ANTHROPIC_API_KEY": REAL, "ANTHROPIC_AUTH_TOKEN": OTHER, "ANTHROPIC_BASE_URL": url_of(one)}
    grants = "secret:ANTHROPIC_API_KEY,secret:ANTHROPIC_AUTH_TOKEN"
    succeeded(me.run_python(code, "--profile", str(profile), "--grant", grants, env=env))
    key, token = {"x-api-key": REAL}, {"Authorization": f"Bearer {OTHER}"}
    if share_an_upstream:
        assert keys_seen(one) == [("/key", key), ("/both", key | token), ("/token", token)]
    else:
        assert (keys_seen(one), keys_seen(two)) == ([("/key", key), ("/both", key)], [("/token", token)])


def test_the_value_is_masked_in_base64_too(me, serve):
    class Encoding(Web):
        def reply(self):
            self.send(b" ".join(base64.b64encode(b"x" * n + REAL.encode()) for n in range(3)))

    env = {"CODEX_API_KEY": REAL, "OPENAI_BASE_URL": url_of(serve(Encoding))}
    code = CALL + "call('OPENAI_BASE_URL', Key=E['CODEX_API_KEY'])"
    status, *forms = succeeded(me.run_python(code, "--grant", "secret:CODEX_API_KEY", env=env)).split()
    assert status == "200" and [form.count("*") >= len(REAL) * 4 // 3 - 1 for form in forms] == [True] * 3


def test_a_run_cannot_ask_gemini_to_leave_the_token_counts_out(me, serve):
    server = serve(Web)
    code = f"""{CALL}
headers = dict(Key=E["GEMINI_API_KEY"], X_Goog_FieldMask="candidates")
call("GOOGLE_GEMINI_BASE_URL", "/m:streamGenerateContent?fields=candidates&alt=sse&%24fields=a", **headers)
call("GOOGLE_GEMINI_BASE_URL", "/files?fields=name", **headers)
"""
    env = {"GEMINI_API_KEY": REAL, "GOOGLE_GEMINI_BASE_URL": url_of(server)}
    succeeded(me.run_python(code, "--grant", "secret:GEMINI_API_KEY", env=env))
    assert [(path, headers["X-Goog-FieldMask"]) for path, headers, _ in server.seen] == [
        ("/m:streamGenerateContent?alt=sse", None),
        ("/files?fields=name", "candidates"),
    ]


def test_a_dry_run_names_the_variables_that_the_run_gets(me, backend):
    me.environment |= {"GITHUB_TOKEN": REAL, "OPENAI_API_KEY": OTHER}
    options = (*backend, "--grant", "secret:GITHUB_TOKEN,secret:OPENAI_API_KEY,network:example.com")
    planned = json.loads(succeeded(me.run(*options, "--dry-run", "--json", "env")))["environment"]
    given = [line.partition("=")[0] for line in succeeded(me.run(*options, "env")).splitlines()]
    assert planned == sorted(given) and "GH_TOKEN" in given
    shown = succeeded(me.run(*options, "--dry-run", "env"))
    assert "only to https://github.com, https://api.github.com, https://uploads.github.com\n" in shown


def test_a_budget_counts_geminis_tokens_and_none_for_github(me, serve):
    class Gemini(Web):
        def reply(self):
            self.send({"usageMetadata": {"promptTokenCount": 60, "thoughtsTokenCount": 40}})

    url = url_of(serve(Gemini))
    env = {
        "GEMINI_API_KEY": REAL,
        "GITHUB_TOKEN": OTHER,
        "GOOGLE_GEMINI_BASE_URL": url,
        "GITHUB_BASE_URL": url,
    }
    gemini = "call('GOOGLE_GEMINI_BASE_URL', Key=E['GEMINI_API_KEY'])\n"
    github = "call('GITHUB_BASE_URL', Key=E['GITHUB_TOKEN'])\n"
    options = ("--grant", "secret:GEMINI_API_KEY,secret:GITHUB_TOKEN", "--budget", "tokens=100")
    succeeded(me.run_python(CALL + github + gemini + github, *options, env=env))
    assert me.events("--type", "ended")[-1]["spent"] == {
        "requests": 3,
        "tokens": 100,
        "input": 60,
        "output": 40,
    }
    assert me.run_python(CALL + gemini * 2, *options, env=env).returncode == 124
