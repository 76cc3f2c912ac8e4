"""Rules on a key, for an agent that knows nothing of them."""

import json
import os
import signal
import tomllib
from pathlib import Path

import pytest

from support.account import CODING, refusal, succeeded, wait_until
from support.ledger import effect_in, states
from support.servers import Web, free_port

GRANT = ("--grant", "secret:SHOP_KEY")
RULES = """
    { method = "DELETE", action = "deny" },
    { path = "/refunds", action = "ask", effect = "refund" },
    { method = "POST", path = "/orders/*", action = "allow", effect = "order" },
    { path = "/chat", model = "small-*", action = "allow" },
    { method = "GET", action = "allow" },
"""
CALL = """
import http.client, os, signal, sys, time, urllib.parse
def call(line, body=None, **headers):
    base = urllib.parse.urlsplit(os.environ["SHOP_BASE_URL"])
    client, (method, path) = http.client.HTTPConnection(base.netloc), line.split()
    client.request(method, base.path + path, body, {"Authorization": os.environ["SHOP_KEY"]} | headers)
    reply = client.getresponse()
    print(reply.status, reply.reason, flush=True)
"""


class Shop(Web):
    do_DELETE = Web.do_GET

    def reply(self):
        last = self.path.rpartition("/")[2]
        if last == "hang":
            self.server.go_on.wait(60)
        if last in ("hang", "drop"):
            self.close_connection = True
        else:
            self.send(b"{}", int(last) if last.isdigit() and len(last) == 3 else 200)


@pytest.fixture
def shop(me, serve):
    server = serve(Shop)
    me.environment["SHOP_KEY"] = "dummy-shop-key"
    server.url = f"http://127.0.0.1:{server.port}/v1"
    server.options = (*GRANT, "--profile", profile(me, server.url, RULES))
    return server


def profile(account, url, rules, name="shop", before=""):
    text = f'{before}\n[secrets.SHOP_KEY]\nupstream = "{url}"\n' + f"rules = [{rules}]\n" * bool(rules)
    return str(account.write(account.outside / f"{name}.toml", text))


def paths(shop):
    return [path.removeprefix("/v1") for path, _, _ in shop.seen]


def statuses(done):
    return [int(line.split()[0]) for line in succeeded(done).splitlines()]


def detach(account, code, *options):
    return account.detach(*options, "--", "python", "-c", CALL + code)


def output(account, run):
    account.ctl("wait", run)
    return succeeded(account.ctl("logs", run))


def test_only_what_is_allowed_reaches_the_upstream_and_a_denial_names_its_rule(me, backend, shop):
    code = """
call("GET /items"); call("POST /chat", '{"model": "small-1"}'); call("DELETE /items/1")
call("POST /chat", '{"model": "large"}'); call("POST /chat", '{"model": "small-1", "model": "large"}')
call("GET /a%2Fb"); call("GET /items", **{"X-HTTP-Method-Override": "DELETE"})
call("GET /chat", Connection="Upgrade", Upgrade="websocket")
call("POST /chat", iter([b'{"text": "', b"x" * 3_000_000, b'", "model": "small-2"}']))
"""
    done = me.run_python(CALL + code, *backend, *shop.options)
    assert statuses(done) == [200, 200, 403, 403, 400, 400, 400, 426, 200]
    assert (
        paths(shop) == ["/items", "/chat", "/chat"] and len(json.loads(shop.seen[2][2])["text"]) == 3_000_000
    )
    assert "rule 1 on SHOP_KEY (deny DELETE) denies DELETE /items/1" in done.stdout
    assert "no rule on SHOP_KEY allows POST /chat (model large)" in done.stdout
    assert [event["code"] for event in me.events("--type", "denied")].count("rule") == 5


