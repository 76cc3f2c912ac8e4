"""secret:NAME and budgets, with the providers' own clients against a TLS mock."""

import socket
import sys
from pathlib import Path
from subprocess import PIPE

import pytest

from support.account import CODING, refusal, succeeded, wait_until
from support.servers import Models, Web, tls_for

REAL = "sk-dummy-real-value-0123456789"
BOTH = ("--grant", "secret:OPENAI_API_KEY,secret:ANTHROPIC_API_KEY")
CALL = """
import json, os, signal, sys, time, urllib.error, urllib.request
signal.signal(signal.SIGTERM, signal.SIG_IGN)
def call(path="/chat/completions", key=os.environ["OPENAI_API_KEY"], **body):
    url, headers = os.environ["OPENAI_BASE_URL"] + path, {"Authorization": f"Bearer {key}"}
    try:
        reply = urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers))
    except urllib.error.HTTPError as error:
        reply = error
    return reply.status, str(reply.headers) + reply.read().decode()
"""
CLIENTS = """
import anthropic, openai
messages, gpt, claude = [{"role": "user", "content": "hi"}], openai.OpenAI(), anthropic.Anthropic()
for chunk in gpt.chat.completions.create(
    model="small", messages=messages, stream=True, stream_options={"include_usage": True}
):
    if chunk.choices:
        print(chunk.choices[0].delta.content, flush=True)
with claude.messages.stream(model="large-2", max_tokens=50, messages=messages) as stream:
    print("".join(stream.text_stream))
print(gpt.chat.completions.create(model="small", messages=messages).choices[0].message.content)
print(claude.messages.create(model="unpriced", max_tokens=50, messages=messages).content[0].text)
"""


@pytest.fixture
def models(me, serve):
    tls, authority = tls_for(me.outside, "localhost")
    server = serve(Models, tls=tls)
    url = f"https://localhost:{server.port}"
    profile = me.write(
        me.outside / "models.toml",
        f"""
        [secrets.OPENAI_API_KEY]
        upstream = "{url}/v1"
        [secrets.ANTHROPIC_API_KEY]
        upstream = "{url}"
        [prices.small]
        input = 1000
        output = 2000
        [prices."large-*"]
        input = 10_000
        output = 20_000
        """,
    )
    me.environment |= {"OPENAI_API_KEY": REAL, "ANTHROPIC_API_KEY": REAL, "SSL_CERT_FILE": str(authority)}
    server.options = ("--profile", str(profile), *BOTH)
    return server


def spent(account):
    return account.events("--type", "ended")[-1]["spent"]


@pytest.mark.thorough
def test_the_real_clients_work_stream_and_are_metered(me, backend, models):
    wrapper = me.spawn(
        "agent-run", *backend, *models.options, "--env", "SSL_CERT_FILE=", sys.executable, "-c", CLIENTS
    )
    assert wrapper.stdout.readline() == "one\n", wrapper.stderr.read()  # before the server has sent the rest
    models.go_on.set()
    assert wrapper.stdout.read().split() == ["two", "onetwo", "onetwo", "onetwo"] and wrapper.wait(60) == 0
    keys = [(path, headers["Authorization"], headers["x-api-key"]) for path, headers, _ in models.seen]
    assert keys == [("/v1/chat/completions", f"Bearer {REAL}", None), ("/v1/messages", None, REAL)] * 2
    assert "placeholder" not in str([dict(headers) for _, headers, _ in models.seen])
    tokens = {"tokens": 4 * 42, "input": 4 * 30, "output": 4 * 12}
    assert spent(me) == {"requests": 4, "usd": pytest.approx(2 * 0.054 + 2 * 0.54)} | tokens


