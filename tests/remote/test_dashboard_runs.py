"""The dashboard as an operator uses it: finding a run, its output and changes, and steady buttons."""

import asyncio
import contextlib
import re
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pexpect
import pytest
import trustme
from playwright.sync_api import expect

from support.account import CODING, succeeded, wait_until
from support.agents import agent
from support.browser import DESKTOP, PHONE, card, picture, press, press_key_on, serve
from support.servers import free_port

pytestmark = [pytest.mark.xdist_group("browser"), pytest.mark.thorough]
STUBBORN = ("--grace", "90s", "sh", "-c", "trap '' TERM; echo up; exec sleep 100")


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


@pytest.mark.parametrize("viewport", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_after_60_runs_an_operator_finds_why_one_ended_and_undoes_it_by_keyboard(me, visit, viewport):
    code = """
        open("notes.txt", "w").write("spoilt\\n")
        with guest.effect("post-comment", detail="on issue 7"): pass
        try: os.fork()
        except OSError: pass
        guest.report(usd=0.5)
        say("giving up")
        sys.exit(3)
    """
    notes = me.write("notes.txt", "original\n")
    options = ("--name", "nightly", "--grant", "workspace_rw", "--snapshot", "--log", "--budget", "usd=2")
    assert me.run(*options, *agent(code), "x" * 300 + "-the-end").returncode == 3
    me.check("for _ in range(60): agent_run.run(['true'])")
    page = visit(serve(me)[1], viewport)
    expect(page.locator(".run")).to_have_count(12)
    search = page.get_by_role("searchbox")
    press_key_on(page, search)
    press_key_on(page, button(page, "Show older"))
    expect(page.locator("#found .card")).to_have_count(61)
    press_key_on(page, search, None)
    page.keyboard.type("CRASHED night\n")
    expect(page.locator("#found .card")).to_have_count(1)
    press_key_on(page, page.locator("#found").get_by_role("link", name="nightly"))
    details = page.locator("#details")
    for place, text in [
        ("dl", "crashed, exit status 3"),
        ("dl", "x" * 300 + "-the-end"),
        ("dl", "workspace_rw"),
        (".denials", "--grant subprocess"),
        (".budgets", "$1.50 left"),
        (".spending", "$0.50"),
        (".effects", "post-comment: done"),
        (".output", "giving up"),
        (".events", "launched"),
    ]:
        expect(details.locator(place)).to_contain_text(text)
    press_key_on(page, button(details, "Show diff"))
    expect(details.locator(".patch")).to_contain_text("-original\n+spoilt")
    picture(page, f"run-{viewport['width']}")
    press_key_on(page, button(details, "Undo"))
    press_key_on(page, button(page.get_by_role("dialog"), "Undo"))
    expect(page.locator("#result")).to_contain_text("1 path put back")
    assert notes.read_text() == "original\n"
    page.reload()
    expect(details.locator("dl")).to_contain_text("exit status 3")
    press_key_on(page, page.get_by_role("link", name="All runs"))
    expect(page.locator(".run")).to_have_count(12)


def test_off_and_on_by_keyboard_offer_to_bring_back_what_the_switch_killed(me, visit):
    kept, stopped = (me.detach("--name", name, "sleep", "100") for name in ("kept", "stopped"))
    me.detach("--name", "asker", *agent('with guest.effect("mail", tier=3): pass'))
    succeeded(me.ctl("budget", "set", "--tenant", "acme", "usd=50/1d"))
    page = visit(serve(me)[1])
    expect(page.locator(".machine > .budgets")).to_contain_text("$50.00 left")
    press_key_on(page, button(card(page, "mail"), "Approve"))
    press_key_on(page, button(page.get_by_role("dialog"), "Approve"))
    expect(card(page, "asker").locator(".badge")).to_have_text("exited")
    press_key_on(page, button(card(page, "stopped"), "Stop"))
    expect(card(page, "stopped").locator(".badge")).to_have_text("stopped")
    for name in ("Turn off", "Turn on"):
        press_key_on(page, button(page.locator("header"), name))
        press_key_on(page, button(page.get_by_role("dialog"), name))
    expect(page.locator(".offer")).to_contain_text("killed 1 run: kept")
    flips = page.locator("#events .type").filter(has_text="switch")
    expect(flips).to_have_text(["master switch on", "master switch off"])
    picture(page, "offer")
    press_key_on(page, button(page, "Bring back"))
    expect(page.locator(".offer")).to_be_hidden()
    assert [me.show(run)["state"] for run in (kept, stopped)] == ["running", "ended"]


def test_a_foreground_agent_is_drawn_as_its_terminal_shows_it(me, visit):
    draw = r"printf '\033[?1049h\033[2J\033[3;5Hworking\033[1;1H\033[31mtitle\033[m\033[3;5Hdone   '"
    draw += r"; printf '\033[2147483647b\033[999999999S'"  # it would keep an emulator busy for hours
    command = ["--log", "--name", "tui", "--", "sh", "-c", f"{draw}; exec sleep 100"]
    terminal = pexpect.spawn("agent-run", command, env=me.environment, cwd=me.workspace, dimensions=(10, 40))
    with contextlib.closing(terminal):
        terminal.expect("done")
        me.start_sleeper("--name", "unlogged")
        page = visit(serve(me)[1], PHONE)
        for name in ("tui", "unlogged"):
            press(card(page, name), "Output")
        expect(card(page, "unlogged").locator(".output")).to_contain_text("--log")
        pane = card(page, "tui").locator(".output")
        expect(pane).to_contain_text("done")
        assert [line.rstrip() for line in pane.inner_text().splitlines()] == ["title", "", "    done"]
        expect(pane.get_by_text("title")).to_have_css("color", "rgb(239, 83, 80)")
        picture(page, "terminal")


def test_a_pile_of_accents_or_an_endless_word_does_not_cost_the_page(me, visit):
    code = r"print('a' + '\u0301\u0316' * 60000, 'cafe\u0301', flush=True); time.sleep(100)"
    me.detach("--name", "piler", *agent(code))
    me.detach("--name", "writer", *agent(r"print('\u0644' * 120000, 'end', flush=True); time.sleep(100)"))
    page = visit(serve(me)[1], PHONE)
    press(card(page, "piler"), "Output")
    expect(card(page, "piler").locator(".output")).to_have_text("a\u2026 cafe\u0301")
    press(card(page, "writer"), "Output")
    expect(pane := card(page, "writer").locator(".output")).to_contain_text("end")
    assert max(map(len, pane.inner_text().splitlines())) <= 2000


@pytest.mark.parametrize("viewport", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_a_second_tap_acts_on_nothing_else(me, visit, viewport):
    def tap_twice(target, ms):
        target.scroll_into_view_if_needed()
        expect(target).to_be_enabled()
        box = target.bounding_box()
        tap = page.touchscreen.tap if viewport is PHONE else page.mouse.click
        for wait in (ms, 300):
            tap(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
            page.wait_for_timeout(wait)

    for name in "abc":
        me.detach("--name", name, "sleep", "100")
    page = visit(serve(me)[1], viewport)
    for name, ms in (("a", 100), ("b", 1500)):  # by then the page has heard that it has ended
        tap_twice(button(card(page, name), "Stop"), ms)
        expect(button(card(page, name), "Stop")).to_be_hidden()
    assert [run["state"] for run in me.ps("-a")] == ["ended", "ended", "running"]
    assert len(me.events("--type", "stop-requested")) == 2
    for name in ("one", "two", "three"):
        me.detach(*agent(f'with guest.effect("{name}", tier=3): pass'))
    expect(page.locator("#approvals .card")).to_have_count(3)
    first = page.locator("#approvals .card").first
    tap_twice(button(first, "Deny"), 1500)
    expect(page.locator("#approvals .card")).to_have_count(2)
    tap_twice(button(first, "Approve"), 100)
    tap_twice(button(page.get_by_role("dialog"), "Approve"), 100)
    expect(page.locator("#approvals .card")).to_have_count(1)
    assert [event["code"] for event in me.events("--type", "approval")] == ["denied", "approved"]
    assert me.show("c")["state"] == "running" and not page.get_by_role("dialog").is_visible()


def test_no_stop_keeps_a_connection_from_the_switch(me):
    runs = [me.detach(*STUBBORN) for _ in range(6)]
    wait_until(lambda: all(me.ctl("logs", run).stdout for run in runs))
    base, secret = serve(me)[1].split("/#")
    headers = {"Authorization": f"Bearer {secret}", "Origin": base}
    with httpx.Client(base_url=base, headers=headers, trust_env=False, timeout=60) as client:
        host = client.get("/api/state").json()["machines"][0]["host"]

        def stop(run):
            return client.post(
                "/api/act", json={"host": host, "action": {"verb": "stop", "runs": [run]}}
            ).json()

        with ThreadPoolExecutor(6) as connections:
            jobs = [answer["job"] for answer in connections.map(stop, runs)]
        wait_until(lambda: [run["state"] for run in me.ps()] == ["grace"] * 6)
        client.post("/api/switch", json={"state": "off"}).raise_for_status()
        assert me.ps() == []
        result = wait_until(
            lambda: (one := client.post("/api/job", json={"job": jobs[0]}).json()).get("job") is None and one
        )
        assert result["machines"][0]["stopped"] == runs[:1]


@contextlib.contextmanager
def tls_proxy(port, target):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    trustme.CA().issue_cert("localhost").configure_cert(context)

    async def carry(reader, writer):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(1 << 16):
                writer.write(data)

    async def on_client(reader, writer):
        inward, outward = await asyncio.open_connection("127.0.0.1", target)
        await asyncio.gather(carry(reader, outward), carry(inward, writer))

    async def main():
        server = await asyncio.start_server(on_client, "127.0.0.1", port, ssl=context)
        listening.set()
        await asyncio.to_thread(done.wait)
        server.close()

    listening, done = threading.Event(), threading.Event()
    threading.Thread(target=asyncio.run, args=(main(),), daemon=True).start()
    listening.wait(30)
    try:
        yield
    finally:
        done.set()


def test_another_machines_run_is_found_and_stopped_through_a_tls_proxy(broker, machine, visit):
    a, b = (machine(name).join(broker.url) for name in "ab")
    b.detach(*CODING, "--name", "far", *STUBBORN)
    outer, inner = free_port(), free_port()
    secret = serve(a, "--port", str(inner), "--allow-host", f"localhost:{outer}")[1].partition("#")[2]
    with tls_proxy(outer, inner):
        page = visit(f"https://localhost:{outer}/#{secret}")
        expect(card(page, "far")).to_be_visible()
        page.get_by_role("searchbox").fill("far")
        press(page, "Search")
        page.locator("#found").get_by_role("link", name="far").click()
        details = page.locator("#details")
        expect(details.locator(".output")).to_contain_text("up")
        press(details, "Stop")
        expect(details.locator(".badge")).to_have_text(re.compile("stopping"))
        expect(page.locator("#result")).to_contain_text("waiting for confirmation")
        press(page, "Fleet off")
        press(page.get_by_role("dialog"), "Turn off")
        expect(page.locator("#result .good")).to_have_count(2)
        assert b.ps() == []
