"""A relay of 759fade knows fewer questions, and says less in its answers."""

import pytest
from playwright.sync_api import expect

from support.account import succeeded, wait_until
from support.browser import card, press, serve

pytestmark = [pytest.mark.xdist_group("browser"), pytest.mark.thorough]
OLDER_RELAY = """
    from agent_run._remote import local
    from agent_run._remote.fleet import protocol as p, relay
    from agent_run._state import membership
    from agent_run._state.store import Store

    p.Question, hold = p.Confirm | p.Snapshot | p.Output | p.Ticket | p.Act, local._hold
    local._hold = lambda *arguments: {"verified": hold(*arguments)["verified"]}
    asyncio.run(relay.Relay(Store(), membership.required(Store()), print).run())
"""


def test_its_runs_are_watched_and_paused(broker, machine, visit):
    new, old = (machine(name).join(broker.url) for name in ("new", "old"))
    old.kill_relay()
    old.start_caller(OLDER_RELAY)
    old.detach("--name", "far", "sh", "-c", "echo '<b>up</b>'; exec sleep 100")
    wait_until(lambda: new.fleet("ps")[0] == 0)
    page = visit(serve(new)[1])
    press(card(page, "far"), "Output")
    expect(card(page, "far").locator(".output")).to_contain_text("<b>up</b>")
    assert "nothing" not in succeeded(new.ctl("fleet", "pause", "--all", "--host", "old"))
    assert old.show("far")["state"] == "paused"
