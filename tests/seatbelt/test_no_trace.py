"""macOS cannot trace, and says so."""

import pytest
from msgspec.structs import replace

from agent_run._policy.facts import Facts
from agent_run._sandbox.seatbelt.backend import BACKEND
from agent_run.errors import Unenforceable
from seatbelt.plans import policy_for


def test_a_traced_launch_is_refused():
    with pytest.raises(Unenforceable, match="--trace needs Linux"):
        BACKEND.planner(replace(policy_for("/project"), trace=True), Facts()).compile()
