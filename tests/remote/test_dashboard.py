"""The dashboard: who gets in, and its switches and buttons."""

import re
import signal

import httpx
import pytest
from playwright.sync_api import expect

from support.account import CODING, processes_with, succeeded
from support.agents import agent
from support.browser import DESKTOP, PHONE, card, picture, press, serve
from support.servers import Web, serving

pytestmark = pytest.mark.xdist_group("browser")
HOSTILE = "<img src=x onerror=alert(1)></pre><script>alert(2)</script>"


def test_only_its_own_page_with_the_secret_gets_in(account):
    _, url = serve(account, "--allow-host", "tunnel.example")
    base, secret = url.split("/#")
    good = {"Authorization": f"Bearer {secret}", "Origin": base}

    def switch_off(headers):
        return httpx.post(
            f"{base}/api/switch", json={"state": "off"}, headers=headers, trust_env=False
        ).status_code

    assert switch_off({"Origin": base}) == switch_off(good | {"Authorization": "Bearer x"}) == 401
    assert switch_off({"Authorization": good["Authorization"]}) == 403
    for wrong in ({"Origin": "http://127.0.0.1:1"}, {"Origin": "null"}, {"Host": "rebound.example"}):
        assert switch_off(good | wrong) == 403
    for body in (b"{", b"[" * 20_000, b'{"host": "", "action": {"verb": "rm"}}'):
        assert httpx.post(f"{base}/api/act", content=body, headers=good, trust_env=False).status_code == 400
    probe = f"""
        import urllib.request
        print(urllib.request.urlopen("{base}/").read(), flush=True)
        urllib.request.urlopen("{base}/api/state")
    """
    done = account.run_python(probe, "--grant", "network")
    assert "<html" in done.stdout and "401" in done.stderr and secret not in done.stdout
    stored = b"".join(path.read_bytes() for path in account.directory.rglob("*") if path.is_file())
    assert secret.encode() not in stored and account.ctl_json("status")["state"] == "on"
    assert switch_off(good | {"Host": "tunnel.example", "Origin": "https://tunnel.example"}) == 200
    assert account.ctl_json("status")["state"] == "off"


@pytest.mark.parametrize("viewport", [DESKTOP, PHONE], ids=["desktop", "phone"])
@pytest.mark.thorough
def test_an_operator_watches_approves_and_stops(me, visit, viewport):
    crawl = "for i in $(seq 300); do echo fetched page $i; sleep 0.3; done"
    me.detach(*CODING, "--name", "crawler", "sh", "-c", crawl)
    mail = 'with guest.effect("send-email", tier=3, detail="Welcome mail to 214 users"): say("sent")'
    me.write("mailer.py", agent(mail)[-1])
    mailer = me.detach("--name", "mailer", "python", "mailer.py")
    me.write("index.sh", f"trap '' TERM; sh -c 'sleep 100; :' {me.marker}")
    me.detach(*CODING, "--name", "indexer", "--grace", "90s", "sh", "index.sh")
    page = visit(serve(me)[1], viewport)
    assert "#" not in page.url

    crawler, indexer = card(page, "crawler"), card(page, "indexer")
    press(crawler, "Output")
    expect(crawler.locator(".output")).to_contain_text("fetched page 1")
    shown = crawler.locator(".output").inner_text().count("fetched")
    expect(crawler.locator(".output")).to_contain_text(f"fetched page {shown + 2}")
    press(indexer, "Stop")
    expect(indexer.locator(".badge")).to_have_text(re.compile(r"stopping, kill in [1-8]\d s"))
    assert processes_with(me.marker)
    picture(page, f"dashboard-{viewport['width']}")
    press(indexer, "Kill")
    press(page.get_by_role("dialog"), "Kill")
    expect(indexer.locator(".badge")).to_have_text("stopped")
    assert processes_with(me.marker) == []

    press(card(page, "send-email"), "Approve")
    press(page.get_by_role("dialog"), "Approve")
    expect(card(page, "mailer").locator(".badge")).to_have_text("exited")
    assert "sent" in succeeded(me.ctl("logs", mailer))
    for button, state in (("Pause", "paused"), ("Unpause", "running")):
        press(crawler, button)
        expect(crawler.locator(".badge")).to_have_text(state)
        assert me.show("crawler")["state"] == state

    press(page, "Turn off")
    page.get_by_label("Reason").fill("from the phone")
    press(page.get_by_role("dialog"), "Turn off")
    expect(crawler.locator(".badge")).to_have_text("switched off")
    expect(page.locator("#events")).to_contain_text("sandbox-toggled")
    assert "from the phone" in me.run("true").stderr
    press(page, "Turn on")
    press(page.get_by_role("dialog"), "Turn on")
    expect(page.locator(".machine > h2 .badge")).to_have_text("on")


