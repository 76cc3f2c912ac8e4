"""A short, seeded share of what scripts/fuzz runs."""

import random

import pytest

from unit.fuzz.mutation import mutated
from unit.fuzz.targets import TARGETS


@pytest.mark.parametrize("count", [100, pytest.param(1000, marks=pytest.mark.thorough)])
@pytest.mark.parametrize("name", TARGETS)
def test_damaged_input_gives_a_result_or_the_parsers_own_error(name, count, tmp_path):
    target, source = TARGETS[name], random.Random(count)
    for sample in target.samples:
        assert target.accepts(sample, tmp_path), sample
    for _ in range(count):
        target.accepts(mutated(target, source), tmp_path)
