"""The line comparison behind `agent-ctl diff`."""

import random

from hypothesis import given, settings
from hypothesis import strategies as st

from agent_run._policy.diff import lines

files = st.lists(st.sampled_from([b"a\n", b"b\n", b"\n", *(b"%d\n" % n for n in range(9))]), max_size=30)


def applied(old, new, edits):
    result, at = [], 0
    for edit in edits:
        assert at <= edit.old_start <= edit.old_end and edit.new_start <= edit.new_end
        result += [*old[at : edit.old_start], *new[edit.new_start : edit.new_end]]
        at = edit.old_end
    return result + old[at:]


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(files, files)
def test_the_edits_turn_one_file_into_the_other(old, new):
    edits = lines.edits(old, new)
    assert applied(old, new, edits) == new and bool(edits) == (old != new)


def test_scattered_edits_stay_small():
    for old in ([b"%d\n" % n for n in range(5000)], [b"%d\n" % (n % 7) for n in range(5000)]):
        new = [b"new\n" if at % 500 == 3 else line for at, line in enumerate(old)]
        assert sum(edit.old_end - edit.old_start for edit in lines.edits(old, new)) == 10


def test_contents_that_would_take_too_long_count_as_replaced():
    choose = random.Random(1).choices
    old, new = ([first, *choose([b"a\n", b"b\n"], k=20_000), first] for first in (b"x\n", b"y\n"))
    assert lines.edits(old, new) == [(0, len(old), 0, len(new))]
