"""The model from which a screen is drawn again, against a real terminal."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent_run._supervisor.terminal.screen import Screen
from support.windows import eventually, opening

ROWS, COLUMNS = 12, 40


def random_step(choose):
    row, column, count = choose(range(1, ROWS + 1)), choose(range(1, COLUMNS - 10)), choose(range(4))
    styles = ["0", "1", "2", "22", "3", "4", "24", "7", "27", "31", "39", "38;5;99", "38;2;1;2;3"]
    ignored = [
        "\x1b[>4;2m",
        "\x1b[>7u",
        "\x1b[<u",
        "\x1b[?4m",
        "\x1b]0;title\x07",
        "\x1b_Gx\x1b\\",
        "\x1b[2 q",
    ]
    return choose(
        [
            f"\x1b[{row};{column}Hwords",
            "\r\n" + choose(["short", "x" * 45, "日本語 e\u0301", "a\tb", "ab\bc", "-\x1b[5b"]),
            f"\x1b[{choose(styles)}m",
            f"\x1b[{row};{column}H\x1b[{count}{choose('ABCDEFGdLMST')}",
            f"\x1b[{row};1H\x1b[{count}{choose('@PX')}",
            f"\x1b[{row};{column}H\x1b[{count}Z",
            f"\x1b[{row};1H\x1b[2Kold\r\x1b[4hnew\x1b[4l",
            f"\r\x1b[{choose('02')}K",
            choose(["\x1b7\x1b[Hsaved\x1b8", "\x1bM", "\x1bD", "\x1bE", f"\x1b[{row}H\x1b[J"]),
            f"\x1b[2;{max(row, 3)}r\x1b[{max(row, 3)}H\nup\x1b[2H\x1bMdown\x1b[r",
            choose(ignored),
        ]
    )


def picture_of(screen):
    grid = screen.current
    return grid.paint(range(grid.lines)) + grid.place_cursor()


@pytest.mark.parametrize("seed", range(6))
def test_its_picture_looks_like_the_output_itself(me, needs, seed):
    needs("tmux")
    choose = random.Random(seed).choice
    steps = [random_step(choose) for _ in range(150)]
    steps.insert(50, ["", "\x1b[?1049h", "\x1b[?1049h\x1b[5Hhidden\x1b[?1049l"][seed % 3])
    output = "".join([*steps, "\x1b[Hend"]).encode()
    screen = Screen(ROWS, COLUMNS)
    screen.feed(output)
    with opening(me) as open_window:
        direct, drawn = (
            open_window(rows=ROWS, columns=COLUMNS, command=f"stty raw; cat {path}; exec sleep 99")
            for path in (me.write("output", output), me.write("picture", picture_of(screen)))
        )
        direct.wait_for("end")
        eventually(drawn.picture, direct.picture())


def test_skipping_through_many_lines_changes_nothing():
    lines = [b"\x1b[%dm%d %b\x1b[K\r\n" % (30 + n % 8, n, b"x" * (n % 50)) for n in range(500)]
    for start in (b"\x1b[1m", b"\x1b[3;7r\x1b[4H", b"\x1b[?1049h"):
        pieces = [b"top", start, *lines[:200], b"\x1b[4m", *lines[200:], b"\x1b[2;2Hend"]
        at_once, slowly = Screen(ROWS, COLUMNS), Screen(ROWS, COLUMNS)
        at_once.feed(b"".join(pieces))
        for piece in pieces:
            slowly.feed(piece)
            assert slowly.current.lines == ROWS  # asking makes it catch up
        assert picture_of(at_once) == picture_of(slowly)


_NUMBERS = st.lists(
    st.sampled_from(["", "0", "1", "2", "3", "6", "7", "38", "4:3", "1049", "999999"]), max_size=4
)
_SEQUENCES = st.builds(
    lambda marker, numbers, final: f"\x1b[{marker}{';'.join(numbers)}{final}".encode(),
    st.sampled_from(["", "", "?", ">"]),
    _NUMBERS,
    st.sampled_from("@ABCDEFGHJKLMPSTXZ`abdefghlmrsu"),
)
_ODD_TEXT = st.sampled_from(["日", "\u0301", "\x1b7", "\x1b8", "\x1b(0", "\t\n\x0e", "xyz"]).map(str.encode)
_SIZES = st.tuples(st.integers(1, 9), st.integers(1, 9))


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(_SEQUENCES | _ODD_TEXT | _SIZES | st.binary(max_size=5), min_size=10, max_size=40))
def test_any_output_and_any_size_leave_the_cursor_on_the_screen(steps):
    screen = Screen(3, 3)
    for step in steps:
        screen.feed(step) if isinstance(step, bytes) else screen.resize(*step)
        (row, column), (rows, columns) = screen.current.position(), screen.size
        assert 0 <= row < rows and 0 <= column < columns and picture_of(screen)