def test_the_value_is_nowhere_that_the_run_or_the_log_can_show(me, backend, models):
    code = f"""{CALL}
import glob
print(call("/echo"), dict(os.environ))
for path in glob.glob("/proc/*/environ") + glob.glob("/proc/*/cmdline"):
    try:
        print(open(path, "rb").read())
    except OSError:
        pass
"""
    done = me.run_python(code, *backend, *models.options, "--env", "OPENAI_API_KEY")
    assert f"Echo: Bearer {'*' * len(REAL)}" in succeeded(done) and REAL not in done.stdout + done.stderr
    assert REAL not in succeeded(me.run(*models.options, "--dry-run", "--json", "true"))
    for leak in (("--env", f"COPY={REAL}", "true"), ("echo", REAL)):
        assert REAL not in refusal(me.run(*models.options, *leak))
    assert not any(REAL.encode() in path.read_bytes() for path in me.state.rglob("*") if path.is_file())


def test_it_goes_only_to_its_upstream_over_verified_tls(me, models, serve):
    elsewhere = serve(Web)
    code = f"""{CALL}
import http.client
print(call(key="guess")[0], call("/../admin")[0], call("/%2e%2e/admin")[0], call("/redirect", to="http://127.0.0.1:{elsewhere.port}/")[0])
"""
    assert succeeded(me.run_python(code, *models.options)) == "401 400 400 307\n"
    assert [path for path, *_ in models.seen] == ["/v1/redirect"] and not elsewhere.seen
    stranger = {"SSL_CERT_FILE": str(tls_for(me.outside, "localhost")[1])}
    printed = succeeded(me.run_python(CALL + "print(call())", *models.options, env=stranger))
    assert printed.startswith("(502") and "certificate verify failed" in printed and len(models.seen) == 1


def test_a_placeholder_is_good_for_one_attempt_and_worthless_after_a_stop(me, models):
    code = f"""{CALL}
if os.environ["AGENT_RUN_ATTEMPT"] == "1":
    open("old", "w").write(os.environ["OPENAI_API_KEY"])
    sys.exit(1)
print(call(key=open("old").read())[0], call()[0], os.environ["OPENAI_BASE_URL"], flush=True)
time.sleep(100)
"""
    options = (*CODING, "--grant", "network", "--restart=on-crash", "--backoff=0")
    wrapper = me.spawn("agent-run", *models.options, *options, "python", "-c", code)
    old, new, url = wrapper.stdout.readline().split()
    address = ("127.0.0.1", int(url.split("/")[2].partition(":")[2]))
    socket.create_connection(address).close()
    succeeded(me.ctl("kill", "--all"))
    assert (old, new) == ("401", "200")
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(address)


@pytest.mark.parametrize(("budget", "allowed"), [("requests=3", 3), ("tokens=100", 3), ("usd=0.1", 2)])
def test_a_budget_answers_403_and_ends_the_run(me, models, budget, allowed):
    done = me.run_python(CALL + "print(*(call()[0] for _ in range(5)))", *models.options, "--budget", budget)
    assert done.stdout.split() == ["200"] * allowed + ["403"] * (5 - allowed) and len(models.seen) == allowed
    assert done.returncode == 124 and f"the budget {budget} is spent" in done.stderr
    assert me.events("--type", "limit-exceeded")[0]["code"] == "budget"


def test_a_budget_may_be_spent_exactly_and_spans_restarts(me, models):
    options = (*models.options, "--budget", "requests=2")
    succeeded(me.run_python(CALL + "call(); call()", *options))
    done = me.run_python(
        CALL + "print(call()[0]); sys.exit(1)", *options, "--restart=on-crash", "--backoff=0"
    )
    assert (done.returncode, done.stdout.split()) == (124, ["200", "200", "403"])


def test_a_reply_without_usage_or_one_that_was_never_awaited_is_not_free(me, models):
    succeeded(me.run_python(CALL + "call('/other', text='word ' * 30)", *models.options))
    assert spent(me)["estimated"] == 1 and spent(me)["tokens"] > 42 and spent(me)["usd"] > 0
    wrapper = me.spawn("agent-run", *models.options, "python", "-c", CALL + "call('/hang', text='x' * 3000)")
    wait_until(lambda: len(models.seen) == 2)
    succeeded(me.ctl("kill", "--all"))
    assert wrapper.wait(60) == 123 and spent(me)["tokens"] > 1000


