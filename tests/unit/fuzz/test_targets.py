"""A short, seeded share of what scripts/fuzz runs."""

import random

import pytest

from unit.fuzz.mutation import mutated
from unit.fuzz.targets import TARGETS

# A file that nests too deeply, is not UTF-8 or has a wrong type can still raise Python's own error in these.
_NOT_MENDED = ("undo-logs", "end-marks", "live-identities", "spooled-events")
_NAMES = [pytest.param(name, marks=[pytest.mark.xfail] * (name in _NOT_MENDED)) for name in TARGETS]


@pytest.mark.parametrize("count", [100, pytest.param(1000, marks=pytest.mark.thorough)])
@pytest.mark.parametrize("name", _NAMES)
def test_damaged_input_gives_a_result_or_the_parsers_own_error(name, count, tmp_path):
    target, source = TARGETS[name], random.Random(count)
    for sample in target.samples:
        assert target.accepts(sample, tmp_path), sample
    for _ in range(count):
        target.accepts(mutated(target, source), tmp_path)
