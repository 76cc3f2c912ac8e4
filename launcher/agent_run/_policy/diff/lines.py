"""Which lines of two files differ. The work is bounded, since an agent wrote them.

difflib takes cubic time on some contents. Here lines that occur once in each file anchor the comparison, and
Myers's algorithm compares what lies between. Where that would take too long, all those lines count as
replaced: the diff is then longer than it need be, but still right.
"""

import bisect
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

CONTEXT = 3
_STEPS_FOR_EACH_LINE, _MOST_STEPS = 100, 1_000_000

Lines = Sequence[bytes]


class Edit(NamedTuple):
    """old[old_start:old_end] became new[new_start:new_end]."""

    old_start: int
    old_end: int
    new_start: int
    new_end: int


def split(content: bytes) -> list[bytes]:
    """Each keeps its newline. Unlike `splitlines`, this takes a carriage return for part of the line."""
    *whole, last = content.split(b"\n")
    return [line + b"\n" for line in whole] + [last] * bool(last)


def edits(old: Lines, new: Lines) -> list[Edit]:
    found, old_at, new_at = [], 0, 0
    steps_each = min(_STEPS_FOR_EACH_LINE, _MOST_STEPS / (len(old) + len(new) + 1))
    for old_anchor, new_anchor in (*_anchors(old, new), (len(old), len(new))):
        gap = _trimmed(old, new, Edit(old_at, old_anchor, new_at, new_anchor))
        if gap.old_start < gap.old_end or gap.new_start < gap.new_end:
            found += _shortest(old, new, gap, steps_each) or [gap]
        old_at, new_at = old_anchor + 1, new_anchor + 1
    return found


def _anchors(old: Lines, new: Lines) -> list[tuple[int, int]]:
    """The positions of the longest series of lines that each file has once, and in the same order."""
    in_old, in_new = Counter(old), Counter(new)
    places = {line: at for at, line in enumerate(new) if in_new[line] == 1 and in_old[line] == 1}
    pairs = [(at, places[line]) for at, line in enumerate(old) if line in places]
    ends: list[int] = []  # for each length, the lowest position at which a series of that length ends
    lengths = []
    for _, new_at in pairs:
        lengths.append(length := bisect.bisect(ends, new_at))
        ends[length : length + 1] = [new_at]
    series: list[tuple[int, int]] = []
    for pair, length in zip(reversed(pairs), reversed(lengths), strict=True):
        if length == len(ends) - len(series) - 1:
            series.append(pair)
    return series[::-1]


def _trimmed(old: Lines, new: Lines, gap: Edit) -> Edit:
    old_start, old_end, new_start, new_end = gap
    while old_start < old_end and new_start < new_end and old[old_start] == new[new_start]:
        old_start, new_start = old_start + 1, new_start + 1
    while old_start < old_end and new_start < new_end and old[old_end - 1] == new[new_end - 1]:
        old_end, new_end = old_end - 1, new_end - 1
    return Edit(old_start, old_end, new_start, new_end)


def _shortest(old: Lines, new: Lines, gap: Edit, steps_each: float) -> list[Edit] | None:
    """Myers's algorithm. None if it runs out of steps, or if the two sides have nothing in common."""
    old, new = old[gap.old_start : gap.old_end], new[gap.new_start : gap.new_end]
    if set(old).isdisjoint(new):
        return None
    steps = steps_each * (len(old) + len(new))
    rounds = [{1: 0}]  # for each count of edits, how far into `old` each diagonal has got
    while steps > 0:
        count, earlier, reached = len(rounds) - 1, rounds[-1], dict[int, int]()
        for diagonal in range(-count, count + 1, 2):
            source = _best_neighbour(earlier, diagonal)
            at = start = earlier[source] + (source < diagonal)
            while at < len(old) and at - diagonal < len(new) and old[at] == new[at - diagonal]:
                at += 1
            reached[diagonal], steps = at, steps - 1 - (at - start)
            if at >= len(old) and at - diagonal >= len(new):
                return _traced_back(rounds, diagonal, gap)
        rounds.append(reached)
    return None


def _best_neighbour(reached: dict[int, int], diagonal: int) -> int:
    return diagonal + 1 if reached.get(diagonal - 1, -1) < reached.get(diagonal + 1, -1) else diagonal - 1


def _traced_back(rounds: list[dict[int, int]], diagonal: int, gap: Edit) -> list[Edit]:
    found: list[Edit] = []
    for reached in reversed(rounds[1:]):
        source = _best_neighbour(reached, diagonal)
        old_at, new_at = gap.old_start + reached[source], gap.new_start + reached[source] - source
        ends = (old_at + (source < diagonal), new_at + (source > diagonal))
        if found and (found[-1].old_start, found[-1].new_start) == ends:
            ends = (found[-1].old_end, found.pop().new_end)
        found.append(Edit(old_at, ends[0], new_at, ends[1]))
        diagonal = source
    return found[::-1]


def hunks(old: Lines, new: Lines, found: Sequence[Edit]) -> Iterator[bytes]:
    """The lines of a unified diff, each with its newline."""
    first = 0
    for last, edit in enumerate(found):
        if last + 1 == len(found) or found[last + 1].old_start - edit.old_end > 2 * CONTEXT:
            yield from _hunk(old, new, found[first : last + 1])
            first = last + 1


def _hunk(old: Lines, new: Lines, group: Sequence[Edit]) -> Iterator[bytes]:
    first, last = group[0], group[-1]
    above, below = min(CONTEXT, first.old_start), min(CONTEXT, len(old) - last.old_end)
    old_range = _range(at := first.old_start - above, last.old_end + below)
    yield b"@@ -%s +%s @@\n" % (old_range, _range(first.new_start - above, last.new_end + below))
    for edit in group:
        yield from _marked(b" ", old[at : edit.old_start])
        yield from _marked(b"-", old[edit.old_start : edit.old_end])
        yield from _marked(b"+", new[edit.new_start : edit.new_end])
        at = edit.old_end
    yield from _marked(b" ", old[at : at + below])


def _range(start: int, end: int) -> bytes:
    return b"%d" % end if end - start == 1 else b"%d,%d" % (start + (end > start), end - start)


def _marked(mark: bytes, lines: Lines) -> Iterator[bytes]:
    for line in lines:
        if line.endswith(b"\n"):
            yield mark + line
        else:
            yield from (mark + line + b"\n", b"\\ No newline at end of file\n")
