import contextlib

import pytest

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