def test_what_agents_say_stays_text(me, visit):
    code = f"""
        say({HOSTILE!r}, "\\x1b[2J\\u202e", "x" * 5000)
        with guest.effect({HOSTILE!r}, tier=3, key="k" * 900, detail={HOSTILE!r} + "\\u202e"): pass
    """
    me.detach("--name", "hostile", *agent(code), HOSTILE)
    page = visit(serve(me)[1], PHONE)
    press(card(page, "hostile"), "Output")
    for place in (".output", ".approval .name", ".approval .reason", "#events"):
        expect(page.locator(place)).to_contain_text(HOSTILE)
    assert page.locator("body img, body script").count() == 0 and "\u202e" not in page.inner_text("body")
    picture(page, "hostile")


@pytest.mark.thorough
def test_an_operator_answers_a_runs_questions(me, visit):
    with serving(Web, "127.0.0.2") as allowed, serving(Web, "127.0.0.2") as refused:
        hosts = [f"127.0.0.2:{server.port}" for server in (refused, allowed)]
        run = me.detach(*CODING, "--grant", "network:@ask", "curl", "-s", *hosts)
        page = visit(serve(me)[1])
        press(card(page, f"{hosts[0]} (not a public address)"), "Refuse")
        press(card(page, f"{hosts[1]} (not a public address)"), "Allow")
        press(page.get_by_role("dialog"), "Allow")
        succeeded(me.ctl("wait", run))
        assert (len(allowed.seen), refused.seen) == (1, [])
    expect(page.locator("#approvals-section")).to_be_hidden()
    assert "dashboard" in me.events("--type", "granted")[0]["actor"]


@pytest.mark.thorough
def test_a_stale_page_says_so_and_claims_no_stop(me, visit):
    me.detach("--name", "job", "sleep", "100")
    server, url = serve(me)
    expect(visit(url.split("#")[0]).locator("#stale")).to_contain_text("open the address")
    page = visit(url)
    badge = card(page, "job").locator(".badge")
    expect(badge).to_have_text("running")
    server.send_signal(signal.SIGSTOP)
    press(card(page, "job"), "Stop")
    expect(page.locator("#stale")).to_contain_text("Not connected")
    expect(badge).to_have_text("was running")
    server.kill()
    expect(page.locator("#result")).to_contain_text("NOT confirmed")
    expect(page.locator("#result")).to_be_in_viewport()
    picture(page, "stale")
    assert len(me.ctl_json("off")["stopped"]) == 1


@pytest.mark.thorough
def test_the_whole_fleet_is_shown_and_worked(broker, machine, visit):
    a, b, away = (machine(name).join(broker.url) for name in ("a", "b", "away"))
    for name in ("first", "second"):
        b.detach("--name", name, "sh", "-c", f"echo from {name}; exec sleep 100")
    away.kill_relay()
    page = visit(serve(a)[1])
    press(card(page, "first"), "Output")
    expect(card(page, "first").locator(".output")).to_contain_text("from first")
    press(card(page, "first"), "Stop")
    expect(card(page, "first").locator(".badge")).to_have_text("stopped")
    press(page, "Fleet off")
    press(page.get_by_role("dialog"), "Turn off")
    expect(page.locator("#result")).to_contain_text("away: NOT confirmed (unreachable)")
    expect(page.locator(".machine > h2 .badge")).to_have_text(["off", "unreachable", "off"])
    assert [run["outcome"] for run in b.ps("-a")] == ["user-killed", "toggle-killed"]
    picture(page, "fleet")
    broker.stop()
    expect(page.locator("#broker")).to_contain_text("cannot be seen")
    expect(page.locator(".machine > h2 .badge")).to_have_text(["off", "unreachable", "unreachable"])


@pytest.mark.thorough
def test_fleet_off_includes_a_machine_with_no_relay_and_a_members_name(broker, machine, visit):
    member, laptop = machine("a").join(broker.url), machine("laptop")
    succeeded(laptop.ctl("fleet", "join", broker.url, "--no-relay", "--host", "a"))
    wrappers = [one.start_sleeper()[0] for one in (member, laptop)]
    page = visit(serve(laptop)[1])
    expect(page.locator(".machine .host")).to_have_text(["a (here)", "a"])
    press(page, "Fleet off")
    press(page.get_by_role("dialog"), "Turn off")
    assert [wrapper.wait(60) for wrapper in wrappers] == [123, 123]
    press(page, "Fleet on")
    press(page.get_by_role("dialog"), "Turn on")
    expect(page.locator(".machine > h2 .badge")).to_have_text(["on", "on"])
    broker.stop()
    wrapper, _ = laptop.start_sleeper()
    press(page, "Fleet off")
    press(page.get_by_role("dialog"), "Turn off")
    expect(page.locator("#result")).to_contain_text("the other machines: NOT confirmed")
    assert wrapper.wait(60) == 123