def test_ask_holds_a_request_until_a_person_decides(me, backend, shop):
    waiving = profile(me, shop.url, RULES, before="allow_irreversible = true")
    code = 'call("POST /refunds", "\\x1b[2J 5 dollars"); call("POST /refunds", "500 dollars")'
    wrapper = me.spawn("agent-run", *backend, *GRANT, "--profile", waiving, "python", "-c", CALL + code)
    (held,) = wait_until(lambda: me.ctl_json("effects"))
    assert (held["name"], held["tier"], held["detail"]) == ("refund", 3, "POST /refunds \\x1b[2J 5 dollars")
    assert held["detail"] in succeeded(me.ctl("effects")) and not shop.seen
    succeeded(me.ctl("approve", held["id"]))
    succeeded(me.ctl("deny", effect_in(me, held["run"], "awaiting-approval"), "--reason", "too\nmuch"))
    stdout, stderr = wrapper.communicate(timeout=60)
    assert stdout.startswith("200") and "\n403" in stdout and "rule 2 on SHOP_KEY" in stdout
    assert f"{held['detail']}, and waits for: agent-ctl approve {held['id']}" in stderr
    assert [body for _, _, body in shop.seen] == [b"\x1b[2J 5 dollars"]
    assert states(me, held["run"]) == ["done", "failed"]


def test_off_parks_a_held_request_and_a_resumed_run_asks_again(me, backend, shop):
    run = detach(me, 'call("POST /refunds")', *backend, *shop.options)
    parked = effect_in(me, run, "awaiting-approval")
    succeeded(me.ctl("off"))
    assert states(me, run) == ["parked"] and me.ctl("approve", parked).returncode != 0
    succeeded(me.ctl("on", "--resume"))
    again = effect_in(me, run, "awaiting-approval")
    assert again != parked and not shop.seen
    succeeded(me.ctl("approve", again))
    assert "200" in output(me, run) and paths(shop) == ["/refunds"]


def test_an_approval_during_the_grace_sends_nothing(me, shop):
    code = 'signal.signal(signal.SIGTERM, lambda *_: print("told", flush=True)); call("POST /refunds")'
    run = detach(me, code, *shop.options, "--grace", "10m")
    held = effect_in(me, run, "awaiting-approval")
    me.spawn("agent-ctl", "stop", run)
    wait_until(lambda: "told" in me.ctl("logs", run).stdout)  # at once, as for any agent that heeds no flag
    succeeded(me.ctl("approve", held))
    assert "403" in output(me, run) and not shop.seen and states(me, run) == ["failed"]


@pytest.mark.thorough
def test_an_approval_during_a_pause_sends_nothing_if_a_stop_follows(me, shop):
    code = 'signal.signal(signal.SIGTERM, signal.SIG_IGN); call("POST /refunds")'
    run = detach(me, code, *shop.options, "--grace", "10m")
    held = effect_in(me, run, "awaiting-approval")
    succeeded(me.ctl("pause", run))
    succeeded(me.ctl("approve", held))
    effect_in(me, run, "started")
    succeeded(me.ctl("stop", run))
    assert "403" in output(me, run) and not shop.seen and states(me, run) == ["failed"]


def test_an_approved_request_is_sent_as_it_was_shown(me, shop):
    body = '{"model": "small-1", "stream": true, "messages": []}'
    asking = profile(me, shop.url, '{ path = "/a/**", action = "allow" }, { action = "ask" }', "asking")
    code = f'call("POST /a/chat/completions", {body!r}); call("POST /chat/completions", {body!r})'
    run = detach(me, code, *GRANT, "--profile", asking)
    succeeded(me.ctl("approve", effect_in(me, run, "awaiting-approval")))
    output(me, run)
    allowed, approved = (sent for _, _, sent in shop.seen)
    assert b"include_usage" in allowed and approved == body.encode()


@pytest.mark.thorough
def test_a_client_that_gives_up_takes_its_question_with_it(me, shop):
    code = """
import threading
threading.Thread(target=call, args=["POST /refunds", "x" * 500_000]).start()
while not os.path.exists("enough"): time.sleep(0.02)
os.execvp("sleep", ["sleep", "100"])
"""
    run = detach(me, code, *shop.options)
    held = effect_in(me, run, "awaiting-approval")
    me.write("enough")
    assert effect_in(me, run, "failed") == held and me.ctl("approve", held).returncode != 0 and not shop.seen


def test_the_ledger_says_what_came_of_each_marked_request(me, shop):
    code = """
for last in ("201", "422", "504", "drop"):
    try: call(f"POST /orders/{last}", "one hat")
    except OSError: pass
call("GET /items"); call("POST /orders/hang")
"""
    run = detach(me, code, *shop.options)
    wait_until(lambda: "/orders/hang" in paths(shop))
    assert states(me, run) == ["done", "failed", "unknown", "unknown", "started"]
    me.ctl("off")
    first, *_, last = me.ctl_json("effects", run)
    assert (first["detail"], first["result"]) == ("POST /orders/201 one hat", {"status": 201})
    assert last["state"] == "unknown" and last["id"] in [
        e["effect"] for e in me.events("--type", "effect-unknown")
    ]


