"""The fleet's commands, when standard output cannot be written."""

import pytest

from support.account import refusal
from support.cases import usually
from support.ledger import live
from support.lost_output import WAYS, without_output


@pytest.mark.parametrize("way", usually(WAYS, "closed"))
def test_the_exit_status_is_the_fleets_answer(broker, machine, way):
    here = machine("here").join(broker.url)
    first, second = (here.detach("sleep", "100") for _ in range(2))

    def fleet(*words):
        return without_output(here, way, "agent-ctl", "fleet", *words)

    listing = fleet("ps")
    assert listing.returncode == 141 if way == "broken pipe" else "standard output" in refusal(listing)
    assert fleet("stop", first).returncode == 0 and live(here) == [second]
    assert fleet("off").returncode == 0 and live(here) == []
    assert fleet("on").returncode == 0 and here.switches() == set()
    machine("away").join(broker.url).kill_relay()
    assert fleet("off").returncode == 1
