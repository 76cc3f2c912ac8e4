"""What a program writes to its terminal, and what is typed at one."""

from agent_run._supervisor.terminal import keys, protocol, queries
from agent_run._supervisor.terminal.detach_keys import DetachKeys
from agent_run._supervisor.terminal.modes import Modes
from agent_run._supervisor.terminal.screen import Screen
from agent_run._supervisor.terminal.sequences import Splitter
from unit.fuzz.target import pieces, target

_WORDS = (
    b"\x1b", b"\x1b[", b"\x1b]", b"\x1bP", b"\x1b\\", b"\x07", b";", b":", b"?", b"999999999", b"\x1b[4h",
    b"\x1b[?6h", b"\x1b[?7l", b"\x1bc", b"\x1bH", b"\x1b[9b", b"\x1b[9@", b"\x1b[3g", "日\u0301".encode(),
)  # fmt: skip


@target(
    "\x1b[?1049h\x1b[2;4r\x1b[1;38;5;99m日本e\u0301\r\n\x1b7\x1b[2J\x1b[3;9Hx\t\x1b[2L\x1b8\x1b(0q".encode(),
    b"\x1b]8;;http://a\x1b\\a\x1b]11;?\x07\x1b[>1u\x1b[6n\x1b[?25$p\x1b_Ga=q\x1b\\\x1b[22;0t\x1b[>4;2m\x1b[!p",
    words=_WORDS,
)
def terminal_output(data, folder):
    screen, modes, splitter, passed = Screen(5, 12), Modes(), Splitter(1 << 20), b""
    for piece in pieces(data):
        passed += (whole := splitter.whole(piece))
        modes.feed(piece)
        screen.feed(whole)
        for query in queries.QUERY.findall(whole):
            queries.answer(query, screen, modes)
    assert passed + splitter.unfinished == data
    for rows, columns in ((5, 12), (2, 3)):
        screen.resize(rows, columns)
        row, column = screen.current.position()
        assert 0 <= row < rows and 0 <= column < columns
        assert len(screen.current.paint(range(rows)) + screen.current.place_saved_cursor()) < 50_000
    modes.feed(modes.undo())
    assert not modes.is_on_alternate_screen
    return True


@target(
    b"ls\x10a\x1b[200~\x10\x11\x1b[201~\x1b[112;5u\x1b[112;5:3u\x1b[3;4R\x1b]11;rgb:0\x07\x1b[27;5;99~",
    protocol.frame(protocol.SIZE, b"\0\5\0\5") + protocol.frame(protocol.KEYS, b"a"),
    words=(*_WORDS, b"\x10", b"\x11", b"1234:"),
)
def terminal_input(data, folder):
    keys.is_interrupt(data, ())
    keys.replies_in(data)
    detach, received, frames, passed = DetachKeys(), bytearray(), [], b""
    for piece in pieces(data):
        passed += detach.feed(piece)
        received += piece
        frames += protocol.take_frames(received)
    assert b"".join(protocol.frame(*one) for one in frames) + received == data
    assert detach.were_typed or passed + detach.give_up() == data
    return True