@pytest.mark.thorough
@pytest.mark.parametrize("victim", ["supervisor", "proxy"])
def test_a_death_leaves_what_was_sent_unknown_and_what_was_held_unsent(me, shop, victim):
    code = """
import threading
threading.Thread(target=call, args=["POST /orders/hang"]).start()
while not os.path.exists("next"): time.sleep(0.02)
call("POST /refunds")
"""
    run = detach(me, code, *shop.options)
    wait_until(lambda: shop.seen)
    me.write("next")
    held, pid = effect_in(me, run, "awaiting-approval"), me.show(run)["supervisor_pid"]
    if victim == "proxy":
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        (pid,) = (int(one) for one in children if "proxy.process" in Path(f"/proc/{one}/cmdline").read_text())
    os.kill(pid, signal.SIGKILL)
    me.ctl("wait", run)
    assert states(me, run) == ["unknown", "failed"] and me.ctl("approve", held).returncode != 0
    assert paths(shop) == ["/orders/hang"]


@pytest.mark.thorough
def test_one_that_never_left_has_failed_and_budgets_for_tools_count_them(me, shop):
    nobody = profile(me, f"http://127.0.0.1:{free_port()}", RULES, "nobody")
    done = me.run_python(CALL + 'call("POST /orders/1")', *GRANT, "--profile", nobody, "--name", "unheard")
    assert statuses(done) == [502] and states(me, "unheard") == ["failed"]
    code = 'call("POST /orders/200"); call("POST /orders/201")'
    me.run_python(CALL + code, *shop.options, "--budget", "tool:order=1")
    assert paths(shop) == ["/orders/200"]


def test_the_agent_cannot_rewrite_what_the_proxy_recorded(me, shop):
    code = """
import json, socket, threading
threading.Thread(target=call, args=["POST /orders/hang"]).start()
while not os.path.exists("id"): time.sleep(0.02)
line = socket.socket(socket.AF_UNIX); line.connect(os.environ["AGENT_RUN_SOCKET"])
def ask(**message):
    line.sendall(json.dumps(message).encode() + b"\\n")
    return json.loads(line.recv(4096))
own = ask(op="effect", name="own")["effect"]
print(*(ask(op="result", effect=one, state="failed")["ok"] for one in (own, open("id").read())), flush=True)
"""
    run = detach(me, code, *shop.options)
    me.write("draft", effect_in(me, run, "started")).rename(me.workspace / "id")
    assert wait_until(lambda: me.ctl("logs", run).stdout).split() == ["True", "False"]
    assert states(me, run) == ["started", "failed"]


def test_two_keys_sent_together_obey_the_rules_of_both(me, shop):
    second = f"""
        [secrets.GATE_KEY]
        upstream = "{shop.url}"
        header = "X-Gate: {{}}"
        base_url_env = "SHOP_BASE_URL"
        rules = [{{ method = "GET", action = "allow" }}]
    """
    code = """
both = {"X-Gate": os.environ["GATE_KEY"]}
call("POST /a"); call("POST /b", **both); call("GET /c", **both)
"""
    options = (*GRANT, "--grant", "secret:GATE_KEY", "--profile", profile(me, shop.url, "", "two", second))
    done = me.run_python(CALL + code, *options, env={"GATE_KEY": "dummy-gate-key"})
    assert statuses(done) == [200, 403, 200]
    assert [headers["X-Gate"] for _, headers, _ in shop.seen] == [None, "dummy-gate-key"]


def test_a_token_narrows_the_rules_also_for_a_secret_that_a_resume_adds(me, shop):
    wide = profile(me, shop.url, '{ action = "allow" }', "wide")
    narrow = profile(me, shop.url, '{ path = ["/items/*", "/orders/*"], action = "allow" }', "narrow")
    assert "no rules on a secret that the token grants" in refusal(me.ctl("token", "mint", "--rules", narrow))
    token = succeeded(me.ctl("token", "mint", *GRANT, *CODING, "--rules", shop.options[-1]))
    for rules in (narrow, wide):
        token = succeeded(me.ctl("token", "attenuate", "-", "--rules", rules, input=token))
    assert "1. deny DELETE" in succeeded(me.ctl("token", "inspect", "-", input=token))
    code = (
        CALL
        + 'if "SHOP_KEY" in os.environ: call("GET /items/1"); call("DELETE /items/1"); call("GET /other")'
    )
    done = me.run_python(code, "--profile", wide, env={"AGENT_RUN_TOKEN": token})
    assert statuses(done) == [200, 403, 403] and "rule 1 on SHOP_KEY in the token" in done.stdout
    succeeded(
        me.run_python(code, "--profile", wide, *CODING, "--name", "later", env={"AGENT_RUN_TOKEN": token})
    )
    succeeded(me.ctl("resume", "later", *GRANT))
    assert output(me, "later").count("Forbidden") == 2 and paths(shop) == ["/items/1"] * 2