def test_a_sub_agents_calls_count_against_its_parent(me, models):
    child = "agent-run --grant secret:OPENAI_API_KEY python child.py"
    me.write("child.py", CALL + "print(call()[0], call()[0], flush=True)")
    script = f"trap '' TERM; {child}; {child}"
    done = me.run_shell(script, *models.options, "--grant", "delegate", "--budget", "requests=3")
    assert done.returncode == 124 and done.stdout.split()[:3] == ["200"] * 3 and len(models.seen) == 3, (
        done.stderr
    )
    assert [run["spent"]["requests"] for run in me.ps("-a")] == [3, 2, 1]


def test_what_cannot_work_is_refused(me, models):
    assert "not set" in refusal(me.run(*models.options, "true", env={"OPENAI_API_KEY": ""}))
    assert "[secrets.OTHER]" in refusal(me.run("--grant", "secret:OTHER", "true"))
    own = {"OPENAI_BASE_URL": "http://gateway.invalid/v1"}
    assert "in the clear" in refusal(me.run(*BOTH, "true", env=own))
    own = {"OPENAI_BASE_URL": "https://gateway.invalid/v1"}
    assert "only to https://gateway.invalid/v1" in succeeded(me.run(*BOTH, "--dry-run", "true", env=own))


def test_parallel_calls_do_not_overrun_a_budget(me, models):
    code = (
        "from concurrent.futures import ThreadPoolExecutor as P; list(P(20).map(lambda _: call(), range(20)))"
    )
    assert me.run_python(CALL + code, *models.options, "--budget", "tokens=100").returncode == 124
    assert len(models.seen) == 3


def test_a_budget_in_usd_needs_no_prices_and_a_tokens_holder_cannot_set_them(account, backend, serve):
    account.environment |= {
        "OPENAI_API_KEY": REAL,
        "OPENAI_BASE_URL": f"http://127.0.0.1:{serve(Models).port}",
    }
    free = (
        "--profile",
        account.write(account.outside / "free.toml", "prices.gpt-4o = {input = 0, output = 0}"),
    )
    terms = ("--grant", "secret:OPENAI_API_KEY", "--budget", "usd=0.0003")
    token = account.write(account.outside / "token", succeeded(account.ctl("token", "mint", *terms)))
    code = CALL + "print(*(call(model='gpt-4o')[0] for _ in range(3)))"
    assert succeeded(account.run_python(code, *backend, *free, *terms)) == "200 200 200\n"
    done = account.run_python(code, *backend, *free, "--token", token)
    assert (done.returncode, done.stdout) == (124, "200 200 403\n")
    assert spent(account)["usd"] == pytest.approx(2 * (30 * 2.5 + 12 * 10) / 1e6)


def test_a_run_is_warned_once_of_a_price_that_is_a_guess(me, serve):
    me.environment |= {"OPENAI_API_KEY": REAL, "OPENAI_BASE_URL": f"http://127.0.0.1:{serve(Models).port}"}
    code = CALL + "[call(model=name) for name in ('gpt-4o', 'own\\x1b[2J', 'other')]"
    done = me.run_python(code, "--grant", "secret:OPENAI_API_KEY", "--budget", "usd=99")
    assert done.returncode == 0 and done.stderr.count("[prices]") == 1 and "\x1b" not in done.stderr
    assert [event["model"] for event in me.events("--type", "budget-warning")] == ["own\x1b[2J"]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_price_table_is_loaded_only_for_a_budget_in_usd(me, models):
    def has_loaded_it(budget):
        code = CALL + "print(call(model='gpt-4o')[0], flush=True); input()"
        wrapper = me.spawn("agent-run", *models.options, "--budget", budget, "python", "-c", code, stdin=PIPE)
        assert wrapper.stdout.readline() == "200\n"
        children = Path(f"/proc/{wrapper.pid}/task/{wrapper.pid}/children").read_text().split()
        (proxy,) = (pid for pid in children if b"proxy.process" in Path(f"/proc/{pid}/cmdline").read_bytes())
        is_loaded = "pydantic_core" in Path(f"/proc/{proxy}/maps").read_text()
        wrapper.communicate("\n", 60)
        return is_loaded

    assert (has_loaded_it("tokens=1m"), has_loaded_it("usd=9")) == (False, True)
