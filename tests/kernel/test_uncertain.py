"""What may or may not have happened is never repeated, hidden or deleted."""

import json
import socket
import struct
import sys

import pytest

from support.account import CODING, SECRET, succeeded, wait_until
from support.agents import agent
from support.cases import extra
from support.ledger import detach, effect_in, notes, states
from support.servers import Web, free_port


class Shop(Web):
    """The first part of the path is the status to answer with, or a way to fail."""

    def reply(self):
        how = self.path.split("/")[1]
        if how.isdigit():
            return self.send({"error": {"message": "no"}}, int(how))
        self.close_connection = True
        if how == "half":
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 100\r\n\r\n{")
        elif how == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()
        elif how == "silence":
            self.server.go_on.wait(60)


CLIENTS = {
    "urllib": """
        import urllib.request
        def post(url, timeout): urllib.request.urlopen(url, b"{}", timeout).read()
    """,
    "httpx": """
        import httpx
        client = httpx.Client()
        def post(url, timeout): client.post(url, json={}, timeout=timeout).raise_for_status()
    """,
    "openai": """
        import openai
        client = openai.OpenAI(api_key="dummy", base_url="http://127.0.0.1:1", max_retries=0)
        def post(url, timeout):
            client.with_options(base_url=url, timeout=timeout).chat.completions.create(model="m", messages=[])
    """,
}
TRIES_EACH = """
        import contextlib, json, sys
        from agent_run import guest
        for name, url in json.loads(sys.argv[1]).items():
            with contextlib.suppress(Exception), guest.effect(name):
                post(url, 0.3 if name == "silence" else 60)
"""
UNKNOWN = ["408", "500", "502", "503", "504", "524", "hang-up", "half", "reset", "silence"]
FAILED = ["400", "401", "404", "409", "429"]


def results(account, run="job"):
    return {effect["name"]: effect["state"] for effect in account.ctl_json("effects", run)}


def try_each(account, client, urls, *options):
    code = f"if True:{CLIENTS[client]}{TRIES_EACH}"
    python = "python" if client == "urllib" else sys.executable
    succeeded(account.run("--name=job", *options, python, "-c", code, json.dumps(urls)))
    return results(account)


@pytest.mark.parametrize("client", ["urllib", extra("httpx"), extra("openai")])
@pytest.mark.parametrize("way", ["direct", extra("granted port")])
def test_a_call_has_failed_only_if_the_server_cannot_have_acted(me, serve, client, way):
    port, closed = serve(Shop).port, free_port()
    urls = {how: f"http://127.0.0.1:{port}/{how}" for how in (*UNKNOWN, *FAILED, "200")}
    expected = dict.fromkeys(UNKNOWN, "unknown") | dict.fromkeys(FAILED, "failed") | {"200": "done"}
    if way == "direct":
        urls["refused"], expected["refused"] = f"http://127.0.0.1:{closed}/", "failed"
    grant = "network" if way == "direct" else f"network:localhost:{port}"
    assert try_each(me, client, urls, "--grant", grant) == expected


@pytest.mark.parametrize("way", ["granted port", "secret"])
@pytest.mark.thorough
def test_behind_the_proxy_a_refused_connection_looks_like_any_gateway_failure(me, way):
    url = f"http://127.0.0.1:{(closed := free_port())}"
    profile = me.write(me.outside / "p.toml", f'secrets.SHOP_API_KEY.upstream = "{url}"')
    me.environment["SHOP_API_KEY"] = SECRET
    code = f"""
        import urllib.request as u
        headers = dict(Authorization="Bearer " + os.environ.get("SHOP_API_KEY", ""))
        with guest.effect("charge"):
            u.urlopen(u.Request(os.environ.get("SHOP_BASE_URL", "{url}") + "/charge", b"5", headers))
    """
    grant = "secret:SHOP_API_KEY" if way == "secret" else f"network:localhost:{closed}"
    done = me.run("--name=job", "--profile", profile, "--grant", grant, *agent(code))
    assert results(me) == {"charge": "unknown"}, done.stderr


RAISES = """
    import asyncio, concurrent.futures, subprocess, urllib.error
    def http(status): return urllib.error.HTTPError("http://shop.example.com", status, "no", {}, None)
    def caused(outer, inner):
        outer.__cause__ = inner
        return outer
    def while_handling(outer, inner):
        outer.__context__ = inner
        return outer
    def in_a_circle():
        first, second = ValueError(), ValueError()
        return caused(first, caused(second, first))
    def group(*errors): return ExceptionGroup("several", list(errors))
    for expression in sys.argv[1:]:
        error = eval(expression)
        try:
            with guest.effect(expression):
                raise error
        except BaseException as caught:
            assert caught is error
"""
ERRORS = {
    "ValueError()": "failed",
    "ConnectionRefusedError()": "failed",
    "in_a_circle()": "failed",
    "caused(RuntimeError(), http(404))": "failed",
    "caused(RuntimeError(), ConnectionRefusedError())": "failed",
    "group(http(400), ValueError())": "failed",
    "subprocess.CalledProcessError(1, 'x')": "failed",
    "caused(RuntimeError(), http(504))": "unknown",
    "while_handling(KeyError(), http(500))": "unknown",
    "caused(RuntimeError(), caused(OSError(), TimeoutError()))": "unknown",
    "while_handling(ConnectionRefusedError(), http(503))": "unknown",
    "caused(RuntimeError(), while_handling(http(429), http(504)))": "unknown",
    "group(http(400), http(502))": "unknown",
    "group(ValueError(), group(caused(RuntimeError(), http(408))))": "unknown",
    "group(ConnectionRefusedError(), ConnectionResetError())": "unknown",
    "group(ConnectionRefusedError(), type('ReadError', (Exception,), {})())": "unknown",
    "caused(RuntimeError(), group(TimeoutError()))": "unknown",
    "RuntimeError(http(504))": "unknown",  # as after a loop of retries
    "BaseExceptionGroup('several', [KeyboardInterrupt()])": "unknown",
    "caused(RuntimeError(), asyncio.CancelledError())": "unknown",
    "subprocess.TimeoutExpired('x', 1)": "unknown",
    "subprocess.CalledProcessError(-9, 'x')": "unknown",
    "subprocess.CalledProcessError(137, 'sh -c x')": "unknown",
    "subprocess.CalledProcessError(124, 'timeout 1 x')": "unknown",
    "subprocess.CalledProcessError(22, ['curl', '-f'])": "unknown",
    "subprocess.CalledProcessError(7, ['curl', '-f'])": "failed",
    "__import__('http.client').client.BadStatusLine('HTT')": "unknown",
}


def test_an_error_is_judged_by_all_that_it_wraps_and_groups(me):
    succeeded(me.run("--name=job", *agent(RAISES), *ERRORS))
    assert results(me) == ERRORS


@pytest.mark.parametrize(("status", "calls"), [(504, 1), extra(429, 4)])
def test_only_a_call_that_failed_for_certain_is_made_again(me, serve, status, calls):
    shop = serve(Shop)
    code = f"""
        import urllib.request
        with guest.effect("charge", key="order"):
            urllib.request.urlopen("http://127.0.0.1:{shop.port}/{status}", b"5")
    """
    options = (
        "--restart=on-crash",
        "--backoff=0",
        "--max-restarts=1",
        f"--grant=network:localhost:{shop.port}",
    )
    assert me.run("--name=job", *options, *agent(code)).returncode == 1
    succeeded(me.ctl("resume", "job"))
    assert me.ctl("wait", "job").returncode == 1 and len(shop.seen) == calls


CUT_SHORT = """
    if guest.last_checkpoint() is None:
        guest.checkpoint(1)
        with guest.effect("certain"):
            pass
        with guest.effect("wire-money", key="k"):
            mark("up")
            time.sleep(60)
    mark("up")
    time.sleep(60)
"""


def told(account, form, *command):
    """The ids of the effects that the command reports as unknown."""
    done = account.ctl(*command, *["--json"] * (form == "json"))
    succeeded(done)
    if form == "json":
        return json.loads(done.stdout)["unknown_effects"]
    lines = [line for line in (done.stdout + done.stderr).splitlines() if "unknown" in line]
    assert all("wire-money" in line for line in lines)
    return [line.partition("agent-ctl resolve ")[2].split()[0] for line in lines]


@pytest.mark.parametrize("form", ["text", "json"])
@pytest.mark.parametrize(("stop", "go_on"), [("off", "on"), ("kill", "resume"), extra("stop", "resume")])
def test_every_command_on_the_way_tells_of_an_unknown_effect(me, form, stop, go_on):
    run = detach(me, CUT_SHORT, "--grace=0.1")
    assert told(me, form, "status") == [], "it is still under way"
    at_the_stop = told(me, form, stop, *[run] * (stop != "off"))
    unknown = [effect_in(me, run, "unknown")]
    assert at_the_stop == told(me, form, "status") == unknown
    assert told(me, form, go_on, run if go_on == "resume" else "--resume") == unknown
    wait_until(lambda: notes(me) == ["up", "up"])
    assert told(me, form, "status") == unknown
    succeeded(me.ctl("resolve", *unknown, "failed"))
    assert told(me, form, "status") == told(me, form, "off") == []


@pytest.mark.parametrize("ending", ["os._exit(0)", "os._exit(1)", "lost"])
@pytest.mark.thorough
def test_status_tells_of_one_that_no_operator_caused(me, ending):
    code = f"with guest.effect('wire-money'): say('up'); until(lambda: os.path.exists('go')); {ending}"
    wrapper, run = me.start(*agent(code))
    wrapper.kill() if ending == "lost" else me.write("go")
    wrapper.wait(60)
    assert told(me, "json", "status") == [effect_in(me, run["id"], "unknown")]
    assert len(me.events("--type", "effect-unknown")) == 1


@pytest.mark.thorough
def test_off_tells_of_a_deferred_command_that_it_cut_short(me):
    run = detach(me, "guest.defer('wire-money', command=['sh', '-c', 'echo up >>notes; sleep 60'])")
    at_the_stop = told(me, "json", "off")
    assert at_the_stop == [effect_in(me, run, "unknown")]


FAILS_ONCE = "['sh', '-c', 'test -e mended']"
WAITS = "mark('up'); until(lambda: os.path.exists('go'))"
# For each kind: the agent, the commands that leave it unsettled, and those that settle it.
UNSETTLED = {
    "unknown effect": (f"with guest.effect('x'): {WAITS}", ["kill RUN"], ["resolve EFFECT done"]),
    "unknown effect, undone": (
        f"with guest.effect('x', compensate=['true']): {WAITS}",
        ["kill RUN"],
        ["compensate RUN"],
    ),
    "parked approval": (
        "mark('up')\nwith guest.effect('x', tier=3): pass",
        ["off", "on"],
        ["deny EFFECT"],
    ),
    "failed counter-action": (
        f"with guest.effect('x', compensate={FAILS_ONCE}): pass\n{WAITS}",
        ["kill RUN", "compensate RUN"],
        ["compensate RUN --retry"],
    ),
    "parked claim": (f"guest.claim('x', release=['true']); {WAITS}", ["off"], ["on"]),
    "failed release": (
        f"guest.claim('x', release={FAILS_ONCE}); {WAITS}",
        ["off", "on"],
        ["compensate RUN --retry"],
    ),
    "parked outbox": (f"guest.defer('x', command=['true']); {WAITS}", ["off --drain", "GO"], ["on"]),
    "outbox of a run that can be resumed": (
        f"guest.defer('x', command=['true']); {WAITS}",
        ["off"],
        ["kill RUN"],
    ),
}
USUAL = [("parked approval", "settled"), ("unknown effect", "forced"), ("failed counter-action", "settled")]


@pytest.mark.parametrize(
    ("kind", "way_out"),
    [
        (kind, way) if (kind, way) in USUAL else extra(kind, way)
        for kind in UNSETTLED
        for way in ("settled", "forced")
    ],
)
def test_gc_keeps_a_run_until_it_is_settled_or_forced(me, kind, way_out):
    code, to_unsettle, to_settle = UNSETTLED[kind]
    tidy = detach(me, "with guest.effect('x', compensate=['true']): mark('up')")
    succeeded(me.ctl("wait", tidy))
    run = detach(me, code)
    (effect,) = wait_until(lambda: me.ctl_json("effects", run))

    def do(lines):
        for line in lines:
            if line == "GO":
                me.write("go")
                line = "wait RUN"
            done = me.ctl(*line.replace("RUN", run).replace("EFFECT", effect["id"]).split())
            assert done.returncode in (0, 1), done.stderr

    def remembered():
        return [one["id"] for one in me.ps("-a") if not one["for_run"]]

    do(to_unsettle)
    before = states(me, run), me.types("--run", run)
    assert me.ctl_json("gc", "--older-than=0")["kept"] == remembered() == [run]
    assert run in succeeded(me.ctl("gc", "--older-than=0"))
    assert (states(me, run), me.types("--run", run)) == before and me.state_file(f"logs/{run}.log")
    if way_out == "settled":
        me.write("mended")
        do(to_settle)
    assert me.ctl_json("gc", "--older-than=0", *["--force"] * (way_out == "forced"))["kept"] == []
    status = me.ctl_json("status")
    assert remembered() == status["unknown_effects"] == status["claims_owed"] == status["outbox_owed"] == []


@pytest.mark.thorough
def test_a_run_that_gc_kept_still_comes_back_at_on_resume(me):
    run = detach(me, CUT_SHORT)
    succeeded(me.ctl("off"))
    assert me.ctl_json("gc", "--older-than=0")["kept"] == [run]
    assert me.ctl_json("on", "--resume")["resumed"] == [run]


def awaiting(code):
    return agent(f"import asyncio, contextlib\nasync def main():{code}\nasyncio.run(main())")


def test_async_with_records_what_with_does(me):
    code = """
        async with guest.effect("done", key="a") as effect:
            await asyncio.sleep(0)
            effect.result = 7
        async with guest.effect("done", key="a") as effect:
            assert (effect.already_done, effect.result) == (True, 7)
        with contextlib.suppress(ValueError):
            async with guest.effect("failed"):
                raise ValueError

        async def hangs(name, has_begun):
            async with guest.effect(name, key=name):
                has_begun.set()
                await asyncio.sleep(60)
        for name in ("cancelled", "did happen", "did not happen", "plain check"):
            task = asyncio.create_task(hangs(name, has_begun := asyncio.Event()))
            await has_begun.wait()
            task.cancel()
            await asyncio.wait([task])
            assert task.cancelled()
        with contextlib.suppress(guest.UnknownEffect):
            async with guest.effect("cancelled", key="cancelled"):
                sys.exit("it was repeated")

        async def answer(has_happened):
            await asyncio.sleep(0)
            return has_happened
        checks = {"did happen": lambda: answer(True), "did not happen": lambda: answer(False)}
        for name, check in (checks | {"plain check": lambda: True}).items():
            async with guest.effect(name, key=name, check=check) as effect:
                assert effect.already_done == (name != "did not happen")
        class Later:
            def __await__(self): yield
        with contextlib.suppress(TypeError), guest.effect("cancelled", key="cancelled", check=Later):
            sys.exit("an answer that was not awaited was taken for a yes")
    """
    succeeded(me.run("--name=job", *awaiting(code)))
    assert [(effect["name"], effect["state"]) for effect in me.ctl_json("effects", "job")] == [
        ("done", "done"),
        ("failed", "failed"),
        ("cancelled", "unknown"),
        ("did happen", "done"),
        ("did not happen", "failed"),
        ("plain check", "done"),
        ("did not happen", "done"),
    ]


def test_the_loop_goes_on_while_effects_wait_for_approval(me):
    code = """
        async def ask(name):
            try:
                async with guest.effect(name, tier=3):
                    say(name, "ran")
            except guest.Refused as refusal:
                say(name, refusal.code)
        tasks = [asyncio.create_task(ask(name)) for name in ("approved", "denied", "cancelled")]
        await asyncio.sleep(0)
        async with guest.effect("meanwhile"):
            say("up")
        await asyncio.gather(*tasks[:2])
        tasks[2].cancel()
        await asyncio.sleep(60)
    """
    wrapper, _ = me.start("--name=job", *awaiting(code))
    ids = wait_until(
        lambda: len(found := {e["name"]: e["id"] for e in me.ctl_json("effects")}) == 3 and found
    )
    succeeded(me.ctl("deny", ids["denied"]))
    assert wrapper.stdout.readline() == "denied denied\n"
    succeeded(me.ctl("approve", ids["approved"]))
    assert wrapper.stdout.readline() == "approved ran\n"
    wait_until(lambda: me.ctl_json("effects") == [])
    assert results(me) == {"approved": "done", "denied": "failed", "cancelled": "failed", "meanwhile": "done"}
    assert me.ctl("approve", ids["cancelled"]).returncode == 125


@pytest.mark.thorough
def test_many_tasks_each_have_their_own_effect_and_leave_nothing_open(me):
    code = """
        async def one(number):
            async with guest.effect("send", key=str(number)) as effect:
                await asyncio.sleep(0.01)
                effect.result = number
        before = os.listdir("/proc/self/fd")
        await asyncio.gather(*map(one, range(150)))
        assert os.listdir("/proc/self/fd") == before
    """
    succeeded(me.run("--name=job", *awaiting(code)))
    found = {(effect["key"], effect["result"], effect["state"]) for effect in me.ctl_json("effects", "job")}
    assert found == {(str(number), number, "done") for number in range(150)}


DECORATED = """
    import asyncio, contextlib
    @guest.effect("plain")
    def divide(a, b=1):
        "Its own words."
        return a / b
    @guest.effect("awaited")
    async def later(error=None):
        await asyncio.sleep(0)
        if error:
            raise error
        return 5
    async def main():
        assert await asyncio.gather(later(), later()) == [5, 5]
        with contextlib.suppress(TimeoutError):
            await later(TimeoutError())
    assert (divide(6, b=2), divide.__name__, divide.__doc__) == (3, "divide", "Its own words.")
    with contextlib.suppress(ZeroDivisionError):
        divide(1, 0)
    asyncio.run(main())
"""


def test_as_a_decorator_it_makes_each_call_an_effect(me):
    succeeded(me.run("--name=job", *agent(DECORATED)))
    assert states(me, "job") == ["done", "failed", "done", "done", "unknown"]


def test_outside_a_run_the_blocks_just_run(me):
    succeeded(me.call(*(word for word in agent(DECORATED) if word != "-S")))
    assert not me.state.exists()


def test_a_decorated_function_is_not_repeated_for_a_key_that_is_done(me):
    code = """
        @guest.effect("charge", key="order")
        def charge():
            say("charged")
        charge()
        charge()
    """
    done = me.run("--name=job", *CODING, *agent(code))
    assert done.stdout.split().count("charged") == len(states(me, "job")) == 1
