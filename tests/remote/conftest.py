import contextlib
import shutil

import pytest
from playwright.sync_api import sync_playwright

from support.browser import DESKTOP, PHONE
from support.fleet import NATS_SERVER, Broker, Machine


@pytest.fixture
def start_broker(tmp_path):
    if not NATS_SERVER:
        pytest.skip("nats-server is not installed")
    with contextlib.ExitStack() as cleanup:

        def start(*options):
            cleanup.callback((broker := Broker(tmp_path, *options)).stop)
            return broker

        yield start


@pytest.fixture
def broker(start_broker):
    return start_broker()


@pytest.fixture
def machine(me):
    with contextlib.ExitStack() as cleanup:
        yield lambda name: cleanup.enter_context(contextlib.closing(Machine(me, name)))


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--no-proxy-server"])


@pytest.fixture
def visit(browser):
    """Afterwards: the page has asked no other origin for anything, and has run no script of an agent's."""
    pages, wrongs = [], []

    def open_page(url, viewport=DESKTOP):
        pages.append(
            page := browser.new_page(viewport=viewport, has_touch=viewport is PHONE, ignore_https_errors=True)
        )
        page.on(
            "request", lambda request: request.url.startswith(url.split("#")[0]) or wrongs.append(request)
        )
        page.on("dialog", wrongs.append)
        page.on("pageerror", wrongs.append)
        page.goto(url)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert wrongs == []
