"""Only the first message waits for a screen that has stalled, and none is lost."""

import threading

from agent_run._supervisor.terminal.loop import Loop
from agent_run._supervisor.terminal.writer import Writer


def waits_while_stalled(hand_over, finish, monkeypatch, owner, method):
    """Returns how many of five messages made their sender wait."""
    screen, shown, waits, wait = threading.Lock(), [], [], getattr(owner, method)

    def counted(self, seconds=None):
        waits.append(seconds)
        return wait(self, seconds)

    def show(number):
        with screen:
            shown.append(number)

    monkeypatch.setattr(owner, method, counted)
    with screen:
        for number in range(5):
            hand_over(lambda number=number: show(number))
    finish()
    assert shown == list(range(5))
    return sum(map(bool, waits))


def test_on_a_terminal(monkeypatch):
    loop = Loop(print)
    assert waits_while_stalled(loop.tell, loop.close, monkeypatch, threading.Event, "wait") == 1


def test_on_a_pipe(monkeypatch):
    writer = Writer()
    assert waits_while_stalled(writer.submit, writer.wait, monkeypatch, threading.Thread, "join") == 1
