"""Following a terminal's modes, and finding the detach keys."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent_run._supervisor.terminal.detach_keys import DetachKeys
from agent_run._supervisor.terminal.modes import Modes

UNDONE_BY = {
    b"\x1b[?1000;1006h": b"\x1b[?1000l\x1b[?1006l",
    b"\x1b[?1004h\x1b[?2004h": b"\x1b[?1004l\x1b[?2004l",
    b"\x1b[?2026h\x1b[?2031h\x1b[?2048h": b"\x1b[?2026l\x1b[?2031l\x1b[?2048l",
    b"\x1b[?25;7l": b"\x1b[?25h\x1b[?7h",
    b"\x1b[?47h": b"\x1b[?47l\x1b[0m",
    b"\x1b[4h": b"\x1b[4l",
    b"\x1b[2;9r": b"\x1b7\x1b[r\x1b8",
    b"\x1b[5 q": b"\x1b[0 q",
    b"\x1b[>4;2m": b"\x1b[>4m",
    b"\x1b=": b"\x1b>",
    b"\x1b(0\x1b)0\x0e": b"\x1b(B\x1b)B\x0f",
    b"\x1b[1;31m": b"\x1b[0m",
    b"\x1b[22;0t": b"\x1b[23;0t",
    b"\x1b]8;;https://example.com\x1b\\": b"\x1b]8;;\x1b\\",
    b"\x1b]9;4;3\x07": b"\x1b]9;4;0\x1b\\",
    b"\x1b]11;#102030\x07": b"\x1b]111\x1b\\",
    b"\x1b[>7u\x1b[>1u\x1b[>1u\x1b[<u": b"\x1b[<2u",
    b"\x1b[=5;1u": b"\x1b[=0u",
    b"\x1b[>7u\x1b[?1049h\x1b[>1u\x1b[>1u": b"\x1b[<2u\x1b[?1049l\x1b[<1u\x1b[0m",
    b"\x1b[?1049h\x1b[>1u\x1b[?1049l": b"\x1b[?1049h\x1b[<1u\x1b[?1049l",
    b"\x1b[3": b"\x18\x1b\\",
    b"\x1bPq" + b"#" * 10_000: b"\x18\x1b\\",
    b"\x1b]0;title\x1b": b"\x18\x1b\\",
}
NEED_NO_UNDOING = [
    "plain 日本\r\n".encode(),
    b"\x1b[31mred\x1b[m\x1b[2J\x1b[u\x1b[?u\x1b[?1048h\x1b]11;?\x07\x1b]0;title\x07",
    b"\x1b[>4;2m\x1b[>4;0m",
    b"\x1b[?1000s\x1b[?1000h\x1b[?1000r",
    b"\x1b[?1000h\x1b[>1u\x1bc",
    b"\x1b[>1u\x1b[<9u",
]


def after(*pieces):
    modes = Modes()
    for piece in pieces:
        modes.feed(piece)
    return modes


def bytewise(data):
    return [data[index : index + 1] for index in range(len(data))]


@pytest.mark.parametrize("data", [*UNDONE_BY, *NEED_NO_UNDOING], ids=lambda data: repr(data[:30]))
def test_exactly_what_was_changed_is_undone_however_it_is_cut(data):
    undo = UNDONE_BY.get(data, b"")
    assert after(data).undo() == after(*bytewise(data)).undo() == undo
    assert after(data, undo).undo() == b""


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([data for data in (*UNDONE_BY, *NEED_NO_UNDOING) if len(data) < 100])))
def test_modes_that_were_undone_can_be_set_again(pieces):
    modes = after(*pieces)
    assert after(*pieces, modes.undo()).undo() == b""
    again = after(*pieces, modes.undo_in_place(), modes.redo_in_place())
    assert sorted(again.undo().split(b"\x1b")) == sorted(modes.undo().split(b"\x1b"))
    assert after(modes.redo_screen(), modes.redo_rest()).redo_rest() == modes.redo_rest()


def test_what_is_remembered_is_bounded():
    flood = b"".join(b"\x1b[?%dh\x1b[>1u\x1b[22t" % number for number in range(10_000, 30_000))
    assert len(after(flood, b"\x1b[" + b"9" * 9000 + b"h").undo()) < 1000


@pytest.mark.parametrize(
    "keys",
    [
        b"\x10\x11",
        b"\x1b[112;5u\x1b[113;5u",
        b"\x1b[27;5;112~\x1b[27;5;113~",
        b"\x1b[112;69u\x1b[113;133u",
        b"\x1b[1079::112;5u\x1b[1081::113;5u",
        b"\x1b[112;5:1u\x1b[112;5:3u\x1b[57442;1:3u\x1b[57442;5u\x1b[113;5:1u",
    ],
)
def test_the_detach_keys_are_found_in_every_encoding(keys):
    for pieces in ([b"a" + keys + b"b"], bytewise(b"a" + keys)):
        finder = DetachKeys()
        assert b"".join(map(finder.feed, pieces)) == b"a" and finder.were_typed


@pytest.mark.parametrize(
    "keys",
    [
        b"\x10",
        b"\x10\x10",
        b"\x10a\x11",
        b"\x1b",
        b"\x1b[112;5u\x1b[112;5:3u",
        b"\x1b[112;6u\x1b[113;5u",
        b"\x1b[200~\x10\x11\x1b[201~",
    ],
)
def test_other_keys_arrive_whole(keys):
    for pieces in ([keys], bytewise(keys)):
        finder = DetachKeys()
        passed = b"".join(map(finder.feed, pieces))
        assert (finder.patience() is None) == (passed == keys)
        assert passed + finder.give_up() == keys and not finder.were_typed


def test_a_slow_ctrl_q_still_leaves():
    finder = DetachKeys()
    assert finder.feed(b"\x10") + finder.give_up() + finder.feed(b"\x11") == b"\x10"
    assert finder.were_typed
