"""Any change to a profile shows in review. examples.py says how to write the files anew."""

import pytest

from seatbelt.examples import GOLDEN, GRANTS, golden_text


@pytest.mark.parametrize("name", GRANTS)
def test_the_profile_is_as_recorded(name):
    assert golden_text(name) == (GOLDEN / f"{name}.sbpl").read_text()
