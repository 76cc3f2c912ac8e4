"""The price table, as the proxy uses it."""

import subprocess
import sys

import pytest
from genai_prices import Usage as Counts
from genai_prices import data_snapshot

from agent_run._policy.metering.usage import Usage
from agent_run._supervisor.proxy import price_table

TEXT = {"cache_read_tokens": 500, "cache_write_tokens": 300, "cache_write_1h_tokens": 100}
TEXT |= {"output_tokens": 70, "output_reasoning_tokens": 20}


@pytest.mark.parametrize(
    ("given", "terms"), [(1000, {}), (900_000, {"service_tier": "priority", "speed": "fast"})]
)
def test_the_quick_way_agrees_with_the_tables_own_for_every_model(given, terms):
    counts = TEXT | {"input_tokens": given}
    for provider in data_snapshot.get_snapshot().providers:
        for model in provider.models:
            price = model.calc_price(Counts(**counts), provider, price_context=terms).total_price
            quick = price_table._cost((provider, model), Usage("", counts, terms))
            assert quick == pytest.approx(float(price)), model.id


def test_details_that_do_not_add_up_lose_their_discount():
    counts = {"input_tokens": 1000, "cache_read_tokens": 800, "input_audio_tokens": 800}
    assert price_table.listed(Usage("gpt-realtime", counts), "") == pytest.approx((800 * 32 + 200 * 4) / 1e6)


def test_loading_and_using_it_opens_no_socket():
    code = """
import os, sys
sys.addaudithook(lambda event, _: event.startswith("socket.") and os._exit(1))
from agent_run._supervisor.proxy.pricing import dollars_for
print(dollars_for((), "gpt-4o", input=10**6, cache_read=0, cache_write=0, output=0))
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "2.5\n"