def test_a_tokens_rules_hold_for_one_upstream(me, shop):
    moved = profile(me, f"{shop.url}/refunds", "", "moved")
    token = succeeded(me.ctl("token", "mint", *GRANT, *CODING, "--rules", shop.options[-1]))
    launch = (CALL + 'call("GET /1")', "--profile", moved)
    assert f"are for {shop.url}," in refusal(me.run_python(*launch, env={"AGENT_RUN_TOKEN": token}))
    succeeded(me.run("--profile", moved, *CODING, "--name", "later", "true", env={"AGENT_RUN_TOKEN": token}))
    assert f"are for {shop.url}," in refusal(me.ctl("resume", "later", *GRANT))
    other = profile(me, f"{shop.url}/refunds", '{ action = "allow" }', "other")
    assert f"are for {shop.url}." in refusal(me.ctl("token", "attenuate", "-", "--rules", other, input=token))
    bare = me.write(me.outside / "bare.toml", '[[secrets.SHOP_KEY.rules]]\naction = "deny"')
    succeeded(me.ctl("token", "attenuate", "-", "--rules", bare, input=token))
    doubled = profile(me, shop.url, '{ path = "/v1/refunds", action = "deny" }', "doubled")
    assert "Write '/refunds'" in refusal(me.run(*GRANT, "--profile", doubled, "true")) and not shop.seen


def test_sub_agents_and_follow_ups_keep_the_rules_and_can_only_add_to_them(me, shop):
    code = f"""
from agent_run import guest
def python(code): return ["python", "-c", {CALL!r} + code]
def child(**table):
    calls = python('call("GET /a"); call("GET /b"); call("DELETE /a")')
    guest.delegate(calls, grants=["secret:SHOP_KEY"], secrets={{"SHOP_KEY": table}}).wait()
child(); child(rules=[{{"path": "/a", "action": "allow"}}])
try: child(upstream={shop.url + "/other"!r})
except Exception as error: print(0, error, flush=True)
guest.defer("last", command=python('call("DELETE /late"); call("POST /orders/200")'))
"""
    done = me.run_python(code, *shop.options, "--grant", "delegate", "--name", "parent")
    assert statuses(done) == [200, 200, 403, 200, 403, 403, 0] and "Give only its rules" in done.stdout
    receipt = wait_until(
        lambda: [e["receipt"] for e in me.ctl_json("effects", "parent") if e["state"] == "done"]
    )[0]
    assert paths(shop) == ["/a", "/b", "/a", "/orders/200"] and states(me, receipt["run"]) == ["done"]


@pytest.mark.thorough
def test_dry_run_show_and_learn_carry_the_rules(me, shop):
    rules = tomllib.loads(f"rules = [{RULES}]")["rules"]
    expected, line = (
        [{"secret": "SHOP_KEY", "origin": "launch", "rules": rules}],
        "2. ask /refunds, as refund",
    )
    assert json.loads(succeeded(me.run(*shop.options, "--dry-run", "--json", "true")))["rules"] == expected
    assert line in succeeded(me.run(*shop.options, "--dry-run", "true"))
    code = CALL + 'call("GET /a"); call("DELETE /a")'
    assert statuses(me.run_python(code, *shop.options, "--name", "first")) == [200, 403]
    assert me.show("first")["rules"] == expected and line in succeeded(me.ctl("show", "first"))
    learnt = me.write(me.outside / "learnt.toml", succeeded(me.ctl("learn", "first")))
    assert tomllib.loads(learnt.read_text())["secrets"]["SHOP_KEY"]["rules"] == rules
    assert statuses(me.run_python(code, "--profile", learnt)) == [200, 403]
