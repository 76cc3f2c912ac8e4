from pathlib import Path

import pytest

from support.account import succeeded
from support.installation import CHECKOUT

_THE_REST = [pytest.param(first, 38, marks=pytest.mark.thorough) for first in range(10, 200, 38)]


@pytest.mark.parametrize(("first", "count"), [(0, 10), *_THE_REST])
def test_the_ledger_never_contradicts_the_service(me, first, count):
    me.write("onboarding.py", (CHECKOUT / "docs/examples/onboarding.py").read_bytes())
    killer = me.write(me.outside / "killer.py", Path(__file__).with_name("killer.py").read_bytes())
    seen = succeeded(me.call("python", killer, str(first), str(count)))
    assert "('done', 1)" in seen and "('unknown', 1)" in seen
    assert count < 38 or "('unknown', 0)" in seen
