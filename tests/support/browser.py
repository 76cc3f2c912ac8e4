"""The dashboard, in headless Chromium. Set AGENT_RUN_SCREENSHOTS to a directory to keep its pictures."""

import os

from playwright.sync_api import expect

expect.set_options(timeout=30_000)
DESKTOP, PHONE = {"width": 1200, "height": 860}, {"width": 375, "height": 740}


def serve(account, *options):
    server = account.spawn("agent-ctl", "dashboard", *options)
    url = server.stdout.readline().strip()
    assert url, server.stderr.read()
    return server, url


def card(page, name):
    return page.locator(".card").filter(has=page.locator(".name").get_by_text(name, exact=True))


def press(within, name):
    within.get_by_role("button", name=name, exact=True).click()


def picture(page, name):
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), "it scrolls sideways"
    if directory := os.environ.get("AGENT_RUN_SCREENSHOTS"):
        page.evaluate("scrollTo(0, 0)")
        size = page.viewport_size
        page.set_viewport_size(size | {"height": page.evaluate("document.documentElement.scrollHeight")})
        page.screenshot(path=f"{directory}/{name}.png")
        page.set_viewport_size(size)


def press_key_on(page, target, key="Enter"):
    """Reaches it with Tab alone."""
    expect(target).to_be_visible()
    expect(target).to_be_enabled()
    for _ in range(300):
        if target.evaluate("one => one === document.activeElement"):
            return key and page.keyboard.press(key)
        page.keyboard.press("Tab")
    raise AssertionError(f"Tab never reaches {target}")
